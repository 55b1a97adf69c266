"""Which index the settings name."""

from pipeline.core.config import Config
from pipeline.index.sqlite.index import SqliteIndex, prepare


def prepare_index(config: Config) -> None:
    """Creates it, or checks and migrates it. Call it before this process has any handle open."""
    prepare(config)


def open_index(config: Config, *, blocking: bool = True) -> SqliteIndex:
    return SqliteIndex(config, blocking=blocking)
