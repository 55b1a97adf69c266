import os

import poison


def predictor(inputs):
    # No two runs give the same output, so a result that was replaced shows.
    return [[output, os.urandom(4).hex()] for output in poison.run(3, inputs)]
