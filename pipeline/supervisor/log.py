"""The one log: each line with its time and where it came from."""

import contextlib
import re
import time
from collections.abc import Iterable
from typing import TextIO

OWN = "pipeline"


class Log:
    def __init__(self, stream: TextIO, sources: Iterable[str]) -> None:
        self._stream = stream
        self._width = max(map(len, [OWN, *sources]))

    def write(self, source: str, text: str) -> None:
        """A caller's text can be in it, so no line goes without its source, and nothing can steer a terminal."""
        opening = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {source:<{self._width}} | "
        lines = [re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", _escape, line) for line in _without_colour(text).splitlines()]
        text, encoding = "".join(f"{opening}{line}\n" for line in lines), self._stream.encoding or "utf-8"
        with contextlib.suppress(OSError):  # A log that nobody reads, or a full disk, is no reason to stop serving.
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()


def _without_colour(text: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*[mAK]", "", text)


def _escape(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"
