"""Starts, watches, replaces and stops the other processes."""
