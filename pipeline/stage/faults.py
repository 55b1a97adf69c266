"""What a predictor's exception means, and how to tell of it."""

import errno
import gc
import os
import re
import sys
import traceback

from pipeline.core.states import Code, Failure
from pipeline.core.text import encodable

_LONGEST_MESSAGE = 2000
_LONGEST_TRACEBACK = 20_000
_MOST_CAUSES = 8
_LENT = re.compile(r"""/[^\s'"]*/(?:scratch/[0-9a-f]+|lent)/[0-9a-f]{12}/""")
"""The folder of an input's file, which is nothing to its caller."""
_MEMORY_WORDS = (
    "out of memory",
    "failed to allocate memory",
    "can't allocate memory",
    "alloc_failed",
    "bad_alloc",
    "oom when allocating",
)


def describe(error: BaseException) -> str:
    try:
        text = str(error)
    except Exception:
        text = "(its message could not be read)"
    name = type(error).__name__
    return encodable(f"{name}: {text}" if text else name)[:_LONGEST_MESSAGE]


def own_traceback(error: BaseException) -> str:
    """The traceback from the first frame of the user's code."""
    ours = (os.path.dirname(os.path.dirname(__file__)) + os.sep, "<frozen importlib")
    trace = error.__traceback__
    while trace is not None and trace.tb_frame.f_code.co_filename.startswith(ours):
        trace = trace.tb_next
    try:
        return encodable("".join(traceback.format_exception(type(error), error, trace)))[-_LONGEST_TRACEBACK:].rstrip()
    except Exception:
        return describe(error)


def failure_of(code: Code, error: BaseException, opening: str = "") -> Failure:
    code = Code.OUT_OF_MEMORY if is_out_of_memory(error) else code
    return Failure(code, opening + _LENT.sub("", describe(error)), own_traceback(error))


def is_out_of_memory(error: BaseException) -> bool:
    """Looks through `raise ... from` too, since libraries wrap what their back ends raise."""
    cause: BaseException | None = error
    for _ in range(_MOST_CAUSES):
        if cause is None:
            break
        if _says_out_of_memory(cause):
            return True
        cause = cause.__cause__
    return False


def _says_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    # These kinds are about the input, and their messages often quote it.
    if isinstance(error, ValueError | TypeError | LookupError | AssertionError):
        return False
    text = describe(error).lower()
    return any(words in text for words in _MEMORY_WORDS)


def release_memory() -> None:
    """Call it outside the `except` block, where the traceback no longer keeps the tensors."""
    gc.collect()
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
