"""`/v1/audio/transcriptions`: the file is the input, and the output is its text, with or without segments."""

import html
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from starlette.responses import PlainTextResponse

from pipeline.core.jobs import Job
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import Fields
from pipeline.http.dialects.openai.outputs import outputs_of, shaped
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service

_TEXT = "a text, or a dict with `text` and perhaps `segments`, each of which has `start`, `end` and `text`"
_Seconds = Annotated[float, Meta(ge=0, le=1e9)]


class _Segment(Struct):
    """The clients' types ask for every field, so those that the predictor leaves out are 0."""

    start: _Seconds
    end: _Seconds
    text: str
    id: int = 0
    seek: int = 0
    tokens: list[int] = []
    temperature: float = 0.0
    avg_logprob: float = 0.0
    compression_ratio: float = 0.0
    no_speech_prob: float = 0.0


class _Output(Struct):
    text: str
    segments: list[_Segment] | None = None
    words: list[dict[str, Any]] | None = None
    language: str | None = None
    duration: _Seconds | None = None
    usage: dict[str, Any] | None = None


def translate(fields: Fields, model: str) -> ReplyOptions:
    formats = Literal["json", "text", "verbose_json", "srt", "vtt"]
    format = fields.take("response_format", formats, "json, text, verbose_json, srt or vtt", "json")
    fields.refuse("stream", ("false", "False"), "a transcription is sent whole")
    fields.refuse("include", ([],), "an output has no place for logprobs")
    return ReplyOptions("transcription", model, format, language=fields.peek("language", str, "a text") or "")


async def answer(service: Service, job: Job, options: ReplyOptions) -> object:
    def item(index: int, value: Any) -> Any:
        if isinstance(value, list):  # The chunks of a predictor that streams.
            value = "".join(shaped(value, list[str], options, _TEXT))
        return shaped(value if isinstance(value, dict) else {"text": value}, _Output, options, _TEXT)

    [output] = await outputs_of(service, job, options, item)
    if options.format == "text":
        return PlainTextResponse(output.text + "\n")
    if options.format in ("srt", "vtt"):
        return PlainTextResponse(_subtitles(output.segments, is_vtt=options.format == "vtt"))
    reply = {"text": output.text, "usage": output.usage}
    if options.format == "verbose_json":
        for number, segment in enumerate(segments := output.segments or []):
            segment.id = number
        duration = (
            max([segment.end for segment in segments], default=0.0) if output.duration is None else output.duration
        )
        reply |= {"task": "transcribe", "language": output.language or options.language, "duration": duration}
        reply |= {"segments": output.segments, "words": output.words}
    return {name: value for name, value in reply.items() if value is not None}


def _subtitles(segments: list[_Segment] | None, *, is_vtt: bool) -> str:
    if segments is None:
        detail = "This model gives no `segments`, which subtitles need; ask for json, text or verbose_json."
        raise ApiError(400, detail, "response_format", "unsupported_parameter")
    cues = ["WEBVTT"] * is_vtt
    for number, segment in enumerate(segments, 1):
        times = " --> ".join(_time(seconds, "." if is_vtt else ",") for seconds in (segment.start, segment.end))
        text = " ".join(segment.text.split())  # A blank line would end the cue.
        cues.append(f"{times}\n{html.escape(text, quote=False)}" if is_vtt else f"{number}\n{times}\n{text}")
    return "".join(f"{cue}\n\n" for cue in cues)


def _time(seconds: float, point: str) -> str:
    whole, thousandths = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"
