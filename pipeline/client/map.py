"""Implements `map`, which sends any number of inputs as a few jobs at a time.

It needs no threads or tasks. The server holds the jobs, so it works on the later ones while we wait for the first.
"""

import contextlib
import math
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from pipeline.client.calls import LONGEST_WAIT
from pipeline.client.errors import InputError, Refused, RefusedByOther
from pipeline.client.io_steps import ONE_TRY, Backend, Plan
from pipeline.client.map_window import MOST_BYTES, Window
from pipeline.client.request_encoding import (
    EncodedInput,
    MapOptions,
    assemble,
    check_inputs,
    check_options,
    encode_input,
)
from pipeline.client.results import Answer
from pipeline.core.errors import PipelineError

_LINGER = 0.2
"""For how many seconds inputs from a slow source are collected before they are sent."""
_MOST_SENDS = 3


@dataclass(eq=False)
class Group:
    """Consecutive inputs. Those that could be encoded are sent as one job."""

    start: int
    items: list[EncodedInput | InputError] = field(default_factory=list)
    size: int = 0
    kind: str = ""
    id: str = ""
    ahead: int = 0
    sends: int = 0

    def add(self, item: EncodedInput | InputError) -> None:
        self.items.append(item)
        if isinstance(item, EncodedInput):
            self.size += item.size
            self.kind = item.kind


class Mapper:
    """Call `add` for each input and then `finish`, and after each of those `step` for as long as it `is_due`."""

    def __init__(self, backend: Backend, inputs: object, ahead: int, raises: bool, options: MapOptions) -> None:
        check_inputs(inputs)
        check_options(options, MapOptions)
        if ahead < 1:
            raise ValueError(f"`ahead` must be 1 or more, but it is {ahead}")
        self._backend = backend
        self._options = options
        self._raises = raises
        self._window = Window(ahead)
        self._open = Group(0)
        self._unsent: deque[Group] = deque()
        self._sent: deque[Group] = deque()
        self._to_delete: deque[str] = deque()
        self._error: PipelineError | None = None
        self.is_finished = False
        self._may_be_ready = False
        self._taking_since = time.monotonic()
        self.is_due = False

    def add(self, value: object) -> None:
        index = self._open.start + len(self._open.items)
        try:
            item = value if isinstance(value, InputError) else encode_input(index, value)
        except InputError as error:
            item = error.with_traceback(None)
        if isinstance(item, EncodedInput) and self._open.kind not in ("", item.kind):
            self._seal()
        group = self._open
        group.add(item)
        if time.monotonic() - self._taking_since > _LINGER:
            self._may_be_ready = True
            self._seal()
        elif self._window.fills_job(len(group.items), group.size):
            self._seal()

    def finish(self) -> None:
        self.is_finished = True
        self._seal()

    def step(self) -> Plan[list[Any]]:
        if self._error is not None:
            raise self._error
        while self._unsent and (yield from self._send()):
            pass
        while self._to_delete:
            with contextlib.suppress(PipelineError):  # The server deletes it anyway after `keep_results`.
                yield from self._backend.delete(self._to_delete.popleft(), ONE_TRY)
        outputs = []
        if self._sent and (self._must_wait() or self._may_be_ready):
            outputs = yield from self._collect(LONGEST_WAIT if self._must_wait() else 0)
        self._taking_since = time.monotonic()
        # One more step follows any outputs, so that the time our caller spends on them does not count as the source's.
        self.is_due = bool(outputs or self._error or self._must_wait())
        return outputs

    def close(self) -> Plan[None]:
        self._to_delete += [group.id for group in self._sent if group.id]
        self._sent.clear()
        self._error = PipelineError("this `map` was closed with its client; read it inside the `with` block.")
        while self._to_delete:
            yield from self._backend.delete(self._to_delete.pop(), ONE_TRY)

    def _seal(self) -> None:
        if (group := self._open).items:
            self._unsent.append(group)
            self._open = Group(group.start + len(group.items))
        self.is_due = True

    def _ahead(self) -> int:
        return sum(len(group.items) for group in self._sent)

    def _must_wait(self) -> bool:
        if self._unsent or (self._sent and self.is_finished):
            return True
        is_heavy = sum(group.size for group in self._sent if group.kind != "file") > MOST_BYTES
        return self._ahead() >= self._window.inputs or (is_heavy and len(self._sent) > 1)

    def _send(self) -> Plan[bool]:
        """Returns whether the server's queue can take more."""
        group = self._unsent[0]
        try:
            if group.kind:
                yield from self._submit(group, queues=not self._sent)
        except InputError as error:
            self._split(error.message)
            return True
        except Refused as refusal:
            if refusal.status == 429 and self._sent:
                self._window.queue_was_full(self._ahead())
                return False
            if refusal.status != 413 or (isinstance(refusal, RefusedByOther) and len(group.items) == 1):
                raise
            self._split(refusal.detail)
            return True
        self._sent.append(self._unsent.popleft())
        group.ahead = self._ahead()
        return True

    def _submit(self, group: Group, *, queues: bool) -> Plan[None]:
        body = assemble([item for item in group.items if isinstance(item, EncodedInput)], self._options)
        group.id = (yield from self._backend.submit(body, 0, math.inf, queues=queues)).job.id
        group.sends += 1

    def _split(self, reason: str) -> None:
        """Halves the next share, which cannot be sent as it is, until only the inputs at fault fail."""
        group = self._unsent.popleft()
        if len(group.items) == 1:
            self._window.input_was_too_large()
            self._unsent.appendleft(Group(group.start, [InputError(group.start, None, "bad_input", reason)]))
            return
        self._window.job_was_too_large(len(group.items))
        middle = len(group.items) // 2
        halves = [Group(group.start), Group(group.start + middle)]
        for position, item in enumerate(group.items):
            halves[position >= middle].add(item)
        self._unsent.extendleft(reversed(halves))

    def _collect(self, wait: float) -> Plan[list[Any]]:
        group, answer = self._sent[0], None
        self._may_be_ready = False
        if group.id:
            answer = yield from self._get(group, wait)
            if not answer.job.has_ended:
                return []
            self._window.learn(answer, group.ahead)
            # The operator may want to see a failure, and files go with their job.
            if answer.job.status == "succeeded" and not answer.may_have_files:
                self._to_delete.append(group.id)
        self._sent.popleft()
        self._may_be_ready = bool(self._sent) and not wait
        outputs = self._outputs(group, answer)
        for position, output in enumerate(outputs if self._raises else ()):
            if isinstance(output, InputError):
                self._error = output
                return outputs[:position]
        return outputs

    def _get(self, group: Group, wait: float) -> Plan[Answer]:
        """The job is gone if our caller paused for longer than `keep_results`, or the server lost its state."""
        while True:
            try:
                return (yield from self._backend.get(group.id, wait, math.inf))
            except Refused as refusal:
                if refusal.status != 404 or group.sends == _MOST_SENDS:
                    raise
            yield from self._submit(group, queues=True)
            wait = LONGEST_WAIT

    def _outputs(self, group: Group, answer: Answer | None) -> list[Any]:
        outputs: list[Any] = list(group.items)
        if answer is not None:
            places = [place for place, item in enumerate(group.items) if isinstance(item, EncodedInput)]
            for place, output in zip(places, answer.job.outputs or (), strict=True):
                outputs[place] = output
            for error in answer.job.errors:
                place = places[error.index]
                outputs[place] = InputError(group.start + place, error.stage, error.code, error.message)
        return outputs
