import os

import orders


def predictor(inputs):
    # No two runs give the same output, so a result that was replaced shows.
    return orders.run(3, inputs, lambda value: {"value": value, "run": os.urandom(4).hex()})
