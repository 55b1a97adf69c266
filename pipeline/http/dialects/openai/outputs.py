"""Reads a job's outputs for a reply, checks their shape, and turns a failed input into an error."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import Meta, Struct

from pipeline.core.jobs import Job, Result
from pipeline.core.states import Code, Failure
from pipeline.http.delivery import job_response, large_reply
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service
from pipeline.jobs import replies
from pipeline.jobs.body.error_messages import reason
from pipeline.jobs.refusals import Problem

Count = Annotated[int, Meta(ge=0)]
_T = TypeVar("_T")
_INPUT_NAMES = {"embeddings": "input[{}]", "rerank": "documents[{}]", "chat": "messages", "transcription": "file"}


class Usage(Struct, frozen=True, omit_defaults=True):
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    total_tokens: Count | None = None
    prompt_tokens_details: dict[str, Any] | None = None
    completion_tokens_details: dict[str, Any] | None = None

    @property
    def total(self) -> int:
        return self.prompt_tokens + self.completion_tokens if self.total_tokens is None else self.total_tokens


def total_of(usages: Iterable[Usage]) -> dict[str, int]:
    prompts, totals = zip(*[(usage.prompt_tokens, usage.total) for usage in usages], strict=True)
    return {"prompt_tokens": sum(prompts), "total_tokens": sum(totals)}


def shaped(value: object, kind: Any, options: ReplyOptions, expected: str) -> Any:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise wrong_shape(options, expected, reason(error)) from None


def wrong_shape(options: ReplyOptions, expected: str, instead: str) -> ApiError:
    detail = f"For {options.task}, the last stage must give {expected}, but it has not: {instead}."
    return ApiError(500, detail, code=Code.BAD_OUTPUT.value)


async def outputs_of(
    service: Service, job: Job, options: ReplyOptions, translate: Callable[[int, Any], _T]
) -> list[_T]:
    """Those of a job that has ended. Raises the error of its inputs, if one has failed."""
    failures: list[tuple[int, Failure]] = []

    def of_slice(start: int, results: Sequence[Result]) -> list[_T]:
        outcomes = list(enumerate([result.outcome for result in results], start))
        failures.extend((at, own) for at, own in outcomes if isinstance(own, Failure))
        values = () if job.status != "succeeded" else outcomes
        return [
            translate(at, replies.value_of(own, job.id, service.config.root_path))
            for at, own in values
            if not isinstance(own, Failure)
        ]

    if job_response.is_small(job):
        outputs = of_slice(0, job.results)
    else:
        async with contextlib.aclosing(large_reply.slices(service, job)) as slices:
            outputs = [output async for own in slices for output in await large_reply.encoded(service, of_slice, *own)]
    if failures:
        raise _problem_of(options, *min(failures, key=lambda failed: failed[1].code is Code.INVALID_INPUT))
    return outputs


def _problem_of(options: ReplyOptions, index: int, failure: Failure) -> Problem:
    name, code = _INPUT_NAMES[options.task].format(index), failure.code
    if code is Code.INVALID_INPUT:
        return ApiError(400, f"The model refuses `{name}`: {failure.message}", name, code.value)
    if code is Code.QUEUE_TIMEOUT:  # It never failed, so another try may well succeed.
        return Problem(504, f"The model was too busy: {failure.message}.")
    return ApiError(
        409 if code is Code.CANCELLED else 500, f"The model failed on `{name}`: {failure.message}", name, code.value
    )
