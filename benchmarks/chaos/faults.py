"""A server with two workers beside it, and the things that are done to them."""

import asyncio
import random
import shutil
import signal
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import psutil

from benchmarks.chaos.batches import Batch, start_batch
from benchmarks.chaos.connection import Connection
from benchmarks.chaos.editions import Editions
from benchmarks.chaos.layout import BLUE, CHAT, GRAPH, LAST, OPERATOR, RED
from benchmarks.chaos.programs import Database, Program, Proxy, send
from benchmarks.places import BENCHMARKS
from benchmarks.servers import HOST

Fault: TypeAlias = Callable[[], Awaitable[None]]

_LONGEST_FREEZE = 1.5
_PAST_THE_LEASE = 13.0
_PAST_THE_PINGS = 17.0
_PAST_THE_SUPERVISORS_LEASE = 22.0
_SLOW_EVERY = 25
_MOST_SLOW = 8


class Victim:
    """A worker that connects runs the graph's stage 2, and the server all others. Stage 5 also has one on the index."""

    def __init__(
        self,
        scratch: Path,
        connection: Connection,
        proxy: Proxy,
        proxy_port: int,
        chance: random.Random,
        database: Database | None,
        quota: int,
        variables: Mapping[str, str],
    ) -> None:
        def machine(name: str) -> Path:
            config = Path(shutil.copytree(BENCHMARKS / "stages" / "chaos", scratch.parent / name), "config.yaml")
            config.write_text(config.read_text().replace("queued: 40", f"queued: {quota}"))
            return config.parent

        self.done: Counter[str] = Counter()
        self.latest = ""
        self.times: list[tuple[float, float]] = []
        """When each fault began and ended."""
        self.batches: list[Batch] = []
        self._brake = scratch / "brake"
        self._connection = connection
        self._proxy = proxy
        self._database = database
        self._chance = chance
        self._strays: list[psutil.Process] = []
        home, everywhere = machine("home"), {"CHAOS_SCRATCH": str(scratch), **variables}
        indexed, near = (
            everywhere | {"PIPELINE_INDEX": url} for url in (database.urls if database else ["sqlite"] * 2)
        )
        worker = ["worker", "--pipeline", "graph", "--stage"]
        connect = [*worker, "predictor_2", "--workers", "2", "--connect", f"ws://{HOST}:{proxy_port}{GRAPH}"]
        self.server = Program("server", home, ["serve", "--host", HOST, "--port", str(connection.port)], indexed)
        self._remote = Program("remote worker", machine("far"), connect, everywhere | {"PIPELINE_WORKER_KEY": "chaos"})
        beside = machine("near") if database else home
        self._neighbour = Program("index worker", beside, [*worker, f"predictor_{LAST}"], near)
        self._programs = [self.server, self._remote, self._neighbour]
        self.editions = Editions(home, {self._remote.folder, beside} - {home}, connection.mixes)

    def faults(self, count: int) -> list[Fault]:
        """Every quick kind comes once in the first 20, or 26 with a database. At most 8 are slow."""
        kinds = [self.flood, self.unload, self.reload, self.reload_together, self.rollback]
        kinds += [self.kill_worker, self.kill_http, self.kill_all, self.kill_supervisor, self.drain]
        kinds += [self.freeze_worker, self.freeze_http, self.freeze_all, self.outlive_the_server, self.kill_gateway]
        kinds += [self.kill_remote_worker, self.kill_index_worker, self.cut_connection]
        kinds += [self.freeze_remote_worker, self.freeze_index_worker]
        kinds += [self.restart_database, self.crash_database, self.freeze_database] if self._database else []
        kinds += [self.cut_database, self.partition_server, self.partition_index_worker] if self._database else []
        kinds += [self.kill_worker, self.kill_worker]
        slow = [self.freeze_for_good, self.silence_connection, self.lose_index_worker, self.lose_remote_worker]
        slow += [self.partition_for_long] if self._database else []
        slow_count = min(count // _SLOW_EVERY, _MOST_SLOW) if count > len(kinds) else 0
        faults: list[Fault] = [slow[number % len(slow)] for number in range(slow_count)]
        faults += [kinds[number % len(kinds)] for number in range(count - len(faults))]
        self._chance.shuffle(faults)
        if self.flood in faults:  # So that a batch has other faults to live through, however few they are.
            faults.insert(0, faults.pop(faults.index(self.flood)))
        return faults

    async def suffer(self, fault: Fault) -> None:
        for program in self._programs:
            program.check()
        began, self.latest = time.monotonic(), fault.__name__.replace("_", " ")
        await fault()
        self.times.append((began, time.monotonic()))
        self.done[self.latest] += 1

    async def kill_worker(self) -> None:
        send(await self._one(self._chance.choice(self._programs), "worker_process"), signal.SIGKILL)

    async def kill_http(self) -> None:
        send(await self._one(self.server, "http_process"), signal.SIGKILL)

    async def kill_gateway(self) -> None:
        send(await self._one(self.server, "gateway_process"), signal.SIGKILL)

    async def kill_all(self) -> None:
        await self._kill(self.server)

    async def kill_remote_worker(self) -> None:
        await self._kill(self._remote)

    async def kill_index_worker(self) -> None:
        await self._kill(self._neighbour)

    async def kill_supervisor(self) -> None:
        self.server.process.kill()
        await self.server.restart()

    async def drain(self) -> None:
        self.server.process.terminate()
        await asyncio.sleep(self._chance.uniform(0, 1))
        self.server.process.terminate()  # The callers never stop waiting, so do not take the whole drain.
        await self.server.restart()

    async def reload(self) -> None:
        await self._all_started()
        await self.editions.reload(together=False)

    async def reload_together(self) -> None:
        await self._all_started()
        await self.editions.reload(together=True)

    async def rollback(self) -> None:
        await self._all_started()
        await self.editions.roll_back()

    async def flood(self) -> None:
        """A batch makes a stage grow, and the process that feeds the batch is then killed."""
        connection, number = self._connection, len(self.batches)
        if number == 0:  # On a busy machine, the batch could otherwise end before a second worker has started.
            self._brake.touch()
        self.batches.append(batch := await start_batch(connection, BLUE if number % 2 else RED, number))
        while await batch.is_running(connection):
            stage = await self._chat_stage(2)
            if stage["workers_wanted"] == 2 == sum(worker["state"] != "loading" for worker in stage["workers"]):
                connection.mixes.update(["max_workers", "kill during a batch"])
                break
            await asyncio.sleep(0.2)
        self._brake.unlink(missing_ok=True)
        await self.kill_http()

    async def unload(self) -> None:
        """The callers run out of jobs during a fault, so it only has to wait. Their next question loads the stage."""
        while (stage := await self._chat_stage(1))["workers"] or stage["workers_wanted"]:
            await asyncio.sleep(0.2)
        self._connection.mixes["unload_after"] += 1

    async def freeze_worker(self) -> None:
        await self._freeze(await self._one(self._chance.choice(self._programs), "worker_process"))

    async def freeze_http(self) -> None:
        await self._freeze(await self._one(self.server, "http_process"))

    async def freeze_all(self) -> None:
        await self._freeze(self.server.tree())

    async def freeze_remote_worker(self) -> None:
        await self._freeze(self._remote.tree())

    async def freeze_index_worker(self) -> None:
        await self._freeze(self._neighbour.tree())

    async def cut_connection(self) -> None:
        while not self._proxy.ends:
            await asyncio.sleep(0.02)
        self._proxy.cut()

    async def freeze_for_good(self) -> None:
        await self._freeze(await self._one(self.server, "_process"), _PAST_THE_LEASE)

    async def silence_connection(self) -> None:
        await self._proxy.silence(_PAST_THE_PINGS)

    async def lose_remote_worker(self) -> None:
        await self._freeze(self._remote.tree(), _PAST_THE_PINGS)

    async def lose_index_worker(self) -> None:
        await self._freeze(self._neighbour.tree(), _PAST_THE_SUPERVISORS_LEASE)

    async def outlive_the_server(self) -> None:
        """Workers escape their server's death, sleep through the next one's start, and wake up holding old batches."""
        workers = self.server.running("worker_process")
        send(self.server.running("kill -s KILL 0"), signal.SIGKILL)
        self._strays += workers
        send([process for process in self.server.tree() if process not in workers], signal.SIGKILL)
        self.server.process.wait()
        send(workers, signal.SIGSTOP)
        await self.server.restart()
        await self._freeze(workers, 3.0)
        await asyncio.sleep(0.5)
        send(workers, signal.SIGKILL)

    async def restart_database(self) -> None:
        await self._interrupt_database("fast")

    async def crash_database(self) -> None:
        await self._interrupt_database("immediate")

    async def freeze_database(self) -> None:
        database = await self._database_in_use()
        # Under the stages' `timeout`, which for a generator includes its commits.
        await self._freeze(database.server.processes(), self._chance.uniform(0.1, 2 * _LONGEST_FREEZE))

    async def cut_database(self) -> None:
        self._chance.choice((await self._database_in_use()).proxies).cut()

    async def partition_server(self) -> None:
        await (await self._database_in_use()).proxies[0].silence(self._chance.uniform(0.1, 2 * _LONGEST_FREEZE))

    async def partition_index_worker(self) -> None:
        await (await self._database_in_use()).proxies[1].silence(self._chance.uniform(0.1, 2 * _LONGEST_FREEZE))

    async def partition_for_long(self) -> None:
        await (await self._database_in_use()).proxies[1].silence(_PAST_THE_SUPERVISORS_LEASE)

    def close(self) -> None:
        send(self._strays, signal.SIGKILL)
        for program in self._programs:
            program.close()

    async def _kill(self, program: Program) -> None:
        send(program.tree(), signal.SIGKILL)
        await program.restart()

    async def _all_started(self) -> None:
        """A command that is only starting would read the new code as its first, and have none to go back to."""
        await self._connection.ask(OPERATOR, "GET", f"{GRAPH}/health/ready")
        for program in self._programs:
            await program.started("worker_process")

    async def _chat_stage(self, number: int) -> Any:
        return (await self._connection.get(OPERATOR, f"{CHAT}/stages"))["stages"][number - 1]

    async def _database_in_use(self) -> Database:
        """A command that is only starting would give up on the database."""
        assert self._database is not None
        await self.server.started("worker_process")
        await self._neighbour.started("worker_process")
        return self._database

    async def _interrupt_database(self, mode: str) -> None:
        database = await self._database_in_use()
        await asyncio.to_thread(database.server.stop, mode)
        await asyncio.sleep(self._chance.uniform(0, _LONGEST_FREEZE))
        await asyncio.to_thread(database.server.start)

    async def _freeze(self, processes: list[psutil.Process], seconds: float | None = None) -> None:
        send(processes, signal.SIGSTOP)
        try:
            await asyncio.sleep(seconds or self._chance.uniform(0.1, _LONGEST_FREEZE))
        finally:
            send(processes, signal.SIGCONT)

    async def _one(self, program: Program, words: str) -> list[psutil.Process]:
        return [self._chance.choice(await program.started(words))]
