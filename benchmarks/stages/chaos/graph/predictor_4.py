import orders


def predictor(inputs: list[dict[str, object]]):
    return orders.run(4, inputs)
