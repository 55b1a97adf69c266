"""Decides who a caller is, and keeps a web page from using a browser to reach a local server."""

import hashlib
import ipaddress
from functools import lru_cache
from pathlib import PurePath
from typing import TypeAlias

from msgspec import Struct
from starlette.requests import Request

from pipeline.core.config import Config
from pipeline.core.sockets import OWNER_SOCKET, SERVER_FOLDER
from pipeline.core.teams import Team, plain_keys
from pipeline.http.request.headers import Headers
from pipeline.jobs.refusals import Problem, quoted

Address: TypeAlias = tuple[str, int | None]


class Caller(Struct, frozen=True):
    team: Team | None = None
    """Whose jobs it submits. None on a server without teams."""
    is_owner: bool = False
    """It came through the socket that only the folder's owner can open."""

    @property
    def confined_to(self) -> int | None:
        """The number of the only team whose jobs it may see, or None if it may see everything."""
        return (self.team and self.team.number) or None

    def may_call(self, pipeline: str) -> bool:
        return self.team is None or self.team.may_call(pipeline)


class Access:
    def __init__(self, config: Config) -> None:
        self._plain = Caller(plain_keys() if config.teams else None)
        callers = dict.fromkeys(config.api_keys, self._plain)
        callers |= {key: Caller(team) for team in config.teams.values() for key in team.keys}
        # Keys are looked up by their digests, so the time taken tells nothing of a key.
        self._callers = {hashlib.sha256(key.encode()).digest(): caller for key, caller in callers.items()}
        self._has_keys = config.has_keys
        self._origins = {origin.encode() for origin in config.cors_origins}
        self._local_only = not (config.has_keys or config.open)
        self._owner_socket = PurePath(config.state, "" if config.stages else SERVER_FOLDER, OWNER_SOCKET)
        self._has_namesake = PurePath(config.worker_socket or "").name == OWNER_SOCKET

    def admit(self, server: Address | None, headers: Headers, *, needs_key: bool) -> Caller:
        """The one check of a caller, which every request passes, whichever path it takes. Raises `Problem`.

        `server` is what the kernel says of our own end of the connection. Only a Unix socket has no port.
        """
        if server and server[1] is None and self._is_owner_socket(PurePath(server[0])):
            self._check_origin(headers)  # The owner may have forwarded a port to it.
            return Caller(self._plain.team, is_owner=True)
        # A page can point a name of its own at 127.0.0.1, and would then count as being of our origin.
        if self._local_only and not _is_local_name(host := headers.get(b"host", b"localhost")):
            detail = f"A server without keys answers to localhost or an IP address, not to {_shown(host)}"
            raise Problem(403, f"{detail}; set api_keys, or `open: true`.")
        if b"origin" in headers:
            self._check_origin(headers)
        return self._holder_of_key(headers) if needs_key and self._has_keys else self._plain

    def _holder_of_key(self, headers: Headers) -> Caller:
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        caller = self._callers.get(hashlib.sha256(key.strip()).digest())
        if caller is None or scheme.lower() != b"bearer":
            detail = "Send one of the api_keys as `Authorization: Bearer KEY`."
            raise Problem(401, detail, {"WWW-Authenticate": "Bearer"})
        return caller

    def _is_owner_socket(self, bound: PurePath) -> bool:
        # One with a long path was bound through a link, and has only its last name to show.
        return bound == self._owner_socket or (bound.name == OWNER_SOCKET and not self._has_namesake)

    def _check_origin(self, headers: Headers) -> None:
        if (origin := headers.get(b"origin")) is not None and not self._allows(origin.lower(), headers):
            raise Problem(403, f"A page from {_shown(origin)} may not call this server; see cors_origins.")

    def _allows(self, origin: bytes, headers: Headers) -> bool:
        is_own = origin.partition(b"://")[2] == headers.get(b"host", b"?").lower()
        return is_own or origin in self._origins or b"*" in self._origins


def caller_of(request: Request) -> Caller:
    caller: Caller = request.scope["caller"]
    return caller


def _shown(header: bytes) -> str:
    return quoted(header.decode("latin-1"))


@lru_cache(maxsize=64)
def _is_local_name(host: bytes) -> bool:
    text = host.decode("latin-1").lower()
    name = text[1:].partition("]")[0] if text.startswith("[") else text.partition(":")[0].removesuffix(".")
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return name == "localhost" or name.endswith(".localhost")
    return True
