"""The worker loop: claim a batch, run it, and commit it together with the next claim."""

import os
import socket
import sys
import time

import msgspec
from msgspec.structs import replace

from pipeline.core import authoring
from pipeline.core.link import Learnt, Link, Notice, Order, Pulse, WorkerBrief
from pipeline.core.records import Batch, Idle, Report, Worker
from pipeline.core.states import Loss
from pipeline.core.text import encodable
from pipeline.index.contract import DiskFull, Queue
from pipeline.stage.isolating import Verdict
from pipeline.stage.outlet import Outlet
from pipeline.stage.shelf import Shelf
from pipeline.stage.starting import start
from pipeline.stage.threads import Threads

_BEAT_EVERY = 1.0  # Also the slow poll behind the doorbell.
_SAVE_EVERY = 10.0
_LONGEST_NOTICE = 2000


class WorkerLoop:
    def __init__(self, brief: WorkerBrief, queue: Queue, link: Link) -> None:
        self._queue = queue
        self._link = link
        self._pulse = link.pulse
        self._me = Worker(brief.name, brief.stage, os.getpid(), socket.gethostname(), brief.hardware)
        queue.register(self._me)
        authoring.listeners.append(lambda text: link.send(Notice(encodable(text)[:_LONGEST_NOTICE])))
        self._shelf = Shelf(queue.files)
        started = start(brief, queue, self._shelf, link.pulse)
        self._runner, self._chooser = started.runner, started.runner.batchers
        load_seconds = round(started.load_seconds, 3)
        self._me = replace(self._me, state="ready", load_seconds=load_seconds, functions=started.functions)
        self._cold: float | None = started.load_seconds
        self._outlet: Outlet | None = None
        self._threads, self._thread_limit = Threads(), 0.0
        self._beat_at = self._save_at = 0.0
        self._saved: bytes | None = None
        self._do_chores()
        link.send(started.ready)

    def run(self) -> Loss | None:
        """Serves until told to stop, or returns why it cannot go on."""
        turn: Batch | Idle | Loss = Idle(0.0)
        while not isinstance(turn, Loss):
            self._pulse.beat()
            if isinstance(turn, Batch):
                turn = self._work(turn)
            elif self._pulse.order == Order.STOP:
                self._save()
                return None
            else:
                turn = self._await_work(turn)
            if time.monotonic() >= self._beat_at:
                self._do_chores()
        return turn

    def _await_work(self, idle: Idle) -> Batch | Idle:
        if idle.wait != 0 and (batch := self._queue.wait(self._me, min(idle.wait or _BEAT_EVERY, _BEAT_EVERY))):
            return batch
        if self._pulse.order == Order.STOP:
            return idle
        try:
            return self._queue.claim(self._me, self._chooser)
        except DiskFull:
            return Idle()

    def _work(self, batch: Batch) -> Batch | Idle | Loss:
        began = time.monotonic()
        verdict = self._runner.run(batch, lambda: self._outlet_for(batch))
        turn = self._commit(batch, verdict)
        self._pulse.cells[Pulse.BATCHES] += verdict.loss is None
        self._chooser.of(batch.function).observe_overhead(time.monotonic() - began - verdict.seconds)
        if verdict.to_finalize and isinstance(turn, Idle):
            ended = [batch.records[position].id for position in self._outlet.committed] if self._outlet else []
            self._runner.finalize(batch, verdict, {*turn.committed, *ended})
            turn = Idle(0.0)
        self._shelf.clear()
        self._cold = self._outlet = None
        return verdict.loss or turn

    def _outlet_for(self, batch: Batch) -> Outlet:
        self._outlet = self._outlet or Outlet(self._queue, self._shelf, self._me, batch, self._cold)
        return self._outlet

    def _commit(self, batch: Batch, verdict: Verdict) -> Batch | Idle:
        told = False
        while True:
            # During `finalize` the worker holds nothing, so a crash there is no input's fault.
            goes_on = verdict.loss is None and not verdict.to_finalize and self._pulse.order != Order.STOP
            try:
                outcomes = self._outlet.finish(verdict.outcomes) if self._outlet else verdict.outcomes
                report = Report(outcomes, verdict.seconds, self._cold, self._shelf.assigned)
                return self._queue.finish(self._me, batch, report, self._chooser if goes_on else None)
            except DiskFull as error:
                if not told:
                    print(f"holding a finished batch until there is room: {error}", file=sys.stderr)
                told = True
                self._pulse.beat()
                time.sleep(0.25)

    def _do_chores(self) -> None:
        now, batcher = time.monotonic(), self._chooser.usual
        self._pulse.beat()
        self._beat_at = now + 0.9 * _BEAT_EVERY
        self._me = replace(self._me, batch_size=batcher.batch_size, max_wait=batcher.max_wait)
        try:
            self._queue.heartbeat(self._me)
        except DiskFull:
            self._beat_at = now
        if (limit := self._pulse.cells[Pulse.THREADS]) != self._thread_limit:
            self._thread_limit = limit
            self._threads.limit(int(limit))
        if now >= self._save_at:
            self._save_at = now + _SAVE_EVERY
            self._save()

    def _save(self) -> None:
        if (profile := msgspec.json.encode(self._chooser.usual.profile())) != self._saved:
            self._saved = profile
            self._link.send(Learnt(profile.decode()))
