"""A worker, or one rank of it, as the supervisor starts it."""

import os
import traceback

from pipeline.core.errors import PipelineError
from pipeline.core.link import OUT_OF_MEMORY_EXIT, Link, WorkerBrief
from pipeline.core.states import Cause, Loss
from pipeline.index.contract import Queue
from pipeline.stage.worker import WorkerLoop


def main() -> None:
    link = Link()
    try:
        loss = _work(link.brief(WorkerBrief), link)
    except PipelineError as error:
        link.quit(str(error))
    except SystemExit as request:
        if isinstance(request.code, str):
            print(request.code)
        os._exit(request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if loss is not None:
        link.quit(loss.detail, OUT_OF_MEMORY_EXIT if loss.cause is Cause.OUT_OF_MEMORY else 1)


def _work(brief: WorkerBrief, link: Link) -> Loss | None:
    if brief.ranks is not None and brief.ranks.rank:
        from pipeline.stage.ranks.following import Follower

        Follower(brief, link).run()
        return None
    return WorkerLoop(brief, _open_queue(brief, link), link).run()


def _open_queue(brief: WorkerBrief, link: Link) -> Queue:
    """It imports only the one that it uses, as a stage's own environment need have no more."""
    if brief.dialling is None:
        from pipeline.cli.indexes import open_index

        return open_index(brief.config)
    from pipeline.remote.queue import queue_for

    return queue_for(brief, link.pulse)
