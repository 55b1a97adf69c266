"""Binds and connects to Unix sockets at paths of any length."""

import contextlib
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

OWNER_SOCKET = "control.sock"
"""In the state folder: the HTTP routes, for the folder's owner."""
WORKER_SOCKET = "workers.sock"
SERVER_FOLDER = "server"
"""In the state folder of a server of several pipelines. It has that server's own lock and sockets."""

_LONGEST = 100  # The kernel takes 107 bytes on Linux, and 103 on macOS.


@contextlib.contextmanager
def short_path(path: str | Path) -> Iterator[str]:
    """A name by which the socket can be bound or connected to, while the block lasts."""
    if len(os.fsencode(path)) <= _LONGEST:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.symlink(Path(path).absolute().parent, f"{folder}/in")
        yield f"{folder}/in/{Path(path).name}"


def connect(path: str | Path, timeout: float | None = None) -> socket.socket:
    with contextlib.ExitStack() as on_failure, short_path(path) as short:
        peer = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        peer.settimeout(timeout)
        peer.connect(short)
        on_failure.pop_all()
    return peer
