"""Who does not use a feature does not pay for it in the HTTP process's memory."""

import subprocess
import sys


def test_the_process_starts_without_the_code_of_what_may_never_be_used():
    script = "import sys, pipeline.processes.http_process; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert "pipeline.http.app" in loaded
    unused = {"httpx", "opentelemetry", "prometheus_client", "psutil", "pipeline.http.dialects.openai.models"}
    assert not loaded & unused
