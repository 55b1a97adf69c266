"""Connecting by the `index` URL. It may hold a password, so no message ever quotes it."""

import itertools
import json
import re
import select
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_attempts, conninfo_to_dict

from pipeline.core.config import SEARCH_PATH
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
    # The database lets go of a client that is frozen or cut off, and so of its locks.
    "idle_in_transaction_session_timeout": 1000 * STALL_SECONDS,
    "tcp_keepalives_idle": 2,
    "tcp_keepalives_interval": 1,
    "tcp_keepalives_count": STALL_SECONDS - 2,
    "tcp_user_timeout": 1000 * STALL_SECONDS,
    "default_transaction_isolation": "read committed",
    "synchronous_commit": "on",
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
# A pooler makes up the process id that it gives a client. Behind one, the settings last only for the transaction,
# because the next may run on another connection, and this one may go to another program.
CONFIGURE = """
SELECT pg_backend_pid() <> $2, current_setting('transaction_read_only') = 'on',
    count(set_config(key, value, pg_backend_pid() <> $2))
FROM json_each_text($1) WHERE key <> 'synchronous_commit' OR current_setting(key) = 'off'
"""
_NO_ANSWER = (
    f"it accepted the connection, but gave no answer in {STALL_SECONDS} s (if it is a pooler, its database is down or "
    "its pool is full: use pool_mode = transaction, or raise default_pool_size)"
)
_MISSPELT = (
    "`index` is not a URL that PostgreSQL's client can read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
    "with @ / % and = inside a part as %40 %2F %25 and %3D."
)


class ConfiguredConnection(psycopg.Connection[Any]):
    is_pooled: bool
    """If so, every transaction must begin with CONFIGURE, and can leave nothing on the connection."""
    settings: tuple[str, int]
    """The values for that statement."""


class Address:
    def __init__(self, url: str) -> None:
        self.url = url
        self.has_met_pooler = False
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            raise SetupError(_MISSPELT) from None
        host, port, database = (str(given.get(part, "")) for part in ("host", "port", "dbname"))
        # That is where the rest of a password with a bare @ or / ends up.
        if "@" in host + database or port.strip("0123456789,"):
            raise SetupError(_MISSPELT)
        self._options: dict[str, Any] = {**_UNLESS_GIVEN, **given, "client_encoding": "UTF8"}
        self._settings = dict(_SETTINGS)
        # Poolers refuse `options`, or drop it.
        for path in re.findall(SEARCH_PATH, options := str(given.get("options", ""))):
            self._settings["search_path"] = re.sub(r"\\(.)", r"\1", path)
            self._options["options"] = re.sub(SEARCH_PATH, "", options).strip()
        self.search_path = str(self._settings.get("search_path", ""))
        self.database = json.dumps([bool(self.search_path), self._options], sort_keys=True)
        """Equal for addresses that differ only in their schemas, and so can use each other's connections."""
        places = itertools.zip_longest(host.split(","), port.split(","))
        place = host and ",".join(":".join(filter(None, pair)) for pair in places)
        self.name = " ".join(filter(None, ["the PostgreSQL database", database, place and f"at {place}"]))

    def connect(self, **settings: str) -> ConfiguredConnection:
        """To the first host that accepts writes. Raises Unavailable.

        It asks each host, where libpq's `target_session_attrs` would believe what a pooler has remembered.
        """
        causes = []
        try:
            attempts = conninfo_attempts(self._options)
        except (psycopg.Error, UnicodeError) as error:
            raise self.unavailable(error) from None
        for attempt in attempts:
            try:
                connection = _connect(attempt, json.dumps(self._settings | settings, ensure_ascii=False))
            except (psycopg.Error, UnicodeError) as error:
                causes.append(_first_line(error))
            else:
                self.has_met_pooler |= connection.is_pooled
                return connection
        raise self.unavailable("; ".join(dict.fromkeys(causes)))

    def unavailable(self, cause: object) -> Unavailable:
        return Unavailable(f"cannot reach {self.name}: {_first_line(cause)}")


def _connect(options: dict[str, Any], settings: str) -> ConfiguredConnection:
    connection = ConfiguredConnection.connect(autocommit=True, prepare_threshold=None, **options)
    try:
        libpq, poller = connection.pgconn, select.poll()
        poller.register(libpq.socket, select.POLLIN)
        # A cursor would wait for as long as a pooler keeps its client in the queue.
        libpq.send_query_params(CONFIGURE.encode(), [settings.encode(), b"%d" % libpq.backend_pid])
        while libpq.is_busy():
            if not poller.poll(1000 * STALL_SECONDS):
                raise psycopg.OperationalError(_NO_ANSWER)
            libpq.consume_input()
        result, *_ = iter(libpq.get_result, None)
        if not result.ntuples:
            raise psycopg.OperationalError(result.get_error_message())
        if result.get_value(0, 1) == b"t":
            raise psycopg.OperationalError("it is a standby, or is set to be read-only")
    except BaseException:
        connection.close()
        raise
    connection.is_pooled, connection.settings = result.get_value(0, 0) == b"t", (settings, 0)
    return connection


def _first_line(cause: object) -> str:
    return " ".join(str(cause).strip().partition("\n")[0].split())
