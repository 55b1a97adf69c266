"""Runs one batch at a time, and reports it. A worker has one runner for each call that it may make at once."""

import contextlib
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from pipeline.core.records import Batch, Idle, Report
from pipeline.core.states import Loss
from pipeline.index.contract import DiskFull, LeaseLost, PipelinedQueue, Unavailable
from pipeline.stage.chunk_writer import ChunkWriter
from pipeline.stage.failure_isolation import BatchResult
from pipeline.stage.lease import Lease
from pipeline.stage.loaded_stage import LoadedStage
from pipeline.stage.overlap import Overlap

if TYPE_CHECKING:
    from pipeline.tracing.call_spans import CallSpans

_LEARNS_EVERY = 8
_UNTRACED = contextlib.nullcontext()


class BatchRunner:
    def __init__(
        self,
        stage: LoadedStage,
        lease: Lease,
        overlap: Overlap,
        spans: "CallSpans | None",
        may_claim: Callable[[], bool] | None,
        on_step: Callable[[], None] = lambda: None,
    ) -> None:
        """Without `may_claim` it is one of several, and leaves the next batch to the worker loop."""
        self._stage = stage
        self._lease = lease
        self._overlap = overlap
        self._spans = spans
        self._may_claim = may_claim
        self._on_step = on_step
        self._count = self._size = 0
        self._idle_since: float | None = 0.0
        self._writer: ChunkWriter | None = None
        self._load_seconds: float | None = None

    def run(self, batch: Batch) -> Batch | Idle | Loss:
        stage, began = self._stage, time.monotonic()
        self._load_seconds = self._lease.take_load_seconds()
        self._count += 1
        # Whoever chooses the batches learns from each. The worker then learns only for the profile that it stores.
        learns = not self._is_pipelined or self._count % _LEARNS_EVERY == 1
        with self._spans.around(batch) if batch.traces and self._spans else _UNTRACED:
            result = stage.run(batch, lambda: self._writer_for(batch), self._on_step, learns=learns)
        writer, self._writer = self._writer, None
        if writer and writer.has_streamed:
            self._overlap.require()
        turn = self._commit(batch, result, writer)
        ended = time.monotonic()
        overhead, idle = ended - began - result.seconds, 0.0 if self._idle_since is None else began - self._idle_since
        self._idle_since = None if type(turn) is Batch else ended
        batcher = stage.batchers.of(batch.function)
        if learns:
            self._size = result.size
            batcher.observe_overhead(overhead)
        efficiency = batcher.efficiency(len(batch.records))
        self._overlap.observe(result.seconds, overhead, self._size, idle=idle, efficiency=efficiency)
        if result.to_finalize and isinstance(turn, Idle):
            stage.finalize(batch, result, None if writer and writer.has_joined else turn.committed)
            turn = Idle(0.0)
        stage.worker_files.clear()
        return result.loss or turn

    @property
    def _is_pipelined(self) -> bool:
        return self._lease.queue is self._overlap.pipelined

    def _writer_for(self, batch: Batch) -> ChunkWriter:
        self._writer = self._writer or ChunkWriter(
            self._lease, self._stage.worker_files, batch, self._load_seconds, is_pipelined=self._is_pipelined
        )
        return self._writer

    def _commit(self, batch: Batch, result: BatchResult, writer: ChunkWriter | None) -> Batch | Idle:
        lease, stage, too_many = self._lease, self._stage, None if result.loss else result.too_many
        while True:
            try:
                report = Report(
                    result.outcomes, result.seconds, self._load_seconds, stage.worker_files.assigned, too_many
                )
                report = writer.finish(report) if writer else report
                if self._may_claim is None:
                    queue = cast(PipelinedQueue, lease.queue)
                    return Idle(committed=queue.hand_in(batch, report, confirms=bool(result.to_finalize)))
                # During `finalize` the worker holds nothing, so a crash there is no input's fault.
                claims = not (result.loss or result.to_finalize) and self._may_claim()
                return lease.queue.finish(lease.worker, batch, report, stage.batchers if claims else None)
            except (DiskFull, Unavailable) as error:
                lease.note_failure(error)  # The fence makes it safe to finish twice.
            except LeaseLost as error:
                lease.note_failure(error)
                return Idle(0.0)
