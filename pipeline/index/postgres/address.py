"""Connecting by the `index` URL. It may hold a password, so no message ever quotes it."""

from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from pipeline.core.errors import SetupError
from pipeline.index.contract import Unavailable

STALL_SECONDS = 5
"""How long one side of a connection may keep the other waiting in the middle of a transaction."""

_UNLESS_GIVEN = {
    "application_name": "predictor-pipeline",
    "connect_timeout": 3,
    "keepalives_idle": 2,
    "keepalives_interval": 1,
    "keepalives_count": STALL_SECONDS - 2,
    "tcp_user_timeout": 1000 * STALL_SECONDS,
}
_SETTINGS = {
    # The database lets go of a client that is frozen or cut off, and so of its lock.
    "idle_in_transaction_session_timeout": 1000 * STALL_SECONDS,
    "tcp_keepalives_idle": 2,
    "tcp_keepalives_interval": 1,
    "tcp_keepalives_count": STALL_SECONDS - 2,
    "tcp_user_timeout": 1000 * STALL_SECONDS,
    "default_transaction_isolation": "'read committed'",
    # A queue is empty one moment and long the next. Every statement has an index, whatever the statistics say.
    "plan_cache_mode": "force_generic_plan",
    "enable_seqscan": "off",
    "enable_bitmapscan": "off",
    "enable_hashjoin": "off",
    "enable_mergejoin": "off",
    "enable_sort": "off",
    "jit": "off",
    "max_parallel_workers_per_gather": 0,
}
_SYNCHRONOUS = (
    "SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'"
)
_MISSPELT = (
    "`index` is not a URL that PostgreSQL's client can read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with @ / % and = inside a part as %40 %2F %25 and %3D."
)


class Address:
    def __init__(self, url: str) -> None:
        self.url = url
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            raise SetupError(_MISSPELT) from None
        host, port, database = (str(given.get(part, "")) for part in ("host", "port", "dbname"))
        # That is where the rest of a password with a bare @ or / ends up.
        if "@" in host + database or port.strip("0123456789,"):
            raise SetupError(_MISSPELT)
        self._options: dict[str, Any] = {**_UNLESS_GIVEN, **given, "client_encoding": "UTF8"}
        place = f"{host}:{port}" if host and port else host
        self.name = " ".join(filter(None, ["the PostgreSQL database", database, place and f"at {place}"]))

    def connect(self, *statements: str) -> psycopg.Connection[Any]:
        """Raises Unavailable."""
        settings = [f"SET {name} = {value}" for name, value in _SETTINGS.items()]
        try:
            connection = psycopg.connect(autocommit=True, prepare_threshold=None, **self._options)
        except (psycopg.Error, UnicodeError) as error:
            raise self.unavailable(error) from None
        try:
            connection.execute("; ".join([*settings, _SYNCHRONOUS, *statements]))
        except psycopg.Error as error:
            connection.close()
            raise self.unavailable(error) from None
        return connection

    def unavailable(self, cause: object) -> Unavailable:
        first_line = str(cause).strip().partition("\n")[0]
        return Unavailable(f"cannot reach {self.name}: {' '.join(first_line.split())}")
