import poison


def predictor(inputs):
    return poison.run(2, inputs)
