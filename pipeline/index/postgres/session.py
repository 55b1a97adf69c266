"""One connection in libpq's pipeline mode: many statements make one round trip.

It drives psycopg's libpq wrapper, because a cursor cannot give up on a database that has gone silent. After any error
it is closed, which rolls back whatever it had begun.
"""

import itertools
import json
import select
from collections.abc import Iterator, Sequence
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.pq import DiagnosticField, ExecStatus
from psycopg.pq.abc import PGresult

from pipeline.index.contract import Damaged, DiskFull, Unavailable
from pipeline.index.postgres import dialect
from pipeline.index.postgres.address import CONFIGURE, Address
from pipeline.index.postgres.dialect import Statement

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
SET_SEARCH_PATH = "SELECT set_config('search_path', $1, false)"
_PASSING = ("08", "25006", "25P03", "25P04", "40", "53", "57", "58")
"""Connections, a standby, timeouts, resources, shutdowns and the database's own machine."""
_LASTING = ("XX001", "XX002", "42P01")


class Dropped(Unavailable):
    """The database closed the connection, perhaps long ago. Another may work at once."""


class Locked(Unavailable):
    """A lock was not to be had within `lock_timeout`."""


class Session:
    def __init__(self, address: Address, patience: float) -> None:
        """`patience` is the longest silence that it sits through."""
        self._address = address
        self._patience = patience
        self._connection = address.connect(lock_timeout="2s")
        self._libpq = self._connection.pgconn
        self._libpq.enter_pipeline_mode()
        self._loader = Transformer(self._connection)
        self._names: dict[tuple[str, str], bytes] = {}
        """By search path too, or PostgreSQL would plan a statement anew after each change of it."""
        self._syncs = 0
        self._is_in_transaction = False
        self.is_closed = False

    def run(self, statements: Sequence[Statement]) -> list[list[Any]]:
        """One round trip. Returns the rows of each."""
        try:
            if self._connection.is_pooled:
                self._results()  # With two exchanges under way, PgBouncer may give the connection away between them.
                is_query = list(self._send_through_pooler(statements))
            else:
                is_query = [is_query for statement in statements for is_query in self._send(*statement)]
            self._sync()
            results = self._results()[-len(is_query) :]
        except BaseException as error:
            raise self._break(error) from None
        return [self._load(result) for result in itertools.compress(results, is_query)]

    def use(self, address: Address) -> None:
        """Turns to another schema of its database, at no cost in round trips. Call it between transactions."""
        before, self._address = self._address, address
        address.has_met_pooler |= self._connection.is_pooled
        if address.search_path == before.search_path:
            return
        settings, pid = self._connection.settings
        changed = json.loads(settings) | {"search_path": address.search_path}
        self._connection.settings = json.dumps(changed, ensure_ascii=False), pid
        if not self._connection.is_pooled:
            try:
                self._libpq.send_query_params(SET_SEARCH_PATH.encode(), [address.search_path.encode()])
                self._sync()  # Or the rollback of the next transaction would undo it.
            except BaseException as error:
                raise self._break(error) from None

    def roll_back(self) -> None:
        """Its answer is left for the next call to check."""
        self._is_in_transaction = False
        try:
            self._libpq.send_query_params(b"ROLLBACK", None)
            self._sync()
        except BaseException as error:
            raise self._break(error) from None

    def close(self) -> None:
        self.is_closed = True
        self._connection.close()

    def _send(self, sql: str, values: Sequence[Any]) -> tuple[bool, ...]:
        """For each command that it took, whether that is the statement itself."""
        if is_new := (name := self._names.get(key := (self._address.search_path, sql))) is None:
            name = self._names[key] = b"s%d" % len(self._names)
            self._libpq.send_prepare(name, dialect.respelt(sql))
        assert name is not None
        self._libpq.send_query_prepared(name, *dialect.parameters(values), 1)
        return (False, True) if is_new else (True,)

    def _send_through_pooler(self, statements: Sequence[Statement]) -> Iterator[bool]:
        """Nothing is prepared, and every statement is in a transaction that begins with the settings."""

        def send(sql: str, values: Sequence[Any] = (), *, is_query: bool = False) -> Iterator[bool]:
            spelt, formats = dialect.parameters(values)
            self._libpq.send_query_params(dialect.respelt(sql), spelt, None, formats, 1)
            yield is_query
            if sql.startswith("BEGIN"):
                self._is_in_transaction = True
                yield from send(CONFIGURE, self._connection.settings)
            elif sql == "COMMIT":
                self._is_in_transaction = False

        has_begun_own = False
        for sql, values in statements:
            if not self._is_in_transaction and not sql.startswith("BEGIN"):
                has_begun_own = True
                yield from send(BEGIN)
            yield from send(sql, values, is_query=True)
        if has_begun_own:
            yield from send("COMMIT")

    def _sync(self) -> None:
        self._libpq.pipeline_sync()
        self._syncs += 1
        while self._libpq.flush():
            self._await(select.POLLIN | select.POLLOUT)

    def _results(self) -> list[PGresult]:
        libpq, results = self._libpq, []
        while self._syncs:
            if libpq.is_busy():
                self._await(select.POLLIN)
            elif (result := libpq.get_result()) is not None:
                if (status := result.status) == ExecStatus.PIPELINE_SYNC:
                    self._syncs -= 1
                elif status == ExecStatus.FATAL_ERROR:
                    raise self._refusal(result)
                else:
                    results.append(result)
            elif libpq.status:
                raise psycopg.OperationalError(libpq.get_error_message())
        return results

    def _load(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._loader.set_pgresult(result)
        rows = self._loader.load_rows(0, result.ntuples, tuple)
        self._loader.set_pgresult(None)
        return rows

    def _await(self, events: int) -> None:
        poller = select.poll()
        poller.register(self._libpq.socket, events)
        if not poller.poll(1000 * self._patience):
            raise self._address.unavailable(f"it was silent for {self._patience:g} s")
        self._libpq.consume_input()

    def _refusal(self, result: PGresult) -> Exception:
        code = (result.error_field(DiagnosticField.SQLSTATE) or b"08").decode()
        message = (result.error_field(DiagnosticField.MESSAGE_PRIMARY) or result.error_message).decode(errors="replace")
        if code == "53100":
            return DiskFull("the database's disk is full")
        if code == "55P03":
            return Locked(f"another client keeps {self._address.name} locked")
        if code.startswith(_PASSING):
            return psycopg.OperationalError(message)
        if code in _LASTING:
            return Damaged(f"{self._address.name} is damaged ({message}). Restore it from a backup.")
        return psycopg.DatabaseError(f"{message} (SQLSTATE {code})")

    def _break(self, error: BaseException) -> BaseException:
        self.close()
        return Dropped(*self._address.unavailable(error).args) if isinstance(error, psycopg.OperationalError) else error
