"""Starts a server on loopback, waits until it is ready, and stops it."""

import contextlib
import http.client
import json
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from benchmarks.places import REPOSITORY
from benchmarks.processes import Tree

HOST = "127.0.0.1"
START_SECONDS = 120


class ServerError(Exception):
    """A server did not start, refused a job or answered wrongly; its figures are void."""


@dataclass(frozen=True)
class Dialect:
    """How to ask a server for one input's output."""

    path: str
    ready_path: str
    wrap: Callable[[Any], Any]
    unwrap: Callable[[Any], Any]

    def body(self, value: Any) -> bytes:
        return json.dumps(self.wrap(value), separators=(",", ":")).encode()


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Server:
    port: int
    dialect: Dialect
    tree: Tree
    folder: Path
    ready_seconds: float

    def get(self, path: str) -> Any:
        status, body = _get(self.port, path)
        if status != 200:
            raise ServerError(f"GET {path} gave {status}: {body[:200]!r}")
        return json.loads(body)


def _output_of_job(job: Any) -> Any:
    if job["status"] != "succeeded":
        raise ServerError(f"a job was {job['status']}: {job.get('errors')}")
    return job["outputs"][0]


OURS = Dialect("/predict", "/health/ready", lambda value: {"inputs": [value]}, _output_of_job)


def ours(
    folder: Path, environment: Mapping[str, str] | None = None, ready_path: str = OURS.ready_path
) -> contextlib.AbstractContextManager[Server]:
    """`pipeline serve` on the folder. Entering again with the same folder is a restart."""
    port = free_port()
    arguments = [sys.executable, "-m", "pipeline", "serve", str(folder), "--port", str(port)]
    return running(
        [Command(arguments, {**(environment or {}), "PIPELINE_HOST": HOST})],
        folder,
        port,
        replace(OURS, ready_path=ready_path),
    )


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(
    commands: Sequence[Command], folder: Path, port: int, dialect: Dialect, grace: float = 30
) -> Iterator[Server]:
    """Runs the commands, which together are one server. Their output goes to `server.log` beside the folder."""
    log = folder.parent / "server.log"
    started = time.perf_counter()
    processes = [spawn(command, folder, log) for command in commands]
    tree = Tree(process.pid for process in processes)
    try:
        _await_ready(processes, port, dialect.ready_path, log)
        ready_seconds = time.perf_counter() - started
        if exposed := tree.listening_hosts() - {HOST}:
            raise ServerError(f"the server listens on {sorted(exposed)}; a benchmark may listen only on {HOST}")
        yield Server(port, dialect, tree, folder, ready_seconds)
    finally:
        tree.stop(grace)
        for process in processes:
            process.wait()


def spawn(command: Command, folder: Path, log: Path) -> subprocess.Popen[bytes]:
    # PYTHONPATH makes this checkout the one that is measured, and lets the peers' venv find their scripts.
    environment = {**os.environ, "PYTHONPATH": str(REPOSITORY), **command.environment}
    with log.open("ab") as output:
        return subprocess.Popen(
            command.arguments, cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )


def _await_ready(processes: Sequence[subprocess.Popen[bytes]], port: int, path: str, log: Path) -> None:
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline and all(process.poll() is None for process in processes):
        with contextlib.suppress(OSError, http.client.HTTPException):
            if _get(port, path)[0] == 200:
                return
        time.sleep(0.02)
    raise ServerError(f"the server did not become ready; its log ends:\n{log.read_text(errors='replace')[-2000:]}")


def _get(port: int, path: str) -> tuple[int, bytes]:
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=10)) as connection:
        connection.request("GET", path)
        response = connection.getresponse()
        return response.status, response.read()
