"""Lists OpenAI's routes. They belong to the whole server, and a request's `model` chooses the pipeline."""

from collections.abc import Callable
from functools import partial

from starlette.routing import Route

from pipeline.http.dialects.openai import batches, files, inference
from pipeline.http.dialects.openai.models import Models
from pipeline.http.dialects.openai.paths import PATHS
from pipeline.http.pipelines import Pipelines


def routes(pipelines: Pipelines) -> list[Route]:
    models = Models(pipelines)
    table: tuple[tuple[str, str, Callable[..., object]], ...] = (
        *(
            ("POST", PATHS[task], partial(inference.from_json, models, task))
            for task in PATHS
            if task != "transcription"
        ),
        ("POST", "/v2/rerank", partial(inference.from_json, models, "rerank")),
        ("POST", PATHS["transcription"], partial(inference.transcribe, models)),
        ("GET", "/v1/models", models.list_all),
        ("GET", "/v1/models/{model:path}", models.describe),
        ("GET POST", "/v1/files", partial(files.list_or_upload, models)),
        ("GET DELETE", "/v1/files/{id}", partial(files.read_or_delete, models)),
        ("GET", "/v1/files/{id}/content", partial(files.content, models)),
        ("GET POST", "/v1/batches", partial(batches.list_or_create, models)),
        ("GET", "/v1/batches/{id}", partial(batches.read, models)),
        ("POST", "/v1/batches/{id}/cancel", partial(batches.cancel, models)),
    )
    return [Route(path, handle, methods=methods.split()) for methods, path, handle in table]
