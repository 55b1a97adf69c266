"""A body on its way in: transcoded, measured against the limits and kept, a piece at a time."""

import asyncio
from pathlib import Path

from pipeline.core.config import Limits
from pipeline.http.body.base64_files import FileFilter
from pipeline.http.body.decoding import THE_FIELDS, decode_scanned
from pipeline.http.body.form import Form
from pipeline.http.body.formats import OPENING_BYTES, Format, check_opening
from pipeline.http.body.messages import too_large, too_many_inputs
from pipeline.http.body.scanners import ENVELOPE, JsonScanner, MsgpackScanner
from pipeline.http.body.store import Store
from pipeline.http.body.submission import MAX_NESTING, Submission, deepest
from pipeline.http.body.text import Transcoder
from pipeline.http.body.uploads import Uploads
from pipeline.http.problems import Problem

ON_THE_LOOP = 128 * 1024
MAX_FIELDS = 1000


class Intake:
    """Call `take` for each piece, then `finish`; and `close` whatever happens."""

    def __init__(self, declared: Format, limits: Limits, scratch: Path, uploads: Uploads) -> None:
        self._uploads = uploads
        self._form = Form(declared.boundary, limits, uploads) if declared.boundary else None
        self._filter = FileFilter(uploads)
        self._declared = declared
        self._limits = limits
        self._transcoder: Transcoder | None = None
        self._scanner = MsgpackScanner() if declared.msgpack else JsonScanner()
        self._store = Store(scratch)
        self._opening: bytes | None = b""  # Held back until there is enough to recognise; None from then on.

    def take(self, piece: bytes, *, final: bool = False) -> None:
        if self._form:
            self._form.feed(piece)
            return
        if self._opening is not None:
            self._opening += piece
            if len(self._opening) < OPENING_BYTES and not final:
                return
            piece, self._opening = self._opening, None
            check_opening(piece, self._declared)
            if not self._declared.msgpack:
                self._transcoder = Transcoder(piece, self._declared.charset)
        if self._transcoder:
            piece = self._filter.feed(self._transcoder.feed(piece, final=final))
            if self._store.size + len(piece) > self._limits.body:
                raise too_large(self._limits, ", as UTF-8,")
        self._scanner.feed(piece)
        self._check_shape()
        self._store.write(piece)

    async def finish(self) -> Submission:
        if self._form:
            return self._form.finish()
        self.take(b"", final=True)
        self._filter.finish()
        self._scanner.finish()
        body, msgpack, fields = self._store.whole(), self._declared.msgpack, self._scanner.fields
        if len(body) <= ON_THE_LOOP:
            return decode_scanned(body, msgpack=msgpack, field_count=fields, uploads=self._uploads)
        return await asyncio.to_thread(decode_scanned, body, msgpack=msgpack, field_count=fields, uploads=self._uploads)

    def close(self) -> None:
        self._store.close()

    def _check_shape(self) -> None:
        scanner, limits = self._scanner, self._limits
        if scanner.inputs > limits.inputs:
            raise too_many_inputs(limits.inputs)
        if scanner.depth - ENVELOPE > deepest(limits):
            if limits.nesting < MAX_NESTING:
                detail = f"{limits.nesting} levels deep; flatten it, or raise limits.nesting"
            else:
                detail = f"{MAX_NESTING} levels deep, the most that limits.nesting can allow; flatten it"
            raise Problem(413, f"An input is nested more than {detail}.")
        if scanner.fields > MAX_FIELDS:
            raise Problem(422, f"The body has more than {MAX_FIELDS} fields, but {THE_FIELDS}.")
