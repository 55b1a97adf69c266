"""Where OpenAI's routes are. Every server needs this, though few load the routes."""

from pipeline.core.config import ModelTask

PREFIXES = ("/v1/", "/v2/")
PATHS: dict[ModelTask, str] = {
    "embeddings": "/v1/embeddings",
    "chat": "/v1/chat/completions",
    "rerank": "/v1/rerank",
    "transcription": "/v1/audio/transcriptions",
}
NAMES = "models, embeddings, chat/completions, rerank, audio/transcriptions, files and batches"
