def predictor(inputs):
    return list(map(sum, inputs))
