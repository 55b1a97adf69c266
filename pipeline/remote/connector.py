"""Opens a connection to a server's gateway, and tries again until it succeeds."""

import asyncio
import contextlib
import random
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from urllib.parse import urlsplit, urlunsplit

import httpx
from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import InvalidProxy, InvalidStatus, WebSocketException
from websockets.typing import Subprotocol

from pipeline.core import sockets
from pipeline.core.errors import SetupError
from pipeline.core.proxies import is_direct
from pipeline.remote.protocol import handshake
from pipeline.remote.protocol.frames import LARGEST_FRAME, ProtocolError, frame_of, read_frame
from pipeline.remote.protocol.messages import Hello, Refusal, Welcome

_FIRST_PAUSE = 0.1
_LONGEST_PAUSE = 10.0
_FRAMES_HELD = 64
"""How many frames are buffered for a worker that is too busy to read them."""
_PROXY = "the proxy in HTTPS_PROXY, HTTP_PROXY or SOCKS_PROXY"
_OR_EXEMPT = "or add the server to NO_PROXY"
_SCHEMES = {"ws": "ws", "wss": "wss", "http": "ws", "https": "wss"}


class Incompatible(SetupError):
    """The server does not know the worker's protocol or its stage."""

    exit_status = 2


class Disconnected(SetupError):
    """There is no connection, and the worker was told not to try again."""

    exit_status = 3


class GatewayConnection(ClientConnection):
    _heard_at = 0.0

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        super().data_received(data)

    async def next_frame(self) -> bytes:
        """Raises TimeoutError when no byte has come for SILENT_SECONDS. On a slow link, a frame may take longer."""
        left = handshake.SILENT_SECONDS
        while left > 0:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(left):
                    return await self.recv(decode=False)
            left = self._heard_at + handshake.SILENT_SECONDS - time.monotonic()
        raise TimeoutError


class _Connect(connect):
    def process_redirect(self, exc: Exception) -> Exception | str:
        return exc  # A redirect is not followed, because the key is for this address alone.


class Connector:
    def __init__(
        self,
        address: str,
        key: str,
        log: Callable[[str], None],
        *,
        reconnects: bool = True,
        ca_file: Path | None = None,
        pipeline: str = "",
    ) -> None:
        """Raises SetupError."""
        self.address = address
        self.reconnects = reconnects
        self._key = key
        self._log = log
        self._socket = address.removeprefix("unix:") if address.startswith("unix:") else None
        self._url = _gateway_url("ws://localhost" if self._socket else address, pipeline)
        self._last_error: str | None = None
        try:
            self._tls = ssl.create_default_context(cafile=ca_file) if self._url.startswith("wss:") else None
        except OSError as error:
            what = f"write to SSLKEYLOGFILE={error.filename}" if error.filename else f"read certificates from {ca_file}"
            raise SetupError(f"cannot {what}: {error.strerror or error}.") from None

    async def connect(self, hello: Hello) -> tuple[GatewayConnection, Welcome]:
        """Returns once it is welcomed. Raises PipelineError for what trying again would not mend."""
        pause = _FIRST_PAUSE
        while True:
            try:
                async with asyncio.timeout(handshake.SILENT_SECONDS):
                    welcomed = await self._try(hello)
            except ImportError:
                raise SetupError(f"{_PROXY} is a SOCKS proxy; run `pip install python-socks`, {_OR_EXEMPT}.") from None
            except (OSError, WebSocketException, ProtocolError, EOFError, ValueError) as error:
                self.report_loss(self._explain(error))
            else:
                if self._last_error:
                    self._log(f"connected to {self.address}")
                self._last_error = None
                return welcomed
            await asyncio.sleep(pause * random.uniform(0.5, 1.0))
            pause = min(_LONGEST_PAUSE, 2 * pause)

    def report_loss(self, why: str) -> None:
        if not self.reconnects:
            raise Disconnected(f"no connection to {self.address}: {why}.")
        if why != self._last_error:
            self._log(f"no connection to {self.address}: {why}; trying again")
        self._last_error = why

    async def _try(self, hello: Hello) -> tuple[GatewayConnection, Welcome]:
        with sockets.short_path(self._socket) if self._socket else contextlib.nullcontext() as path:
            connection = await _Connect(
                self._url,
                additional_headers={"Authorization": f"Bearer {self._key}"},
                subprotocols=[Subprotocol(handshake.VERSION)],
                compression=None,
                proxy=None if is_direct(httpx.URL(f"http{self._url.removeprefix('ws')}")) else True,
                create_connection=GatewayConnection,
                open_timeout=None,
                ping_interval=None,
                close_timeout=1.0,
                max_size=LARGEST_FRAME,
                max_queue=_FRAMES_HELD,
                **({"unix": True, "path": path} if path else {"ssl": self._tls} if self._tls else {}),
            )
        assert isinstance(connection, GatewayConnection)
        try:
            await connection.send(frame_of(hello))
            answer = read_frame(await connection.recv(decode=False))
            if isinstance(answer, Refusal):
                raise Incompatible(f"{self.address} refused the worker: {answer.reason}.")
            if not isinstance(answer, Welcome):
                raise ProtocolError("the server's first message was no Welcome")
        except BaseException:
            connection.transport.abort()
            raise
        return connection, answer

    def _explain(self, error: Exception) -> str:
        if isinstance(error, ssl.SSLCertVerificationError):
            raise SetupError(
                f"the certificate of {self.address} is not trusted ({error.verify_message}); see --ca-file."
            )
        if isinstance(error, InvalidProxy | ValueError):  # Its own message would show the proxy's password.
            raise SetupError(f"{_PROXY} must be a URL such as http://proxy:3128; correct it, {_OR_EXEMPT}.") from None
        if not isinstance(error, InvalidStatus):
            return "it did not answer" if isinstance(error, TimeoutError) else str(error) or type(error).__name__
        status, text = error.response.status_code, bytes(error.response.body or b"").decode(errors="replace")
        text = " ".join(text.split())[:300]
        if status in (401, 403, 426):
            raise (Incompatible if status == 426 else SetupError)(
                f"{self.address} refused the worker: {text or status}."
            )
        return f"it answered {status}" + "; check the address and its path" * (300 <= status < 500)


def _gateway_url(address: str, pipeline: str) -> str:
    with contextlib.suppress(ValueError, KeyError):
        url = urlsplit(address)
        if url.hostname and url.port != 0 and "@" not in url.netloc:
            url.hostname.encode("idna")
            own = pipeline and f"/pipelines/{pipeline}"
            path = url.path.rstrip("/").removesuffix(handshake.PATH).removesuffix(own) + own + handshake.PATH
            return urlunsplit((_SCHEMES[url.scheme], url.netloc, path, url.query, ""))
    raise SetupError("--connect expects ws://HOST:PORT, wss://HOST or unix:PATH, with no user or password in it.")
