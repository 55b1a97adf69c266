"""A worker's part: a span around each batch that holds a traced job, under which the predictor's own spans hang."""

from contextlib import AbstractContextManager

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, ParentBased, Sampler

from pipeline.core.records import Batch
from pipeline.core.traces import decode_trace
from pipeline.tracing.export import SCOPE, Export, context_of


class CallSpans:
    """Make it after the predictor has loaded, so that a provider which that has set up stays in place."""

    def __init__(self, export: Export, pipeline: str, stage: str) -> None:
        def provider(sampler: Sampler) -> TracerProvider:
            made = TracerProvider(sampler, export.resource, shutdown_on_exit=False)
            made.add_span_processor(export.processor)
            return made

        self.flush = export.flush
        self._stage = stage
        self._shared = {"pipeline.stage": stage} | ({"pipeline.name": pipeline} if pipeline else {})
        self._tracer = provider(ALWAYS_ON).get_tracer(SCOPE)  # The server has made the choice.
        if isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
            trace.set_tracer_provider(provider(ParentBased(ALWAYS_OFF)))

    def around(self, batch: Batch) -> AbstractContextManager[object]:
        """A span has one parent. So with several traced jobs it is a trace of its own, which links to theirs."""
        jobs = map(decode_trace, (batch.traces or {}).values())
        runs = [context_of(job, job.run_span_id(batch.number), is_remote=True) for job in jobs]
        context = trace.set_span_in_context(trace.NonRecordingSpan(runs[0]), Context()) if len(runs) == 1 else Context()
        return self._tracer.start_as_current_span(
            f"call {self._stage}",
            context,
            attributes={**self._shared, "pipeline.batch_size": len(batch.records)},
            links=list(map(trace.Link, runs)),
            record_exception=False,
            set_status_on_exception=False,
        )
