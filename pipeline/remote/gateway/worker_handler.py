"""Runs one connected worker's requests on the index, and keeps that worker supplied with batches."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.core.records import Batch, Chunk, Example, Idle, Report, Worker
from pipeline.core.states import Code, Failure, Loss
from pipeline.index.contract import DirectQueue, DiskFull, LeaseLost, Unavailable
from pipeline.remote.gateway.file_transfer import FileTransfer
from pipeline.remote.gateway.remote_batcher import RemoteBatcher
from pipeline.remote.gateway.sent_batches import NextClaim, Sent, SentBatches
from pipeline.remote.protocol import messages as wire
from pipeline.remote.protocol.frames import Buffer, ProtocolError, frames_of
from pipeline.remote.protocol.values import Packer, Unpacker, files_of

_SLOW_POLL = 1.0
_DRIFT = 0.001


class WorkerHandler:
    def __init__(
        self,
        queue: DirectQueue,
        worker: Worker,
        ahead: int,
        make_batcher: Callable[[str | None], RemoteBatcher],
        send: Callable[[Iterable[bytes]], None],
        notice: Callable[[str], None],
        *,
        is_local: bool = False,
    ) -> None:
        """A worker that `is_local` has the jobs' files where the index has them."""
        self.is_stopping = False
        self.claim_at = 0.0
        self._queue = queue
        self._worker = worker
        self._ahead = ahead
        self._make_batcher = make_batcher
        self._is_local = is_local
        self._send = send
        self._notice = notice
        self._transfer = FileTransfer(queue.files)
        self._sent = SentBatches(make_batcher(None), ahead, makes_offers=is_local)
        self._clock_offset: float | None = None
        """The worker's clock when it sends a message, less ours when that arrives. The first release tells none."""
        self._is_registered = self._is_dismissed = False
        self._is_waiting = False
        """Whether the worker waits for a batch or, if its `ahead` is 0, for a wake-up."""
        self._heartbeat_at = 0.0
        self._to_learn: deque[tuple[Batch, Report, float | None]] = deque()
        """Batches that are studied only once the worker has been sent its next."""
        self._passed_on_at: float | None = None
        """Until its next claim it takes no wake-up, as it has just passed one on."""

    @property
    def name(self) -> str:
        return self._worker.name

    @property
    def is_idle(self) -> bool:
        return not self._sent.all

    def supply(self) -> tuple[float, bool]:
        """Claims what is due. Returns the seconds until more may be, and whether to listen for new work meanwhile."""
        while self._to_learn:
            self._sent.batcher.learn(*self._to_learn.popleft())
        while self._is_waiting and (claim := self._next_claim(now := time.monotonic())):
            if not self._ahead:
                return math.inf, True
            if (due := max(claim.at, self.claim_at)) > now:
                return due - now, claim.at <= now and self._passed_on_at != self.claim_at
            self._exchange((), claim)
        return math.inf, False

    def on_wakeup(self) -> None:
        if (claim := self._next_claim(time.monotonic())) is None:
            return
        self.claim_at = 0.0
        if batch := self._queue.wait(self._worker, 0.0):
            self._send_batch(batch, None)
        elif claim.is_busy and self._ahead and self._sent.batcher.has_siblings:
            self._exchange((), claim)
            if 0 < self.claim_at - time.monotonic() < _SLOW_POLL / 2:  # It leaves inputs that another could run now.
                self._passed_on_at = self.claim_at
                self._queue.wake()
        if not self._ahead:
            self._is_waiting = False
            self._send(frames_of(wire.Wakeup()))

    def release_overdue(self) -> None:
        """Call it when all that the worker has sent is taken."""
        if self._clock_offset is not None:
            self._release(self._sent.overdue(time.monotonic()))

    def release_unstarted(self) -> None:
        self._release(set(self._sent.all).difference(self._sent.may_be_running(is_asking=self._is_waiting)))

    def take(self, message: wire.Message, attachments: Sequence[Buffer]) -> None:
        """For all but a Finish. After DiskFull, call it again."""
        if isinstance(message, wire.Pong):
            self._worker = replace(self._worker, load=round(message.load, 2), memory=message.memory)
            is_busy = self._sent.all or (self._is_registered and self._worker.state == "loading")
            if is_busy and time.monotonic() >= self._heartbeat_at:  # Otherwise it sends heartbeats of its own.
                self._heartbeat()
        elif isinstance(message, wire.FilePiece):
            self._transfer.take(message)
        elif isinstance(message, wire.Register) or (self._is_registered and isinstance(message, wire.REQUESTS)):
            self.reply(self._answer(message, Unpacker(attachments)))
        else:
            raise ProtocolError(f"a {type(message).__name__} came out of turn")

    def finish(self, messages: Sequence[tuple[wire.Finish, Sequence[Buffer]]]) -> None:
        """Commits them together. Only the last may confirm. After DiskFull or Unavailable, call it again."""
        last, now, before = messages[-1][0], time.monotonic(), dict(self._sent.all)
        if not self._is_registered:
            raise ProtocolError("a Finish came out of turn")
        self._is_waiting = last.asks and bool(self._ahead)
        self._note_clock(last.clock, now)
        finished, fields = [], {}
        try:
            for message, attachments in messages:
                if sent := self._sent.all.get(message.number):
                    finished.append((sent, report := self._report(message.account, sent.batch, Unpacker(attachments))))
                    if message.asks and None in report.outcomes and not sent.joins:
                        self._note_returned(sent, report)
                    self._sent.remove(message.number, now)
            # A batch that is claimed in this commit could be as large as one that has just run out of memory.
            claims = last.asks and not last.confirms and not any(report.too_many for _, report in finished)
            claim = self._next_claim(now) if claims else None
            if finished:
                fields = self._exchange(finished, claim if claim and claim.at <= now else None)
            else:
                self._heartbeat()  # It must still learn if its lease has ended.
        except BaseException:
            self._sent.all = before
            raise
        self._transfer.clear()
        for _ in messages[1:]:
            self.reply({})
        self.reply(fields)

    def retire(self, loss: Loss, *, replaced: bool) -> None:
        """It may be called again after an error."""
        self._transfer.clear()
        if loss.running is None:
            loss = replace(
                loss, running=() if loss.between_calls else self._sent.may_be_running(is_asking=self._is_waiting)
            )
        if self._is_registered:
            self._queue.retire(self._worker.name, self._worker.stage, loss, replaced=replaced)

    def reply(self, fields: dict[str, Any]) -> None:
        self._send(frames_of(wire.Reply(**fields, is_dismissed=self._is_dismissed)))

    def _next_claim(self, now: float) -> NextClaim | None:
        return None if self.is_stopping or self._is_dismissed else self._sent.next_claim(now)

    def _release(self, numbers: Iterable[int]) -> None:
        for number in numbers:
            if sent := self._sent.all.get(number):
                self._queue.finish(self._worker, sent.batch, Report([None] * len(sent.batch.records), 0.0))
                self._sent.remove(number, time.monotonic())
                self.claim_at = 0.0

    def _note_clock(self, clock: float | None, now: float) -> None:
        """The message that was quickest says most, but the two clocks may drift."""
        if clock is not None:
            self._clock_offset = max(clock - now, (self._clock_offset or -math.inf) - _DRIFT)

    def _answer(self, message: wire.Message, unpacker: Unpacker) -> dict[str, Any]:
        """Returns the fields of its Reply."""
        queue = self._queue
        match message:
            case wire.Emit():
                return self._emit(message, unpacker)
            case wire.AskForWork():
                self._note_clock(message.clock, now := time.monotonic())
                if message.profile is not None:
                    self._sent.batcher = self._make_batcher(message.profile)
                self._is_waiting = bool(self._ahead)
                if (claim := self._next_claim(now)) and claim.at <= now:
                    return self._exchange((), claim)
            case wire.GiveBack():
                self._is_waiting = message.asks and bool(self._ahead)
                self._release(message.numbers)
            case wire.Admit():
                self._sent.admit(message.number, message.places)
                if (self._is_waiting or not self._ahead) and not self.is_stopping and (claim := self._sent.newcomers()):
                    self._exchange((), claim)
            case wire.ReserveCall():
                return {"wait": queue.reserve_call(self._worker, message.inputs, message.longest_wait)}
            case wire.AskForWakeup():
                self._is_waiting = True
            case wire.Register():
                self._update_worker(message.worker)
                queue.register(self._worker, message.schemas)
                self._sent.all, self._is_registered, self._is_waiting = {}, True, False
            case wire.Heartbeat():
                self._update_worker(message.worker)
                self._heartbeat()
            case wire.GetExample():
                if (example := queue.example(message.stage)) is not None:
                    packer = Packer()
                    self._send(frames_of(packer.example(message.stage, example), packer.attachments))
            case wire.PackedExample():
                example, files = unpacker.example(message), files_of(message.files)
                if refusal := self._transfer.refusal(files):
                    self._notice(f"the next stage must do without the example, as {refusal}")
                    example, files = Example(code=example.code), []
                queue.leave_example(message.stage, example, files)
                self._transfer.clear()
            case wire.FetchFile():
                self._send(self._transfer.frames(message.key))
        return {}

    def _exchange(self, finished: Sequence[tuple[Sent, Report]], claim: NextClaim | None) -> dict[str, Any]:
        """Commits and claims in one transaction, and returns the fields of a Reply."""
        most = claim.room if claim and claim.room and not claim.joins and self._ahead else 1
        turns = self._queue.exchange(self._worker, [(sent.batch, report) for sent, report in finished], claim, most)
        now = time.monotonic()
        if claim is None:
            assert isinstance(turns[0], Idle)
            self.claim_at, fields = 0.0, {"records": list(turns[0].committed), "wait": None if self._ahead else 0.0}
        else:
            fields = [self._send_batch(turn, claim) for turn in turns][-1]
        for sent, report in finished:
            if not sent.joins and sent.places is None:
                self._to_learn.append((sent.batch, report, None if sent.is_ahead else now - sent.sent_at))
        return fields

    def _emit(self, message: wire.Emit, unpacker: Unpacker) -> dict[str, Any]:
        if (sent := self._sent.all.get(message.number)) is None:
            self._heartbeat()
            return {"number": message.number}
        batch = sent.batch
        if any(position >= len(batch.records) for position, _ in message.chunks):
            raise ProtocolError("a chunk is for no record of its batch")
        chunks = [Chunk(*pair) for pair in message.chunks]
        report = self._report(message.account, batch, unpacker)
        held = self._queue.emit(self._worker, batch, chunks, report)
        self._sent.has_streamed = True
        sent.running = _without_outcome(batch, report).intersection(held)
        self._transfer.clear()
        return {"number": message.number, "records": list(held)}

    def _report(self, packed: wire.PackedReport, batch: Batch, unpacker: Unpacker) -> Report:
        report = unpacker.report(packed, len(batch.records))
        for position, files in () if self._is_local else report.files.items():
            if refusal := self._transfer.refusal(files):
                outcomes = list(report.outcomes)
                outcomes[position] = Failure(Code.BAD_OUTPUT, refusal)
                kept = {other: own for other, own in report.files.items() if other != position}
                report = replace(report, outcomes=outcomes, files=kept)
        return report

    def _note_returned(self, sent: Sent, report: Report) -> None:
        """A worker that asks for more has only one reason to give inputs back: it cannot store their files."""
        returned = _without_outcome(sent.batch, report)
        if sent.running is not None:
            returned.intersection_update(sent.running)
        if returned and self._sent.batcher.back_off(is_partial=len(returned) < len(report.outcomes)):
            self._notice(
                f"worker {self._worker.name} on {self._worker.host} cannot store its files, so their inputs wait or go "
                "to other workers; see that the disk of its state folder has room and is writable"
            )

    def _send_batch(self, turn: Batch | Idle, claim: NextClaim | None) -> dict[str, Any]:
        if isinstance(turn, Idle):
            self.claim_at = time.monotonic() + (_SLOW_POLL if turn.wait is None else min(turn.wait, _SLOW_POLL))
            return {} if self._ahead else {"wait": turn.wait}
        sent, self.claim_at = self._sent.add(turn, claim, time.monotonic()), 0.0
        start_by = sent.start_by + self._clock_offset if sent.is_ahead and self._clock_offset is not None else None
        packer = Packer()
        try:
            for key in () if self._is_local else self._transfer.named_in(turn):
                self._send(self._transfer.frames(key))
            self._send(frames_of(packer.batch(turn, sent.joins, start_by), packer.attachments))
        except (DiskFull, Unavailable) as error:  # Joining again gives the batch back at no cost to any input.
            if isinstance(error, DiskFull):
                self._notice(f"cannot read the inputs for worker {self._worker.name}: {error}")
            raise LeaseLost(str(error)) from None
        return {}

    def _update_worker(self, reported: Worker) -> None:
        own = self._worker
        self._worker = replace(
            reported,
            name=own.name,
            stage=own.stage,
            supervisor=own.supervisor,
            is_remote=not self._is_local,
            load=own.load,
            memory=own.memory,
        )

    def _heartbeat(self) -> None:
        self._is_dismissed = self._queue.heartbeat(self._worker)
        self._heartbeat_at = time.monotonic() + _SLOW_POLL


def _without_outcome(batch: Batch, report: Report) -> set[int]:
    return {record.id for record, outcome in zip(batch.records, report.outcomes, strict=True) if outcome is None}
