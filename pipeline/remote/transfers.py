"""A file as frames, read only as fast as they are sent."""

from collections.abc import Iterator
from typing import IO

from pipeline.remote.protocol.frames import LARGEST_PAYLOAD, frame_of
from pipeline.remote.protocol.messages import Piece


def pieces_of(key: str, stream: IO[bytes]) -> Iterator[bytes]:
    """It closes the stream."""
    with stream:
        while data := stream.read(LARGEST_PAYLOAD // 2):
            yield frame_of(Piece(key, data))
    yield frame_of(Piece(key, b""))
