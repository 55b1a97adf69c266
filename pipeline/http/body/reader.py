"""Reading the body of a request for a job."""

from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from starlette.types import Message, Receive

from pipeline.core.config import Limits
from pipeline.http.body.decoding import QuickDecoder
from pipeline.http.body.formats import Format, declared_format
from pipeline.http.body.intake import Intake
from pipeline.http.body.messages import too_large
from pipeline.http.body.pace import MIN_RATE, PATIENCE, Pace, resume
from pipeline.http.body.receiving import receive_pieces
from pipeline.http.body.scanners import ENVELOPE
from pipeline.http.body.submission import Submission, deepest
from pipeline.http.body.uploads import Uploads
from pipeline.http.problems import Problem
from pipeline.index.contract import Files

QUICK_BYTES = 64 * 1024


class BodyReader:
    def __init__(
        self, limits: Limits, scratch: Path, files: Files, *, patience: float = PATIENCE, min_rate: float = MIN_RATE
    ) -> None:
        """A caller may pause for `patience` seconds, and after that long must average `min_rate` bytes a second."""
        self._limits = limits
        self._scratch = scratch
        self._files = files
        self._patience = patience
        self._min_rate = min_rate
        self._quick_bytes = min(QUICK_BYTES, limits.body)
        depth = deepest(limits) + ENVELOPE
        self._quick_json = QuickDecoder(msgpack=False, inputs=limits.inputs, depth=depth)
        self._quick_msgpack = QuickDecoder(msgpack=True, inputs=limits.inputs, depth=depth)

    async def read(self, headers: Mapping[bytes, bytes], receive: Receive) -> Submission:
        """Header names are in lower case. Raises `Problem`, `ClientDisconnect`, `DiskFull` or `OSError`.

        Uploads among the inputs are drafts, which the caller must discard in the end.
        """
        declared = declared_format(headers.get(b"content-type", b""), headers.get(b"content-encoding", b""))
        try:
            announced = int(headers.get(b"content-length", 0))
        except ValueError:
            raise Problem(400, "Content-Length must be a number of bytes.") from None
        if announced > self._limits.body:
            raise too_large(self._limits)

        # A timer costs more than all the rest of a small request, whose body is usually here already.
        # So take the first step by hand, and set one only if that blocks.
        pace = None
        steps = receive().__await__()
        try:
            blocked_on = next(steps)
        except StopIteration as done:
            message: Message = done.value
        else:
            pace = Pace(self._patience, self._min_rate)
            message = await pace.wait(resume(steps, blocked_on))

        is_plain = not (declared.compression or declared.charset or declared.boundary or message.get("more_body"))
        if is_plain and (submission := self.read_quickly(message.get("body", b""), declared.msgpack)):
            return submission
        return await self._stream(declared, message, receive, pace or Pace(self._patience, self._min_rate))

    def read_quickly(self, body: bytes, msgpack: bool) -> Submission | None:
        """Declines a body unless it is small and flawless."""
        if len(body) > self._quick_bytes:
            return None
        return (self._quick_msgpack if msgpack else self._quick_json).decode(body)

    async def _stream(self, declared: Format, message: Message, receive: Receive, pace: Pace) -> Submission:
        uploads = Uploads(self._files, self._limits.inputs)
        try:
            with closing(Intake(declared, self._limits, self._scratch, uploads)) as intake:
                await receive_pieces(message, receive, pace, declared, self._limits, intake.take)
                return await intake.finish()
        except BaseException:
            uploads.discard()
            raise
