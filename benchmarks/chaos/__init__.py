"""Callers keep their own ledger while the server is killed and frozen at random: `python -m benchmarks.chaos`."""
