"""Lists every key with its parser. The defaults are those of `pipeline.core.config`."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import partial
from typing import get_args

from msgspec import Struct

from pipeline.core.config import MOST_CONCURRENCY, MOST_WORKERS, ModelTask
from pipeline.core.errors import SetupError
from pipeline.core.settings import address_parsers, value_parsers
from pipeline.core.stage_discovery import Folder

KeyPath = tuple[str, ...]
"""A key with the sections above it, such as `("stages", "default", "workers")`."""


class Key(Struct, frozen=True):
    parse: Callable[[str], object]
    many: bool = False
    """A list, whose items are parsed one by one."""
    secret: bool = False
    optional: bool = False
    """`null` in the file leaves it unset."""
    pairs: bool = False
    """In the file it may be a section, whose entries are the items `name=value`."""
    has_variable: bool = True
    """Not where CI systems set a variable of that name."""


class Named(Struct, frozen=True):
    """A section whose entries the user names. Only the file can set it, since CI systems set PIPELINE_TEAM."""

    each: "Key | Section"


Section = dict[str, "Key | Named | Section"]

SERVER_KEYS = (
    *("host", "port", "open", "root_path", "api_keys", "worker_keys", "worker_socket", "cors_origins", "drain"),
    *("webhook_hosts", "webhook_secret", "notice_webhook", "log_format", "teams", "pipelines"),
)
"""With several pipelines, these stand only in the top file."""
STORAGE_KEYS = ("state", "index", "durability")
"""These may stand in either, and all others only in a pipeline's own."""


class Given(Struct, frozen=True):
    """A value as one source has it, not yet parsed."""

    text: str
    where: str
    """The file and line, the variable or the flag."""
    shown: str
    """What a message may say of the text."""


class Setting(Struct, frozen=True):
    value: object
    where: str


def schema(folder: Folder) -> Section:
    duration_or_zero = partial(value_parsers.duration, zero=True)
    stage: Section = {
        "workers": Key(partial(value_parsers.whole, least=0, most=MOST_WORKERS)),
        "max_workers": Key(partial(value_parsers.whole, most=MOST_WORKERS), optional=True),
        "unload_after": Key(value_parsers.duration_or_never, optional=True),
        "batch_size": Key(partial(value_parsers.auto_or, parse=value_parsers.whole)),
        "max_batch_size": Key(value_parsers.whole),
        "max_wait": Key(partial(value_parsers.auto_or, parse=duration_or_zero)),
        "concurrency": Key(partial(value_parsers.whole, most=MOST_CONCURRENCY)),
        "rate_limit": Key(value_parsers.rate, optional=True),
        "timeout": Key(value_parsers.duration),
        "attempts": Key(value_parsers.whole),
        "gather": Key(value_parsers.boolean),
        "validate": Key(value_parsers.boolean),
        "after": Key(value_parsers.stage_name, many=True, optional=True),
        "batch_by": Key(value_parsers.param_name, many=True),
        "devices": Key(value_parsers.device, many=True, optional=True),
        "ranks": Key(partial(value_parsers.whole, most=64)),
        "python": Key(value_parsers.path, optional=True),
        "env": Key(value_parsers.variable, many=True, secret=True, pairs=True),
        "health_url": Key(address_parsers.http_url, secret=True, optional=True),
        "health_token": Key(address_parsers.api_key, secret=True, optional=True),
    }
    return {
        "host": Key(address_parsers.host),
        "port": Key(partial(value_parsers.whole, least=0, most=65535)),
        "open": Key(value_parsers.boolean),
        "root_path": Key(address_parsers.root_path),
        "api_keys": Key(address_parsers.api_key, many=True, secret=True),
        "worker_keys": Key(address_parsers.api_key, many=True, secret=True),
        "worker_socket": Key(value_parsers.path, optional=True),
        "cors_origins": Key(address_parsers.origin, many=True),
        "webhook_hosts": Key(address_parsers.webhook_host, many=True),
        "webhook_secret": Key(address_parsers.webhook_secret, secret=True, optional=True),
        "notice_webhook": Key(address_parsers.http_url, secret=True, optional=True),
        "state": Key(value_parsers.path),
        "index": Key(address_parsers.index, secret=True),
        "durability": Key(partial(value_parsers.one_of, words=("process", "power"))),
        "queue_timeout": Key(value_parsers.duration),
        "keep_results": Key(value_parsers.duration),
        "drain": Key(duration_or_zero),
        "log_format": Key(partial(value_parsers.one_of, words=("text", "json"))),
        "limits": {
            "body": Key(value_parsers.size),
            "inputs": Key(value_parsers.whole),
            "queued": Key(value_parsers.whole),
            # Pickling a value takes two levels of Python's 1000 for each of its own.
            "nesting": Key(partial(value_parsers.whole, most=400)),
            "parts": Key(value_parsers.whole),
            "values": Key(value_parsers.whole),
        },
        "stages": dict.fromkeys(("default", *folder.stages), stage),
        "task": Key(partial(value_parsers.one_of, words=get_args(ModelTask)), optional=True, has_variable=False),
        "name": Key(value_parsers.model_name, optional=True, has_variable=False),
        "version": Key(value_parsers.label, optional=True, has_variable=False),
        "job_log": Key(partial(value_parsers.duration, zero=True), optional=True, has_variable=False),
        "pipelines": Named(Key(value_parsers.path)),
        "teams": Named(
            {
                "keys": Key(address_parsers.api_key, many=True, secret=True),
                "key_file": Key(value_parsers.path, optional=True),
                "share": Key(value_parsers.share),
                "queued": Key(value_parsers.whole, optional=True),
                "rate_limit": Key(value_parsers.team_rate, optional=True),
                "pipelines": Key(value_parsers.url_name, many=True, optional=True),
            }
        ),
    }


def flatten(section: Section, above: KeyPath = ()) -> dict[KeyPath, Key]:
    """Without the sections that are `Named`."""
    keys: dict[KeyPath, Key] = {}
    for name, member in section.items():
        if not isinstance(member, Named):
            keys |= {(*above, name): member} if isinstance(member, Key) else flatten(member, (*above, name))
    return keys


def nearest(name: str, names: Iterable[str], cutoff: float = 0.6) -> str | None:
    return next(iter(get_close_matches(name, list(names), n=1, cutoff=cutoff)), None)


def parse(path: KeyPath, key: Key, given: Given) -> object:
    """One value, or one item of a list."""
    try:
        return key.parse(given.text)
    except value_parsers.BadValueError as error:
        came = "" if key.secret else f"; got {given.shown}"
        raise SetupError(f"{given.where}: {'.'.join(path)} expects {error}{came}.") from None


def parse_line(path: KeyPath, key: Key, given: Given) -> Setting:
    """A whole setting from one piece of text, in which commas part the items of a list."""
    if not key.many:
        return Setting(parse(path, key, given), given.where)
    if key.secret and given.text.strip().lower() in ("none", "null", "false", "no", "off", "true", "yes", "on"):
        raise SetupError(
            f"{given.where}: {'.'.join(path)} expects keys, and is no switch; to have none, leave the setting out."
        )
    texts = [text for text in given.text.split(",") if text.strip()]
    if key.secret and not texts:
        texts = [""]  # Refused by the parser: a secret that failed to arrive must not open the server.
    items = [parse(path, key, Given(text, given.where, given.shown)) for text in texts]
    return Setting(tuple(dict.fromkeys(items)), given.where)


def quoted(text: str) -> str:
    if not text.strip():
        return "nothing"
    return repr(text if len(text) <= 60 else text[:57] + "...")
