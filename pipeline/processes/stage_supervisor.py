"""Supervises the workers of one stage, for `pipeline worker`, on the index or through a server."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from pipeline.core.child_protocol.specs import RelaySpec
from pipeline.core.config import Config, StageConfig
from pipeline.core.errors import SetupError
from pipeline.core.settings.address_parsers import api_key
from pipeline.core.settings.environment import WORKER_KEY
from pipeline.core.settings.load import concurrency_with_ranks, load_config
from pipeline.core.settings.value_parsers import BadValueError
from pipeline.core.stage_discovery import Folder
from pipeline.processes.supervisor_setup import log_for, supervise, with_workers
from pipeline.remote.connector import Connector
from pipeline.remote.gateway.gateway import shared_settings
from pipeline.remote.protocol.messages import REVISION, Hello, Welcome
from pipeline.remote.relay import Relay, SettingsChanged
from pipeline.supervisor import listeners, supervisor_lock
from pipeline.supervisor.children.process_pool import ProcessPool
from pipeline.supervisor.maintenance import MaintenanceTasks, NoRegistry
from pipeline.supervisor.placement.launchers import Launch, read_launch
from pipeline.supervisor.plan import Plan
from pipeline.supervisor.reporting.log import OWN, Log
from pipeline.supervisor.workers import supervise_workers

_OWN_KEYS = ("state", "drain", "log_format")
_REMOTE_KEYS = (*_OWN_KEYS, "stages", "version")
_INDEX_KEYS = (*_REMOTE_KEYS, "index", "durability", "limits", "notice_webhook", "job_log")


class WorkerOptions(Struct, frozen=True):
    folder: Folder
    flags: Mapping[str, object]
    stage: str
    workers: int | None
    ahead: int
    ready_file: Path | None
    watch: bool

    def load_config(self, folder: Folder, only: Collection[str]) -> Config:
        return load_config(folder, self.flags, os.environ, only, lambda name, _: name == self.stage)


def run_on_index(options: WorkerOptions) -> None:
    _run(options, options.load_config(options.folder, _INDEX_KEYS), None)


def run_remotely(options: WorkerOptions, address: str, *, reconnects: bool, ca_file: Path | None) -> None:
    """Starts the workers again whenever the server's settings for their stage change."""
    as_json = load_config(options.folder, options.flags, os.environ, _OWN_KEYS).log_format == "json"
    log = partial(Log(sys.stdout, [options.stage], as_json=as_json).write, OWN)
    connector = Connector(
        address, _worker_key(), log, reconnects=reconnects, ca_file=ca_file, pipeline=options.folder.name
    )
    while welcome := _fetch_settings(connector, options.stage):
        # This machine may have only its own stage's file, and the same config.yaml as the server.
        known = replace(options.folder, stages=tuple(dict.fromkeys((*welcome.stages, *options.folder.stages))))
        config = _with_server_settings(options.load_config(known, _REMOTE_KEYS), options.stage, welcome)
        try:
            _run(options, config, (connector, welcome))
            return
        except SettingsChanged as change:
            log(f"{change}; starting again")


def _run(options: WorkerOptions, config: Config, server: tuple[Connector, Welcome] | None) -> None:
    state = Path(config.state)
    launch = read_launch(os.environ, state)
    config = with_workers(
        config, lambda name, workers: (options.workers or (not launch and workers) or 1) * (name == options.stage)
    )
    stage = replace(config.stages[options.stage], max_workers=None)
    config = replace(config, stages=config.stages | {options.stage: stage})
    if stage.concurrency > 1 and (ranks := launch.ranks.size if launch else stage.ranks) > 1:
        raise SetupError(concurrency_with_ranks(options.stage, stage.concurrency, ranks))
    if launch is not None:
        config = _under_launcher(launch, config, options.stage)
    with supervisor_lock.lock_for_worker(state, options.stage) as lock:
        relay = RelaySpec(str(lock.folder / "relay.sock"), options.ahead) if server else None
        plan = Plan(
            options.folder,
            config,
            lock,
            is_one_stage=True,
            relay=relay,
            launch=launch,
            ready_file=options.ready_file,
            watches=options.watch,
        )
        pool = ProcessPool(plan)
        log = log_for(pool)
        announce = partial(log.write, OWN, f"serving {options.stage}" + (f" for {server[0].address}" if server else ""))
        if launch and launch.ranks.rank > 0:
            supervise_workers(pool, MaintenanceTasks(NoRegistry()), log, announce)
        elif server:
            _supervise_remotely(pool, log, *server, announce)
        else:
            supervise(pool, log, announce)
        log.write(OWN, "stopped")


def _under_launcher(launch: Launch, config: Config, name: str) -> Config:
    stage, size = config.stages[name], launch.ranks.size
    if stage.workers > 1:
        raise SetupError(
            "a launcher's ranks are one worker; for more, run the launcher again, and leave out --workers."
        )
    if stage.ranks not in (1, size):
        raise SetupError(f"stages.{name}.ranks is {stage.ranks}, but the launcher has started {size}.")
    local = replace(stage, ranks=int(launch.variables["LOCAL_WORLD_SIZE"]))
    return replace(config, stages=config.stages | {name: local})


def _worker_key() -> str:
    try:
        return api_key(os.environ.get(WORKER_KEY, ""))
    except BadValueError:
        raise SetupError(f"set {WORKER_KEY} to one of the server's worker_keys.") from None


def _fetch_settings(connector: Connector, stage: str) -> Welcome | None:
    """Asks for the stage's settings, before any model loads. None if a signal came first."""

    async def ask() -> Welcome:
        task = asyncio.current_task()
        assert task is not None
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, task.cancel)
        connection, welcome = await connector.connect(Hello("enquiry", stage, {}, "", 0, REVISION))
        await connection.close()
        return welcome

    try:
        return asyncio.run(ask())
    except asyncio.CancelledError:
        return None


def _with_server_settings(config: Config, stage: str, welcome: Welcome) -> Config:
    stages = dict.fromkeys(welcome.stages, StageConfig(workers=0))
    stages[stage] = replace(config.stages[stage], **shared_settings(welcome.settings))
    stages = {name: replace(own, after=welcome.after.get(name, ())) for name, own in stages.items()}
    return replace(config, stages=stages, limits=replace(config.limits, parts=welcome.most_parts))


def _supervise_remotely(
    pool: ProcessPool, log: Log, connector: Connector, welcome: Welcome, on_ready: Callable[[], None]
) -> None:
    def pids(name: str) -> list[int]:
        return [pid for _, child in pool.children if child.name == name for pid in child.group.pids]

    assert pool.plan.relay is not None
    with listeners.listen_locally(Path(pool.plan.relay.socket)) as listener:
        tasks = MaintenanceTasks(Relay(connector, welcome, listener, pids), repair=pool.plan.lock.repair)
        supervise_workers(pool, tasks, log, on_ready)
