"""The one log: each line with its time and where it came from."""

import contextlib
import json
import re
import time
from collections.abc import Iterable
from typing import TextIO

from pipeline.core.text import timestamp

OWN = "pipeline"


class Log:
    def __init__(self, stream: TextIO, sources: Iterable[str], *, as_json: bool = False, pipeline: str = "") -> None:
        self._pipeline = pipeline
        self._stream = stream
        self._width = max(map(len, [OWN, *sources]))
        self._as_json = as_json

    def of_pipeline(self, name: str) -> "Log":
        """The same log, with that name in each line."""
        return Log(self._stream, [" " * self._width], as_json=self._as_json, pipeline=name)

    def write(self, source: str, text: str, *, is_notice: bool = False) -> None:
        """A caller's text can be in it, so no line goes without its source."""
        if self._as_json:
            fields = {"time": timestamp(time.time()), "level": "warning" if is_notice else "info", "source": source}
            fields |= {"pipeline": self._pipeline} if self._pipeline else {}
            lines = [json.dumps(fields | {"message": line}) for line in harmless_lines(text)]
        else:
            if self._pipeline:
                source = self._pipeline if source == OWN else f"{self._pipeline}/{source}"
            opening = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {source:<{self._width}} | "
            lines = [opening + line for line in harmless_lines("notice: " * is_notice + text)]
        text, encoding = "".join(f"{line}\n" for line in lines), self._stream.encoding or "utf-8"
        with contextlib.suppress(OSError):  # A log that nobody reads, or a full disk, is no reason to stop serving.
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()


def harmless_lines(text: str) -> list[str]:
    """With no colours and nothing else that can steer a terminal."""
    lines = re.sub(r"\x1b\[[0-9;]*[mAK]", "", text).splitlines()
    return [re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", _escape, line) for line in lines]


def _escape(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"
