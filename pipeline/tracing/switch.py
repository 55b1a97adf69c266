"""Whether this process exports traces, by OpenTelemetry's own variables."""

import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.tracing.export import Export

_ENDPOINTS = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def is_on() -> bool:
    exporters = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    if os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return False
    return "otlp" in exporters if exporters else any(os.environ.get(name, "").strip() for name in _ENDPOINTS)


def start_export(without_it: str) -> "Export | None":
    """Kubernetes may set the variables for every program, so a missing library or a bad value stops nothing."""
    if not is_on():
        return None
    try:
        from pipeline.tracing.export import Export

        return Export()
    except ImportError as error:
        cause = f"{sys.executable} cannot import {error.name}. Install the extra `otel`, or for gRPC its exporter too"
    except Exception as error:
        cause = f"the exporter refuses them: {error!r}"
    print(f"{without_it}, though OTEL_* variables ask for it, since {cause}", file=sys.stderr)
    return None
