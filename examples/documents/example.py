example = [
    "The night train leaves at ten and reaches the coast before dawn. " * 15,
    "Your parcel was left with a neighbour.",
]
