"""Bringing in changed code. New workers load beside the old, and take over only when all of them have."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.code_digest import read_sources, source_files
from pipeline.core.errors import SetupError
from pipeline.core.settings.config_file import written_values
from pipeline.core.settings.keys import KeyPath
from pipeline.core.stage_discovery import CONFIG_FILE, find_folder
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_pool import ProcessPool

_CHECK_EVERY = 0.4


class Request(Struct, frozen=True):
    stages: tuple[str, ...] = ()
    """With none, all."""
    pipeline: str | None = None
    """Of a server's several. With none, those whose code has changed."""


class Reply(Struct, frozen=True):
    is_done: bool
    text: str
    output: str = ""
    """The last of what a worker printed as it failed."""


Replier = Callable[[Reply], None]


class Reloader:
    def __init__(
        self, pool: ProcessPool, stop_child: Callable[[Child], None], report: Replier, log: Callable[[str], None]
    ) -> None:
        self._pool = pool
        self._stop_child = stop_child
        self._report = report
        self._log = log
        self._code = Path(pool.plan.folder.code)
        self._settings = self._read_settings()
        self._queue: list[tuple[Request, Replier | None]] = []
        self._is_busy = False
        self._replier: Replier | None = None
        self._names: Sequence[str] = ()
        self._tried = self._seen = pool.sources
        self._check_at = 0.0

    def request(self, request: Request, replier: Replier | None) -> None:
        self._queue.append((request, replier))

    @property
    def has_new_code(self) -> bool:
        return read_sources(self._code) != self._pool.sources

    def close(self) -> None:
        for replier in filter(None, [self._replier, *(replier for _, replier in self._queue)]):
            replier(Reply(False, "it stopped before the reload was done."))
        self._replier, self._queue = None, []

    def turn(self, now: float) -> None:
        pool = self._pool
        pool.outgoing = [slot for slot in pool.outgoing if slot.child]
        if pool.incoming and all(slot.first_ready for slot in pool.incoming):
            pool.adopt(self._tried)
        has_successor = pool.incoming and (self._queue or pool.plan.watches)
        if has_successor and self._is_check_due(now) and read_sources(self._code) != self._tried:
            # Otherwise code that never finishes loading would keep out the code that mends it.
            self.fail("the code changed again while it was loading", "")
        if self._is_busy and not pool.incoming and self._stop_old_workers():
            hint = f"; {CONFIG_FILE} has changed, which takes a restart" * (self._read_settings() != self._settings)
            self._end(Reply(True, f"reloaded {', '.join(self._names)}{hint}"))
        if self._is_busy or not all(slot.first_ready for slot in pool.workers):
            return
        if self._queue:
            request, self._replier = self._queue.pop(0)
            self._begin(request)
        elif pool.plan.watches and self._is_check_due(now):
            self._check_files()

    def fail(self, why: str, output: str) -> None:
        pool = self._pool
        failed, pool.incoming = pool.incoming, []
        pool.outgoing += failed
        for other in failed:
            if other.child:
                other.child.kill()
        self._end(Reply(False, f"the reload failed, and the old code still serves: {why}", output))

    def _begin(self, request: Request) -> None:
        pool, plan = self._pool, self._pool.plan
        self._tried = read_sources(self._code)
        self._names = [
            name for name, stage in plan.config.stages.items() if stage.workers and name in (request.stages or [name])
        ]
        if not self._names:
            self._end(Reply(True, ""))
        elif obstacle := self._obstacle():
            self._end(Reply(False, f"nothing was reloaded: {obstacle}"))
        else:
            self._log(f"reloading {', '.join(self._names)}")
            _forget_bytecode(self._code)
            self._is_busy, pool.incoming = True, pool.new_slots(self._names)
            for slot in pool.incoming:
                slot.example_must_pass = any(old.example_must_pass for old in pool.workers if old.stage == slot.stage)

    def _obstacle(self) -> str | None:
        plan = self._pool.plan
        if plan.launch is not None:
            return "ranks under a launcher take new code when the launcher is started again."
        try:
            stages = find_folder(Path(plan.folder.root)).stages
        except SetupError as error:
            return str(error)
        if stages != plan.folder.stages:
            return f"the stages are now {', '.join(stages)}, which takes a restart."
        return None

    def _stop_old_workers(self) -> bool:
        """Returns whether no old worker can claim any more. They stay until their stages are served by new ones."""
        pool = self._pool
        for slot in pool.outgoing:
            if slot.child and any(new.is_serving for new in pool.workers if new.stage == slot.stage):
                self._stop_child(slot.child)
        old = [slot.child.status for slot in pool.outgoing if slot.child]
        return all(status.order == Order.STOP and status.call_began_at for status in old)

    def _end(self, reply: Reply) -> None:
        replier, self._replier, self._is_busy = self._replier, None, False
        if reply.text:
            self._report(reply)
        if replier is not None:
            replier(reply)

    def _is_check_due(self, now: float) -> bool:
        if is_due := now >= self._check_at:
            self._check_at = now + _CHECK_EVERY
        return is_due

    def _check_files(self) -> None:
        """Waits until the files have stopped changing. A stage's own file concerns only it, unless another names it."""
        before, self._seen = self._seen, read_sources(self._code)
        if self._seen != before or self._seen == self._tried:
            return
        changed = {name.removesuffix(".py") for name, _ in self._seen.items() ^ self._pool.sources.items()}
        is_local = changed <= set(self._pool.plan.folder.stages) and not _are_imported(changed, self._code)
        self.request(Request(tuple(changed) if is_local else ()), None)

    def _read_settings(self) -> list[tuple[KeyPath, str]] | None:
        """Without the teams, which a reload does bring in."""
        with contextlib.suppress(OSError, SetupError):
            return [(path, text) for path, text in written_values(self._pool.plan.folder) if path[:1] != ("teams",)]
        return None


def _are_imported(names: set[str], code: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(name.encode() in file.read_bytes() for file in source_files(code) for name in names - {file.stem})
    return True


def _forget_bytecode(code: Path) -> None:
    """Python would miss an edit that keeps a file's length, if it came in the same second as the one before."""
    for file in source_files(code):
        for compiled in (file.parent / "__pycache__").glob(f"{file.stem}.*.pyc"):
            with contextlib.suppress(OSError):
                compiled.unlink()
