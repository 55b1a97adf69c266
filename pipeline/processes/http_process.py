"""The HTTP process, as the supervisor starts it."""

import os

import uvloop

from pipeline.core.child_protocol.link import Link
from pipeline.core.child_protocol.specs import HttpSpec
from pipeline.http.server import serve
from pipeline.processes.open_index import open_index


def main() -> None:
    link = Link()
    spec = link.spec(HttpSpec)
    uvloop.run(serve(spec, link, lambda config, blocking: open_index(config, blocking=blocking)))
    os._exit(0)  # A thread may be waiting for the index, on behalf of a caller who is gone.
