"""The commands that make up the pipeline, and the proxies through which they connect."""

import asyncio
import contextlib
import signal
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

import psutil

from benchmarks.postgres import Postgres
from benchmarks.servers import HOST, Command, spawn


class Program:
    """A `pipeline` command. Only its own descendants are ever looked at."""

    def __init__(self, name: str, folder: Path, words: list[str], environment: Mapping[str, str]) -> None:
        self.folder = folder
        self.starts = 1
        self._name = name
        self._log = folder.parent / f"{name}.log"
        self._command = Command([sys.executable, "-m", "pipeline", *words], environment)
        self.process = spawn(self._command, folder, self._log)

    def check(self) -> None:
        if self.process.poll() is not None:
            raise AssertionError(f"the {self._name} exited by itself:\n{self.log_tail()}")

    def log_tail(self) -> str:
        return self._log.read_text()[-4000:]

    async def restart(self) -> None:
        while self.process.poll() is None:
            await asyncio.sleep(0.01)
        self.process = spawn(self._command, self.folder, self._log)
        self.starts += 1

    def tree(self) -> list[psutil.Process]:
        if self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def running(self, words: str) -> list[psutil.Process]:
        found = []
        for process in self.tree():
            with contextlib.suppress(psutil.Error):
                found += [process] if words in " ".join(process.cmdline()) else []
        return found

    async def started(self, words: str) -> list[psutil.Process]:
        while not (found := self.running(words)):
            self.check()
            await asyncio.sleep(0.02)
        return found

    def close(self) -> None:
        send(self.tree(), signal.SIGKILL)
        self.process.wait()


class Proxy:
    """A TCP proxy to a port on loopback, which can be cut or go silent."""

    def __init__(self, target: int) -> None:
        self.ends: set[asyncio.StreamWriter] = set()
        self._target = target
        self._carries = asyncio.Event()
        self._carries.set()

    async def listen(self) -> int:
        """Returns the port that leads to the target."""
        self._server = await asyncio.start_server(self._carry, HOST, 0)
        return int(self._server.sockets[0].getsockname()[1])

    def cut(self) -> None:
        for end in self.ends:
            end.transport.abort()

    async def silence(self, seconds: float) -> None:
        self._carries.clear()
        try:
            await asyncio.sleep(seconds)
        finally:
            self._carries.set()

    def close(self) -> None:
        self._server.close()
        self.cut()

    async def _carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(HOST, self._target)
            await asyncio.gather(self._pump(reader, far_writer), self._pump(far_reader, writer))

    async def _pump(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.ends.add(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while (data := await reader.read(2**18)) and await self._carries.wait() and not writer.is_closing():
                writer.write(data)
        self.ends.remove(writer)


class Database:
    """PostgreSQL, which the server and the worker on the index each reach through a proxy of their own."""

    def __init__(self) -> None:
        self.server = Postgres(syncs=False)
        self.proxies = [Proxy(self.server.port), Proxy(self.server.port)]
        self.urls: list[str] = []

    async def start(self) -> None:
        for proxy in self.proxies:
            self.urls.append(self.server.url.replace(f":{self.server.port}/", f":{await proxy.listen()}/"))
        self.server.start()

    def close(self) -> None:
        for proxy in self.proxies:
            proxy.close()
        self.server.close()


def send(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
