"""A handle on the index with a thread of its own, for what the event loop must not wait for."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from pipeline.index.contract import Jobs

_T = TypeVar("_T")


class IndexThread:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._thread = ThreadPoolExecutor(1, "index")

    async def do(self, operation: Callable[[Jobs], _T]) -> _T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, operation, self._jobs)
