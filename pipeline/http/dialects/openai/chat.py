"""`/v1/chat/completions`: the list of messages is the one input, and the output is a text or a stream of texts."""

import contextlib
from collections.abc import AsyncGenerator, Iterable, Sequence
from typing import Any

import msgspec
from msgspec import Raw, Struct

from pipeline.core.jobs import Event, Job
from pipeline.http.delivery import event_pages
from pipeline.http.delivery.large_reply import JobChanged
from pipeline.http.dialects.openai.chat_message import Delta, Message, has_whole_message
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import REQUIRED, Fields
from pipeline.http.dialects.openai.outputs import outputs_of
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service
from pipeline.jobs import replies
from pipeline.jobs.body.decoding import UNDECODABLE
from pipeline.jobs.body.input_check import check_input
from pipeline.jobs.refusals import unavailable

_MESSAGES = 'a list of at least one message, such as {"role": "user", "content": "Hello"}'


class _Message(Struct):
    role: str


class _StreamOptions(Struct):
    include_usage: bool | None = None


def translate(fields: Fields, model: str) -> tuple[list[Raw], ReplyOptions]:
    has_messages = bool(fields.peek("messages", list[_Message], _MESSAGES, REQUIRED))
    messages = fields.take("messages", Raw, _MESSAGES)
    with contextlib.suppress(*UNDECODABLE):
        check_input(messages, msgpack=False)
        if has_messages:
            return [messages], _options(fields, model)
    raise ApiError(400, f"`messages` must be {_MESSAGES}, with no number out of range.", "messages", "invalid_value")


def _options(fields: Fields, model: str) -> ReplyOptions:
    fields.refuse("n", (1,), "each request gets one choice, so send it several times")
    for name in ("logprobs", "top_logprobs"):
        fields.refuse(name, (False,), "an output has no place for the probabilities of its tokens")
    fields.refuse("modalities", (["text"],), "an output is text")
    fields.refuse("functions", ([],), "send `tools` instead")
    streams = fields.take("stream", bool, "true or false", False)
    stream_options = fields.take("stream_options", _StreamOptions, "an object", _StreamOptions())
    return ReplyOptions("chat", model, streams=streams, streams_usage=bool(stream_options.include_usage))


async def answer(service: Service, job: Job, options: ReplyOptions) -> object:
    [output], message = await outputs_of(service, job, options, lambda _, value: value), Message(options)
    if not has_whole_message(output):
        events, after = list[Event](), 0
        while (page := await service.reads.do(event_pages.events_after(job.id, after))) and page.events:
            events, after = events + _for_caller(service, page.events), page.events[-1].id
        if page is None:
            raise JobChanged
        _deltas(service, job.id, message, _of_last_run(events))
    message.conclude(output)
    choice = {"index": 0, "message": message.whole(), "finish_reason": message.finish_reason, "logprobs": None}
    return _envelope(job, options, "chat.completion") | {"choices": [choice], "usage": _usage(message)}


async def stream(service: Service, job: Job, options: ReplyOptions) -> AsyncGenerator[list[object], None]:
    """The protocol's chunks, as many at a time as have come. Raises Problem."""
    message, envelope = Message(options), _envelope(job, options, "chat.completion.chunk")
    opening: Delta = {"role": "assistant", "content": ""}

    def chunks(deltas: Iterable[Delta], finish_reason: str | None = None) -> list[object]:
        nonlocal opening
        made: list[object] = []
        for delta in deltas:
            choice, opening = {"index": 0, "delta": opening | delta, "finish_reason": finish_reason}, {}
            made.append(envelope | {"choices": [choice]} | ({"usage": None} if options.streams_usage else {}))
        return made

    async with contextlib.aclosing(event_pages.follow(service, job.id, 0)) as pages:
        async for events, ended in pages:
            events = _for_caller(service, events)
            if opening:  # Nothing has gone out, so a run that was given up is of no account.
                events = _of_last_run(events)
            if made := chunks(_deltas(service, job.id, message, events)):
                yield made
            if ended is not None:
                [output] = await outputs_of(service, ended, options, lambda _, value: value)
                made = chunks(message.conclude(output)) + chunks([{}], message.finish_reason)
                yield made + [envelope | {"choices": [], "usage": _usage(message)}] * options.streams_usage
                return
    raise unavailable("The answer was cut off, because the server is stopping or the job was deleted.")


def _for_caller(service: Service, events: Sequence[Event]) -> list[Event]:
    """An earlier stage's chunks are not the answer, since later stages may still change it."""
    last = next(reversed(service.config.stages))
    return [event for event in events if event.stage == last and not event.part]


def _of_last_run(events: Sequence[Event]) -> Sequence[Event]:
    return events[max([at for at, event in enumerate(events) if event.data is None], default=0) :]


def _deltas(service: Service, id: str, message: Message, events: Sequence[Event]) -> list[Delta]:
    deltas = []
    for event in events:
        if event.data is None:
            message.start_again()
        elif delta := message.add(replies.value_of(event.data, id, service.config.root_path)):
            deltas.append(delta)
    return deltas


def _envelope(job: Job, options: ReplyOptions, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{job.id}", "object": kind, "created": int(job.created_at), "model": options.model}


def _usage(message: Message) -> dict[str, Any]:
    usage = message.usage
    counts = {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
    return dict(msgspec.to_builtins(usage)) | counts | {"total_tokens": usage.total}
