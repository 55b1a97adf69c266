"""OpenTelemetry. Only `switch.py` can be imported without the extra `otel`."""
