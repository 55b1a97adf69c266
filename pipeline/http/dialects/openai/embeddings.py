"""`/v1/embeddings`: each text is an input, and each output is a vector."""

import base64
import math
import struct
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from pipeline.core.jobs import Job
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import REQUIRED, Fields
from pipeline.http.dialects.openai.outputs import Usage, outputs_of, shaped, total_of, wrong_shape
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service

_TEXTS = "a text, or a list of texts"
_VECTOR = "a flat list or array of numbers, or a dict that has one in `embedding`"
_LARGEST = 3.4e38
_NO_TOKENS = (
    "`input` has token ids, which belong to another model's tokenizer; send text. "
    "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False."
)


class _Output(Struct):
    embedding: list[float]
    usage: Usage = Usage()


def translate(fields: Fields, model: str) -> tuple[list[Raw], ReplyOptions]:
    given = fields.take("input", Raw, _TEXTS, REQUIRED)
    texts = msgspec.json.decode(given, type=list[Raw]) if memoryview(given)[0] == ord("[") else [given]
    for text in texts:
        if (first := memoryview(text)[0]) != ord('"'):
            are_tokens = texts[0] is not given and first in b"[0123456789"
            raise ApiError(400, _NO_TOKENS if are_tokens else f"`input` must be {_TEXTS}.", "input", "invalid_value")
    if not texts:
        raise ApiError(400, "`input` is empty; it must have at least one text.", "input", "invalid_value")
    format = fields.take("encoding_format", Literal["float", "base64"], "float or base64", "float")
    dimensions = fields.take(
        "dimensions", Annotated[int, Meta(ge=1, le=10**9)], "a whole number above 0, and at most a billion"
    )
    return texts, ReplyOptions("embeddings", model, format, dimensions)


async def answer(service: Service, job: Job, options: ReplyOptions) -> object:
    def item(index: int, value: Any) -> tuple[Raw, Usage]:
        output = shaped(value if isinstance(value, dict) else {"embedding": value}, _Output, options, _VECTOR)
        entry = {"object": "embedding", "index": index, "embedding": _encoded(output.embedding, options)}
        return Raw(msgspec.json.encode(entry)), output.usage

    data, usages = zip(*await outputs_of(service, job, options, item), strict=True)
    return {"object": "list", "data": data, "model": options.model, "usage": total_of(usages)}


def _encoded(vector: list[float], options: ReplyOptions) -> list[float] | str:
    if not (vector and math.hypot(*vector) < _LARGEST):
        raise wrong_shape(options, _VECTOR, "it is empty, or has a number that is not finite")
    if options.most is not None and options.most > len(vector):
        detail = f"`dimensions` is {options.most}, but the model's vectors have only {len(vector)}."
        raise ApiError(400, detail, "dimensions", "invalid_value")
    if options.most is not None and options.most < len(vector):
        length = math.hypot(*(vector := vector[: options.most])) or 1.0
        vector = [number / length for number in vector]
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode() if options.format == "base64" else vector
