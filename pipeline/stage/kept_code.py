"""Makes a worker import the code that its supervisor has kept, whatever is on disk by now."""

import importlib.util
import linecache
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, ModuleType


class KeptCode:
    """Each module keeps its usual `__file__`."""

    def __init__(self, folder: str, files: Mapping[str, bytes]) -> None:
        self._folder = folder
        self._files = {os.path.join(folder, name): content for name, content in files.items()}
        self._names = {os.path.basename(path.removesuffix("/__init__.py").removesuffix(".py")) for path in self._files}

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if (last := name.rpartition(".")[2]) not in self._names:
            return None
        origin = os.path.abspath(getattr(PathFinder.find_spec(name, path), "origin", None) or os.sep)
        if origin.startswith(self._folder + os.sep) and not origin.endswith(".py"):
            return None  # An extension module was built from it.
        places = [f"{folder}/{last}{end}" for folder in path or [self._folder] for end in ("/__init__.py", ".py")]
        if (file := next((place for place in (origin, *places) if place in self._files), None)) is None:
            return None
        return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file, self._files[file]))


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, content: bytes) -> None:
        super().__init__(name, path)
        self._content = content

    def get_source(self, fullname: str) -> str:
        return importlib.util.decode_source(self._content)

    def get_code(self, fullname: str) -> CodeType:
        code = compile(self._content, self.path, "exec", dont_inherit=True)
        # With no time in the entry, tracebacks and `inspect` never look at the disk.
        lines = [f"{line}\n" for line in self.get_source(fullname).split("\n")]
        linecache.cache[self.path] = len(self._content), None, lines, self.path
        return code
