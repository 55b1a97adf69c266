import numpy as np


def predictor(inputs: list[np.ndarray], batch_size: int = 1) -> list[np.ndarray]:
    return [image * 2 for image in inputs]
