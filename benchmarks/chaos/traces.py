"""Collects the jobs' spans, and compares them with what their callers read. A crash may lose a span."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from benchmarks.chaos.entries import Entry
from benchmarks.chaos.listener import Listener

_FACTS = ("pipeline.job.id", "pipeline.team", "pipeline.job.status")


def traceparent(entry: Entry) -> str:
    """The header, if its job is to be traced. The id of the trace is one above the entry's number."""
    return f"traceparent: 00-{entry.number + 1:032x}-{1:016x}-01\r\n" if entry.is_traced else ""


class Collector(Listener):
    def __init__(self, mixes: Counter[str]) -> None:
        super().__init__(self._take)
        self._mixes = mixes
        self._endings: defaultdict[int, dict[bytes, tuple[str, ...]]] = defaultdict(dict)
        """For each entry, the facts in its `job` spans, by their ids."""

    @property
    def variables(self) -> dict[str, str]:
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.url, "OTEL_TRACES_SAMPLER": "parentbased_always_off"}

    def judge(self, entry: Entry) -> Counter[str]:
        endings = Counter((entry.id, entry.team, job["status"]) for job in entry.endings if entry.is_traced)
        return +Counter({"wrong trace": (Counter(self._endings.get(entry.number, {}).values()) - endings).total()})

    def _take(self, path: str, headers: Mapping[str, str], body: bytes) -> str:
        groups = ExportTraceServiceRequest.FromString(body).resource_spans
        for span in (span for group in groups for scope in group.scope_spans for span in scope.spans):
            self._mixes[f"span of a {span.name.split()[0]}"] += 1
            if span.name == "job":
                given = {one.key: one.value.string_value for one in span.attributes}
                self._endings[int.from_bytes(span.trace_id) - 1][span.span_id] = tuple(map(given.__getitem__, _FACTS))
        return "200 OK"
