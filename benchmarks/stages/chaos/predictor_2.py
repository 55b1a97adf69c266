import orders


def predictor(inputs):
    return orders.run(2, [[value] for value in inputs])
