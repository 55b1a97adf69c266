"""The one log: each line with its time and where it came from."""

import contextlib
import json
import re
import time
from collections.abc import Iterable
from typing import TextIO

from pipeline.core.text import timestamp

OWN = "pipeline"

_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")


class Log:
    def __init__(self, stream: TextIO, sources: Iterable[str], *, as_json: bool = False, pipeline: str = "") -> None:
        self._pipeline = pipeline
        self._stream = stream
        self._width = max(map(len, [OWN, *sources]))
        self.is_json = as_json

    def of_pipeline(self, name: str) -> "Log":
        """The same log, with that name in each line."""
        return Log(self._stream, [" " * self._width], as_json=self.is_json, pipeline=name)

    def write(self, source: str, text: str, *, is_notice: bool = False) -> None:
        """A caller's text can be in it, so no line goes without its source."""
        if self.is_json:
            level = "warning" if is_notice else "info"
            records = [("error" if _TRACEBACK in own else level, own) for own in _records(harmless_lines(text))]
            self._print([json.dumps(self._fields(source, level) | {"message": own}) for level, own in records])
        else:
            opening = self._opening(source)
            self._print([opening + line for line in harmless_lines("notice: " * is_notice + text)])

    def write_jobs(self, objects: str) -> None:
        """Each line is a JSON object, and stays one."""
        lines = re.sub(r"[^\n -~]+", lambda match: json.dumps(match[0])[1:-1].replace("\x7f", r"\u007f"), objects)
        if self.is_json:
            opening, closing = (
                json.dumps(self._fields("job", "info") | {"message": "a job ended"})[:-1] + ', "job": ',
                "}",
            )
        else:
            opening, closing = self._opening("job"), ""
        self._print([opening + lines.replace("\n", f"{closing}\n{opening}") + closing])

    def _fields(self, source: str, level: str) -> dict[str, str]:
        fields = {"time": timestamp(time.time()), "level": level, "source": source}
        return fields | ({"pipeline": self._pipeline} if self._pipeline else {})

    def _opening(self, source: str) -> str:
        if self._pipeline:
            source = self._pipeline if source == OWN else f"{self._pipeline}/{source}"
        return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {source:<{self._width}} | "

    def _print(self, lines: Iterable[str]) -> None:
        text, encoding = "".join(f"{line}\n" for line in lines), self._stream.encoding or "utf-8"
        with contextlib.suppress(OSError):  # A log that nobody reads, or a full disk, is no reason to stop serving.
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            self._stream.flush()


def ends_inside_traceback(text: str) -> bool:
    """Python writes one a few lines at a time."""
    last = text.removesuffix("\n").rpartition("\n")[2]
    return _TRACEBACK in text and (not last or last.startswith((" ", *_CHAINED)) or _TRACEBACK in last)


def _records(lines: Iterable[str]) -> list[str]:
    """A traceback takes what was written with it, since nothing marks where a message of several lines ends."""
    records: list[list[str]] = []
    for line in lines:
        is_open = records and _TRACEBACK in records[-1][0]
        if is_open and (
            _TRACEBACK not in line or line.startswith(" ") or "".join(records[-1][-2:]).startswith(_CHAINED)
        ):
            records[-1].append(line)
        else:
            records.append([line])
    return list(map("\n".join, records))


def harmless_lines(text: str) -> list[str]:
    """With no colours and nothing else that can steer a terminal."""
    lines = re.sub(r"\x1b\[[0-9;]*[mAK]", "", text).splitlines()
    return [re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", _escape, line) for line in lines]


def _escape(match: re.Match[str]) -> str:
    return f"\\x{ord(match[0]):02x}"
