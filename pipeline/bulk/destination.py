"""Where a run sends its rows: to a folder's own `Pipeline`, or to a server."""

import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path

from pipeline.client import transports
from pipeline.client.errors import Refused
from pipeline.client.http_backend import HttpBackend
from pipeline.client.synchronous import BaseClient, Client
from pipeline.core.code_versions import digest_of, read_code
from pipeline.core.errors import PipelineError
from pipeline.core.settings.address_parsers import KEY_VARIABLE

_CHECK_SECONDS = 5.0


class Destination:
    def __init__(
        self,
        folder: Path | None,
        url: str | None,
        api_key: str | None,
        retry_for: float,
        log: Callable[[str], None] | None,
    ) -> None:
        self._folder = folder or Path()
        self._url = url
        self._api_key = api_key
        self._retry_for = retry_for
        self._log = log

    @cached_property
    def versions(self) -> list[str]:
        """Those of the stages now, found without loading any. A server of the first release has none."""
        if self._url is None:
            from pipeline.processes.supervisor_setup import read_folder  # It brings in the index and the supervisor.

            folder, config = read_folder(self._folder.expanduser())
            code = read_code(Path(folder.code), config.version)
            return [code.version_of(stage, config) for stage in config.stages]
        with self._checked_client(self._url) as client:
            assert isinstance(client._backend, HttpBackend)
            stages = transports.run(client._backend.request("GET", "/stages", 0.0), client._transport).json()["stages"]
        return [stage["version"] for stage in stages if stage.get("version")]

    def is_current(self, version: str) -> bool:
        """For that of a row."""
        return set(version.split("+")) <= set(self.versions)

    def open(self, states: Path) -> BaseClient:
        """A folder's jobs are kept under `states`, for as long as its versions stay the same."""
        if self._url is not None:
            return self._checked_client(self._url)
        from pipeline.in_process.pipeline import LastingPipeline

        name = digest_of(dict.fromkeys(self.versions, ""))
        for other in os.listdir(states) if states.exists() else ():
            if other != name:
                shutil.rmtree(states / other, ignore_errors=True)
        return LastingPipeline(self._folder, states / name, self._log)

    def _checked_client(self, url: str) -> Client:
        """A slip in the address or the key should show at once, and not after the wait that a restart is given."""
        with Client(url, api_key=self._api_key, retry_for=min(self._retry_for, _CHECK_SECONDS)) as client:
            try:
                client.predict([])
            except Refused as refusal:
                if refusal.status == 401:
                    raise PipelineError(
                        f"{url} needs one of its API keys: give --key, or set {KEY_VARIABLE}."
                    ) from None
                if refusal.status < 429:
                    raise PipelineError(f"{url} takes no jobs; check --url. It says: {refusal}") from None
        return Client(url, api_key=self._api_key, retry_for=self._retry_for)
