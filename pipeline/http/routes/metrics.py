"""`GET /metrics`. The figures come from the index, so they cover every process and never fall."""

import asyncio
from collections.abc import Iterable

from prometheus_client.core import Metric
from prometheus_client.exposition import choose_encoder
from prometheus_client.registry import Collector
from starlette.requests import Request
from starlette.responses import Response

from pipeline.http.auth import Caller, caller_of
from pipeline.http.request.headers import negotiate
from pipeline.http.routes.metric_families import families_of
from pipeline.http.service import Service


async def metrics(service: Service, request: Request) -> Response:
    return await response_with(await read_families(service, caller_of(request)), request)


async def read_families(service: Service, caller: Caller) -> list[Metric]:
    return await service.slow_reads.do(lambda jobs: families_of(jobs.snapshot(), service.served, caller.confined_to))


async def response_with(families: Iterable[Metric], request: Request) -> Response:
    accept = request.headers.get("accept", "").encode("latin-1")
    try:  # By itself, `choose_encoder` takes no notice of weights.
        encode, content_type = choose_encoder(negotiate(accept, ("text/plain",), ("application/openmetrics-text",)))
    except (ValueError, TypeError):  # It trips over a version that is no number.
        encode, content_type = choose_encoder("")
    return Response(await asyncio.to_thread(encode, _Merged(families)), headers={"Content-Type": content_type})


class _Merged(Collector):
    """Each family may stand only once, with the samples of all pipelines."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for family in self._families:
            if (first := merged.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        return merged.values()
