"""The flags that say which rows a run sends, and what the predictors are given with them."""

from pathlib import Path

import msgspec
from msgspec import Struct

from pipeline.client.request_encoding import MapOptions


class RunOptions(Struct, frozen=True):
    job: MapOptions
    retries: bool = False
    limit: int | None = None
    max_failures: int | None = None
    reuse: Path | None = None

    @property
    def for_predictors(self) -> str:
        return msgspec.json.encode([self.job.get("params") or {}, self.job.get("function")], order="sorted").decode()
