"""What streams, uploads and parts cost: a chunk's delay, chunks a second, an upload's memory, and a part's time."""

import asyncio
import base64
import contextlib
import itertools
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

from benchmarks import options, report, servers
from benchmarks.client import Client, drive, verify
from benchmarks.places import BENCHMARKS
from benchmarks.report import table
from benchmarks.servers import HOST, Server, ServerError

PATIENCE = 300
UPLOAD = 999_999_999
PIECE = 333_333

Row = list[object]


@contextlib.contextmanager
def serving(
    name: str, settings: Mapping[str, str] | None = None, ready_path: str = servers.OURS.ready_path
) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(prefix="bench-", dir=os.environ.get("TMPDIR", "/var/tmp")) as parent:
        folder = Path(shutil.copytree(BENCHMARKS / "stages" / name, Path(parent) / name))
        with servers.ours(folder, settings, ready_path) as server:
            yield server


async def _read_stream(server: Server, steps: int, pause: float) -> list[tuple[float, float]]:
    """When each chunk was made, and when it came."""
    with Client(server) as client:
        job = json.loads(
            await client.request("POST", "/jobs", server.dialect.body({"steps": steps, "pause": pause}), 202)
        )
    reader, writer = await asyncio.open_connection(HOST, server.port)
    with contextlib.closing(writer):
        writer.write(f"GET /jobs/{job['id']}/events HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        times = []
        while b"event: end" not in (event := await reader.readuntil(b"\n\n")):
            times.append((float(re.findall(rb'"data":([^}]+)', event)[0]), time.monotonic()))
    if len(times) != steps or sorted(times) != times:
        raise ServerError(f"a stream of {steps} chunks brought {len(times)}, or brought them out of order")
    return times


def time_streams(
    count: int, steps: int, pause: float, settings: Mapping[str, str] | None = None
) -> tuple[float, float]:
    """A chunk's median delay in milliseconds, and chunks a second."""

    async def read_all(server: Server) -> list[list[tuple[float, float]]]:
        return await asyncio.gather(*(_read_stream(server, steps, pause) for _ in range(count)))

    one_batch = {"PIPELINE_STAGES_DEFAULT_BATCH_SIZE": str(count), "PIPELINE_STAGES_DEFAULT_MAX_WAIT": "10"}
    with serving("streaming", {**one_batch, **(settings or {})}) as server:
        times = list(itertools.chain(*drive(read_all(server), PATIENCE)))
    rate = len(times) / (max(came for _, came in times) - min(made for made, _ in times))
    return 1000 * statistics.median(came - made for made, came in times), rate


def streams(count: int, steps: int, pause: float) -> list[Row]:
    name, (delay, rate) = f"{count} at once, a step of {pause * 1000:g} ms", time_streams(count, steps, pause)
    return [[f"Streams, {name}: a chunk's delay, median", "ms", delay], [f"Streams, {name}", "chunks/s", rate]]


def upload(how: str) -> list[Row]:
    piece = os.urandom(PIECE)
    if how == "multipart":
        opening, closing = b'--B\r\nContent-Disposition: form-data; name="inputs"; filename="a"\r\n\r\n', b"\r\n--B--"
        media_type = "multipart/form-data; boundary=B"
    else:
        opening, piece, closing, media_type = b'{"files": {"a": "', base64.b64encode(piece), b'"}}', "application/json"
    pieces = UPLOAD // PIECE
    with serving("uploading") as server, ThreadPoolExecutor(1) as pool:
        members = server.tree.members()
        before = most = sum(process.memory_info().rss for process in members)
        began, body = time.perf_counter(), itertools.chain([opening], itertools.repeat(piece, pieces), [closing])
        url, headers = f"http://{HOST}:{server.port}/predict", {"Content-Type": media_type}
        sending = pool.submit(httpx.post, url, content=body, headers=headers, timeout=PATIENCE, trust_env=False)
        while not sending.done():
            most = max(most, sum(process.memory_info().rss for process in members))
            time.sleep(0.02)
        verify(server, sending.result().content, pieces * PIECE)
    name = f"A 1 GB upload, {how}"
    return [[f"{name}: added to the tree's RSS", "MB", (most - before) / 1e6], [name, "s", time.perf_counter() - began]]


def parts() -> list[Row]:
    async def ask(client: Client, server: Server, count: int) -> float:
        began = time.perf_counter()
        verify(server, await client.predict(server.dialect.body(count)), sum(range(count)))
        return time.perf_counter() - began

    async def measure(server: Server) -> list[Row]:
        with Client(server) as client:
            rows: list[Row] = []
            for count in (10_000, 100_000):
                seconds = statistics.median([await ask(client, server, count) for _ in range(3)])
                rows.append([f"One input of {count:,} parts, three stages", "µs a part", 1e6 * seconds / count])
        return rows

    with serving("splitting") as server:
        return drive(measure(server), PATIENCE)


def main(arguments: Sequence[str] | None = None) -> int:
    flags = options.parser("features", __doc__).parse_args(arguments)
    options.prepare_process()

    rows = [*streams(1, 300, 0.01), *streams(64, 300, 0.01), *streams(64, 1000, 0)]
    rows += [*upload("multipart"), *upload("base64"), *parts()]
    report.save(flags.name, table(["Figure", "Unit", "Measured"], rows, labels=2), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
