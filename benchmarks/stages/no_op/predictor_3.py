def predictor(inputs: list[int], batch_size: int = 1) -> list[int]:
    return inputs
