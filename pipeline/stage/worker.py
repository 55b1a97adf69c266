"""The worker loop: get a batch, run it, and report it together with the request for the next."""

import contextlib
import os
import socket
import time
from collections.abc import Callable

from pipeline.core import event_loop, predictor_api
from pipeline.core.child_protocol.events import Notice, Ready
from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.shared_status import Order, SharedStatus
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.records import Batch, Idle, Worker
from pipeline.core.states import Loss
from pipeline.core.text import encodable
from pipeline.index.contract import DiskFull, LeaseLost, PipelinedQueue, Queue, Unavailable
from pipeline.stage.batch_runner import BatchRunner
from pipeline.stage.call_pool import CallPool
from pipeline.stage.heartbeat import BEAT_EVERY, Heartbeat
from pipeline.stage.lease import Lease
from pipeline.stage.overlap import Overlap
from pipeline.stage.startup import Startup
from pipeline.stage.upstream_health import CHECK_EVERY, Upstream
from pipeline.stage.worker_files import WorkerFiles
from pipeline.tracing.switch import start_export

_LONGEST_NOTICE = 2000
_DRAIN_STEP = 0.01


class WorkerLoop:
    def __init__(self, spec: WorkerSpec, queue: Queue, pipelined: Callable[[], PipelinedQueue], link: Link) -> None:
        """`pipelined` starts the process that can commit and claim for it. A remote worker has only that queue."""
        self._link = link
        self._status = link.shared_status
        self._files = queue.files
        me = Worker(
            spec.name,
            spec.stage,
            os.getpid(),
            socket.gethostname(),
            spec.hardware,
            supervisor=spec.supervisor,
            version=spec.version,
        )
        self._lease = lease = Lease(queue, me, link)
        lease.keep_trying(lambda: None)
        predictor_api.listeners.append(lambda text: link.send(Notice(encodable(text)[:_LONGEST_NOTICE])))
        config = spec.stage_config
        self._upstream = Upstream(config)
        self._overlap = overlap = Overlap(queue, pipelined)
        self._stage, ready, load_seconds = Startup(spec, lease, WorkerFiles(queue.files), link).start(self._upstream)
        self._heartbeat = Heartbeat(lease, self._stage.batchers, link)
        self._pool = self._spans = None
        if export := start_export("the predictor's calls get no spans"):
            from pipeline.tracing.call_spans import CallSpans

            self._spans = CallSpans(export, spec.config.listed_as, spec.stage_name)
        if config.concurrency > 1:
            self._pool = CallPool(config, lease, self._status, self._runner_for, self._stage.model.admitting)
        self._runner = BatchRunner(
            self._stage, lease, overlap, self._spans, self._may_claim, self._heartbeat.beat_if_due
        )
        if spec.relay or self._pool or self._stage.model.streams:
            lease.move_to(overlap.require())
            lease.keep_trying(lambda: None)
        self._become_ready(ready, load_seconds)

    def run(self) -> Loss | None:
        """Serves until told to stop, or returns why it cannot go on."""
        return self._serve() if self._pool is None else event_loop.run_beside(self._serve)

    def run_waiting(self) -> Idle | Loss:
        """In place of `run`, for a process that takes turns between stages: it runs only what can be claimed now."""
        turn: Batch | Idle | Loss = self._await_work(Idle(0.0))
        while isinstance(turn, Batch):
            turn = self._work(turn)
        return turn

    def _serve(self) -> Loss | None:
        turn: Batch | Idle | Loss = Idle(0.0)
        while not isinstance(turn, Loss):
            self._status.beat()
            if isinstance(turn, Idle):
                if self._status.order == Order.STOP or (self._pool and self._pool.loss):
                    return self._stop()
                turn = self._await_work(turn)
            if isinstance(turn, Batch):
                turn = self._work(turn)
            self._heartbeat.beat_if_due()
        return turn

    def _become_ready(self, ready: Ready, load_seconds: float) -> None:
        """In a reload it stands by, until the new code has loaded in every stage."""
        status = self._status
        if stands_by := status.is_on_standby:
            status.beat()
            self._link.send(ready)
        while status.is_on_standby:
            status.beat()
            time.sleep(0.01)
        self._lease.become_ready(load_seconds, self._stage.model.functions, self._stage.schemas)
        self._heartbeat.beat()
        status.is_serving = True
        if not stands_by:
            self._link.send(ready)

    def _runner_for(self, status: SharedStatus) -> BatchRunner:
        return BatchRunner(
            self._stage.for_another_call(WorkerFiles(self._files, is_alone=False), status),
            self._lease,
            self._overlap,
            self._spans,
            None,
        )

    def _work(self, batch: Batch) -> Batch | Idle | Loss:
        if self._pool is None:
            return self._runner.run(batch)
        self._pool.submit(batch)
        return Idle()

    def _is_fit(self) -> bool:
        return self._lease.is_valid and not self._upstream.trouble and self._lease.queue is self._overlap.queue

    def _may_claim(self) -> bool:
        return self._is_fit() and self._status.order != Order.STOP

    def _await_work(self, idle: Idle) -> Batch | Idle:
        lease = self._lease
        try:
            if not self._is_fit():
                return self._rejoin()
            if idle.wait != 0 and (batch := lease.queue.wait(lease.worker, min(idle.wait or BEAT_EVERY, BEAT_EVERY))):
                return batch
            if self._status.order == Order.STOP or (self._pool and self._pool.loss):
                return idle
            return lease.queue.claim(lease.worker, self._stage.batchers)
        except DiskFull:
            return Idle()
        except (LeaseLost, Unavailable) as error:
            lease.note_failure(error)
            return Idle(0.0)

    def _rejoin(self) -> Idle:
        """While its upstream is down it counts as loading, and holds nothing."""
        self._drain()
        lease, state = self._lease, "loading" if self._upstream.is_down() else "ready"
        lease.move_to(self._overlap.queue)
        if state != lease.worker.state or not lease.is_valid:
            lease.update(state=state)
            lease.is_valid = False
            lease.renew()
        if self._upstream.trouble:
            time.sleep(CHECK_EVERY)
        return Idle(0.0)

    def _stop(self) -> Loss | None:
        self._drain()
        if self._pool and self._pool.loss:
            with contextlib.suppress(DiskFull, LeaseLost, Unavailable):
                self._lease.renew()
            return self._pool.loss
        self._heartbeat.save_profile()
        if self._spans:
            self._spans.flush()
        self._stage.model.close()
        return None

    def _drain(self) -> None:
        """Takes no more work, and waits until its calls have ended and are committed."""
        self._pause()
        if self._pool and not self._pool.is_idle:
            while not self._pool.is_idle:
                self._status.beat()
                time.sleep(_DRAIN_STEP)
            self._pause()

    def _pause(self) -> None:
        lease, pipelined = self._lease, self._overlap.pipelined
        if pipelined is lease.queue and lease.is_valid:
            try:
                pipelined.pause()
            except LeaseLost as error:
                lease.note_failure(error)
