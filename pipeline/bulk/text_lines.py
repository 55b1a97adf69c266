"""Reads an input file as lines of text, none longer than `--max-row`."""

import codecs
import gzip
import io
import json
import re
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from pipeline.bulk.rows import MAX_ROW, BadFile, Row

_BLOCK = 1 << 20
_IN_MEMORY = 8 << 20
_START_SHOWN = 100
_OTHER_KINDS = {
    b"PK\x03\x04": "a workbook or a ZIP archive; save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "a workbook; save the sheet as CSV",
    b"PAR1": "a Parquet file; give --format parquet",
    b"%PDF": "a PDF; to send files as they are, put them in a folder and name that",
}
_CONTROL = re.compile("[\x01-\x08\x0e-\x19]")
_STRAY_CONTROLS = 40
_UNDECODED = re.compile("[\udc80-\udcff]")
# A Western word has an accent here and there, where other scripts have whole words of high bytes.
_ANOTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{4}|(?:[\x81-\x90].){3}")


class LongLine(str):
    """Stands for a line that is over the limit, and has only its start."""


class TextFile:
    def __init__(self, path: Path, encoding: str | None, max_row: int | None) -> None:
        self.path = path
        self._max_row = max_row or MAX_ROW
        self.surely_fits = max(1, min(_BLOCK, self._max_row // 4))
        """This many characters can be held without measuring them."""
        self.too_long = f"is longer than {self._max_row:,} bytes; raise --max-row if the pipeline's limits.body allows"
        with path.open("rb") as file:
            self._is_gzip = file.read(2) == b"\x1f\x8b"
        with self._bytes() as file:
            opening = file.read(4096)
        for magic, kind in _OTHER_KINDS.items():
            if opening.startswith(magic):
                raise BadFile(f"{path} is {kind}.")
        self.encoding = _known(encoding) if encoding else self._detect(opening)
        with self.open() as text:
            sample = text.read(4096)
            self._is_fenced = sample.lstrip().startswith("```")
            if 8 * sample.count("\0") > len(sample) or len(_CONTROL.findall(sample)) > _STRAY_CONTROLS:
                raise BadFile(
                    f"{path} is no text in {self.name}. Name its --encoding; "
                    "or to send files as they are, put them in a folder and name that."
                )

    @property
    def name(self) -> str:
        return {"utf-8-sig": "UTF-8", "cp1252": "Windows-1252"}.get(self.encoding, self.encoding.upper())

    def open(self) -> IO[str]:
        """Every line ending reads as \\n. A byte that does not decode is kept, to fail its own row."""
        return io.TextIOWrapper(self._bytes(), self.encoding, "surrogateescape")

    def lines(self) -> Iterator[str]:
        """A Markdown fence round the whole file reads as blank lines."""
        with self.open() as text:
            while line := text.readline(self.surely_fits):
                if line[-1] != "\n":
                    pieces = self._pieces_of_line(line, text)
                    if (whole := self.joined(pieces)) is None:
                        deque(pieces, 0)
                        yield LongLine(f"{printable(line[:_START_SHOWN])}...\n")
                        continue
                    line = whole
                # docs/batch-files.md allows joined exports. Each starts with a byte-order mark, and `copy` adds Ctrl-Z.
                line = line.removeprefix("\ufeff").removesuffix("\x1a")
                yield "\n" if self._is_fenced and line.startswith("```") else line

    def joined(self, pieces: Iterable[str]) -> str | None:
        """None if they are over the limit. They wait on disk until that is known, so a refusal takes no memory."""
        with tempfile.SpooledTemporaryFile(_IN_MEMORY) as spool:
            for piece in pieces:
                spool.write(piece.encode(errors="surrogatepass"))
                if spool.tell() > self._max_row:
                    return None
            spool.seek(0)
            return spool.read().decode(errors="surrogatepass")

    def fault_in(self, text: str, line: int) -> Row | None:
        if isinstance(text, LongLine):
            return Row(printable(text), f"line {line} {self.too_long}")
        if text.isascii() or not _UNDECODED.search(text):
            return None
        problem = f"line {line} is not {self.name} text; mend it, or name the file's --encoding"
        return Row(printable(text), problem)

    def _pieces_of_line(self, piece: str, text: IO[str]) -> Iterator[str]:
        while piece:
            yield piece
            piece = "" if piece[-1] == "\n" else text.readline(self.surely_fits)

    def _bytes(self) -> io.BufferedReader | gzip.GzipFile:
        return gzip.open(self.path) if self._is_gzip else self.path.open("rb")

    def _detect(self, opening: bytes) -> str:
        """One library call tells the Unicode encodings apart.

        The rest is here because docs/batch-files.md promises two things that no codec does: Excel's Windows-1252 is
        found without a flag, and a few bad bytes in a UTF-8 file fail only their own rows.
        """
        if (encoding := json.detect_encoding(opening)) != "utf-8":
            return encoding
        good = bad = foreign = 0  # Valid UTF-8 beyond ASCII, bytes that are not, and words in other scripts.
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        with self._bytes() as file:
            while block := file.read(_BLOCK):
                if not (text := decoder.decode(block)).isascii():
                    undecoded = len(_UNDECODED.findall(text))
                    good += len(text) - len(text.encode("ascii", "ignore")) - undecoded
                    bad += undecoded
                    foreign += len(_ANOTHER_SCRIPT.findall(block)) if undecoded else 0
        if good >= (bad := bad + len(decoder.getstate()[0])):
            return "utf-8-sig"
        if (good or 50 * foreign > bad) and b"\0" not in opening:
            raise BadFile(
                f"{self.path} is not UTF-8, and does not look like Windows-1252 throughout. "
                "Name its --encoding, such as cp1252, cp1251, shift_jis, gbk or utf-8."
            )
        return "cp1252"


def printable(text: str) -> str:
    return re.sub("[\ud800-\udfff]", "\ufffd", text.removesuffix("\n"))


def _known(encoding: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise BadFile(f"there is no --encoding {encoding!r}; try utf-8, utf-16 or cp1252.") from None
    return "utf-8-sig" if (name := codecs.lookup(encoding).name) == "utf-8" else name


class LineReader:
    def __init__(self, text: TextFile) -> None:
        self._text = text
        self.description = f"lines in {text.name}; each input is one line"

    def rows(self) -> Iterator[Row]:
        for number, line in enumerate(self._text.lines(), 1):
            if line.strip():
                yield self._text.fault_in(line, number) or Row(line.removesuffix("\n"))
