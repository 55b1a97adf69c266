from pathlib import Path

import orders


def predictor(inputs: list[Path | str]):
    return orders.run(1, inputs)


def predictor_admit(inputs: list[Path | str], batch):
    yield from orders.admit(1, inputs, batch)
