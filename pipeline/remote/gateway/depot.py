"""The files that go to and from one worker."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.core.files import File
from pipeline.core.records import Batch
from pipeline.core.values import FILE, FILE_AS_TEXT, PICKLE_WITH_FILES
from pipeline.index.contract import Files
from pipeline.remote.protocol.frames import ProtocolError
from pipeline.remote.protocol.messages import Piece
from pipeline.remote.transfers import pieces_of

_SENT_AHEAD = 32_000_000
"""The most bytes of files that go with a batch. The worker fetches the rest as it needs them."""
_KEY = re.compile(rb"(?:\xb8|\x8c\x18)([0-9a-f]{24})")  # As msgpack and pickle write text of that length.


class Depot:
    def __init__(self, files: Files) -> None:
        self._files = files
        self._drafts: dict[str, Path] = {}

    def take(self, piece: Piece) -> None:
        """After DiskFull, call it again."""
        self._files.require_room(len(piece.data), for_new_job=False)
        if piece.key not in self._drafts:
            self._drafts[piece.key] = self._files.create(piece.key)[1]
        with self._drafts[piece.key].open("ab") as stream:
            stream.write(piece.data)

    def require(self, files: Iterable[File]) -> None:
        if not all(file.key in self._drafts for file in files):
            raise ProtocolError("a message names a file that was not sent")

    def clear(self) -> None:
        """Removes those that no commit has taken."""
        if self._drafts:
            self._files.discard(self._drafts)
            self._drafts = {}

    def frames(self, key: str) -> Iterator[bytes]:
        """None at all for a file that is gone."""
        try:
            stream = self._files.path(key).open("rb")
        except FileNotFoundError:
            return
        yield from pieces_of(key, stream)

    def named_in(self, batch: Batch) -> list[str]:
        """A guess, made without unpickling anything, which saves a round trip for each file that it finds."""
        keys: list[str] = []
        left = _SENT_AHEAD
        for record in batch.records:
            for value in record.value if isinstance(record.value, tuple) else [record.value]:
                if isinstance(value, bytes) and value[:1] in (FILE, FILE_AS_TEXT, PICKLE_WITH_FILES):
                    for key in map(bytes.decode, _KEY.findall(value)):
                        with contextlib.suppress(OSError):
                            if (left := left - self._files.path(key).stat().st_size) < 0:
                                return keys
                            keys.append(key)
        return keys
