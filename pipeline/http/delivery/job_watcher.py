"""Tells the callers who wait for a job when it ends.

It runs in callbacks of the event loop, where an error would reach nobody or end the server. So a read that fails
becomes the answer of those for whom it was made, except that they wait on while the index cannot be reached.
One read is under way at a time, and the next is for all who have come to need one meanwhile.
"""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import TypeAlias

from starlette.requests import ClientDisconnect
from starlette.types import Receive

from pipeline.core.jobs import RESULTS_A_READ, Job
from pipeline.http.threads import IndexHandle, resolve
from pipeline.index.contract import Jobs, Unavailable

_TICKS_BETWEEN_POLLS = 10
_JOBS_A_READ = 1024

_Outcomes: TypeAlias = Mapping[str, Job | Exception | None]


class Waiter:
    """A caller who waits. Its answer is the job, ended or not, or None if there is no such job.

    A job of more than RESULTS_A_READ inputs comes without its results.
    """

    __slots__ = ("answer", "id", "receive", "seconds")

    def __init__(self, answer: "asyncio.Future[Job | None]", receive: Receive, seconds: float | None) -> None:
        self.answer = answer
        self.receive = receive
        self.seconds = seconds
        """None waits until the job ends or the server stops."""
        self.id = ""


class JobWatcher:
    def __init__(self, jobs: Jobs, reads: IndexHandle) -> None:
        """`jobs` only brings the wake-ups."""
        self.loop = asyncio.get_running_loop()
        self._jobs = jobs
        self._waiting: dict[str, list[Waiter]] = {}
        self._reads = reads
        self._is_reading = False
        self._to_check: dict[str, None] = {}
        """Jobs that may have ended, in the order in which that was heard."""
        self._to_answer: list[Waiter] = []
        """Those who get their job as it is, and wait no longer."""
        self._listeners: dict[object, set[str]] = {}
        self._added_this_tick: list[Waiter] = []
        self._added_last_tick: list[Waiter] = []
        self._subscribers: dict[str, set[asyncio.Event]] = {}
        self.on_update: Callable[[], None] | None = None
        self._ticks = 0
        self.is_closed = False
        self._wakeups = jobs.updates_descriptor()
        self.loop.add_reader(self._wakeups, self._on_wakeup)

    @property
    def is_idle(self) -> bool:
        return not (self._waiting or self._subscribers or self._is_reading)

    @contextlib.contextmanager
    def subscribe(self, id: str) -> Iterator[asyncio.Event]:
        """The event is set whenever the job may have changed."""
        self._subscribers.setdefault(id, set()).add(updated := asyncio.Event())
        try:
            yield updated
        finally:
            self._subscribers[id].remove(updated)
            if not self._subscribers[id]:
                del self._subscribers[id]

    @contextlib.contextmanager
    def listening(self) -> Iterator[set[str]]:
        """Collects the jobs that may have ended, for one who cannot yet `add` its callers."""
        heard = self._listeners[key := object()] = set()
        try:
            yield heard
        finally:
            del self._listeners[key]

    async def wait(self, id: str, receive: Receive, seconds: float) -> Job | None:
        """Raises ClientDisconnect if the caller leaves, and Unavailable if the index is away to begin with."""
        with self.listening() as heard:
            self.add([(id, waiter := Waiter(self.loop.create_future(), receive, 0))], may_have_ended=())
            job = await waiter.answer
        if job is None or job.finished_at is not None or not seconds:
            return job
        self.add([(id, waiter := Waiter(self.loop.create_future(), receive, seconds))], may_have_ended=heard)
        return await waiter.answer

    def add(self, callers: Collection[tuple[str, Waiter]], *, may_have_ended: Collection[str]) -> None:
        at_once = []
        for id, waiter in callers:
            waiter.id = id
            if waiter.seconds == 0 or self.is_closed:
                at_once.append(waiter)
                continue
            self._waiting.setdefault(id, []).append(waiter)
            self._added_this_tick.append(waiter)
            if waiter.seconds is not None:
                self._set_timer(waiter, waiter.seconds)
        if at_once or may_have_ended:
            self._to_answer += at_once
            self._check([id for id, _ in callers if id in may_have_ended])

    def tick(self) -> None:
        """Call it ten times a second."""
        # Listening for a caller to leave takes a task, so only those who have waited for a whole tick get one.
        for waiter in self._added_last_tick:
            if not waiter.answer.done():
                self._watch_for_disconnect(waiter)
        self._added_last_tick, self._added_this_tick = self._added_this_tick, []
        self._ticks += 1
        if self._ticks % _TICKS_BETWEEN_POLLS == 0:  # A wake-up can be lost, so poll once a second as well.
            self._wake_subscribers(self._subscribers)
            self.loop.remove_reader(self._wakeups)
            self.loop.add_reader(self._jobs.updates_descriptor(), self._on_wakeup)
        if self._waiting and self._ticks % _TICKS_BETWEEN_POLLS == 0:
            ids = list(self._waiting)
            # After a fault, reading them all finds out whom it concerns.
            self._reads.call(
                lambda jobs: jobs.ended(ids), lambda ended: self._check(ids if isinstance(ended, Exception) else ended)
            )

    def close(self) -> None:
        """Answers everybody with their job as it is now."""
        self.is_closed = True
        waiters = [waiter for waiters in self._waiting.values() for waiter in waiters]
        self._waiting.clear()
        self._wake_subscribers(self._subscribers)
        self._answer(waiters)

    def stop_listening(self) -> None:
        self.loop.remove_reader(self._wakeups)

    def _on_wakeup(self) -> None:
        ids = self._jobs.updated_jobs()
        for heard in self._listeners.values():
            heard.update(ids)
        self._check(ids)
        if self._subscribers:
            self._wake_subscribers(ids)
        if self.on_update:
            self.on_update()

    def _wake_subscribers(self, ids: Collection[str]) -> None:
        for id in ids:
            for updated in self._subscribers.get(id, ()):
                updated.set()

    def _check(self, ids: Collection[str]) -> None:
        self._to_check |= dict.fromkeys(filter(self._waiting.__contains__, ids))
        self._read_next()

    def _answer(self, waiters: Collection[Waiter]) -> None:
        self._to_answer += waiters
        self._read_next()

    def _read_next(self) -> None:
        if self._is_reading or not (self._to_check or self._to_answer):
            return
        ids, waiters = list(self._to_check), self._to_answer
        self._to_check, self._to_answer, self._is_reading = {}, [], True
        if len(ids) + len(waiters) > _JOBS_A_READ:
            self._to_check, self._to_answer = dict.fromkeys(ids[_JOBS_A_READ:]), waiters[_JOBS_A_READ:]
            del ids[_JOBS_A_READ:], waiters[_JOBS_A_READ:]
        self._reads.call(partial(_read_both, ids, waiters), partial(self._on_read, waiters))

    def _on_read(self, waiters: list[Waiter], read: tuple[_Outcomes, _Outcomes] | Exception) -> None:
        self._is_reading = False
        ended, current = ({}, {waiter.id: read for waiter in waiters}) if isinstance(read, Exception) else read
        for id, outcome in ended.items():
            if not isinstance(outcome, Unavailable):  # The poll comes back to it.
                for waiter in self._waiting.pop(id, ()):
                    resolve(waiter.answer, outcome)
        for waiter in waiters:
            resolve(waiter.answer, current.get(waiter.id))
        self._read_next()

    def _set_timer(self, waiter: Waiter, seconds: float) -> None:
        timer = self.loop.call_later(seconds, self._release, waiter, lambda: self._answer([waiter]))
        waiter.answer.add_done_callback(lambda _: timer.cancel())

    def _watch_for_disconnect(self, waiter: Waiter) -> None:
        async def listen() -> None:
            await until_disconnect(waiter.receive)
            self._release(waiter, lambda: waiter.answer.set_exception(ClientDisconnect()))

        task = self.loop.create_task(listen())
        waiter.answer.add_done_callback(lambda _: task.cancel())

    def _release(self, waiter: Waiter, answer: Callable[[], None]) -> None:
        if waiter.answer.done() or waiter not in self._waiting.get(waiter.id, ()):
            return
        self._waiting[waiter.id].remove(waiter)
        if not self._waiting[waiter.id]:
            del self._waiting[waiter.id]
        answer()


def _read_both(ids: list[str], waiters: list[Waiter], jobs: Jobs) -> tuple[_Outcomes, _Outcomes]:
    return _read(jobs, _ended, ids), _read(jobs, _current, [waiter.id for waiter in waiters]) if waiters else {}


def _ended(jobs: Jobs, ids: list[str]) -> _Outcomes:
    return jobs.read_ended(ids, RESULTS_A_READ)


def _current(jobs: Jobs, ids: list[str]) -> _Outcomes:
    return {job.id: job for job in jobs.read(ids, RESULTS_A_READ)}


def _read(jobs: Jobs, read: Callable[[Jobs, list[str]], _Outcomes], ids: list[str]) -> _Outcomes:
    try:
        return read(jobs, ids) if ids else {}
    except Exception as error:
        if len(ids) == 1 or isinstance(error, Unavailable):
            return dict.fromkeys(ids, error)
    return {id: outcome for one in ids for id, outcome in _read(jobs, read, [one]).items()}


async def until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
