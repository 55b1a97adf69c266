"""One stage's worker: it loads a predictor, forms batches and runs them."""
