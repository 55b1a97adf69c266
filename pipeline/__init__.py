"""Serve a chain of Python models from a durable queue."""

from pipeline.core.authoring import Done, End, Many, notice

__all__ = ["Done", "End", "Many", "notice"]
