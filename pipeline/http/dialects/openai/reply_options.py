"""What must be remembered of a request to reply to it."""

from msgspec import Struct

from pipeline.core.config import ModelTask


class ReplyOptions(Struct, frozen=True, omit_defaults=True):
    """It is stored for each line of a batch."""

    task: ModelTask
    model: str
    format: str = ""
    most: int | None = None
    """`dimensions`, or `top_n`."""
    documents: list[str] | None = None
    streams: bool = False
    streams_usage: bool = False
    language: str = ""
