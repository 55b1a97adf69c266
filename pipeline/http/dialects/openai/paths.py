"""Where OpenAI's routes are. Every server needs this, though few load the routes."""

from pipeline.core.config import ModelTask

PREFIXES = ("/v1/", "/v2/")
PATHS: dict[ModelTask, str] = {
    "embeddings": "/v1/embeddings",
    "chat": "/v1/chat/completions",
    "rerank": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
}
ROUTES = (*PATHS.values(), "/v2/rerank", "/v1/models", "/v1/files", "/v1/batches")
"""How the path of each begins."""
NAMES = "models, embeddings, chat/completions, rerank, audio/transcriptions, files and batches"
