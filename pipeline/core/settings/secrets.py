"""Finds the environment variables that hold the settings' secrets, so that user code inherits only its own."""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping

from pipeline.core.errors import SetupError
from pipeline.core.settings import yaml_nodes
from pipeline.core.settings.config_file import written_values
from pipeline.core.settings.environment import PREFIX, WORKER_KEY, variable_for
from pipeline.core.settings.keys import KeyPath, flatten, schema
from pipeline.core.settings.listing import listed_roots
from pipeline.core.stage_discovery import CODE_FOLDER, Folder

_CREDENTIAL = (
    r"(?i)(KEYS?|TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(?<![A-Z])(AUTH|PASS|PW|PAT|DSN)|_PWD)(?![A-Z])"
)
_PASSWORD = r"://[^:/@]*:([^/]*)@|[?&](?:ssl)?password=([^&]*)"
_SECRET_PARTS = {
    "index": _PASSWORD,
    "health_url": r"://([^/]*)@|\?(.+)",
    "notice_webhook": r"://([^/]*)@|(?<![:/])[/?](?!/)(.+)",
}
"""Of a URL, the groups that match are secret. The rest, such as a host, may come from an ordinary variable."""


class Secrets:
    def __init__(self, folder: Folder, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._keys = {path for path, key in flatten(schema(folder)).items() if key.secret}
        self._names = {WORKER_KEY, *map(variable_for, self._keys)}
        for_any_stage = "|".join(path[2].upper() for path in self._keys if path[0] == "stages")
        self._names.update(filter(re.compile(f"{PREFIX}STAGES_.*_({for_any_stage})").fullmatch, environ))
        self._users: dict[str, set[KeyPath]] = defaultdict(set)
        """For each variable, the sections whose keys it sets."""
        for path in self._keys:
            self._users[variable_for(path)].add(path[:2])
        for path, text in written_values(folder):
            for name in yaml_nodes.references(text):
                self._users[name].add(path[:2])
            self._names.update(self._secrets_in(path, text))
        for other in _others_of_its_server(folder):
            with contextlib.suppress(SetupError, OSError):  # One pipeline's broken file must not stop another.
                self._names.update(name for found in written_values(other) for name in self._secrets_in(*found))

    def environment(self, stage: str | None = None) -> dict[str, str]:
        """What a stage inherits, or without one, a process that has no secrets of its own."""
        own: Collection[KeyPath] = {("stages", stage), ("stages", "default")} if stage else ()
        withheld = {name for name in self._names if self._users[name].isdisjoint(own)}
        return {name: value for name, value in self._environ.items() if name not in withheld}

    def _secrets_in(self, path: KeyPath, text: str) -> Iterator[str]:
        is_teams_key = path[:1] + path[2:] == ("teams", "keys")
        if not (is_teams_key or path[:1] in self._keys or (*path[:1], "default", *path[2:3]) in self._keys):
            return
        key = path[2] if path[0] == "stages" else path[0]
        text, places = self._expanded(text)
        parts = [
            match.span(match.lastindex or 0) for match in re.finditer(_SECRET_PARTS.get(key, _PASSWORD), text.rstrip())
        ]
        for name, start, end in places:
            is_secret = any(start < last and first < end for first, last in parts)
            if key == "env":  # Most of what it holds is ordinary, such as ${HOME}/cache, so there the names decide.
                target = path[3] if len(path) > 3 else text.partition("=")[0]
                is_credential = re.search(_CREDENTIAL, name) or (
                    re.search(_CREDENTIAL, target) and not text.startswith("/", start)
                )
                is_secret = bool(is_credential) or (is_secret and not name.upper().endswith("_PROXY"))
            if is_secret or key not in (*_SECRET_PARTS, "env"):
                yield name

    def _expanded(self, written: str) -> tuple[str, list[tuple[str, int, int]]]:
        """The value, and where each variable starts and ends in it."""
        text, places = "", []
        for name in yaml_nodes.references(written):
            before, _, written = written.partition(f"${{{name}}}")
            value = self._environ.get(name, "")
            text += before + value
            places.append((name, len(text) - len(value), len(text)))
        return text + written, places


def _others_of_its_server(folder: Folder) -> list[Folder]:
    if folder.stages and not folder.top:
        return []
    top = Folder(folder.top, folder.top, ()) if folder.top else folder
    roots = [os.path.dirname(root) if os.path.basename(root) == CODE_FOLDER else root for root in listed_roots(top)]
    return [top, *(Folder(root, root, ()) for root in {*roots, *listed_roots(top)})]
