"""Sends spans by OTLP from a thread. When the collector falls behind, the SDK drops spans, and nobody waits."""

import importlib
import os
import threading

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanContext, TraceFlags, TraceState

from pipeline.core.traces import JobTrace

SCOPE = "predictor-pipeline"

_LAST_FLUSH = 1.0


class Export:
    def __init__(self) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        exporter = importlib.import_module(
            f"opentelemetry.exporter.otlp.proto.{'grpc' if protocol == 'grpc' else 'http'}.trace_exporter"
        )
        self.processor = BatchSpanProcessor(exporter.OTLPSpanExporter())
        self.resource = Resource.create()
        if str(self.resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            self.resource = self.resource.merge(Resource({SERVICE_NAME: SCOPE}))

    def flush(self) -> None:
        """For a process that is about to end. The SDK's own limit does not hold while a collector is silent."""
        (thread := threading.Thread(target=self.processor.force_flush, daemon=True)).start()
        thread.join(_LAST_FLUSH)


def context_of(trace: JobTrace, span_id: bytes, *, is_remote: bool = False) -> SpanContext:
    ids = int.from_bytes(trace.trace_id), int.from_bytes(span_id)
    state = TraceState.from_header([trace.state]) if trace.state else None
    return SpanContext(*ids, is_remote, TraceFlags(TraceFlags.SAMPLED), state)
