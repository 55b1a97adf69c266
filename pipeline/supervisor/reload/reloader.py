"""Bringing in other code. New workers load beside the old, and take over only when all of them have."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, cast

from msgspec import Struct

from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.code_versions import Code, read_code
from pipeline.core.errors import SetupError
from pipeline.core.graph import INPUT, Graph
from pipeline.core.settings.config_file import written_values
from pipeline.core.settings.keys import KeyPath
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import CONFIG_FILE, Folder, find_again
from pipeline.index.contract import Maintenance
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.maintenance import MaintenanceThread
from pipeline.supervisor.reload.barrier import LONGEST_HOLD, Barrier
from pipeline.supervisor.reload.code_history import StagesCode

_CHECK_EVERY = 0.4
_INSTEAD = "use `pipeline stop --finish`, and start again"


class Request(Struct, frozen=True):
    stages: tuple[str, ...] = ()
    """With none, all."""
    pipeline: str | None = None
    """Of a server's several. With none, those whose code has changed."""
    action: Literal["reload", "rollback", "stop", "finish"] = "reload"
    together: bool = False


class Reply(Struct, frozen=True):
    is_done: bool
    text: str
    output: str = ""
    """The last of what a worker printed as it failed."""
    stays_open: bool = False
    """The connection ends only with the supervisor's process."""


Replier = Callable[[Reply], None]


class Reloader:
    def __init__(
        self,
        pool: ProcessPool,
        maintenance: MaintenanceThread,
        stop_child: Callable[[Child], None],
        report: Replier,
        log: Callable[[str], None],
    ) -> None:
        self._pool = pool
        self._maintenance = maintenance
        self._stop_child = stop_child
        self._report = report
        self._log = log
        self._folder = pool.plan.folder
        self._settings = _settings_in(self._folder)
        self._queue: list[tuple[Request, Replier | None]] = []
        self._request: Request | None = None
        self._replier: Replier | None = None
        self._barrier: Barrier | None = None
        self._changed: dict[str, tuple[str, str]] | None = None
        """The versions that the request has changed, until the barrier is told of them."""
        self._names: Sequence[str] = ()
        self._tried = self._seen = pool.first_on_disk
        self._check_at = 0.0

    def request(self, request: Request, replier: Replier | None) -> None:
        self._queue.append((request, replier))

    @property
    def has_new_code(self) -> bool:
        on_disk = self._on_disk()
        return any(code != on_disk for code in self._pool.history.serving.values())

    @property
    def is_waiting_for_inputs(self) -> bool:
        return self._barrier is not None

    def close(self) -> None:
        for replier in filter(None, [self._replier, *(replier for _, replier in self._queue)]):
            replier(Reply(False, "it stopped before the reload was done."))
        self._replier, self._queue = None, []
        self.lift_barrier()

    def lift_barrier(self) -> None:
        if self._barrier is not None:
            self._barrier.lift(self._changed or {})
        self._barrier = self._changed = None

    def turn(self, now: float) -> None:
        pool = self._pool
        pool.outgoing = [slot for slot in pool.outgoing if slot.child]
        if self._request and pool.incoming_code:
            self._adopt_when_ready(self._request, now)
        if self._request and not pool.incoming_code and self._stop_old_workers():
            self._conclude(self._request)
        if self._request or not all(slot.first_ready for slot in pool.workers):
            return
        if self._queue:
            request, self._replier = self._queue.pop(0)
            self._begin(request)
        elif pool.plan.watches and self._is_check_due(now):
            self._check_files()

    def fail(self, why: str, output: str) -> None:
        pool, is_rollback = self._pool, self._request and self._request.action == "rollback"
        failed, pool.incoming, pool.incoming_code = pool.incoming, [], {}
        pool.outgoing += failed
        for other in failed:
            if other.child:
                other.child.kill()
        what = (
            "rollback failed, and nothing has changed"
            if is_rollback
            else "reload failed, and the old code still serves"
        )
        self._end(Reply(False, f"the {what}: {why}", output))

    def _begin(self, request: Request) -> None:
        pool, plan = self._pool, self._pool.plan
        self._tried, is_rollback = self._on_disk(), request.action == "rollback"
        codes = self._codes_for(request)
        self._names = [name for name in codes if plan.config.stages[name].workers]
        if not (self._names or (plan.has_callers and request.together) or (is_rollback and not codes)):
            self._adopt(request, codes)
            self._end(Reply(True, ""))
        elif obstacle := self._obstacle(request):
            self._end(Reply(False, f"nothing was {'rolled back' if is_rollback else 'reloaded'}: {obstacle}"))
        else:
            self._log(f"{'rolling back' if is_rollback else 'reloading'} {', '.join(self._names)}")
            self._request, pool.incoming_code, pool.incoming = request, codes, pool.new_slots(self._names)
            for slot in pool.incoming:
                slot.example_must_pass = any(old.example_must_pass for old in pool.workers if old.stage == slot.stage)

    def _codes_for(self, request: Request) -> StagesCode:
        history = self._pool.history
        if request.action == "rollback":
            return {name: code for name, code in (history.before or {}).items() if code != history.serving[name]}
        return {name: self._tried for name in history.serving if name in (request.stages or [name])}

    def _obstacle(self, request: Request) -> str | None:
        plan = self._pool.plan
        if plan.launch is not None:
            return "ranks under a launcher take new code when the launcher is started again."
        if request.together and list(Graph(plan.config.stages).sources.values()).count((INPUT,)) > 1:
            return (
                f"--together holds inputs at the first stage, and here several stages begin side by side; {_INSTEAD}."
            )
        if request.action == "rollback":
            if (before := self._pool.history.before) is None:
                return "there is no earlier code to go back to."
            gone = [code.folder for code in before.values() if not os.path.isdir(code.folder)]
            return f"the earlier code's folder, {gone[0]}, is gone." if gone else None
        try:
            stages = (folder := find_again(plan.folder)).stages
            if self._tried.label or any(path == ("version",) for path, _ in _written_in(folder) or ()):
                load_config(folder, {}, os.environ, ["version"])  # New weights must not get the old label.
        except SetupError as error:
            return str(error)
        if stages != plan.folder.stages:
            return f"the stages are now {', '.join(stages)}, which takes a restart."
        return None

    def _adopt_when_ready(self, request: Request, now: float) -> None:
        pool = self._pool
        if not all(slot.first_ready for slot in pool.incoming):
            # Otherwise code that never finishes loading would keep out the code that mends it.
            has_successor = request.action == "reload" and (self._queue or pool.plan.watches)
            if has_successor and self._is_check_due(now) and self._on_disk() != self._tried:
                self.fail("the code changed again while it was loading", "")
            return
        if request.together:
            self._barrier = barrier = self._barrier or Barrier(self._maintenance, now)
            if not barrier.is_clear(now):
                if now > barrier.give_up_at:
                    self.fail(f"after {LONGEST_HOLD:g} s, inputs were still between the stages; {_INSTEAD}", "")
                return
        self._adopt(request, pool.incoming_code)

    def _adopt(self, request: Request, codes: StagesCode) -> None:
        history, before = self._pool.history, self._pool.history.versions
        history.go_back(self._tried) if request.action == "rollback" else history.go_on(codes)
        self._pool.adopt()
        if request.together:
            self._changed = {name: (before[name], new) for name, new in history.versions.items() - before.items()}
        if self._pool.plan.relay is None and self._pool.plan.launch is None:
            own = {name: history.versions[name] for name in codes}
            self._maintenance.submit(lambda index: cast(Maintenance, index).allow_versions(own))

    def _stop_old_workers(self) -> bool:
        """Returns whether no old worker can claim any more. They stay until their stages are served by new ones."""
        pool = self._pool
        for slot in pool.outgoing:
            if slot.child and any(new.is_serving for new in pool.workers if new.stage == slot.stage):
                self._stop_child(slot.child)
        old = [slot.child.status for slot in pool.outgoing if slot.child]
        return all(status.order == Order.STOP and status.call_began_at for status in old)

    def _conclude(self, request: Request) -> None:
        if self._barrier is not None and self._changed is not None:
            self._barrier.lift(self._changed)
            self._changed = None
        if (barred := self._barrier.barred if self._barrier else []) is None:
            return
        self._barrier = None
        done = "rolled back" if request.action == "rollback" else "reloaded"
        lines = [f"{done} {', '.join(self._names)}"] if self._names else []
        if request.action == "reload" and _settings_in(self._folder) != self._settings:
            lines = [f"{line}; {CONFIG_FILE} has changed, which takes a restart" for line in lines]
        root, state = self._pool.plan.folder.root, self._pool.plan.config.state
        if self._folder.root != root and Path(state).is_relative_to(root):
            lines.append(f"the jobs are still stored in {state}, so keep that folder; set `state` before a restart")
        if barred:
            lines.append(f"other workers of {', '.join(barred)} get no work until you {request.action} them too")
        self._end(Reply(True, "\n".join(lines)))

    def _end(self, reply: Reply) -> None:
        replier, self._replier, self._request = self._replier, None, None
        self.lift_barrier()
        if reply.text:
            self._report(reply)
        if replier is not None:
            replier(reply)

    def _is_check_due(self, now: float) -> bool:
        if is_due := now >= self._check_at:
            self._check_at = now + _CHECK_EVERY
        return is_due

    def _check_files(self) -> None:
        """Waits until the files have stopped changing, and reloads the stages that get another version."""
        before, self._seen, history = self._seen, self._on_disk(), self._pool.history
        if self._seen == before and self._seen != self._tried:
            changed = history.versions_of(dict.fromkeys(history.serving, self._seen)).items() - history.versions.items()
            self.request(Request(tuple(name for name, _ in changed)), None)

    def _on_disk(self) -> Code:
        """It follows a link that has been moved. A config.yaml that is being edited keeps out no code."""
        label: str | None = self._tried.label
        with contextlib.suppress(SetupError):
            self._folder = find_again(self._pool.plan.folder)
            label = load_config(self._folder, {}, os.environ, ["version"]).version
        return read_code(Path(self._folder.code), label)


def _settings_in(folder: Folder) -> list[tuple[KeyPath, str]] | None:
    """Without those that a reload does bring in."""
    written = _written_in(folder)
    return written and [(path, text) for path, text in written if path[:1] not in (("teams",), ("version",))]


def _written_in(folder: Folder) -> list[tuple[KeyPath, str]] | None:
    with contextlib.suppress(OSError, SetupError):
        return list(written_values(folder))
    return None
