"""The socket through which a command speaks to a supervisor: one request, and one reply when it is done."""

import contextlib
import selectors
import socket
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from pipeline.core import sockets
from pipeline.core.errors import PipelineError

RELOAD_SOCKET = "reload.sock"

_LONGEST_REQUEST = 65_536


class Request(Struct, frozen=True, array_like=True):
    """It is an array, since to the first release any JSON object means a plain reload. So it still does here."""

    stages: tuple[str, ...] = ()
    """With none, all."""
    pipeline: str | None = None
    """Of a server's several. With none, all."""
    action: Literal["reload", "rollback", "stop", "finish"] = "reload"
    together: bool = False
    if_changed: bool = False
    """Whoever has no new code leaves its workers alone."""


class Reply(Struct, frozen=True):
    is_done: bool
    text: str
    output: str = ""
    """The last of what a worker printed as it failed."""
    stays_open: bool = False
    """The connection ends only with the supervisor's process."""


Replier = Callable[[Reply], None]

STOPPED_EARLY = Reply(False, "it stopped before the reload was done.")


class ControlSocket:
    def __init__(
        self, listener: socket.socket, selector: selectors.BaseSelector, on_request: Callable[[Request, Replier], None]
    ) -> None:
        self._listener = listener
        self._selector = selector
        self._on_request = on_request
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ, self._accept)

    def close(self) -> None:
        self._selector.unregister(self._listener)

    def _accept(self) -> bool:
        with contextlib.suppress(OSError):
            peer, _ = self._listener.accept()
            peer.settimeout(1.0)
            self._selector.register(peer, selectors.EVENT_READ, partial(self._read, peer))
        return True

    def _read(self, peer: socket.socket) -> bool:
        def answer(reply: Reply) -> None:
            with contextlib.suppress(OSError), peer:
                peer.sendall(msgspec.json.encode(reply))
                if reply.stays_open:
                    peer.detach()

        self._selector.unregister(peer)
        try:
            request = msgspec.json.decode(peer.recv(_LONGEST_REQUEST), type=Request | dict[str, tuple[str, ...]])
            self._on_request(request if isinstance(request, Request) else Request(request.get("stages", ())), answer)
        except (OSError, msgspec.DecodeError):
            peer.close()
        return True


def ask_supervisor(path: Path, request: Request) -> Reply | None:
    """None if the socket is one that an earlier run left."""
    try:
        peer = sockets.connect(path)
    except (ConnectionRefusedError, FileNotFoundError):
        return None
    except OSError as error:
        raise PipelineError(f"cannot open {path} ({error.strerror}); only the folder's owner can do this.") from None
    with peer, peer.makefile("rb") as stream, contextlib.suppress(OSError, msgspec.DecodeError):
        peer.sendall(msgspec.json.encode(request))
        return msgspec.json.decode(stream.read(), type=Reply)
    return Reply(False, "it stopped before it had answered, or it runs an older release, which SIGTERM stops.")
