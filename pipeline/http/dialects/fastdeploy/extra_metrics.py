"""Collects the metrics of the folder's `extra_prometheus_metrics.py`, in a process of its own.

That process stays in this one's group, which the supervisor kills in the end.
"""

import asyncio
import contextlib
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

FILE = "extra_prometheus_metrics.py"

_LONGEST_REPLY = 16_000_000
_LONGEST_LOAD = 600.0


class ExtraMetrics:
    def __init__(self, code: Path, command: Sequence[str], patience: float = 10.0) -> None:
        """`command` starts the process. One call may take `patience` seconds."""
        self._command = command
        self._code = code
        self._patience = patience
        self._process: subprocess.Popen[bytes] | None = None
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None
        self._changed_at = 0
        self._collecting: asyncio.Task[str] | None = None
        self._failure = ""

    async def text(self, taken: Sequence[str], seconds: float) -> str:
        """In Prometheus's format, without the names that are `taken`. Empty if none come within `seconds`."""
        if self._collecting is None or self._collecting.done():
            self._collecting = asyncio.create_task(self._collect(taken))
        done, _ = await asyncio.wait([self._collecting], timeout=seconds)
        return done.pop().result() if done else ""

    async def close(self) -> None:
        process, streams, self._process, self._streams = self._process, self._streams, None, None
        if process is not None:
            await asyncio.to_thread(_kill, process)
        if streams is not None:
            streams[1].close()

    async def _collect(self, taken: Sequence[str]) -> str:
        try:
            changed_at = (self._code / FILE).stat().st_mtime_ns
        except OSError:
            await self.close()
            return ""
        try:
            if self._process is None or self._process.poll() is not None or changed_at != self._changed_at:
                await self.close()
                self._changed_at = changed_at
                await self._start(taken)
                if (failure := (await self._exchange(_LONGEST_LOAD))[1]) != "":
                    await self.close()
                    return self._log_failure("", failure)
            return self._log_failure(*await self._exchange(self._patience))
        except TimeoutError:
            failure = f"it was killed for taking too long: a call has {self._patience:g} s"
        except (EOFError, ConnectionError):
            failure = "its process ended without an answer"
        except (OSError, asyncio.LimitOverrunError, msgspec.DecodeError) as error:
            failure = f"{type(error).__name__}: {error}"
        await self.close()
        return self._log_failure("", failure)

    async def _start(self, taken: Sequence[str]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._streams = await asyncio.open_connection(sock=ours, limit=_LONGEST_REPLY)
            # Not the event loop's own way, because uvloop would leave the listening sockets open in the child.
            self._process = subprocess.Popen(
                [*self._command, str(theirs.fileno()), str(self._code / FILE), *taken],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    async def _exchange(self, seconds: float) -> tuple[str, str]:
        assert self._streams is not None
        reader, writer = self._streams
        writer.write(b"\n")
        async with asyncio.timeout(seconds):
            return msgspec.json.decode(await reader.readuntil(), type=tuple[str, str])

    def _log_failure(self, text: str, failure: str) -> str:
        if failure and failure != self._failure:
            print(f"{FILE}: {failure}", file=sys.stderr)
        self._failure = failure
        return text


def _kill(process: "subprocess.Popen[bytes]") -> None:
    """With what it started, since a hang is usually that of some program that it asked."""
    import psutil  # Few servers have the file.

    started: list[psutil.Process] = []
    if process.poll() is None:
        with contextlib.suppress(psutil.Error):
            started = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    for child in started:
        with contextlib.suppress(psutil.Error):
            child.kill()
    process.wait()
