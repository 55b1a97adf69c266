"""Defines what a call can raise. Each error keeps its fields in `args`, so that it can be pickled."""

from typing import Any

from pipeline.core.errors import PipelineError

_ERRORS_SHOWN = 3


class InputError(PipelineError):
    """Why one input has no output. `stage` is None for an input that could not be sent."""

    def __init__(self, index: int, stage: str | None, code: str, message: str) -> None:
        super().__init__(index, stage, code, message)
        self.index = index
        self.stage = stage
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"input {self.index}{f' at {self.stage}' if self.stage else ''}: {self.code}: {self.message}"


class JobFailed(PipelineError):
    """A job ended without an output for every input. `outputs` has the good ones in their places, and None between."""

    def __init__(self, id: str, status: str, outputs: list[Any], errors: list[InputError]) -> None:
        super().__init__(id, status, outputs, errors)
        self.id = id
        self.status = status
        self.outputs = outputs
        self.errors = errors

    def __str__(self) -> str:
        ending = {"timed_out": "timed out", "cancelled": "was cancelled"}.get(self.status, self.status)
        lines = [f"job {self.id} {ending}, with no output for {len(self.errors)} of {len(self.outputs)} inputs:"]
        lines += map(str, self.errors[:_ERRORS_SHOWN])
        if (more := len(self.errors) - _ERRORS_SHOWN) > 0:
            lines.append(f"and {more} more")
        return "\n  ".join(lines)

    def __repr__(self) -> str:
        return f"JobFailed({str(self)!r})"


class Refused(PipelineError):
    """The server refused the request. `status` is the HTTP status."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} ({self.status})"


class RefusedByOther(Refused):
    """The answer was not the server's, so it says nothing about any input."""


class Unreachable(PipelineError, ConnectionError):
    """No answer came for as long as the client keeps trying."""

    exit_status = 3


class Timeout(PipelineError, TimeoutError):
    """The job had not ended within the `timeout` of the call."""
