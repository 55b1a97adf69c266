"""Bringing in other code. New workers load beside the old, and take over only when all of them have."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import cast

from pipeline.core.child_protocol.shared_status import Order
from pipeline.core.graph import INPUT, Graph
from pipeline.core.stage_discovery import CONFIG_FILE
from pipeline.index.contract import Maintenance
from pipeline.supervisor.children.child import Child
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.maintenance import MaintenanceThread
from pipeline.supervisor.reload.barrier import LONGEST_HOLD, Barrier
from pipeline.supervisor.reload.code_history import StagesCode
from pipeline.supervisor.reload.control_socket import STOPPED_EARLY, Replier, Reply, Request
from pipeline.supervisor.reload.working_copy import WorkingCopy

_CHECK_EVERY = 0.4
_INSTEAD = "use `pipeline stop --finish`, and start again"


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
        self._disk = WorkingCopy(pool.plan.folder, pool.first_on_disk.label)
        self._queue: list[tuple[Request, Replier | None]] = []
        self._request: Request | None = None
        self._replier: Replier | None = None
        self._barrier: Barrier | None = None
        self._names: Sequence[str] = ()
        self._tried = self._seen = pool.first_on_disk
        self._check_at = 0.0

    def request(self, request: Request, replier: Replier | None) -> None:
        if replier and request.if_changed and not self.has_new_code:
            own = [name for name, stage in self._pool.plan.config.stages.items() if stage.workers]
            replier(Reply(True, f"the code of {', '.join(own)} has not changed"))
        else:
            self._queue.append((request, replier))

    @property
    def has_new_code(self) -> bool:
        on_disk = self._disk.read()
        is_loading_other = self._request and self._request.action == "reload" and on_disk != self._tried
        return bool(is_loading_other) or self._pool.history.is_new(on_disk)

    @property
    def is_waiting_for_inputs(self) -> bool:
        return self._barrier is not None

    def close(self) -> None:
        for replier in filter(None, [self._replier, *(replier for _, replier in self._queue)]):
            replier(STOPPED_EARLY)
        self._replier, self._queue = None, []
        self.lift_barrier()

    def lift_barrier(self) -> None:
        if self._barrier is not None:
            self._barrier.lift()
        self._barrier = None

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
        is_rollback = self._request and self._request.action == "rollback"
        self._pool.drop_incoming()
        what = (
            "rollback failed, and nothing has changed"
            if is_rollback
            else "reload failed, and the old code still serves"
        )
        self._end(Reply(False, f"the {what}: {why}", output))

    def _begin(self, request: Request) -> None:
        pool, plan = self._pool, self._pool.plan
        self._tried, is_rollback = self._disk.read(), request.action == "rollback"
        codes = self._codes_for(request)
        self._names = [name for name in codes if plan.config.stages[name].workers]
        if not (self._names or (plan.has_callers and request.together) or (is_rollback and not codes)):
            self._adopt(request, codes)
            self._end(Reply(True, ""))
        elif obstacle := self._obstacle(request):
            self._end(Reply(False, f"nothing was {'rolled back' if is_rollback else 'reloaded'}: {obstacle}"))
        else:
            self._log(f"{'rolling back' if is_rollback else 'reloading'} {', '.join(self._names)}")
            self._request = request
            pool.add_incoming(codes)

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
        if request.action == "reload":
            return self._disk.why_not_loadable()
        if (before := self._pool.history.before) is None:
            return "there is no earlier code to go back to."
        gone = [code.folder for code in before.values() if not os.path.isdir(code.folder)]
        return f"the earlier code's folder, {gone[0]}, is gone." if gone else None

    def _adopt_when_ready(self, request: Request, now: float) -> None:
        pool = self._pool
        if not all(slot.first_ready for slot in pool.incoming):
            # Otherwise code that never finishes loading would keep out the code that mends it.
            has_successor = request.action == "reload" and (self._queue or pool.plan.watches)
            if has_successor and self._is_check_due(now) and self._disk.read() != self._tried:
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
        if self._barrier is not None:
            changed = history.versions.items() - before.items()
            self._barrier.changed = {name: (before[name], new) for name, new in changed}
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
        if (barred := self._barrier.lift() if self._barrier else []) is None:
            return
        done = "rolled back" if request.action == "rollback" else "reloaded"
        lines = [f"{done} {', '.join(self._names)}"] if self._names else []
        if request.action == "reload" and self._disk.has_other_settings:
            lines = [f"{line}; {CONFIG_FILE} has changed, which takes a restart" for line in lines]
        root, state = self._pool.plan.folder.root, self._pool.plan.config.state
        if self._disk.folder.root != root and Path(state).is_relative_to(root):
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
        before, self._seen, history = self._seen, self._disk.read(), self._pool.history
        if self._seen == before and self._seen != self._tried:
            changed = history.versions_of(dict.fromkeys(history.serving, self._seen)).items() - history.versions.items()
            self.request(Request(tuple(name for name, _ in changed)), None)
