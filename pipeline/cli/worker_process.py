"""A worker, as the supervisor starts it."""

import os
import traceback
from typing import NoReturn

from pipeline.cli.indexes import open_index
from pipeline.core.errors import PipelineError
from pipeline.core.link import OUT_OF_MEMORY_EXIT, Link, Quitting, WorkerBrief
from pipeline.core.states import Cause
from pipeline.stage.worker import WorkerLoop


def main() -> None:
    link = Link()
    brief = link.brief(WorkerBrief)
    # A failure leaves by `os._exit`, because Python would first wait for every thread that the predictor started.
    try:
        loss = WorkerLoop(brief, open_index(brief.config), link).run()
    except PipelineError as error:
        _quit(link, str(error), 1)
    except SystemExit as request:
        if isinstance(request.code, str):
            print(request.code)
        os._exit(request.code & 0xFF if isinstance(request.code, int) else int(request.code is not None))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    if loss is not None:
        _quit(link, loss.detail, OUT_OF_MEMORY_EXIT if loss.cause is Cause.OUT_OF_MEMORY else 1)


def _quit(link: Link, reason: str, status: int) -> NoReturn:
    link.send(Quitting(reason))
    os._exit(status)


if __name__ == "__main__":
    main()
