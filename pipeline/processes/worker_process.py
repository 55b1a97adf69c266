"""A worker, or one rank of it, as the supervisor starts it."""

import os
import traceback

from pipeline.core.child_protocol.link import OUT_OF_MEMORY_EXIT, Link
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.errors import PipelineError
from pipeline.core.states import Cause, Loss
from pipeline.index import process_locks
from pipeline.remote.companion_queue import CompanionQueue
from pipeline.remote.queue import queue_for
from pipeline.stage.breakpoints import BREAKPOINT_ADVICE, is_pdb_quitting, refuse_breakpoints
from pipeline.stage.kept_code import KeptCode
from pipeline.stage.worker import WorkerLoop

_REUSED_BYTES = 8_000_000


def main() -> None:
    link = Link()
    refuse_breakpoints()
    # glibc keeps for reuse up to twice the largest block that was ever freed. Without this one, which is never touched,
    # it gives each batch's arrays back to the kernel, and the next batch pays a page fault for every 4 kB of them.
    bytes(_REUSED_BYTES)
    try:
        loss = _work(link.spec(WorkerSpec), link)
    except PipelineError as error:
        link.quit(f"stopped with an error: {error}", error=str(error))
    except SystemExit as request:
        if is_pdb_quitting(request):
            link.quit(f"was ended by pdb. {BREAKPOINT_ADVICE}")
        if isinstance(request.code, str):
            print(request.code)
        os._exit(request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if loss is not None:
        link.quit(loss.detail, OUT_OF_MEMORY_EXIT if loss.cause is Cause.OUT_OF_MEMORY else 1)


def _work(spec: WorkerSpec, link: Link) -> Loss | None:
    KeptCode(spec.code, spec.files).install()
    if spec.ranks is not None and spec.ranks.rank:
        from pipeline.stage.ranks.follower import Follower

        Follower(spec, link).run()
        return None
    if spec.companion is None:
        remote = queue_for(spec, link.shared_status)
        return WorkerLoop(spec, remote, lambda: remote, link).run()
    from pipeline.processes.open_index import open_index  # A remote worker's environment need not have its driver.

    os.set_inheritable(spec.companion, False)
    process_locks.use_name(spec.name)
    index = open_index(spec.config)

    def start_companion() -> CompanionQueue:
        index.disconnect()  # A pooler may have only as many connections as there are workers.
        return CompanionQueue(spec, link)

    return WorkerLoop(spec, index, start_companion, link).run()
