"""Warms up the stages, and is what their batch sizes are measured on: keep it like your real inputs."""

example = [
    "Where is my parcel?",
    "The night train to Vienna leaves from platform four, ten minutes later than usual.",
    "Rye bread keeps for a week if you wrap it in linen and leave it uncut.",
    "After the storm the harbour stayed closed for two days. Crews cleared the channel, checked each mooring and "
    "replaced the lights on the outer wall, and the first ferry left on Thursday morning with every seat taken.",
]
