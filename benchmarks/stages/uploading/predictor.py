def predictor(inputs):
    return [path.stat().st_size for path in inputs]
