"""Finds the server that a command calls from FOLDER or --url, and turns its refusals into exit statuses."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import click
import httpx
import msgspec

from pipeline.cli.arguments import pipeline_option
from pipeline.cli.supervisor_requests import running_state
from pipeline.cli.terminal import escape_controls
from pipeline.client import transports
from pipeline.client.connection_settings import httpx_settings, key_from, parse_url, without_credentials
from pipeline.client.errors import Refused, Unreachable
from pipeline.client.http_backend import DOWN, HttpBackend
from pipeline.core.config import Config
from pipeline.core.errors import PipelineError, SetupError
from pipeline.core.proxies import proxy_note
from pipeline.core.settings.address_parsers import KEY_VARIABLE
from pipeline.core.settings.listing import find_top
from pipeline.core.sockets import OWNER_SOCKET, SERVER_FOLDER, connect, short_path
from pipeline.core.stage_discovery import LOCK_FILE
from pipeline.http.routes.server_routes import PipelinesReply

EXIT_UNSUCCESSFUL = 5
"""The exit status where the server has answered, but is not ready, or the awaited job has not succeeded."""

_CONNECT_SECONDS = 30.0
_LIVE = "/health/live"
_PIPELINES = "/pipelines"
_T = TypeVar("_T")


class NotFound(PipelineError):
    """There is no such job or worker."""

    exit_status = 4


class Forbidden(PipelineError):
    """The key does not allow it."""


class ServerApi:
    """Calls the routes through the client's `HttpBackend`, and tries each request only once."""

    def __init__(self, url: httpx.URL, http: httpx.Client, place: str, prefix: str, key: str = "") -> None:
        self._prefix = prefix
        self._backend = HttpBackend(place, key, retry_for=0)
        self._transport = transports.Transport(url, http)
        self._place = place

    def request(self, method: str, path: str, *, wait: float = 0.0, **query: str | int | None) -> httpx.Response:
        """Returns only a success."""
        given = {name: value for name, value in (query | {"wait": wait or None}).items() if value is not None}
        try:
            return self._send(method, f"{path}?{urlencode(given)}" if given else path, wait)
        except Refused as refusal:
            status, detail = refusal.status, escape_controls(refusal.detail)
        if status == 401:
            raise PipelineError(f"{self._place} wants one of its api_keys; give it in {KEY_VARIABLE} or with --key.")
        if status == 403:
            raise Forbidden(detail)
        if status != 404:
            raise Unreachable(detail) if status in DOWN else PipelineError(detail)
        if path == _LIVE and self._prefix:
            raise PipelineError(f"{self._place} serves no such pipeline; correct --pipeline. {detail}")
        if path == _LIVE:
            raise PipelineError(f"no pipeline is served at {self._place}; correct --url. {detail}")
        self.request("GET", _LIVE)  # A wrong path in --url gives 404 for this route too, and a wrong id does not.
        if path != _PIPELINES and (listed := self.pipelines()) is not None:
            names = ", ".join(own.name for own in listed.pipelines)
            raise click.UsageError(f"{self._place} serves the pipelines {names}; name one with --pipeline.")
        raise NotFound(detail)

    def pipelines(self) -> PipelinesReply | None:
        """None unless this is the top of a server of several."""
        with contextlib.suppress(NotFound):
            return None if self._prefix else self.read(self.request("GET", _PIPELINES), PipelinesReply)
        return None

    def read(self, reply: httpx.Response, kind: type[_T]) -> _T:
        try:
            return msgspec.json.decode(reply.content, type=kind)
        except (ValueError, RecursionError):
            raise PipelineError(f"{self._place} does not answer as this version does; check the address.") from None

    def why_not_ready(self) -> str | None:
        try:
            self._send("GET", "/health/ready", 0.0)
        except Refused as refusal:
            return refusal.detail
        return None

    def _send(self, method: str, path: str, wait: float) -> httpx.Response:
        try:
            return transports.run(self._backend.request(method, self._prefix + path, wait), self._transport)
        except Unreachable as error:
            raise Unreachable(escape_controls(str(error))) from None


def path_segment(id: str, kind: str) -> str:
    """An id as one part of a path, which cannot lead to another route."""
    id = id.strip()
    if "/" in id or not id.strip(".") or not id.isprintable():
        raise NotFound(f"{id!a} is no id of a {kind}. The id goes before FOLDER, and `pipeline {kind}s list` has it.")
    return quote(id, safe="")


def server_options(command: Callable[..., None]) -> Callable[..., None]:
    """Adds the arguments that name a server and `--json`. The command gets `server` and `as_json`."""

    @click.argument("path", metavar="[FOLDER]", required=False, type=click.Path(path_type=Path, readable=False))
    @pipeline_option
    @click.option("--url", help="Ask the server at this address instead of FOLDER's. It shows no tracebacks.")
    @click.option("--key", envvar=KEY_VARIABLE, help=f"An API key for --url. {KEY_VARIABLE} keeps it out of `ps`.")
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def connected(path: Path | None, pipeline: str | None, url: str | None, key: str | None, **arguments: Any) -> None:
        if url is not None and path is not None:
            raise click.UsageError("Give FOLDER or --url, not both.")
        prefix = "" if pipeline is None else f"/pipelines/{quote(pipeline, safe='')}"
        with _of_folder(path or Path(), prefix) if url is None else _at_url(url, prefix, key or "") as server:
            command(server=server, **arguments)

    return connected


@contextlib.contextmanager
def _of_folder(path: Path, prefix: str) -> Iterator[ServerApi]:
    """`path` is a pipeline's folder, or its state folder."""
    socket = path / OWNER_SOCKET
    try:
        socket = _owner_socket(path)
        connect(socket, _CONNECT_SECONDS).close()
    except PermissionError:
        raise PipelineError(
            "only the server's owner can open its socket; run this as that user, or use --url."
        ) from None
    except OSError:
        raise Unreachable(
            f"no server runs with its state in {socket.parent}; start one with `pipeline serve`, "
            "or name a running one's state folder or its --url. For a folder that is served under `pipelines`, "
            "name the folder that lists it, with --pipeline."
        ) from None
    with short_path(socket) as short, httpx.Client(transport=httpx.HTTPTransport(uds=short, verify=False)) as http:
        yield ServerApi(httpx.URL("http://localhost"), http, str(socket), prefix)


def _owner_socket(path: Path) -> Path:
    if (path / OWNER_SOCKET).is_socket() or (path / LOCK_FILE).exists():  # The lock stays when its server stops.
        return path / OWNER_SOCKET
    if (path / SERVER_FOLDER / LOCK_FILE).exists():
        return path / SERVER_FOLDER / OWNER_SOCKET
    root = path
    try:
        folder = find_top(path)
        root = Path(folder.root)
        return running_state(folder) / OWNER_SOCKET
    except SetupError as error:
        # The files may have been changed since the server read them.
        usual = root / (os.environ.get("PIPELINE_STATE") or Config().state) / OWNER_SOCKET
        for socket in (usual, usual.parent / SERVER_FOLDER / OWNER_SOCKET):
            if socket.is_socket():
                return socket
        raise SetupError(f"{error} To ask a running server, you can also name its state folder or its --url.") from None


@contextlib.contextmanager
def _at_url(text: str, prefix: str, key: str) -> Iterator[ServerApi]:
    try:
        url, key = parse_url(text), key_from(key)
    except PipelineError as error:
        raise click.BadParameter(str(error), param_hint="--url or --key") from None
    with httpx.Client(**httpx_settings(url)) as http:
        yield ServerApi(url, http, without_credentials(url) + proxy_note(url), prefix, key)
