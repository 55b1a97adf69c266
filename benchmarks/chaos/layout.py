"""What `stages/chaos` serves, and where.

graph:  1 -> 2 and 3, side by side -> 4, which joins those -> 5, which joins 4 and the input
chat:   1, which splits -> 2, which gathers and streams
"""

ROOT = "/ml/chaos"
GRAPH, CHAT = f"{ROOT}/pipelines/graph", f"{ROOT}/pipelines/chat"
STAGES = (1, 2, 3, 4, 5)
LAST = STAGES[-1]

RED, BLUE, OPERATOR = "red", "blue", "operator"
"""The keys. A team's is also its name, and only the blue one has a quota."""
OTHER_TEAM = {RED: BLUE, BLUE: RED}
