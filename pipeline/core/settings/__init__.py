"""Turns flags, variables and config.yaml into a `Config`. Start at `load.load_config`."""
