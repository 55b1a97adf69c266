import numpy as np


def predictor(inputs: list[np.ndarray], batch_size: int = 1) -> list[float]:
    # The mean reads every element, so a server that maps arrays lazily still pays for them.
    return [float(image.mean()) for image in inputs]
