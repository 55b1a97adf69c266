"""Takes what jobs have done out of the index: spans to export, and lines for the job log."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence

import msgspec

from pipeline.core.child_protocol.events import JobLines
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError
from pipeline.core.job_records import LoggedJobs
from pipeline.core.stage_timings import visits
from pipeline.core.teams import team_name
from pipeline.core.traces import Traced
from pipeline.http.service import Service

_EVERY = 0.5
_AT_ONCE = 256
_BETWEEN_STEPS = 0.02


async def keep_sending(service: Service) -> None:
    while True:
        await (asyncio.sleep(_BETWEEN_STEPS) if await send_some(service) else service.pause(_EVERY))


async def send_some(service: Service) -> bool:
    """Returns whether more may be left."""
    with contextlib.suppress(PipelineError):  # The supervisor reports an index that cannot be written.
        if done := await service.slow_reads.do(lambda jobs: jobs.take_reports(_AT_ONCE)):
            await asyncio.to_thread(_send, service, done)
        return len(done) == _AT_ONCE
    return False


def _send(service: Service, done: Sequence[Traced | LoggedJobs]) -> None:
    config = service.served.config
    if service.spans is not None:
        service.spans.send([own for own in done if not isinstance(own, LoggedJobs)], config)
    if lines := [line for own in done if isinstance(own, LoggedJobs) for line in _lines(own, config)]:
        service.link.send(JobLines(config.listed_as, b"\n".join(lines).decode()))


def _lines(logged: LoggedJobs, config: Config) -> Iterator[bytes]:
    for job in logged.jobs:
        yield msgspec.json.encode(
            {
                "id": job.id,
                "status": job.status,
                "seconds": round(job.seconds, 6),
                "team": team_name(config.teams, job.team),
                "metadata": job.metadata and msgspec.Raw(job.metadata),
                "stages": visits(job.timings, logged.stages),
            }
        )
