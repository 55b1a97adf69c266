"""The server's part: it decides which jobs are traced, and makes their spans afterwards, from what the index kept."""

import os
import random
import time
from collections.abc import Iterable, Mapping

import msgspec
from opentelemetry.context import Context
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import SpanKind, Status, StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pipeline.core.config import Config
from pipeline.core.teams import team_name
from pipeline.core.traces import JobEnd, JobTrace, StageRun, Traced
from pipeline.tracing.export import SCOPE, Export, context_of

_HEADERS = ("traceparent", "tracestate")


class JobSpans:
    def __init__(self, export: Export) -> None:
        self.flush = export.flush
        self._export = export
        self._sampler = TracerProvider(resource=export.resource, shutdown_on_exit=False).sampler
        self._no_parent = Context()
        self._scope = InstrumentationScope(SCOPE)

    def begin(self, headers: Mapping[bytes, bytes]) -> bytes:
        """A new job's `JobTrace`, or nothing if it is not sampled. A malformed `traceparent` counts as none."""
        context, trace_id, parent_id, state = self._no_parent, random.getrandbits(128) or 1, b"", ""
        if b"traceparent" in headers:
            given = {name: headers.get(name.encode(), b"").decode("latin-1") for name in _HEADERS}
            context = TraceContextTextMapPropagator().extract(given, context)
            if (parent := get_current_span(context).get_span_context()).is_valid:
                trace_id, parent_id, state = parent.trace_id, parent.span_id.to_bytes(8), parent.trace_state.to_header()
        if self._sampler.should_sample(context, trace_id, "job").decision is not Decision.RECORD_AND_SAMPLE:
            return b""
        return msgspec.msgpack.encode(JobTrace(trace_id.to_bytes(16), os.urandom(8), parent_id, state, time.time()))

    def send(self, done: Iterable[Traced], config: Config) -> None:
        shared = {"pipeline.name": config.listed_as} if config.listed_as else {}
        for own in done:
            if isinstance(own, StageRun):
                self._send_run(own, shared)
            else:
                team = team_name(config.teams, own.team)
                self._send_job(own, shared | ({"pipeline.team": team} if team else {}))

    def _send_job(self, job: JobEnd, shared: Mapping[str, str]) -> None:
        trace, error = job.trace, job.status * (job.status in ("failed", "timed_out"))
        attributes = {**shared, "pipeline.job.id": job.id, "pipeline.job.status": job.status}
        self._send("job", trace, trace.span_id, trace.parent_id, (trace.started_at, job.ended_at), attributes, error)

    def _send_run(self, run: StageRun, shared: Mapping[str, str]) -> None:
        trace = run.trace
        both: dict[str, str | int] = {**shared, "pipeline.stage": run.stage, "pipeline.records": run.records}
        self._send(f"wait {run.stage}", trace, os.urandom(8), trace.span_id, (run.came_at, run.began_at), both)
        attributes: dict[str, str | int] = {
            **both,
            "pipeline.batch_size": run.batch_size,
            "pipeline.worker": run.worker,
        }
        times = run.began_at, run.ended_at
        self._send(f"run {run.stage}", trace, trace.run_span_id(run.claim), trace.span_id, times, attributes, run.error)

    def _send(
        self,
        name: str,
        trace: JobTrace,
        id: bytes,
        parent: bytes,
        times: tuple[float, float],
        attributes: Mapping[str, str | int],
        error: str = "",
    ) -> None:
        """An error is given by its code, since its message may quote an input."""
        is_job = id == trace.span_id
        span = ReadableSpan(
            name,
            context_of(trace, id),
            context_of(trace, parent, is_remote=is_job) if parent else None,
            self._export.resource,
            {**attributes, "error.type": error} if error else attributes,
            kind=SpanKind.SERVER if is_job else SpanKind.INTERNAL,
            status=Status(StatusCode.ERROR if error else StatusCode.UNSET),
            start_time=round(1e9 * times[0]),
            end_time=round(1e9 * max(times)),
            instrumentation_scope=self._scope,
        )
        self._export.processor.on_end(span)
