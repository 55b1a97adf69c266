"""Turns a request of any task into a submission, and its job into the answer. A line of a batch goes the same way."""

from collections.abc import Sequence

from msgspec import Raw

from pipeline.core.config import Limits, ModelTask
from pipeline.core.jobs import Job
from pipeline.http.dialects.openai import chat, embeddings, rerank, transcription
from pipeline.http.dialects.openai.bodies import MOST_OPTION_BYTES
from pipeline.http.dialects.openai.fields import Fields
from pipeline.http.dialects.openai.reply_options import ReplyOptions
from pipeline.http.service import Service
from pipeline.jobs.body.error_messages import too_large, too_many_inputs
from pipeline.jobs.body.uploads import Upload
from pipeline.jobs.submission import MAX_PARAMS, Submission

_FROM_JSON = {"embeddings": embeddings.translate, "chat": chat.translate, "rerank": rerank.translate}
_ANSWERS = {
    "embeddings": embeddings.answer,
    "chat": chat.answer,
    "rerank": rerank.answer,
    "transcription": transcription.answer,
}


def translate(
    task: ModelTask, model: str, fields: Fields, limits: Limits, upload: Upload | None = None
) -> tuple[Submission, ReplyOptions]:
    inputs: Sequence[Raw | Upload]
    inputs, options = ([upload], transcription.translate(fields, model)) if upload else _FROM_JSON[task](fields, model)
    if fields.size > limits.body:
        raise too_large(limits)
    if len(inputs) > limits.inputs:
        raise too_many_inputs(limits.inputs)
    params = fields.as_params(MOST_OPTION_BYTES if task == "chat" else MAX_PARAMS)
    size = max(fields.size, sum([len(given) for given in inputs if isinstance(given, Raw)]))
    return Submission(inputs, False, None, None, size, params), options


async def answer(service: Service, job: Job, options: ReplyOptions) -> object:
    """A value for JSON, or a whole response. Raises Problem."""
    return await _ANSWERS[options.task](service, job, options)
