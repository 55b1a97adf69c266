"""Why a request is refused, in the words that its caller gets."""

import math
from collections.abc import Mapping

from pipeline.core.config import Limits
from pipeline.core.jobs import BRIEF_SECONDS, KeyReused, Refusal, UnknownFunction
from pipeline.index.contract import QueueLimit

_LONGEST_RETRY_AFTER = 60
_LONGEST_QUOTE = 60


class Problem(Exception):
    """A refusal. `status` is HTTP's, also where there is no server."""

    def __init__(self, status: int, detail: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(detail)
        self.status = status
        self.detail = detail
        self.headers = headers


def quoted(text: str) -> str:
    """A caller's text for a message, cut short and with its control characters escaped."""
    shown = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text[:_LONGEST_QUOTE])
    return f"`{shown}...`" if len(text) > _LONGEST_QUOTE else f"`{shown}`"


def unavailable(detail: str) -> Problem:
    return Problem(503, detail, {"Retry-After": "1"})


def no_such_job() -> Problem:
    return Problem(
        404,
        "There is no such job. One that has ended is forgotten after keep_results, or after "
        f"{BRIEF_SECONDS:g} s if /predict has returned its outputs; set job_log to keep and log the slow ones.",
    )


def not_admitted(refusal: Refusal, limits: Limits) -> Problem:
    """For a job that the index has turned down."""
    if isinstance(refusal, UnknownFunction):
        return Problem(422, f"`function` is unknown: {refusal}.")
    if isinstance(refusal, KeyReused):
        return Problem(422, "This Idempotency-Key belongs to a job with other content; use a new key for a new job.")
    return queue_is_full(QueueLimit(limits.queued, refusal))


def queue_is_full(error: QueueLimit) -> Problem:
    seconds = min(_LONGEST_RETRY_AFTER, max(1, math.ceil(error.retry_after)))
    return Problem(429, str(error), {"Retry-After": str(seconds)})
