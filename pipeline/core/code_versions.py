"""A pipeline's source files as they were at one moment, and the version that each stage has with them."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

from msgspec import Struct

from pipeline.core.config import Config

UNKNOWN_VERSION = "unknown"
"""That of a remote worker from the first release."""

_NO_STAGE_LOADS = ("example", "extra_prometheus_metrics")
_QUOTED = re.compile(rb"""["'/]([\w-]+)(?=["'/])""")
_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+(\w+)", re.MULTILINE)


class Code(Struct, frozen=True, dict=True):
    folder: str
    files: dict[str, bytes]
    """By their paths in the folder. Weights and data are not among them."""
    label: str = ""

    @cached_property
    def sources(self) -> dict[str, str]:
        """A digest of each file. Line ends do not count, as a checkout on another machine may have others."""
        return {
            name.encode(errors="replace").decode(): hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()[:16]
            for name, content in self.files.items()
        }

    def version_of(self, stage: str, config: Config) -> str:
        """It covers the stage's place among the others too, but not their files, which a remote worker may lack."""
        unused = {*config.stages, *_NO_STAGE_LOADS} - {stage}
        while imported := {name for name in unused if self._is_imported(name, unused)}:
            unused -= imported
        own = {name: digest for name, digest in self.sources.items() if name.removesuffix(".py") not in unused}
        shape = list(config.stages), sorted(config.stages[stage].after), config.stages[stage].gather
        return "-".join(filter(None, [self.label, digest_of(own | {"": repr(shape)})[:8]]))

    def _is_imported(self, module: str, unused: set[str]) -> bool:
        pattern = re.compile(rb"^[^#\n]*(?:import|from)[^#\n]*\b%b\b" % module.encode(), re.MULTILINE)
        texts = (content for name, content in self.files.items() if name.removesuffix(".py") not in unused)
        return any(module.encode() in text and pattern.search(text) for text in texts)


def read_code(folder: Path, label: str | None = None) -> Code:
    """The predictors and what they can import beside them.

    A folder that is no package may be a whole environment, so it counts only if the code imports it.
    """
    files = _read(folder, folder.glob("*.py"))
    taken, packages = set[str](), {marker.parent.name for marker in folder.glob("*/__init__.py")}
    while fresh := (packages | _folders_imported(folder, files.values())) - taken:
        files |= _read(folder, (file for name in fresh for file in (folder / name).rglob("*.py")))
        taken |= fresh
    return Code(str(folder), dict(sorted(files.items())), label or "")


def digest_of(sources: Mapping[str, str]) -> str:
    return hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:24]


def _folders_imported(folder: Path, texts: Iterable[bytes]) -> set[str]:
    """Those that are named in an import, or in quotes by a file that changes `sys.path`."""
    names = {name for text in texts for name in _IMPORT.findall(text) + _QUOTED.findall(text * (b"sys.path" in text))}
    there = {own.name for own in folder.glob("*/") if not (own / "pyvenv.cfg").exists()}
    return {name.decode() for name in names} & there


def _read(folder: Path, paths: Iterable[Path]) -> dict[str, bytes]:
    files = {}
    for path in paths:
        with contextlib.suppress(OSError):
            if not path.name.startswith(".") and path.is_file():
                files[str(path.relative_to(folder))] = path.read_bytes()
    return files
