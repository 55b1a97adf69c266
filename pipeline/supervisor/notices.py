"""What the operator should know: in the log, and sent to `notice_webhook`."""

import threading
import time
from collections.abc import Callable

from msgspec import Struct

from pipeline.core.jobs import Note
from pipeline.core.text import encodable
from pipeline.supervisor.log import Log

BURST = 10
SECONDS_EACH = 6.0


class _Allowance(Struct):
    left: float = BURST
    counted_at: float = 0.0
    dropped: int = 0


class Notices:
    """Each source has its own allowance, so a noisy stage silences no other."""

    def __init__(self, log: Log, send: Callable[[Note], None]) -> None:
        self._log = log
        self._send = send
        self._allowances: dict[str, _Allowance] = {}
        self._lock = threading.Lock()

    def give(self, source: str, text: str, now: float | None = None) -> None:
        now = time.monotonic() if now is None else now
        with self._lock:
            own = self._allowances.setdefault(source, _Allowance(counted_at=now))
            own.left, own.counted_at = min(BURST, own.left + (now - own.counted_at) / SECONDS_EACH), now
            if own.left < 1:
                own.dropped += 1
                return
            text += f" (and {own.dropped} notices were dropped)" if own.dropped else ""
            own.left, own.dropped = own.left - 1, 0
        self._log.write(source, text, is_notice=True)
        self._send(Note(time.time(), source, encodable(text).replace("\0", "\\x00")))
