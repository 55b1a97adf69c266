"""Sessions that come back by themselves."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Any, ClassVar

from pipeline.index.contract import Unavailable
from pipeline.index.postgres.address import Address
from pipeline.index.postgres.dialect import Statement
from pipeline.index.postgres.session import Dropped, Session

_PATIENCE = 15.0
_LONGEST_REST = 1.0
_POOLED = 4
_SHARED_TRANSACTIONS = 8
"""More than the HTTP process has threads for one pipeline, so that one which is stuck leaves some to the others."""


class Connection:
    """For one thread at a time. It connects when it is first used."""

    def __init__(self, address: Address) -> None:
        self.reconnected_at = float("-inf")
        self.address = address
        """Between transactions it may be set to another of the same database."""
        self._session: Session | None = None
        self._failure = address.unavailable("it has yet to answer")
        self._rests_until = 0.0

    @property
    def session(self) -> Session:
        """That of the last `run`, to go on with the transaction that it began."""
        if self._session is None or self._session.is_closed:
            raise self.address.unavailable("the connection was lost")
        return self._session

    def run(self, statements: Sequence[Statement], *, may_repeat: bool) -> list[list[Any]]:
        """Only using a connection shows that it is dead, so a transaction's first statements may be sent twice."""
        if not may_repeat:
            return self.session.run(statements)
        if self._session is not None and not self._session.is_closed:
            with contextlib.suppress(Dropped):
                self._session.use(self.address)
                return self._session.run(statements)
        session = self._connect()
        if self._session is not None:
            self.reconnected_at = time.monotonic()
        self._session = session
        return session.run(statements)

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def _connect(self) -> Session:
        if (began := time.monotonic()) < self._rests_until:
            raise Unavailable(*self._failure.args)
        try:
            return Session(self.address, _PATIENCE)
        except Unavailable as failure:
            # Those who have queued up behind a slow failure need not each sit through their own.
            took = time.monotonic() - began
            self._failure, self._rests_until = failure, time.monotonic() + (_LONGEST_REST if took > 1 else 0)
            raise


class _Stock:
    """Idle connections, and the limits on those in use."""

    def __init__(self, transactions: int) -> None:
        self.guard = threading.Lock()
        self.idle: list[Connection] = []
        self.questions = threading.Semaphore(_POOLED)
        self.transactions = threading.Semaphore(transactions)


class Pool:
    """A handle's connections, for any thread. It opens another only while all that it has are in use."""

    _shared: ClassVar[dict[str, _Stock]] = {}

    def __init__(self, address: Address, *, is_shared: bool = False) -> None:
        """All that are shared in a process, and are for one database, have their connections in common."""
        self.reconnected_at = float("-inf")
        self._address = address
        self._is_shared = is_shared
        self._stock = _Stock(_SHARED_TRANSACTIONS)
        if is_shared:
            self._stock = self._shared.setdefault(address.database, self._stock)
        self._is_closed = False

    def ask(self, *statements: Statement) -> list[Any]:
        """The rows of the last. They must be safe to repeat."""
        return self.ask_each(statements)[-1]

    def ask_each(self, statements: Sequence[Statement]) -> list[list[Any]]:
        with self._stock.questions:
            connection = self._take()
            try:
                return connection.run(statements, may_repeat=True)
            finally:
                self._give_back(connection)

    def take(self) -> Connection:
        """For a transaction."""
        if self._is_shared and not self._stock.transactions.acquire(timeout=_PATIENCE):
            raise self._address.unavailable("other pipelines have kept all the connections busy")
        return self._take()

    def give_back(self, connection: Connection) -> None:
        self._give_back(connection)
        if self._is_shared:
            self._stock.transactions.release()

    def close(self) -> None:
        """It can still be used, with a connection for each call."""
        if not self._is_shared:
            self._is_closed = True
            self.close_idle()

    def close_idle(self) -> None:
        with self._stock.guard:
            while self._stock.idle:
                self._stock.idle.pop().close()

    def _take(self) -> Connection:
        with self._stock.guard:
            connection = self._stock.idle.pop() if self._stock.idle else Connection(self._address)
        connection.address = self._address
        return connection

    def _give_back(self, connection: Connection) -> None:
        with self._stock.guard:
            self.reconnected_at = max(self.reconnected_at, connection.reconnected_at)
            if self._is_closed:
                connection.close()
            else:
                self._stock.idle.append(connection)
