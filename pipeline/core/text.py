"""Text as it is stored and sent."""

import time
from functools import lru_cache


def encodable(text: str) -> str:
    """Escapes lone surrogates, which an exception's text can hold, from a file name for instance."""
    return text.encode(errors="backslashreplace").decode()


@lru_cache(maxsize=256)  # Jobs that were committed together have the same times.
def timestamp(moment: float) -> str:
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(moment))}.{int(moment % 1 * 1000):03}Z"
