"""Benchmarks of the server, alone and against its peers. Run `python -m benchmarks --help`."""
