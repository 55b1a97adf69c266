from device import occupy


def predictor(inputs: list[int], batch_size: int = 1) -> list[int]:
    occupy(len(inputs))
    return [number + 1 for number in inputs]
