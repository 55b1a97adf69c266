"""Takes a `multipart/form-data` body apart as it comes. A subclass says what its parts mean."""

import re
from abc import ABC, abstractmethod
from email.utils import collapse_rfc2231_value, decode_params, unquote
from itertools import islice

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError

from pipeline.jobs.body.error_messages import too_large_field
from pipeline.jobs.body.uploads import Uploads
from pipeline.jobs.refusals import Problem, quoted

MOST_TEXT = 1024 * 1024
"""In all the parts that are no files."""
_MOST_PARAMETERS = 64
"""That are read of a part's header. The longest file name, continued from line to line, takes fewer."""
# docs/files.md promises file names as they were sent, and no library reads them all. python-multipart drops
# `filename*`, in which .NET and others send a name outside ASCII. `email.message` takes quadratic time: 19 ms for one
# header of 4,000 semicolons, during which the event loop would stand still.
_PARAMETER = re.compile(r';\s*+([^\s=;]++)\s*+=\s*+("(?:[^"\\]++|\\.)*+"|[^;]*)')


class FormReader(ABC):
    def __init__(self, boundary: str, uploads: Uploads) -> None:
        self._uploads = uploads
        self._header_name, self._header_value, self._disposition = bytearray(), bytearray(), b""
        self._name = ""
        self._text: bytearray | None = None
        self._text_bytes = self._longest = 0
        self._is_complete = False
        try:
            self._parser = MultipartParser(
                boundary.encode("latin-1"),
                {
                    "on_header_field": lambda data, start, end: self._header_name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: self._header_value.extend(data[start:end]),
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_part_end": self._on_part_end,
                    "on_end": self._on_end,
                },
            )
        except FormParserError:
            raise Problem(400, "The boundary in Content-Type is too long.") from None

    def feed(self, piece: bytes) -> None:
        try:
            self._parser.write(piece)
        except FormParserError:
            detail = "The body is not valid multipart; check that its boundary is the one in Content-Type."
            raise Problem(400, detail) from None

    @abstractmethod
    def _begin_part(self, name: str, file_name: str | None) -> None:
        """It must begin an upload, or call `_expect_text`."""

    @abstractmethod
    def _take_text(self, name: str, text: str) -> None: ...

    def _expect_text(self, name: str, longest: int) -> None:
        self._name, self._longest, self._text = name, longest, bytearray()

    def _require_complete(self) -> None:
        if not self._is_complete:
            raise Problem(400, "The multipart body ends before its closing boundary.")

    def _on_header_end(self) -> None:
        """The parser limits the number of a part's headers, and their length."""
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._disposition or bytes(self._header_value)
        self._header_name.clear()
        self._header_value.clear()

    def _on_headers_finished(self) -> None:
        disposition, self._disposition = self._disposition, b""
        self._begin_part(*_names_in(disposition))

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._text is None:
            self._uploads.write(memoryview(data)[start:end])
            return
        self._text += data[start:end]
        self._text_bytes += end - start
        if self._text_bytes > MOST_TEXT:
            raise Problem(413, f"The parts that have no file name hold over {MOST_TEXT} bytes; send them as files.")
        if len(self._text) > self._longest:
            raise too_large_field(self._name, self._longest)

    def _on_part_end(self) -> None:
        if self._text is None:
            self._uploads.end()
            return
        try:
            text, self._text = self._text.decode("utf-8-sig"), None
        except UnicodeDecodeError:
            detail = f"A part named {quoted(self._name)} has no file name, so it must be UTF-8 text, but it is not."
            raise Problem(422, detail) from None
        self._take_text(self._name, text)

    def _on_end(self) -> None:
        self._is_complete = True


def _names_in(disposition: bytes) -> tuple[str, str | None]:
    """A part's name, and its file's."""
    try:
        text = disposition.decode()
    except UnicodeDecodeError:  # curl on Windows sends a name in the system's code page, and does not say so.
        text = disposition.decode("cp1252", "replace")
    found = islice(_PARAMETER.finditer(f";{text}"), _MOST_PARAMETERS)
    pairs = [(match[1].lower(), match[2].strip()) for match in found]
    try:
        # Where `filename*` is there too, it comes last, and it is the exact one.
        given = {key: _parameter_text(value) for key, value in decode_params([("", ""), *pairs])}
    except (ValueError, TypeError):
        given = {}
    if "name" not in given:
        raise Problem(400, 'A part has no name; it needs `Content-Disposition: form-data; name="inputs"`.')
    return given["name"], given.get("filename")


def _parameter_text(value: str | tuple[str | None, str | None, str]) -> str:
    text = unquote(value) if isinstance(value, str) else collapse_rfc2231_value((*value[:2], unquote(value[2])))
    return text.encode(errors="replace").decode()
