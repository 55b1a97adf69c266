"""Who may ask: API keys, and the guards that keep a web page from using a browser to reach a local server."""

import hashlib
import hmac
import ipaddress
from functools import lru_cache

from pipeline.core.config import Config
from pipeline.http.parameters import Headers, quoted
from pipeline.http.problems import Problem


class Access:
    def __init__(self, config: Config) -> None:
        self._keys = [hashlib.sha256(key.encode()).digest() for key in config.api_keys]
        self._origins = {origin.encode() for origin in config.cors_origins}
        self._local_only = not (config.api_keys or config.open)

    def check_place(self, headers: Headers) -> None:
        # A page can point a name of its own at 127.0.0.1, and would then count as being of our origin.
        if self._local_only and not _is_local_name(host := headers.get(b"host", b"localhost")):
            detail = f"A server without keys answers to localhost or an IP address, not to {_shown(host)}"
            raise Problem(403, f"{detail}; set api_keys, or `open: true`.")
        if (origin := headers.get(b"origin")) is not None and not self._allows(origin.lower(), headers):
            raise Problem(403, f"A page from {_shown(origin)} may not call this server; see cors_origins.")

    def check_key(self, headers: Headers) -> None:
        if not self._keys:
            return
        scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
        # Digests have one length, so the time taken tells nothing of a key's.
        digest = hashlib.sha256(key.strip()).digest()
        if not sum(hmac.compare_digest(digest, known) for known in self._keys) or scheme.lower() != b"bearer":
            detail = "Send one of the api_keys as `Authorization: Bearer KEY`."
            raise Problem(401, detail, {"WWW-Authenticate": "Bearer"})

    def _allows(self, origin: bytes, headers: Headers) -> bool:
        is_own = origin.partition(b"://")[2] == headers.get(b"host", b"?").lower()
        return is_own or origin in self._origins or b"*" in self._origins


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
