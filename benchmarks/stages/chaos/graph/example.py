example = ["one", "two"]
