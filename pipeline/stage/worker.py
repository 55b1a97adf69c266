"""The worker loop: claim a batch, run it, and commit it together with the next claim."""

import os
import socket
import sys
import time

import msgspec
from msgspec.structs import replace

from pipeline.core.link import Learnt, Link, Order, Pulse, WorkerBrief
from pipeline.core.records import Batch, Idle, Report, Worker
from pipeline.core.states import Loss
from pipeline.index.contract import DiskFull, Queue
from pipeline.stage.starting import start
from pipeline.stage.threads import Threads

_BEAT_EVERY = 1.0  # Also the slow poll behind the doorbell.
_SAVE_EVERY = 10.0


class WorkerLoop:
    def __init__(self, brief: WorkerBrief, queue: Queue, link: Link) -> None:
        self._queue = queue
        self._link = link
        self._pulse = link.pulse
        self._me = Worker(brief.name, brief.stage, os.getpid(), socket.gethostname(), brief.hardware)
        queue.register(self._me)
        self._runner, ready, load_seconds = start(brief, queue, link.pulse)
        self._me = replace(self._me, state="ready", load_seconds=round(load_seconds, 3))
        self._cold: float | None = load_seconds
        self._threads, self._thread_limit = Threads(), 0.0
        self._beat_at = self._save_at = 0.0
        self._saved: bytes | None = None
        self._do_chores()
        link.send(ready)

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
            return self._queue.claim(self._me, self._runner.batcher)
        except DiskFull:
            return Idle()

    def _work(self, batch: Batch) -> Batch | Idle | Loss:
        began = time.monotonic()
        verdict = self._runner.run(batch.records)
        report, self._cold = Report(verdict.outcomes, verdict.seconds, self._cold), None
        told = False
        while True:
            goes_on = verdict.loss is None and self._pulse.order != Order.STOP
            try:
                turn = self._queue.finish(self._me, batch, report, self._runner.batcher if goes_on else None)
            except DiskFull as error:
                if not told:
                    print(f"holding a finished batch until there is room: {error}", file=sys.stderr)
                told = True
                self._pulse.beat()
                time.sleep(0.25)
            else:
                self._pulse.cells[Pulse.BATCHES] += verdict.loss is None
                self._runner.batcher.observe_overhead(time.monotonic() - began - verdict.seconds)
                return verdict.loss or turn

    def _do_chores(self) -> None:
        now, batcher = time.monotonic(), self._runner.batcher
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
        if (profile := msgspec.json.encode(self._runner.batcher.profile())) != self._saved:
            self._saved = profile
            self._link.send(Learnt(profile.decode()))
