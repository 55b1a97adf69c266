import numpy as np


def predictor(inputs: list[int], batch_size: int = 1) -> list[np.ndarray]:
    return [np.full((3, 224, 224), number, dtype=np.float32) for number in inputs]
