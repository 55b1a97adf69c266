"""The commands and the child processes: the only place that wires things together."""
