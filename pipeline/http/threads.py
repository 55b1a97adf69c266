"""Runs in threads what the event loop must not wait for."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from pipeline.index.contract import Jobs, Unavailable

_T = TypeVar("_T")

_TICK = 0.1
_SILENT_TICKS = 15
"""Counting ticks leaves out any time for which this process itself stood still."""
_BETWEEN_PROBES = 0.5
_SILENT = "the database does not answer"


class IndexHandle:
    """Runs each operation at once, on the event loop, so it is only for an index that never makes a reader wait."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    async def do(self, operation: Callable[[Jobs], _T]) -> _T:
        return operation(self._jobs)

    def call(self, operation: Callable[[Jobs], _T], then: Callable[[_T | Exception], object]) -> None:
        """As `do`, for code that runs in callbacks. `then` may be called before this returns."""
        outcome: _T | Exception
        try:
            outcome = operation(self._jobs)
        except Exception as error:
            outcome = error
        then(outcome)


class IndexThread(IndexHandle):
    """Runs the operations in order, in a thread of its own."""

    def __init__(self, jobs: Jobs) -> None:
        super().__init__(jobs)
        self.answers = 0
        """How many operations have succeeded."""
        self.is_refusing = False
        self._thread = ThreadPoolExecutor(1, "index")
        self._pending: set[asyncio.Future[Any]] = set()

    async def do(self, operation: Callable[[Jobs], _T]) -> _T:
        answer: asyncio.Future[_T] = asyncio.get_running_loop().create_future()
        self.call(operation, partial(resolve, answer))
        return await answer

    def call(self, operation: Callable[[Jobs], _T], then: Callable[[_T | Exception], object]) -> None:
        def report(future: "asyncio.Future[Any]") -> None:
            self._pending.remove(future)
            error = Unavailable(_SILENT) if future.cancelled() else future.exception()
            self.answers += error is None
            then(error if isinstance(error, Exception) else future.result())

        if self.is_refusing:
            then(Unavailable(_SILENT))
        else:
            self._pending.add(future := self.start(operation))
            future.add_done_callback(report)

    def start(self, operation: Callable[[Jobs], _T]) -> "asyncio.Future[_T]":
        """Even while it is refusing."""
        return asyncio.get_running_loop().run_in_executor(self._thread, operation, self._jobs)

    def refuse(self) -> None:
        """All who wait get Unavailable. An operation that has begun runs on, and the others never begin."""
        self.is_refusing = True
        for future in self._pending:
            future.cancel()

    async def close(self) -> None:
        """Waits for the operations that were asked for, and refuses any more."""
        self.is_refusing = True
        await asyncio.to_thread(self._thread.shutdown)


async def refuse_during_silence(threads: Sequence[IndexThread], pause: Callable[[float], Awaitable[None]]) -> None:
    """A connection takes many seconds to give up on a silent database, and callers must not queue behind it.

    The probe goes through the first thread, whose operations must all be quick.
    """
    while True:
        probe, silence = threads[0].start(lambda jobs: jobs.ended([""])), 0
        while not probe.done():
            answers = threads[0].answers
            await asyncio.wait([probe], timeout=_TICK)
            silence = 0 if probe.done() or threads[0].answers > answers else silence + 1
            if silence == _SILENT_TICKS:
                for thread in threads:
                    thread.refuse()
        if not isinstance(probe.exception(), Unavailable):
            for thread in threads:
                thread.is_refusing = False
        await (asyncio.sleep(_TICK) if threads[0].is_refusing else pause(_BETWEEN_PROBES))


def resolve(answer: "asyncio.Future[_T]", outcome: _T | Exception) -> None:
    if answer.done():
        return
    if isinstance(outcome, Exception):
        answer.set_exception(outcome)
    else:
        answer.set_result(outcome)


async def in_thread_if(is_slow: bool, work: Callable[[], _T]) -> _T:
    """Quick work stays on the event loop, because a thread would cost more than the work does."""
    return await asyncio.to_thread(work) if is_slow else work()
