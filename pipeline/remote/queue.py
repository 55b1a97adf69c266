"""Implements a worker's queue operations over a connection to a server, or to its companion.

A worker waits for an answer only when it has nothing else to do, or needs what the answer says. The server takes its
requests in order and checks the worker's lease for each, so one that goes unanswered is never half done.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain
from pathlib import Path

from pipeline.core import sockets
from pipeline.core.backlog import Chooser
from pipeline.core.child_protocol.shared_status import Order, SharedStatus
from pipeline.core.child_protocol.specs import WorkerSpec
from pipeline.core.file_references import File
from pipeline.core.records import Batch, Chunk, Example, Idle, Report, Worker
from pipeline.index.contract import LeaseLost, Unavailable
from pipeline.remote.deferred_chunks import DeferredChunks
from pipeline.remote.files import RemoteFiles, pieces_of
from pipeline.remote.protocol import messages as wire
from pipeline.remote.protocol.frames import Buffer, frames_of
from pipeline.remote.protocol.values import Packer, Unpacker
from pipeline.remote.relay_socket import RelaySocket
from pipeline.remote.requester import Requester


def queue_for(spec: WorkerSpec, shared_status: SharedStatus) -> "RemoteQueue":
    assert spec.relay is not None
    ahead = max(spec.relay.ahead, int(spec.stage_config.concurrency > 1))  # Its free calls are filled unasked.
    hello = wire.Hello(spec.name, spec.stage_name, spec.sources, spec.hardware, ahead, wire.REVISION)
    extend_timeout = timeout_extender(spec, shared_status)
    return RemoteQueue(
        spec.relay.socket, hello, Path(spec.scratch), extend_timeout, lambda: shared_status.order == Order.STOP
    )


def timeout_extender(spec: WorkerSpec, shared_status: SharedStatus) -> Callable[[float], None]:
    """A call that waits for the network, to fetch a file or to send chunks, is not using up its `timeout`."""
    is_one_call = spec.stage_config.concurrency == 1

    def extend_timeout(seconds: float) -> None:
        shared_status.beat()
        if is_one_call and shared_status.call_began_at:
            shared_status.call_began_at += seconds

    return extend_timeout


class RemoteQueue:
    """A `PipelinedQueue`."""

    _shares_files = False
    """Whether the other end has the same spool, so that no file is sent."""

    def __init__(
        self,
        relay: str,
        hello: wire.Hello,
        folder: Path,
        extend_timeout: Callable[[float], None],
        must_stop: Callable[[], bool],
    ) -> None:
        self.files = RemoteFiles(folder, self._fetch)
        self._relay = relay
        self._hello = hello
        self._extend_timeout = extend_timeout
        self._must_stop = must_stop
        self._requester = Requester(self._take, awaits_all=not hello.ahead)
        self._stage = 0
        self._inbox: deque[tuple[Batch, float | None]] = deque()
        """Each batch, and when it must start at the latest."""
        self._newcomers: dict[int, deque[Batch]] = {}
        self._places: dict[int, int] = {}
        self._copies: dict[int, list[str]] = {}
        """The files that came with each batch."""
        self._held: dict[int, Collection[int]] = {}
        self._deferred = DeferredChunks(self._send_deferred)
        self._example: Example | None = None
        self._is_woken = self._has_sent_profile = self._is_asking = False

    @property
    def is_up(self) -> bool:
        return True

    @property
    def is_stalled(self) -> bool:
        return self._requester.is_stalled

    def register(self, worker: Worker, schemas: bytes | None = None) -> None:
        self._stage, self._has_sent_profile, self._is_asking = worker.stage, False, False
        with self._requester.on_loss_raise(Unavailable):
            with self._requester.sending:
                self._deferred.clear()
                if not self._requester.is_open:
                    self._requester.open(self._connect(), self._hello)
                count = self._requester.send(frames_of(wire.Register(worker, schemas)), waits=True)
            while self._requester.answered < count:
                if self._must_stop():  # The relay would try to connect for as long as the server is away.
                    raise ConnectionResetError
                self._requester.read(1.0, lambda: self._requester.answered >= count)
            self._requester.reply_to(count)
        for kept in (self._inbox, self._newcomers, self._places, self._copies, self._held):
            kept.clear()
        self.files.forget_all()

    def heartbeat(self, worker: Worker) -> bool:
        with self._requester.on_loss_raise(LeaseLost):
            self._requester.request(wire.Heartbeat(worker))
        return self._requester.latest.is_dismissed

    def claim(self, worker: Worker, chooser: Chooser) -> Batch | Idle:
        with self._requester.on_loss_raise(LeaseLost):
            self._is_asking = True
            self._requester.request(
                wire.AskForWork(None if self._has_sent_profile else chooser.profile(), time.monotonic())
            )
            self._has_sent_profile = True
            return self._next_turn()

    def finish(self, worker: Worker, batch: Batch, report: Report, then: Chooser | None = None) -> Batch | Idle:
        self._is_asking = then is not None
        with self._requester.on_loss_raise(LeaseLost):
            committed = self._finish(batch, report, confirms=then is None, may_ask=True)
            self._requester.read(0.0)
            return Idle(committed=tuple(committed)) if then is None else self._next_turn()

    def hand_in(self, batch: Batch, report: Report, *, confirms: bool = False) -> Collection[int]:
        with self._requester.on_loss_raise(LeaseLost):
            return self._finish(batch, report, confirms=confirms, may_ask=bool(self._hello.ahead))

    def emit(self, worker: Worker, batch: Batch, chunks: Sequence[Chunk], report: Report) -> Collection[int]:
        """It learns of a cancel one round trip late. Waiting for each reply would allow only one chunk a round trip."""
        if report.outcomes.count(None) == len(report.outcomes):
            report = Report((), report.seconds, files=report.files)
        if batch.number not in self._held:
            self._held[batch.number] = {record.id for record in batch.records}
        with self._requester.on_loss_raise(LeaseLost):
            with self._requester.sending:
                packer, chunks = Packer(), [*self._deferred.take(batch.number), *chunks]
                count = self._send(packer.emit(batch.number, chunks, report), packer, _files_of(report))
            self._requester.read(0.0)
            self._requester.reply_to(count)
        return self._held.get(batch.number, ())

    def defer(self, batch: Batch, chunk: Chunk) -> None:
        with self._requester.sending:
            self._deferred.add(batch.number, chunk)

    def admit(self, batch: Batch, places: int) -> list[Batch]:
        number, places = batch.number, 0 if self._must_stop() else places
        with self._requester.on_loss_raise(LeaseLost):
            is_first = places > 0 and number not in self._places
            arrived = self._newcomers.setdefault(number, deque()) if places else self._newcomers.pop(number, deque())
            if places != self._places.get(number, 0) or (places and not self._hello.ahead):
                self._places[number] = places
                self._requester.request(wire.Admit(number, places), waits=is_first)
            self._requester.read(0.0)
            taken = [arrived.popleft() for _ in range(len(arrived))]
            if places:
                return taken
            self._give_back([newcomers.number for newcomers in taken])
            return []

    def pause(self) -> None:
        with self._requester.on_loss_raise(LeaseLost):
            self._is_asking = False
            self._give_back_all()

    def reserve_call(self, worker: Worker, inputs: int, longest_wait: float | None = None) -> float | None:
        with self._requester.on_loss_raise(LeaseLost):
            return self._requester.request(wire.ReserveCall(inputs, longest_wait), waits=True).wait

    def wait(self, worker: Worker, seconds: float) -> Batch | None:
        until = time.monotonic() + seconds
        with self._requester.on_loss_raise(LeaseLost):
            if not self._hello.ahead:
                self._requester.request(wire.AskForWakeup())
            while not ((batch := self._next_batch()) or self._is_woken) and (left := until - time.monotonic()) > 0:
                self._requester.read(left, self._inbox.__len__)
        self._is_woken = False
        return batch

    def example(self, stage: int) -> Example | None:
        self._example = None
        with self._requester.on_loss_raise(LeaseLost):
            self._requester.request(wire.GetExample(stage), waits=True)
        return self._example

    def leave_example(self, stage: int, example: Example, files: Sequence[File] = ()) -> None:
        packer = Packer()
        with self._requester.on_loss_raise(LeaseLost):
            self._requester.reply_to(self._send(packer.example(stage, example, files), packer, files, waits=True))

    def close(self) -> None:
        self._requester.close()

    def _connect(self) -> RelaySocket:
        return RelaySocket(sockets.connect(self._relay), self._extend_timeout)

    def _send_deferred(self, number: int) -> None:
        """If the connection is lost, the batch's next `emit` finds it closed."""
        with contextlib.suppress(LeaseLost), self._requester.on_loss_raise(LeaseLost), self._requester.sending:
            if chunks := self._deferred.take(number):
                self._requester.tell(Packer().emit(number, chunks, Report((), 0.0)))

    def _finish(self, batch: Batch, report: Report, *, confirms: bool, may_ask: bool) -> Collection[int]:
        packer = Packer()
        packed = packer.report(report)
        with self._requester.sending:  # Otherwise it could ask just after another thread's `pause`.
            message = wire.Finish(batch.number, packed, may_ask and self._is_asking, time.monotonic(), confirms)
            count = self._send(message, packer, _files_of(report), waits=confirms)
        reply = self._requester.reply_to(count)
        self._forget(batch.number)
        return reply.records if confirms else ()

    def _give_back(self, numbers: list[int], *, waits: bool = False) -> None:
        if numbers:
            self._requester.request(wire.GiveBack(numbers, self._is_asking), waits=waits)
        for number in numbers:
            self._forget(number)

    def _forget(self, number: int) -> None:
        self._held.pop(number, None)
        self._places.pop(number, None)
        if copies := self._copies.pop(number, None):
            self.files.forget(set(copies).difference(*list(self._copies.values())))

    def _next_batch(self) -> Batch | None:
        if not self._inbox:
            return None
        if (start_by := self._inbox[0][1]) is not None and time.monotonic() > start_by:
            self._give_back_all()  # Those that were claimed after it must not overtake it.
            return self._next_batch()
        if start_by is not None:
            self._requester.read_in_background()
        return self._inbox.popleft()[0]

    def _give_back_all(self) -> None:
        self._requester.request(wire.GiveBack([], False), waits=True)
        self._give_back([self._inbox.popleft()[0].number for _ in range(len(self._inbox))], waits=True)

    def _next_turn(self) -> Batch | Idle:
        asked = self._requester.asked
        while not (batch := self._next_batch()) and self._requester.answered < asked:
            self._requester.read(1.0, lambda: self._inbox or self._requester.answered >= asked)
        return batch or Idle(self._requester.latest.wait)

    def _fetch(self, key: str) -> None:
        """It cannot tell which batch needs the file, so the copy stays until all that may have ended."""
        holders = [number for number in list(self._copies) if number not in self._places] or list(self._copies)
        for number in holders:
            self._copies.get(number, []).append(key)
        with self._requester.on_loss_raise(Unavailable):
            self._requester.request(wire.FetchFile(key), waits=True)
        self.files.arrived = [other for other in self.files.arrived if other != key]

    def _send(self, message: wire.Message, packer: Packer, files: Sequence[File], *, waits: bool = False) -> int:
        frames = frames_of(message, packer.attachments)
        if self._shares_files or not files:  # Shared drafts must stay until the request is answered.
            return self._requester.send(frames, waits=waits or bool(files))
        return self._requester.send(*map(self._pieces, files), frames, waits=waits)

    def _pieces(self, file: File) -> Iterator[bytes]:
        try:
            stream = self.files.open_draft(file.key)
        except OSError as error:  # It registers again, which gives its batches back at no cost to any input.
            raise LeaseLost(f"cannot read the output file {file.name!r}: {error}") from None
        yield from pieces_of(file.key, stream)

    def _take(self, message: wire.Message, attachments: Sequence[Buffer]) -> None:
        if isinstance(message, wire.Reply):
            if message.number in self._held:
                self._held[message.number] = set(message.records)
        elif isinstance(message, wire.PackedBatch):
            batch = Unpacker(attachments).batch(message, self._stage)
            self._copies[batch.number], self.files.arrived = self.files.arrived, []
            if not message.joins:
                self._inbox.append((batch, message.start_by))
            elif (arrived := self._newcomers.get(message.joins)) is not None:
                arrived.append(batch)
            else:
                # Its call has ended. This thread is reading, so it must not wait for a reply.
                self._requester.tell(wire.GiveBack([batch.number], self._is_asking))
                self._forget(batch.number)
        elif isinstance(message, wire.FilePiece):
            self.files.take(message)
        elif isinstance(message, wire.PackedExample):
            self._example = Unpacker(attachments).example(message)
        elif isinstance(message, wire.Wakeup):
            self._is_woken = True


def _files_of(report: Report) -> Sequence[File]:
    return list(chain.from_iterable(report.files.values())) if report.files else ()
