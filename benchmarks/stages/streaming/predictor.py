import time


def predictor(inputs):
    """Like a language model: a step of work, and then a chunk for each input. A chunk is the time when it was made."""
    for _ in range(inputs[0]["steps"]):
        time.sleep(inputs[0]["pause"])
        for i in range(len(inputs)):
            yield i, time.monotonic()
