"""Serve a chain of Python models from a durable queue."""
