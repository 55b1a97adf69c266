"""For `pipeline stop --finish`: tells the supervisor when the jobs that were accepted have ended."""

import asyncio
import contextlib
import time

from pipeline.core.child_protocol.events import Finished
from pipeline.core.errors import PipelineError
from pipeline.http.delivery import report_sender
from pipeline.http.service import Service

_EVERY = 0.1


async def report_when_finished(service: Service) -> None:
    """Other servers on the same index go on accepting jobs, and this one does not wait for those."""
    while not service.submit_batcher.is_idle:
        await asyncio.sleep(_EVERY)
    refused_since = time.time()
    while True:
        with contextlib.suppress(PipelineError):
            if not await service.slow_reads.do(lambda jobs: jobs.has_work_from_before(refused_since)):
                while service.has_reports and await report_sender.send_some(service):
                    pass
                service.link.send(Finished(service.config.listed_as))
                return
        await asyncio.sleep(_EVERY)
