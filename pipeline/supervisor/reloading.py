"""Bringing in changed code. New workers load beside the old, and take over only when all of them have."""

import contextlib
from collections.abc import Callable, Sequence
from pathlib import Path

from msgspec import Struct

from pipeline.core.errors import SetupError
from pipeline.core.folder import CONFIG_FILE, find_folder
from pipeline.core.sources import read_sources, source_files
from pipeline.core.states import Cause, Loss
from pipeline.supervisor.crew import Crew
from pipeline.supervisor.post import Tenure

_LOOK_EVERY = 0.4


class Request(Struct, frozen=True):
    stages: tuple[str, ...] = ()
    """With none, all."""


class Reply(Struct, frozen=True):
    is_done: bool
    text: str
    output: str = ""
    """The last of what a worker printed as it failed."""


Replier = Callable[[Reply], None]


class Reloader:
    def __init__(
        self, crew: Crew, dismiss: Callable[[Tenure], None], tell: Replier, log: Callable[[str], None]
    ) -> None:
        self._crew = crew
        self._dismiss = dismiss
        self._tell = tell
        self._log = log
        self._code = Path(crew.plan.folder.code)
        self._settings = self._read_settings()
        self._queue: list[tuple[Request, Replier | None]] = []
        self._is_busy = False
        self._replier: Replier | None = None
        self._names: Sequence[str] = ()
        self._tried = self._seen = crew.sources
        self._look_at = 0.0

    def ask(self, request: Request, replier: Replier | None) -> None:
        self._queue.append((request, replier))

    def turn(self, now: float) -> None:
        crew = self._crew
        crew.outgoing = [post for post in crew.outgoing if post.tenure]
        if crew.incoming and all(post.first_ready for post in crew.incoming):
            crew.adopt(self._tried)
        if crew.incoming and (self._queue or crew.plan.watches) and self._may_look(now):
            self._give_way()
        if self._is_busy and not crew.incoming and self._see_off():
            hint = f"; {CONFIG_FILE} has changed, which takes a restart" * (self._read_settings() != self._settings)
            self._end(Reply(True, f"reloaded {', '.join(self._names)}{hint}"))
        if self._is_busy or not all(post.first_ready for post in crew.workers):
            return
        if self._queue:
            request, self._replier = self._queue.pop(0)
            self._begin(request)
        elif crew.plan.watches and self._may_look(now):
            self._look()

    def fail(self, why: str, output: str) -> None:
        crew = self._crew
        failed, crew.incoming = crew.incoming, []
        crew.outgoing += failed
        for other in failed:
            if other.tenure:
                other.tenure.kill(Loss(Cause.STOPPED))
        self._end(Reply(False, f"the reload failed, and the old code still serves: {why}", output))

    def _begin(self, request: Request) -> None:
        crew, plan = self._crew, self._crew.plan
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
            self._is_busy, crew.incoming = True, crew.new_posts(self._names)
            for post in crew.incoming:
                post.example_must_pass = any(old.example_must_pass for old in crew.workers if old.stage == post.stage)

    def _obstacle(self) -> str | None:
        plan = self._crew.plan
        if plan.launch is not None:
            return "ranks under a launcher take new code when the launcher is started again."
        try:
            stages = find_folder(Path(plan.folder.root)).stages
        except SetupError as error:
            return str(error)
        return (
            None if stages == plan.folder.stages else f"the stages are now {', '.join(stages)}, which takes a restart."
        )

    def _see_off(self) -> bool:
        """Returns whether no old worker can claim any more. They stay until their stages are served by new ones."""
        crew = self._crew
        for post in crew.outgoing:
            if post.tenure and any(new.is_serving for new in crew.workers if new.stage == post.stage):
                self._dismiss(post.tenure)
        return all(post.tenure is None or post.tenure.is_in_last_batch for post in crew.outgoing)

    def _end(self, reply: Reply) -> None:
        replier, self._replier, self._is_busy = self._replier, None, False
        if reply.text:
            self._tell(reply)
        if replier is not None:
            replier(reply)

    def _may_look(self, now: float) -> bool:
        if is_due := now >= self._look_at:
            self._look_at = now + _LOOK_EVERY
        return is_due

    def _give_way(self) -> None:
        """Or code that never finishes loading would keep out the code that mends it."""
        if read_sources(self._code) != self._tried:
            self.fail("the code changed again while it was loading", "")

    def _look(self) -> None:
        """Waits until the files have stopped changing. A stage's own file concerns only it, unless another names it."""
        before, self._seen = self._seen, read_sources(self._code)
        if self._seen != before or self._seen == self._tried:
            return
        changed = {name.removesuffix(".py") for name, _ in self._seen.items() ^ self._crew.sources.items()}
        is_local = changed <= set(self._crew.plan.folder.stages) and not _are_imported(changed, self._code)
        self.ask(Request(tuple(changed) if is_local else ()), None)

    def _read_settings(self) -> bytes:
        with contextlib.suppress(OSError):
            return Path(self._crew.plan.folder.root, CONFIG_FILE).read_bytes()
        return b""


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
