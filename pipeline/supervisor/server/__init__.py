"""A whole server: the HTTP process, the gateway, and the pipelines behind them."""
