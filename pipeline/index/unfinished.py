"""Looks at an index's unfinished jobs without changing it, in whatever format a running server keeps it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.core.graph import Graph
from pipeline.index.sql import stage_lists

_OPEN_JOBS = {
    1: "SELECT stages, gathers, '{}', sum(open) FROM jobs JOIN chains c ON c.id = chain WHERE phase = 0 GROUP BY 1, 2",
    2: """
    SELECT stages, gathers, sources, sum(open) FROM jobs JOIN stage_lists s ON s.id = stage_list
    WHERE phase = 0 GROUP BY 1, 2, 3
    """,
}


def why_start_is_refused(config: Config) -> str | None:
    """None too if the index cannot be read from here."""
    own = stage_lists.stored_form(Graph(config.stages))
    for *served, inputs in _in_sqlite(config) if config.index == "sqlite" else _in_postgres(config):
        if tuple(served) != own:
            return stage_lists.mismatch(inputs, "the index", served, own)
    return None


def _in_sqlite(config: Config) -> Sequence[Any]:
    import apsw

    path = str(Path(config.state, "index.db"))
    with (
        contextlib.suppress(apsw.Error, KeyError),
        contextlib.closing(apsw.Connection(path, apsw.SQLITE_OPEN_READONLY)) as connection,
    ):
        connection.set_busy_timeout(2000)
        return connection.execute(_OPEN_JOBS[connection.pragma("user_version")]).fetchall()
    return ()


def _in_postgres(config: Config) -> Sequence[Any]:
    with contextlib.suppress(ImportError, PipelineError):
        import psycopg

        from pipeline.index.postgres.address import CONFIGURE, Address

        with (
            contextlib.suppress(psycopg.Error, KeyError),
            contextlib.closing(Address(config.index).connect()) as connection,
            connection.transaction(),
        ):
            psycopg.RawCursor(connection).execute(CONFIGURE, connection.settings)
            [(version,)] = connection.execute("SELECT version FROM pipeline_format")
            return connection.execute(_OPEN_JOBS[version]).fetchall()
    return ()
