"""Closed-loop load from wrk: each caller sends one input and waits for its answer."""

import json
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from benchmarks.places import BENCHMARKS
from benchmarks.servers import HOST, Server, ServerError

# wrk leaves an answer that is slower than its timeout out of the percentiles, so none may be.
TIMEOUT_MARGIN = 5


@dataclass(frozen=True)
class Load:
    jobs: int
    seconds: float
    p50_ms: float
    p99_ms: float
    max_ms: float

    @property
    def jobs_per_second(self) -> float:
        return self.jobs / self.seconds


def run(server: Server, inputs: Sequence[Any], callers: int, seconds: int) -> Load:
    """Posts the inputs in turn, over and over. Raises ServerError on any socket error or status over 399."""
    if shutil.which("wrk") is None:
        raise SystemExit("wrk is not on PATH; install it with `apt-get install wrk` or `brew install wrk`.")
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as bodies:
        bodies.writelines(server.dialect.body(value) + b"\n" for value in inputs)
        bodies.flush()
        options = f"--threads 1 --connections {callers} --duration {seconds}s --timeout {seconds + TIMEOUT_MARGIN}s"
        url = f"http://{HOST}:{server.port}{server.dialect.path}"
        command = ["wrk", *options.split(), "--script", str(BENCHMARKS / "wrk.lua"), url, "--", bodies.name]
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds + 60)
    if done.returncode != 0:
        raise ServerError(f"wrk failed: {done.stderr.strip()}")
    outcome = json.loads(done.stdout.splitlines()[-1])
    if errors := {kind: count for kind, count in outcome["errors"].items() if count}:
        raise ServerError(f"wrk counted errors at {callers} callers: {errors}")
    if not outcome["answers"]:
        raise ServerError(f"no answer came in {seconds} s at {callers} callers")
    latencies = (outcome[key] / 1000 for key in ("p50", "p99", "max"))
    return Load(outcome["answers"], outcome["microseconds"] / 1e6, *latencies)
