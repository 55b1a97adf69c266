"""Works out where a pipeline keeps its jobs: its state folder, and its index."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from pipeline.core.config import SEARCH_PATH, Config
from pipeline.core.errors import SetupError
from pipeline.core.settings.keys import Setting, quoted
from pipeline.core.stage_discovery import Folder

INDEX_FILE = "index.db"

_LONGEST_SCHEMA = 63


def state_folder(setting: Setting | None, folder: Folder, environ: Mapping[str, str]) -> str:
    if setting is None:
        return os.path.join(folder.root, Config().state)
    text = str(setting.value)
    if setting.where == "PIPELINE_STATE" and text.isalpha():
        # A CI system's PIPELINE_STATE=RUNNING would start an empty index, and the stored jobs would seem lost.
        raise SetupError(
            f"PIPELINE_STATE is the bare word {quoted(text)}, which another program may have set; "
            f"write ./{text} if that is the state folder, or unset it."
        )
    if text.partition("/")[0] == "~" and environ.get("HOME"):
        text = environ["HOME"] + text[1:]
    text = os.path.expanduser(text)
    if text.startswith("~"):
        raise SetupError(f"{setting.where}: state starts with a home folder that is unknown; write the whole path.")
    state = os.path.abspath(os.path.join(folder.root, text))
    if Path(folder.code).is_relative_to(os.path.realpath(state)):
        raise SetupError(
            f"{setting.where}: state is {state}, which holds the predictors. It is made private and hidden from git, "
            "so give it a folder of its own, such as .pipeline."
        )
    return state


def listed_state(for_all: Setting | None, folder: Folder, environ: Mapping[str, str]) -> str:
    """For a listed pipeline that names none itself. One that has kept jobs in its own folder goes on there."""
    usual = state_folder(None, folder, environ)
    if for_all is None:
        return usual
    shared = state_folder(for_all, Folder(folder.top, folder.top, ()), environ)
    own = os.path.join(shared, "pipelines", folder.name)
    earlier = [state for state in (state_folder(for_all, folder, environ), usual) if state != shared]
    return next((state for state in (own, *earlier) if os.path.exists(os.path.join(state, INDEX_FILE))), own)


def listed_index(for_all: Setting, name: str) -> str:
    """A database that is named for all gives each pipeline a schema of its own."""
    if for_all.value == "sqlite":
        return "sqlite"
    address, _, query = str(for_all.value).partition("?")
    given = [part for part in query.split("&") if part]
    options = " ".join(unquote(part.removeprefix("options=")) for part in given if part.startswith("options="))
    first = "".join(re.findall(SEARCH_PATH, options)[-1:]).partition(",")[0].strip('"')
    if len((schema := f"{first or 'pipeline'}_{name}").encode()) > _LONGEST_SCHEMA:
        raise SetupError(
            f"{for_all.where}: {name} would get the schema {schema}, but PostgreSQL allows {_LONGEST_SCHEMA} bytes; "
            "shorten the search_path in `index`, or the pipeline's name."
        )
    options = f'{re.sub(SEARCH_PATH, "", options)} -csearch_path="{schema}"'.strip()
    others = [part for part in given if not part.startswith("options=")]
    return f"{address}?{'&'.join([*others, 'options=' + quote(options)])}"
