"""Serves the dashboard, the API reference and their files. They hold no data of the pipeline's, so they need no key."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache, partial
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

FOLDER = "/_dashboard"
"""It starts with an underscore, so that `root_path: /dashboard` cannot be taken for it."""

PAGES = {"/": "index.html", "/docs": "docs.html"}
SERVER_PAGES = {"/": "pipelines.html"}
"""Those at the top of a server of several pipelines."""
NAMES = (
    *("main.js", "api.js", "api-key.js", "dom.js", "format.js", "theme.js", "plot.js", "overview.js", "stages.js"),
    *("lists.js", "send-form.js", "job-panel.js", "stage-timings.js", "chunks.js", "outputs.js", "files.js"),
    *("repeats.js", "base.css", "layout.css", "icon.svg"),
    *("graph.js", "graph-layout.js", "job-details.js"),
    *("schema.js", "fields.js", "docs.js", "docs.css", "pipelines.js"),
)

_TYPES = {"html": "text/html", "js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self' {inline}; style-src 'self'; connect-src 'self'; img-src 'self' blob:; "
    "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
)


def routes(pages: Mapping[str, str], *, is_listed: bool = False) -> list[Route]:
    paths = {**pages, **{f"{FOLDER}/{name}": name for name in NAMES}}
    return [Route(path, partial(_serve, name, is_listed and name in pages.values())) for path, name in paths.items()]


async def _serve(name: str, is_listed: bool, request: Request) -> Response:
    body, headers = _load(name, is_listed)
    if headers["ETag"] in request.headers.get("if-none-match", ""):
        return Response(None, 304, headers)
    return Response(body, 200, headers, _TYPES[name.rpartition(".")[2]])


@cache
def _load(name: str, is_listed: bool) -> tuple[bytes, dict[str, str]]:
    body = _read(f"static/{name}")
    if name.endswith(".html"):
        body = re.sub(rb"<!-- include (\w+) -->", lambda found: _read(f"partials/{found[1].decode()}.html"), body)
    if is_listed:
        body = body.replace(b'id="home" href="./" hidden', b'id="home" href="../../"')
    headers = {"ETag": f'"{_digest(body)}"', "Cache-Control": "no-cache", "X-Content-Type-Options": "nosniff"}
    if name.endswith(".html"):
        inline = " ".join(f"'sha256-{_digest(script)}'" for script in re.findall(rb"<script>(.*?)</", body, re.DOTALL))
        headers["Content-Security-Policy"] = _POLICY.format(inline=inline)
    return body, headers


def _read(path: str) -> bytes:
    return files(__package__).joinpath(path).read_bytes()


def _digest(data: bytes) -> str:
    return base64.b64encode(hashlib.sha256(data).digest()).decode()
