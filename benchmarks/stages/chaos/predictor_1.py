import orders


def predictor(inputs):
    return orders.run(1, [[value] for value in inputs])
