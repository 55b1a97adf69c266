from pathlib import Path

import orders


def predictor(inputs: list[Path | str]):
    return orders.run(3, inputs)
