"""`map` as `pipeline run` needs it: each outcome has its version, and jobs outlast the run, which may be resumed."""

import math
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeAlias

from pipeline.client.calls import LONGEST_WAIT
from pipeline.client.errors import Refused
from pipeline.client.io_steps import Backend, Plan
from pipeline.client.map import Group, Mapper
from pipeline.client.map_window import MOST_AHEAD
from pipeline.client.request_encoding import EncodedInput, MapOptions
from pipeline.client.results import Answer, JobState
from pipeline.client.synchronous import BaseClient
from pipeline.core.stage_timings import joined_versions

Outcome: TypeAlias = tuple[Any, str]
"""An output or an InputError, and the version that made it."""
OnSent: TypeAlias = Callable[[str, list[int]], None]
"""It is given a job's id, and the index of each of its inputs."""


def map_rows(
    client: BaseClient, inputs: Iterator[Any], options: MapOptions, on_sent: OnSent
) -> Generator[Outcome, None, None]:
    return client._map(_RowMapper(client._backend, options, on_sent), inputs)


def successes_of(client: BaseClient, id: str) -> dict[int, Outcome]:
    """Waits for a job that an earlier run sent, and gives them by their index. If it is gone, there are none."""
    try:
        while not (job := client._run(client._backend.get(id, LONGEST_WAIT, math.inf)).job).has_ended:
            pass
    except Refused as refusal:
        if refusal.status != 404:
            raise
        return {}
    failed = {error.index for error in job.errors}
    outcomes = enumerate(zip(job.outputs or (), _versions(job), strict=True))
    return {index: outcome for index, outcome in outcomes if index not in failed}


class _RowMapper(Mapper):
    def __init__(self, backend: Backend, options: MapOptions, on_sent: OnSent) -> None:
        super().__init__(backend, (), MOST_AHEAD, False, options)
        self._on_sent = on_sent

    def close(self) -> Plan[None]:
        if self._sent or not self.is_finished:
            self._sent.clear()
            self._to_delete.clear()
        return super().close()

    def _submit(self, group: Group, *, queues: bool) -> Plan[None]:
        yield from super()._submit(group, queues=queues)
        items = enumerate(group.items, group.start)
        self._on_sent(group.id, [index for index, item in items if isinstance(item, EncodedInput)])

    def _outputs(self, group: Group, answer: Answer | None) -> list[Any]:
        versions = iter(_versions(answer.job) if answer else ())
        pairs = zip(super()._outputs(group, answer), group.items, strict=True)
        return [(output, next(versions) if isinstance(item, EncodedInput) else "") for output, item in pairs]


def _versions(job: JobState) -> list[str]:
    return job.versions or [joined_versions(visit.versions for visit in job.stages)] * job.progress.total
