import poison


def predictor(inputs):
    return poison.run(1, inputs)
