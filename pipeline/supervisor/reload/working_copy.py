"""A pipeline's folder as it is on disk now, which may differ from what its workers have loaded."""

import contextlib
import os
from pathlib import Path

from pipeline.core.code_versions import Code, read_code
from pipeline.core.errors import SetupError
from pipeline.core.settings.config_file import written_values
from pipeline.core.settings.keys import KeyPath
from pipeline.core.settings.load import load_config
from pipeline.core.stage_discovery import CONFIG_FILE, Folder, find_again


class WorkingCopy:
    def __init__(self, folder: Folder, label: str) -> None:
        self.folder = self._first_folder = folder
        self._first_settings = _settings_in(folder)
        self._label = label
        self._label_read_from: bytes | None = None

    @property
    def has_other_settings(self) -> bool:
        return _settings_in(self.folder) != self._first_settings

    def read(self) -> Code:
        """It follows a link that has been moved. A config.yaml that is being edited keeps out no code."""
        with contextlib.suppress(SetupError, OSError):
            self.folder = find_again(self._first_folder)
            file = Path(self.folder.root, CONFIG_FILE)
            if (content := file.read_bytes() if file.exists() else b"") != self._label_read_from:
                self._label, self._label_read_from = _label_in(self.folder), content
        return read_code(Path(self.folder.code), self._label)

    def why_not_loadable(self) -> str | None:
        try:
            folder = find_again(self._first_folder)
            if self._label or any(path == ("version",) for path, _ in _written_in(folder) or ()):
                _label_in(folder)  # New weights must not get the old label.
        except SetupError as error:
            return str(error)
        if folder.stages != self._first_folder.stages:
            return f"the stages are now {', '.join(folder.stages)}, which takes a restart."
        return None


def _label_in(folder: Folder) -> str:
    return load_config(folder, {}, os.environ, ["version"]).version or ""


def _settings_in(folder: Folder) -> list[tuple[KeyPath, str]] | None:
    """Without those that a reload does bring in."""
    written = _written_in(folder)
    return written and [(path, text) for path, text in written if path[:1] not in (("teams",), ("version",))]


def _written_in(folder: Folder) -> list[tuple[KeyPath, str]] | None:
    with contextlib.suppress(OSError, SetupError):
        return list(written_values(folder))
    return None
