"""`/v1/rerank` and `/v2/rerank`, in Cohere's form: an input is the query with one document, and an output a score."""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from pipeline.core.jobs import Job
from pipeline.http.dialects.openai.errors import ApiError
from pipeline.http.dialects.openai.fields import REQUIRED, Fields
from pipeline.http.dialects.openai.outputs import Usage, outputs_of, shaped, total_of, wrong_shape
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service

_SCORE = "a number, or a dict that has one in `relevance_score`"
_MOST_REPEATED = 100_000_000


class _Document(Struct):
    text: str


class _Output(Struct):
    relevance_score: float
    usage: Usage = Usage()


def translate(fields: Fields, model: str) -> tuple[list[Raw], ReplyOptions]:
    query = msgspec.json.encode(fields.take("query", str, "a text", REQUIRED))
    kind = Annotated[list[str | _Document], Meta(min_length=1)]
    given = fields.take("documents", kind, "a list of texts, or of objects with `text`", REQUIRED)
    if len(query) * len(given) > _MOST_REPEATED:
        raise ApiError(400, "`query` goes to the model with each document, and is too long for so many.", "query")
    documents = [own if isinstance(own, str) else own.text for own in given]
    fields.refuse("rank_fields", (["text"], []), "only a document's `text` is ranked")
    top = fields.take("top_n", Annotated[int, Meta(ge=1, le=10**9)], "a whole number above 0, and at most a billion")
    repeats = fields.take("return_documents", bool, "true or false")
    inputs = [Raw(msgspec.json.encode([Raw(query), document])) for document in documents]
    return inputs, ReplyOptions("rerank", model, most=top, documents=documents if repeats else None)


async def answer(service: Service, job: Job, options: ReplyOptions) -> object:
    def item(index: int, value: Any) -> _Output:
        output: _Output = shaped(
            value if isinstance(value, dict) else {"relevance_score": value}, _Output, options, _SCORE
        )
        if not math.isfinite(output.relevance_score):
            raise wrong_shape(options, _SCORE, "it is not finite")
        return output

    outputs = await outputs_of(service, job, options, item)
    results = [
        {"index": index, "relevance_score": output.relevance_score}
        | ({"document": {"text": options.documents[index]}} if options.documents else {})
        for index, output in sorted(enumerate(outputs), key=lambda found: -found[1].relevance_score)[: options.most]
    ]
    usage = total_of(output.usage for output in outputs)
    meta = {"tokens": {"input_tokens": usage["total_tokens"]}}
    return {"id": job.id, "model": options.model, "results": results, "usage": usage, "meta": meta}
