"""Reads a file of requests a line at a time, and finds the lines that keep it from running."""

import contextlib
import hashlib
import json
from collections.abc import Generator
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from pipeline.core.request_files import BadLine
from pipeline.jobs.body.decoding import UNDECODABLE
from pipeline.jobs.body.error_messages import malformed_json, reason
from pipeline.jobs.refusals import quoted

MOST_BYTES = 200 * 1024 * 1024
MOST_REQUESTS = 50_000

_MOST_REPORTED = 100
_LONGEST_ID = 512
_SHAPE = 'It must be an object such as {"custom_id": "a", "method": "POST", "url": "/v1/embeddings", "body": {...}}'


class _Entry(Struct):
    custom_id: str
    url: str
    body: Raw
    method: str = "POST"


class _Model(Struct):
    model: str


class Line(Struct, frozen=True):
    number: int
    """In the file, from 1, with its blank lines."""
    custom_id: str
    url: str
    body: bytes


def read_lines(path: Path) -> Generator[Line | BadLine, None, None]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    with path.open(encoding=encoding, errors="surrogateescape" if encoding.startswith("utf-8") else "replace") as file:
        for number, line in enumerate(file, 1):
            if text := line.strip().strip("\ufeff\x1a"):  # Files that were joined have byte-order marks inside.
                yield _parsed(number, text)


def first_model(path: Path) -> str | None:
    """The model of the first request, or the empty text if it names none. None if that line is no request."""
    with contextlib.closing(read_lines(path)) as lines:
        if not isinstance(first := next(lines, None), Line):
            return None
    with contextlib.suppress(*UNDECODABLE, RecursionError):
        return msgspec.json.decode(first.body, type=_Model).model
    return ""


def check(path: Path, endpoint: str) -> tuple[int, list[BadLine]]:
    """Counts the requests. A bad line has no `custom_id` of its own to be answered under, so it fails the batch."""
    count, bad, seen = 0, list[BadLine](), dict[bytes, int]()
    with contextlib.closing(read_lines(path)) as lines:
        for count, line in enumerate(lines, 1):
            if count > MOST_REQUESTS:
                return count, [*bad, BadLine("too_many_requests", f"The file has more than {MOST_REQUESTS} requests.")]
            if mistake := line if isinstance(line, BadLine) else _mistake_in(line, endpoint, seen):
                bad.append(mistake)
            if len(bad) == _MOST_REPORTED:
                break
    return count, bad if count else [BadLine("empty_file", "The file has no request.")]


def _parsed(number: int, text: str) -> Line | BadLine:
    try:
        entry = msgspec.json.decode(text.encode(), type=_Entry)
    except UnicodeEncodeError:
        return BadLine("invalid_json_line", f"Line {number} is not in UTF-8; save the file as that.", number)
    except (*UNDECODABLE, RecursionError) as error:
        is_json = isinstance(error, msgspec.ValidationError)
        why = f"{reason(error)}. {_SHAPE}." if is_json else malformed_json(text.encode(), error, "input")
        return BadLine("invalid_json_line", f"Line {number} cannot be read. {why[0].upper()}{why[1:]}", number)
    if entry.method.upper() != "POST" or not 0 < len(entry.custom_id) <= _LONGEST_ID:
        message = f"Line {number} must have the `method` POST, and a `custom_id` of 1 to {_LONGEST_ID} characters."
        return BadLine("invalid_request", message, number)
    return Line(number, entry.custom_id, entry.url, bytes(entry.body))


def _mistake_in(line: Line, endpoint: str, seen: dict[bytes, int]) -> BadLine | None:
    number = line.number
    if (first := seen.setdefault(hashlib.blake2b(line.custom_id.encode(), digest_size=16).digest(), number)) != number:
        message = f"Line {number} has the `custom_id` {quoted(line.custom_id)}, as line {first} has."
        return BadLine("duplicate_custom_id", message, number)
    if line.url != endpoint:
        return BadLine(
            "invalid_url", f"Line {number} is for {quoted(line.url)}, but the batch is for {endpoint}.", number
        )
    return None
