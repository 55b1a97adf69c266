from pipeline import Many


def predictor(inputs):
    return [Many(range(count)) for count in inputs]
