import orders


def predictor(inputs):
    return orders.run(orders.LAST, inputs)
