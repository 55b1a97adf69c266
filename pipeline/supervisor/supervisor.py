"""The supervisor's loop. It never waits for the index or for a child."""

import contextlib
import os
import selectors
import signal
import socket
import time
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from pipeline.core.errors import PipelineError, SetupError
from pipeline.core.link import Drained, Learnt, Notice, Order, Pulse, Quitting, Ready
from pipeline.core.states import Cause, Loss
from pipeline.index.contract import Upkeep
from pipeline.supervisor.crew import Crew
from pipeline.supervisor.janitor import Janitor
from pipeline.supervisor.log import OWN, Log
from pipeline.supervisor.notices import Notices
from pipeline.supervisor.post import Post, Tenure

_TICK = 0.25
_ASLEEP = 2.0
_SIGNAL_GRACE = 0.5
_LAST_ANSWERS = 2.0
_TRIES_AT_START = 4
_KEEPS_DYING = 3


class Supervisor:
    def __init__(self, crew: Crew, index: Upkeep, log: Log, drain: float, on_ready: Callable[[], None]) -> None:
        self._crew = crew
        self._index = index
        self._log = log
        self._drain = drain
        self._on_ready: Callable[[], None] | None = on_ready
        url = crew.plan.config.notice_webhook if crew.http else None
        self._notices = Notices(log, lambda note: self._janitor.do(lambda index: index.announce(note, url)))
        self._janitor: Janitor = Janitor(index, lambda text: self._notices.give(OWN, text))
        self._selector = selectors.DefaultSelector()
        self._signals = 0
        self._stop_by: float | None = None
        self._callers_answered = False
        self._closing_since: float | None = None
        self._error: PipelineError | None = None

    def run(self) -> None:
        """Returns after a drain. Raises what made it stop otherwise. Either way no child is left."""
        try:
            with self._signals_wake_the_loop():
                self._loop()
        finally:
            for post, tenure in self._tenures():
                tenure.kill(Loss(Cause.STOPPED))
                self._bury(post, tenure, time.monotonic())
            self._janitor.stop(1.0)
            self._selector.close()
        if self._error is not None:
            raise self._error

    def _loop(self) -> None:
        awake_since = last_turn = time.monotonic()
        while self._error is None and (self._stop_by is None or self._tenures()):
            if (now := time.monotonic()) - last_turn > _ASLEEP:
                awake_since = now
            last_turn = now
            if self._signals and self._stop_by is None:
                self._log.write(OWN, f"draining, for at most {self._drain:g} s; signal again to stop at once")
                self._stop_by = now + self._drain
            for post, tenure in self._tenures():
                self._watch(post, tenure, now, awake_since)
            if self._stop_by is None:
                self._fill_posts(now)
                self._crew.share_cores(now)
            else:
                self._wind_down(now)
            self._error = self._error or self._janitor.damage
            self._reap_orphans()
            if self._tenures() or self._stop_by is None:
                self._listen(now)

    def _tenures(self) -> list[tuple[Post, Tenure]]:
        return [(post, post.tenure) for post in self._crew.posts if post.tenure is not None]

    def _fill_posts(self, now: float) -> None:
        for post in self._crew.posts:
            if post.tenure is not None or post.start_at > now or self._error:
                continue
            try:
                tenure = post.fill()
            except OSError as error:
                self._notices.give(post.label, f"cannot start ({error}); trying again in {post.back_off(now):g} s")
                continue
            if post.stage is not None:
                self._log.write(post.label, f"loading (pid {tenure.child.process.pid})")
            self._selector.register(tenure.child.output, selectors.EVENT_READ, (self._relay_output, post, tenure))
            self._selector.register(tenure.child.events, selectors.EVENT_READ, (self._take_events, post, tenure))

    def _listen(self, now: float) -> None:
        waits = [post.start_at - now for post in self._crew.posts if post.tenure is None and self._stop_by is None]
        for key, _ in self._selector.select(min([_TICK if self._stop_by is None else 0.02, *waits])):
            if key.data is None:
                os.read(key.fd, 4096)
            elif not key.data[0](*key.data[1:]):
                self._selector.unregister(key.fd)

    def _relay_output(self, post: Post, tenure: Tenure, to_the_end: bool = False) -> bool:
        if text := tenure.child.read_output(to_the_end=to_the_end):
            self._log.write(post.label, text)
        return text is not None

    def _take_events(self, post: Post, tenure: Tenure, to_the_end: bool = False) -> bool:
        events = tenure.child.read_events(to_the_end=to_the_end)
        for event in events or ():
            if isinstance(event, Ready):
                self._relay_output(post, tenure)
                self._welcome(post, tenure, event)
            elif isinstance(event, Learnt) and post.stage is not None:
                self._crew.remember(post.stage, event.profile)
            elif isinstance(event, Notice):
                self._notices.give(post.label, event.text)
            elif isinstance(event, Quitting):
                tenure.reason = event.reason
            elif isinstance(event, Drained):
                self._callers_answered = True
        return events is not None

    def _welcome(self, post: Post, tenure: Tenure, ready: Ready) -> None:
        tenure.ready, post.first_ready = True, post.first_ready or ready
        self._crew.release_holds()
        if ready.summary:
            self._log.write(post.label, f"ready: {ready.summary}")
        if ready.problem:
            self._notices.give(post.label, f"the example failed here: {ready.problem}")
        if self._on_ready and self._stop_by is None and all(post.first_ready for post in self._crew.posts):
            self._on_ready()
            self._on_ready = None
            if not self._crew.plan.stays:
                self._stop_by = time.monotonic() + self._drain

    def _watch(self, post: Post, tenure: Tenure, now: float, awake_since: float) -> None:
        if tenure.child.process.poll() is not None:
            self._bury(post, tenure, now)
            return
        if post.stage is not None and (news := tenure.diagnosis.slow_load(now)):
            self._notices.give(post.label, news)
        writable_since = self._janitor.writable_since(now)
        if loss := tenure.diagnosis.stuck(
            now, ready=tenure.ready, awake_since=awake_since, writable_since=writable_since
        ):
            tenure.kill(loss)
        signalled = tenure.child.pulse.cells[Pulse.TERMINATED]
        if signalled and now - signalled > _SIGNAL_GRACE and self._stop_by is None:
            self._dismiss(tenure)

    def _dismiss(self, tenure: Tenure) -> None:
        """Lets the child finish what it is doing, unless that is loading."""
        tenure.order(Order.STOP)
        self._index.wake()
        if not tenure.ready:
            tenure.kill(Loss(Cause.STOPPED, "was stopped"))

    def _bury(self, post: Post, tenure: Tenure, now: float) -> None:
        child = tenure.child
        child.kill()
        status = child.process.wait()
        self._relay_output(post, tenure, True)
        self._take_events(post, tenure, True)
        for descriptor in (child.output, child.events):
            with contextlib.suppress(KeyError):
                self._selector.unregister(descriptor)
        child.close()
        loss = tenure.killed_for or tenure.diagnosis.ending(status, tenure.reason)
        loss = replace(loss, between_calls=not child.pulse.cells[Pulse.CALL_BEGAN])
        delay = post.vacate(loss, now)
        goes_on = self._stop_by is None and self._error is None
        # An exit of its own before it was ever ready will not get better. A signal may have come from anywhere.
        if goes_on and post.first_ready is None and (tenure.reason or post.deaths >= _TRIES_AT_START):
            self._error = SetupError(tenure.reason or f"{post.label} {loss.detail} while loading")
        elif goes_on:
            news = f"{loss.detail}; starting another in {delay:g} s"
            if post.deaths >= _KEEPS_DYING:
                self._notices.give(post.label, f"{post.deaths} workers in a row have died; the last {news}")
            else:
                self._log.write(post.label, f"it {news}")
        if (stage := post.stage) is not None:
            self._janitor.do(lambda index: index.retire(tenure.name, stage, loss, replaced=goes_on))

    def _wind_down(self, now: float) -> None:
        """First the callers who wait get their answers, then the workers stop, and polling goes on until they have."""
        assert self._stop_by is not None
        if self._signals > 1:
            self._stop_by = min(self._stop_by, now + 1.0)
        http = self._crew.http and self._crew.http.tenure
        workers = [tenure for post, tenure in self._tenures() if post.stage is not None]
        left, margin = self._stop_by - now, min(_LAST_ANSWERS, self._drain / 2)
        for tenure in workers:
            if left <= margin:
                tenure.kill(Loss(Cause.STOPPED))
            elif self._callers_answered or not http:
                self._dismiss(tenure)
        if http and workers and left > margin:
            http.order(Order.DRAIN)
        elif http:
            # However short the drain, those who wait must learn where their jobs are.
            http.order(Order.STOP)
            self._closing_since = self._closing_since or now
            if left <= 0.25 and now - self._closing_since > _LAST_ANSWERS - 0.25:
                http.kill(Loss(Cause.STOPPED))

    def _reap_orphans(self) -> None:
        """As a container's first process, the supervisor inherits whatever the workers' children leave."""
        if os.getpid() != 1:
            return
        own = {pid for _, tenure in self._tenures() for pid in tenure.child.pids}
        with contextlib.suppress(ChildProcessError):
            while (dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and dead.si_pid not in own:
                os.waitpid(dead.si_pid, 0)

    @contextlib.contextmanager
    def _signals_wake_the_loop(self) -> Iterator[None]:
        def count(number: int, frame: object) -> None:
            self._signals += number != signal.SIGCHLD

        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGCHLD]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup it stays ignored.
            numbers.append(signal.SIGHUP)
        reader, writer = socket.socketpair()
        with reader, writer:
            writer.setblocking(False)
            self._selector.register(reader, selectors.EVENT_READ)
            signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
            before = {number: signal.signal(number, count) for number in numbers}
            try:
                yield
            finally:
                signal.set_wakeup_fd(-1)
                for number, handler in before.items():
                    signal.signal(number, handler)
