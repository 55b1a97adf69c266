example = ["The night train leaves at"]
params = {"max_new_tokens": 4}
