"""The sockets that a supervisor opens before any model loads, so that an address in use is found at once."""

import contextlib
import os
import resource
import socket
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from pipeline.core import sockets
from pipeline.core.errors import SetupError
from pipeline.index.folders import is_at

_BIND_TIMEOUT = 0.5  # The children of a server that was just killed take a moment to follow it.

_bound: dict[Path, int] = {}
"""For each of this process's Unix sockets, a descriptor of its file. Only Linux has such descriptors."""


class Listeners(Struct, frozen=True):
    callers: socket.socket
    owner: socket.socket
    workers: socket.socket | None
    workers_path: str


def listen(host: str, port: int) -> socket.socket:
    until = time.monotonic() + _BIND_TIMEOUT
    while True:
        try:
            return _bind(host, port)
        except OSError as error:
            if time.monotonic() > until:
                raise SetupError(
                    f"cannot listen on {host}:{port} ({error.strerror}); set another --host or --port."
                ) from None
            time.sleep(0.05)


def _bind(host: str, port: int) -> socket.socket:
    # Only a socket made with IPPROTO_TCP is sure to have TCP_NODELAY set on its connections.
    family, kind, protocol, _, address = min(socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM, socket.IPPROTO_TCP))
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.socket(family, kind, protocol))
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen(4096)
        on_failure.pop_all()
    return listener


@contextlib.contextmanager
def listen_locally(path: Path) -> Iterator[socket.socket]:
    """A Unix socket for this user alone. It replaces one that an earlier run left, and nothing else."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            _remove_stale(path)
            with sockets.short_path(path) as short:
                listener.bind(short)
            path.chmod(0o600)
            listener.listen(1024)
            if sys.platform == "linux":
                _bound[path] = os.open(path, os.O_PATH)
        except OSError as error:
            raise SetupError(f"cannot listen on {path} ({error.strerror or error}).") from None
        try:
            yield listener
        finally:
            if path in _bound:
                os.close(_bound.pop(path))
            with contextlib.suppress(OSError):  # The next start replaces it.
                path.unlink()


def repair_sockets(only_in: Path | None) -> list[str]:
    """Gives removed sockets their names back, as links through /proc, because children go on using the old ones."""
    news = []
    for path, descriptor in list(_bound.items()):
        # The name may be another process's now, or the socket just closed, and the rest of the repairs must go on.
        with contextlib.suppress(SetupError, OSError):
            if only_in in (None, path.parent) and not is_at(path, os.fstat(descriptor)) and path in _bound:
                _remove_stale(path)
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                path.symlink_to(f"/proc/{os.getpid()}/fd/{descriptor}")
                news.append(f"{path} was removed or replaced, and is made again")
    return news


def _remove_stale(path: Path) -> None:
    if path.is_socket():
        with contextlib.suppress(ConnectionRefusedError), sockets.connect(path, 1.0):
            raise SetupError(f"another process listens on {path}; stop it, or name another socket.")
    elif not (path.is_symlink() and path.readlink().is_relative_to("/proc")):
        return
    path.unlink()


def allow_many_descriptors() -> None:
    """Each waiting caller takes one, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65_536, 10_240):  # macOS refuses more than the second.
        with contextlib.suppress(ValueError, OSError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return
