"""Where a body is kept while it comes in."""

import mmap
import tempfile
from pathlib import Path
from typing import IO

from pipeline.http.body.messages import Body

_IN_MEMORY = 1024 * 1024


class Store:
    """Bytes in memory while they are few, then in a file with no name, which no crash can leave behind."""

    def __init__(self, scratch: Path) -> None:
        self.size = 0
        self._scratch = scratch
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, piece: bytes) -> None:
        self.size += len(piece)
        if self._file is None and self.size > _IN_MEMORY:
            self._file = tempfile.TemporaryFile(dir=self._scratch)  # noqa: SIM115 (it outlives this call)
            self._file.write(self._memory)
            self._memory.clear()
        if self._file is None:
            self._memory += piece
        else:
            self._file.write(piece)

    def whole(self) -> Body:
        """A mapping outlives `close`, and frees the file's space when the last view of it goes."""
        if self._file is None:
            return bytes(self._memory)
        self._file.flush()
        return mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
