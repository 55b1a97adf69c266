"""One server for many: fair shares, unloaded pipelines, workers that follow the load, and traces."""

import contextlib
import dataclasses
import os
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import yaml

from benchmarks import footprint, options, report, servers, trials
from benchmarks.features import Row, serving
from benchmarks.servers import HOST, OURS, Server
from benchmarks.workloads import ACCELERATOR, NO_OP, scratch_copy

BULK = 20_000
CALL = 0.05
UNLOADED = 20
SLEEPING = {"SLEEP_SECONDS": str(CALL), "PIPELINE_STAGES_DEFAULT_BATCH_SIZE": "4"}


@contextlib.contextmanager
def _listing(sources: Mapping[str, Path], unloaded: Sequence[str] = ()) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=os.environ.get("TMPDIR", "/var/tmp")) as parent:
        top = Path(parent, "company")
        for name, source in sources.items():
            shutil.copytree(source, top / name)
            if name in unloaded:
                (top / name / "config.yaml").write_text("stages: {default: {unload_after: 1s}}")
        (top / "config.yaml").write_text(yaml.safe_dump({"pipelines": {name: name for name in sources}}))
        with servers.ours(top) as server:
            expected = {name: "unloaded" if name in unloaded else "ready" for name in sources}
            while {own["name"]: own["state"] for own in server.get("/pipelines")["pipelines"]} != expected:
                time.sleep(0.5)
            yield server


def _http(server: Server, key: str = "") -> httpx.Client:
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.Client(base_url=f"http://{HOST}:{server.port}", headers=headers, timeout=120, trust_env=False)


def _submit(http: httpx.Client, count: int) -> list[str]:
    jobs = [{"inputs": [1] * min(1000, count - start)} for start in range(0, count, 1000)]
    return [http.post("/jobs", json=job).raise_for_status().json()["id"] for job in jobs]


def _done(http: httpx.Client) -> int:
    return sum(job["progress"]["done"] for job in http.get("/jobs", params={"limit": 1000}).json()["jobs"])


def _rates(clients: Sequence[httpx.Client], seconds: float) -> list[float]:
    began, before = time.monotonic(), list(map(_done, clients))
    time.sleep(seconds)
    ended, after = time.monotonic(), list(map(_done, clients))
    return [(last - first) / (ended - began) for first, last in zip(before, after, strict=True)]


def _cancel(http: httpx.Client, ids: Sequence[str]) -> None:
    for id in ids:
        http.delete(f"/jobs/{id}").raise_for_status()


def teams(repeats: int) -> list[Row]:
    alone, together, chance = [], [], random.Random(1)
    with scratch_copy(ACCELERATOR) as folder:
        (folder / "config.yaml").write_text("teams: {red: {keys: [red], share: 2}, blue: {keys: [blue]}}")
        with servers.ours(folder) as server, _http(server, "red") as red, _http(server, "blue") as blue:
            for _ in range(repeats):
                ids = _submit(red, 2 * BULK)
                time.sleep(1)
                alone += _rates([red], 3)
                others = _submit(blue, BULK)
                time.sleep(1)
                together.append(_rates([red, blue], 3))
                _cancel(red, ids), _cancel(blue, others)
            waits = []
            for _ in range(10):
                ids = _submit(red, BULK)
                for _ in range(10):
                    time.sleep(0.1 * chance.random())
                    stages = blue.post("/predict", json={"inputs": [1]}).json()["stages"]
                    waits.append((stages, max(stage["ran"] for stage in stages)))
                _cancel(red, ids)
    batch = statistics.median(ran for _, ran in waits)
    batches = sorted(max(stage["waited"] for stage in stages) / batch for stages, _ in waits)
    return [
        [
            f"A lone job beside {BULK:,} inputs of another team: its longest wait at a stage, median",
            "batches",
            statistics.median(batches),
        ],
        ["The same, the worst of 100", "batches", batches[-1], "2 or less"],
        ["Two busy teams with shares of 2 and 1", "ratio", report.spread([a / b for a, b in together]), "1.8 to 2.2"],
        [
            "Their total, against one team's",
            "%",
            100 * statistics.median(map(sum, together)) / statistics.median(alone),
            "95 or more",
        ],
    ]


def unloaded(repeats: int) -> list[Row]:
    idle = {f"idle-{number}": NO_OP.source for number in range(UNLOADED)}
    with _listing(idle, list(idle)) as server:
        time.sleep(10)
        rows: list[Row] = [
            [
                f"{UNLOADED} unloaded pipelines of three stages: the whole server's CPU",
                "% of a core",
                footprint.idle_cpu_percent(server, 60),
                "under 1",
            ],
            ["The same, its memory", "MB", server.tree.memory_mb(), "under 150"],
        ]
    for workload in (ACCELERATOR, NO_OP):
        with (
            _listing(idle | {"busy": workload.source}, list(idle)) as server,
            scratch_copy(workload) as folder,
            servers.ours(folder) as alone,
        ):
            beside = dataclasses.replace(server, dialect=dataclasses.replace(OURS, path="/pipelines/busy/predict"))
            rows.append(
                [
                    f"`{workload.name}` beside them, against itself alone",
                    "%",
                    *trials.shares_of_first([alone, beside], workload, repeats),
                    "95 or more",
                ]
            )
    return rows


def _until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(0.05)


def scaling(repeats: int) -> list[Row]:
    with serving("sleeping", SLEEPING | {"PIPELINE_STAGES_DEFAULT_WORKERS": "8"}) as server, _http(server) as http:
        _submit(http, BULK)
        time.sleep(4)
        [fixed] = _rates([http], 4)
    reached = []
    for _ in range(repeats):
        with (
            serving("sleeping", SLEEPING | {"PIPELINE_STAGES_DEFAULT_MAX_WORKERS": "8"}) as server,
            _http(server) as http,
        ):
            began = time.monotonic()
            _submit(http, BULK)
            _until(lambda: _rates([http], 0.5)[0] >= 0.8 * fixed or time.monotonic() > began + 60)  # noqa: B023
            reached.append(time.monotonic() - began)
    added = []
    with serving("sleeping", {"PIPELINE_STAGES_DEFAULT_UNLOAD_AFTER": "0.5s"}) as server, _http(server) as http:
        for _ in range(3 * repeats):
            _until(lambda: not server.get("/stages")["stages"][0]["workers"])
            time.sleep(1)
            began = time.monotonic()
            [stage] = http.post("/predict", json={"inputs": [1]}).json()["stages"]
            added.append(time.monotonic() - began - stage["load_seconds"] - stage["ran"])
    return [
        ["`max_workers: 8`: from a burst to 80% of eight fixed workers", "s", report.spread(reached), "under 10"],
        ["What waking an unloaded stage adds to its own load time", "s", report.spread(added), "under 0.5"],
    ]


class _Collector(BaseHTTPRequestHandler):
    received = 0

    def do_POST(self) -> None:
        _Collector.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response_only(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


def traces(repeats: int) -> list[Row]:
    rows: list[Row] = []
    with ThreadingHTTPServer((HOST, 0), _Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        sampled = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{collector.server_port}",
            "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
            "OTEL_TRACES_SAMPLER_ARG": "0.01",
        }
        for workload in (ACCELERATOR, NO_OP):
            with contextlib.ExitStack() as stack:
                both = [
                    stack.enter_context(servers.ours(stack.enter_context(scratch_copy(workload)), own))
                    for own in ({}, sampled)
                ]
                rows.append(
                    [
                        f"`{workload.name}` with 1% of jobs traced, against none",
                        "%",
                        *trials.shares_of_first(both, workload, repeats),
                        "97 or more",
                    ]
                )
        collector.shutdown()
    if not _Collector.received:
        raise servers.ServerError("no span reached the collector")
    return rows


PARTS = {part.__name__: part for part in (teams, unloaded, scaling, traces)}


def main(arguments: Sequence[str] | None = None) -> int:
    return options.run_parts("company", __doc__, PARTS, arguments)


if __name__ == "__main__":
    sys.exit(main())
