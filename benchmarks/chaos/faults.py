"""A server, and the things that are done to it."""

import asyncio
import contextlib
import random
import signal
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import psutil

from benchmarks.postgres import Postgres
from benchmarks.servers import HOST, Command, spawn

_LONGEST_FREEZE = 1.5
_PAST_THE_LEASE = 13.0


class Victim:
    def __init__(self, folder: Path, port: int, chance: random.Random, database: Postgres | None) -> None:
        self.done: Counter[str] = Counter()
        self.log = folder.parent / "server.log"
        self._folder = folder
        self._database = database
        self._command = Command(
            [sys.executable, "-m", "pipeline", "serve", "--host", HOST, "--port", str(port)],
            {"PIPELINE_INDEX": database.url if database else "sqlite"},
        )
        self._chance = chance
        self._strays: list[psutil.Process] = []
        self._server = self._start()

    def faults(self, count: int) -> list[Callable[[], Awaitable[None]]]:
        """Every kind comes once in the first ten, or thirteen with a database, apart from the slowest."""
        kinds = [self.kill_worker, self.kill_worker, self.kill_http, self.kill_all, self.kill_supervisor]
        kinds += [self.freeze_worker, self.freeze_http, self.freeze_all, self.outlive_the_server, self.drain]
        kinds += [self.restart_database, self.crash_database, self.freeze_database] if self._database else []
        faults = [self.freeze_for_good if number % 50 == 49 else kinds[number % len(kinds)] for number in range(count)]
        self._chance.shuffle(faults)
        return faults

    async def suffer(self, fault: Callable[[], Awaitable[None]]) -> None:
        if self._server.poll() is not None:
            raise AssertionError(f"the server exited by itself:\n{self.log.read_text()[-2000:]}")
        await fault()
        self.done[fault.__name__.replace("_", " ")] += 1

    async def kill_worker(self) -> None:
        _signal([await self._one("worker_process")], signal.SIGKILL)

    async def kill_http(self) -> None:
        _signal([await self._one("http_process")], signal.SIGKILL)

    async def kill_all(self) -> None:
        _signal(self._tree(), signal.SIGKILL)
        await self._restart()

    async def kill_supervisor(self) -> None:
        self._server.kill()
        await self._restart()

    async def drain(self) -> None:
        self._server.terminate()
        await asyncio.sleep(self._chance.uniform(0, 1))
        self._server.terminate()  # The callers never stop waiting, so do not take the whole drain.
        await self._restart()

    async def freeze_worker(self) -> None:
        await self._freeze([await self._one("worker_process")], self._chance.uniform(0.1, _LONGEST_FREEZE))

    async def freeze_http(self) -> None:
        await self._freeze([await self._one("http_process")], self._chance.uniform(0.1, _LONGEST_FREEZE))

    async def freeze_all(self) -> None:
        await self._freeze(self._tree(), self._chance.uniform(0.1, _LONGEST_FREEZE))

    async def freeze_for_good(self) -> None:
        await self._freeze([await self._one("_process")], _PAST_THE_LEASE)

    async def outlive_the_server(self) -> None:
        """Workers escape their server's death, sleep through the next one's start, and wake up holding old batches."""
        workers = self._running("worker_process")
        _signal(self._running("kill -s KILL 0"), signal.SIGKILL)
        self._strays += workers
        others = [process for process in self._tree() if process not in workers]
        _signal(others, signal.SIGKILL)
        self._server.wait()
        _signal(workers, signal.SIGSTOP)
        await self._restart()
        await self._freeze(workers, 3.0)
        await asyncio.sleep(0.5)
        _signal(workers, signal.SIGKILL)

    async def restart_database(self) -> None:
        await self._interrupt_database("fast")

    async def crash_database(self) -> None:
        await self._interrupt_database("immediate")

    async def freeze_database(self) -> None:
        assert self._database is not None
        await self._one("worker_process")
        await self._freeze(self._database.processes(), self._chance.uniform(0.1, 3 * _LONGEST_FREEZE))

    def close(self) -> None:
        _signal([*self._tree(), *self._strays], signal.SIGKILL)
        self._server.wait()

    def _start(self) -> subprocess.Popen[bytes]:
        return spawn(self._command, self._folder, self.log)

    async def _restart(self) -> None:
        while self._server.poll() is None:
            await asyncio.sleep(0.01)
        self._server = self._start()

    async def _interrupt_database(self, mode: str) -> None:
        assert self._database is not None
        await self._one("worker_process")  # A server that is only starting would give up on the database.
        await asyncio.to_thread(self._database.stop, mode)
        await asyncio.sleep(self._chance.uniform(0, _LONGEST_FREEZE))
        await asyncio.to_thread(self._database.start)

    async def _freeze(self, processes: list[psutil.Process], seconds: float) -> None:
        _signal(processes, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds)
        finally:
            _signal(processes, signal.SIGCONT)

    def _tree(self) -> list[psutil.Process]:
        if self._server.poll() is not None:
            return []
        root = psutil.Process(self._server.pid)
        return [root, *root.children(recursive=True)]

    def _running(self, words: str) -> list[psutil.Process]:
        """Only ever among the descendants of the server that was started here."""
        found = []
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                found += [process] if words in " ".join(process.cmdline()) else []
        return found

    async def _one(self, words: str) -> psutil.Process:
        while not (found := self._running(words)):
            await asyncio.sleep(0.02)
        return self._chance.choice(found)


def _signal(processes: Iterable[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
