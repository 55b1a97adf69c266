"""How many records a batch takes, which ones, and how long to wait for them."""
