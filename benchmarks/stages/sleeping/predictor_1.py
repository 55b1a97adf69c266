import time


def predictor(inputs, batch_size=8):
    time.sleep(0.1)
    return inputs
