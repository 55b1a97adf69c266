"""The code that each stage serves, and what they served before. Its file in the state folder is safe to lose."""

import contextlib
import os
from pathlib import Path
from typing import TypeAlias

from msgspec import Struct

from pipeline.core.child_protocol.specs import decode_spec, encode_spec
from pipeline.core.code_versions import Code
from pipeline.core.config import Config

_KEPT = 5

StagesCode: TypeAlias = dict[str, Code]
"""By the name of the stage. They differ after a reload of only some."""


class _Stored(Struct):
    codes: list[Code]
    steps: list[dict[str, int]]
    rejected: int | None


class CodeHistory:
    def __init__(self, config: Config, on_disk: Code, path: Path | None, servers: Path | None = None) -> None:
        """A `pipeline worker` begins from the `servers` history, if that is of the same folder."""
        self.path = path
        self._config = config
        self._steps: list[StagesCode] = []
        self._rejected: Code | None = None
        """What was on disk at the last rollback."""
        self._load(servers)
        if not any(code.folder == on_disk.folder for code in self._codes()):
            self._steps, self._rejected = [], None
            self._load(path)
        if self._rejected != on_disk or not all(os.path.isdir(code.folder) for code in self.serving.values()):
            self._add(dict.fromkeys(config.stages, on_disk))
        self.versions = self.versions_of(self.serving)

    @property
    def serving(self) -> StagesCode:
        return self._steps[-1]

    @property
    def before(self) -> StagesCode | None:
        return self._steps[-2] if len(self._steps) > 1 else None

    @property
    def is_rolled_back(self) -> bool:
        """That lasts through a restart, so that a crash does not bring the bad code back."""
        return self._rejected is not None

    def is_new(self, on_disk: Code) -> bool:
        """The code that a rollback has left is not, for as long as it stays unchanged."""
        return on_disk != self._rejected and any(code != on_disk for code in self.serving.values())

    def versions_of(self, codes: StagesCode) -> dict[str, str]:
        return {stage: code.version_of(stage, self._config) for stage, code in codes.items()}

    def go_on(self, codes: StagesCode) -> None:
        self._add(self.serving | codes)
        self.save()

    def go_back(self, on_disk: Code) -> None:
        self._steps, self._rejected = self._steps[:-1], on_disk
        self.save()

    def save(self) -> None:
        """Call it only for code that has loaded."""
        self.versions = self.versions_of(self.serving)
        if self.path is None:
            return
        codes = self._codes()
        steps = [{stage: codes.index(code) for stage, code in step.items()} for step in self._steps]
        stored = _Stored(codes, steps, codes.index(self._rejected) if self._rejected else None)
        draft = self.path.with_name(f".{self.path.name}.{os.getpid()}")
        try:
            draft.touch(0o600)
            draft.write_bytes(encode_spec(stored))
            draft.replace(self.path)
        except OSError:
            with contextlib.suppress(OSError):
                draft.unlink()

    def _codes(self) -> list[Code]:
        codes = [*(code for step in self._steps for code in step.values()), *filter(None, [self._rejected])]
        return list({id(code): code for code in codes}.values())

    def _add(self, codes: StagesCode) -> None:
        """A reload that changes no version, as for new weights, leaves nothing to go back to."""
        is_same = self._steps and self._identity(codes) == self._identity(self.serving)
        self._steps, self._rejected = [*self._steps[: -1 if is_same else None][-_KEPT:], codes], None

    def _identity(self, codes: StagesCode) -> object:
        return self.versions_of(codes), [code.folder for code in codes.values()]

    def _load(self, path: Path | None) -> None:
        with contextlib.suppress(OSError, ValueError, IndexError):
            stored = decode_spec(path.read_bytes() if path else b"", _Stored)
            steps = [{stage: stored.codes[at] for stage, at in step.items()} for step in stored.steps]
            if list(steps[-1]) == list(self._config.stages):
                self._steps, self._rejected = steps, None if stored.rejected is None else stored.codes[stored.rejected]
