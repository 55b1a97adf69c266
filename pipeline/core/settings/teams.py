"""Builds the teams from their settings and their key files."""

import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from pipeline.core.config import Config
from pipeline.core.errors import SetupError
from pipeline.core.settings import address_parsers
from pipeline.core.settings.keys import Given, Key, KeyPath, Setting, parse
from pipeline.core.settings.yaml_nodes import decoded
from pipeline.core.teams import NO_TEAM_NAME, Team, number_for

_LARGEST_FILE = 1_000_000


def read_teams(settings: Mapping[KeyPath, Setting], config: Config, root: str) -> dict[str, Team]:
    """`config` has the server's other keys and its pipelines."""
    holders = dict.fromkeys(config.api_keys, "api_keys") | dict.fromkeys(config.worker_keys, "worker_keys")
    teams = {}
    for name in [path[1] for path in settings if path[0] == "teams" and len(path) == 2]:
        where = settings["teams", name].where
        given: dict[str, Any] = {path[2]: own.value for path, own in settings.items() if path[:-1] == ("teams", name)}
        if name.lower() == NO_TEAM_NAME:
            raise SetupError(f"{where}: teams.{name} is what the metrics call the plain api_keys; choose another name.")
        if not given.keys() & {"keys", "key_file"}:
            raise SetupError(f"{where}: teams.{name} has no way in; give it `keys` or a `key_file`.")
        file = given.pop("key_file", None)
        team = Team(name, number_for(name), **given)
        if file is not None:
            from_file = _keys_in(Path(root, os.path.expanduser(file)), name, settings["teams", name, "key_file"].where)
            team = replace(team, keys=(*team.keys, *from_file))
        for key in team.keys:
            if (holder := holders.setdefault(key, f"teams.{name}")) != f"teams.{name}":
                raise SetupError(f"{where}: teams.{name} has a key that {holder} has too; give it keys of its own.")
        if team.pipelines is not None:
            _check_pipelines(team, config.pipelines, settings["teams", name, "pipelines"].where)
        teams[name] = team
    return teams


def _keys_in(file: Path, team: str, where: str) -> Iterator[str]:
    """A file with no key shuts its team out."""
    try:
        with file.open("rb") as stream:
            data = stream.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise SetupError(
            f"{where}: teams.{team}.key_file names {file}, which cannot be read: {error.strerror}."
        ) from None
    if len(data) > _LARGEST_FILE:
        raise SetupError(
            f"{where}: teams.{team}.key_file names {file}, which is over 1MB; check that it is the right file."
        )
    for number, line in enumerate(decoded(data).splitlines(), 1):
        if line.strip() and not line.lstrip().startswith("#"):
            given = Given(line, f"{file}, line {number}", "")
            yield str(parse(("teams", team, "key_file"), Key(address_parsers.api_key, secret=True), given))


def _check_pipelines(team: Team, listed: Collection[str], where: str) -> None:
    if not listed:
        raise SetupError(f"{where}: teams.{team.name}.pipelines needs a server that lists `pipelines`; leave it out.")
    if unknown := [name for name in team.pipelines or () if name not in listed]:
        raise SetupError(
            f"{where}: teams.{team.name}.pipelines names {unknown[0]}, but the pipelines are {', '.join(listed)}."
        )
