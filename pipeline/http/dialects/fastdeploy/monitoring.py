"""Answers fastDeploy's `/health` and `/prometheus_metrics`."""

import asyncio
import contextlib
import time
from collections.abc import Mapping

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from pipeline.core.counters import Snapshot
from pipeline.http.dialects.fastdeploy import unfinished_jobs
from pipeline.http.dialects.fastdeploy.extra_metrics import ExtraMetrics
from pipeline.http.dialects.fastdeploy.query_numbers import seconds_and_percentage_in, seconds_in
from pipeline.http.dialects.fastdeploy.recent_totals import RecentTotals, Totals
from pipeline.http.request import parameters
from pipeline.http.routes.status import lacking_stages, storage_failure
from pipeline.http.service import Service
from pipeline.index.contract import Unavailable

PENDING = "fail_if_requests_older_than_x_seconds_pending"
UP_TIME = "fail_if_up_time_more_than_x_seconds"
FAILED = "fail_if_percentage_of_requests_failed_in_last_x_seconds_is_more_than_y"
TIMED_OUT = "fail_if_requests_timedout_in_last_x_seconds_is_more_than_y"

_READ_EVERY, _READ_UNUSED_EVERY = 1.0, 15.0
_USUAL_WINDOW = "30"
_SCRAPE_TIMEOUT = "X-Prometheus-Scrape-Timeout-Seconds"


class Monitoring:
    def __init__(self, service: Service, recent: RecentTotals) -> None:
        self._service = service
        self._recent = recent
        self._extras = ExtraMetrics(service.code, service.metrics_command)
        self._started_at = time.monotonic()
        self._has_loaded = False
        # Here and now, so that no job of this process ends before it.
        service.reads.call(lambda jobs: jobs.snapshot(), lambda read: isinstance(read, Snapshot) and self._record(read))
        service.start(self._keep_reading())

    async def health(self, request: Request) -> Response:
        query = parameters.query(request.scope["query_string"], (PENDING, UP_TIME, FAILED, TIMED_OUT))
        try:
            reason = await self._failure({name: text for name, text in query.items() if text})
        except Unavailable:
            reason = "The index cannot be reached"
        return JSONResponse({"reason": reason}, 503) if reason else JSONResponse({"status": "ok"})

    async def metrics(self, request: Request) -> Response:
        given = parameters.query(request.scope["query_string"], ["last_x_seconds"]).get("last_x_seconds")
        seconds = seconds_in("last_x_seconds", given or _USUAL_WINDOW)
        self._recent.in_use.set()
        snapshot = await self._snapshot()
        totals = self._recent.last(seconds)
        unfinished = await self._service.slow_reads.do(
            lambda jobs: unfinished_jobs.count_younger(jobs, snapshot, seconds)
        )
        gauges = _gauges(totals, unfinished)
        text = "".join(
            f"# HELP {name} {meaning}, over the last {seconds:g} s.\n# TYPE {name} gauge\n{name} {value}\n"
            for name, (value, meaning) in gauges.items()
        )
        allowed = seconds_in(_SCRAPE_TIMEOUT, request.headers.get(_SCRAPE_TIMEOUT, "10"))
        return Response(
            text + await self._extras.text(list(gauges), allowed / 2), media_type="text/plain; version=0.0.4"
        )

    async def _failure(self, query: Mapping[str, str]) -> str | None:
        ages = {name: seconds_in(name, query[name]) for name in (PENDING, UP_TIME) if name in query}
        shares = {name: seconds_and_percentage_in(name, query[name]) for name in (FAILED, TIMED_OUT) if name in query}
        if self._service.is_draining:
            return "The server is draining"
        if trouble := await storage_failure(self._service):
            return trouble
        # fastDeploy listens only once every predictor has loaded, and stays healthy when one dies after that.
        if not self._has_loaded:
            await self._snapshot()
        if not self._has_loaded:
            return "The predictors are loading"
        if (up := time.monotonic() - self._started_at) > ages.get(UP_TIME, up):
            return f"Up time more than {ages[UP_TIME]:g} seconds"
        if not shares and PENDING not in ages:
            return None
        self._recent.in_use.set()
        snapshot = await self._snapshot()
        for name, (seconds, most) in shares.items():
            totals = self._recent.last(seconds)
            count, what = (totals.failed, "failed") if name == FAILED else (totals.timed_out, "timed out")
            if count and 100 * count >= most * totals.ended:  # Its names say "more than", but that is what it does.
                return f"More than {most:g}% requests {what} in last {seconds:g} seconds"
        # Jobs outlive a restart, and a probe that counted their earlier wait would restart the server for ever.
        if up > (age := ages.get(PENDING, up)):
            is_late = await self._service.slow_reads.do(lambda jobs: unfinished_jobs.is_any_older(jobs, snapshot, age))
            return f"Requests older than {age:g} seconds are pending" if is_late else None
        return None

    async def _snapshot(self) -> Snapshot:
        return self._record(await self._service.slow_reads.do(lambda jobs: jobs.snapshot()))

    def _record(self, snapshot: Snapshot) -> Snapshot:
        self._recent.record(snapshot.counters)
        self._has_loaded |= not lacking_stages(
            self._service, [one for stage in snapshot.stages for one in stage.workers]
        )
        return snapshot

    async def _keep_reading(self) -> None:
        try:
            while True:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._recent.in_use.wait(), _READ_UNUSED_EVERY - _READ_EVERY)
                await self._service.pause(_READ_EVERY)
                with contextlib.suppress(Exception):  # The supervisor reports an index that cannot be read.
                    await self._snapshot()
        finally:
            await self._extras.close()


def _gauges(totals: Totals, unfinished: int) -> dict[str, tuple[float, str]]:
    received, processed = "requests_received_in_last_x_seconds", "requests_processed_in_last_x_seconds"
    average = "total_time_per_req_for_reqs_in_last_x_seconds"
    return {
        received: (totals.ended + unfinished, "Jobs that ended, and new ones that have not"),
        processed: (totals.ended, "Jobs that ended"),
        "number_of_requests_timedout_in_last_x_seconds": (totals.timed_out, "Jobs that ran out of time"),
        f"{received}_that_failed": (totals.failed, "Jobs that failed"),
        f"{processed}_that_failed": (totals.failed, "Jobs that failed"),
        f"{received}_that_are_pending": (unfinished, "New jobs that have not ended"),
        f"{received}_that_are_successful": (totals.succeeded, "Jobs that succeeded"),
        f"{processed}_that_are_successful": (totals.succeeded, "Jobs that succeeded"),
        f"avg_{average}": (totals.mean_seconds, "Mean seconds from a job's submission to its end"),
        f"avg_actual_{average}": (totals.mean_seconds_in_calls, "Mean seconds of a call, summed over the stages"),
    }
