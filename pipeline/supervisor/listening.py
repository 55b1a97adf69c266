"""The sockets that a supervisor opens before any model loads, so that an address in use is found at once."""

import contextlib
import resource
import socket
import time
from collections.abc import Iterator
from pathlib import Path

from pipeline.core import sockets
from pipeline.core.errors import SetupError

_PATIENCE = 0.5  # The children of a server that was just killed take a moment to follow it.


def listen(host: str, port: int) -> socket.socket:
    until = time.monotonic() + _PATIENCE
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
            if path.is_socket():
                with contextlib.suppress(ConnectionRefusedError), sockets.connect(path, 1.0):
                    raise SetupError(f"another process listens on {path}; stop it, or name another socket.")
                path.unlink()
            with sockets.short_path(path) as short:
                listener.bind(short)
            path.chmod(0o600)
            listener.listen(1024)
        except OSError as error:
            raise SetupError(f"cannot listen on {path} ({error.strerror or error}).") from None
        try:
            yield listener
        finally:
            path.unlink(missing_ok=True)


def allow_many_descriptors() -> None:
    """Each waiting caller takes one, and the usual soft limit is 1,024 or less."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65_536, 10_240):  # macOS refuses more than the second.
        with contextlib.suppress(ValueError, OSError):
            most = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, most), hard))
            return
