"""Calls a server's routes, and tries again while the server is away or busy."""

import email.utils
import logging
import math
import random
import time
from collections.abc import Mapping
from functools import partial
from typing import IO
from urllib.parse import quote

import httpx
import msgspec
from msgspec.structs import replace

from pipeline.client.errors import Refused, RefusedByOther, Timeout, Unreachable
from pipeline.client.event_parser import EventParser
from pipeline.client.io_steps import Close, Plan, Read, Send, Sleep, undo_on_error
from pipeline.client.request_encoding import JSON_TYPE, MSGPACK_TYPE, RequestBody
from pipeline.client.results import Answer, Event, FileLink, answer_from
from pipeline.core.errors import PipelineError

log = logging.getLogger("pipeline.client")

DOWN = frozenset({502, 503, 504})
"""The statuses by which a server, or the proxy in front of it, says that it cannot work just now."""

_TRANSIENT = DOWN | {408, 429, 507}
_READ_TIMEOUT = 45.0
"""Seconds on top of any wait that the request asks for. Even a quiet stream sends a comment every 15 s."""
_GRACE = 2.0
"""Seconds past a deadline, so that an answer which the server sends at the deadline still arrives."""
_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 1.0


class _Backoff:
    """Pauses for longer after each failure of one request, and gives up after `retry_for` seconds."""

    def __init__(self, url: str, retry_for: float, deadline: float = math.inf) -> None:
        self._url = url
        self._retry_for = retry_for
        self._deadline = deadline
        self._since: float | None = None
        self._pause = _FIRST_PAUSE
        self._has_warned = False

    def wait_to_retry(self, cause: Refused | str, retry_after: float | None = None) -> Plan[None]:
        """Raises if the next try would come too late."""
        now = time.monotonic()
        self._since = self._since or now
        left = self._since + self._retry_for - now
        # Callers who were turned away together must not come back together.
        pause = (retry_after or 0.0) + self._pause * random.uniform(0.5, 1)
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)
        if left <= (retry_after or 0.0):
            if isinstance(cause, Refused):
                raise cause
            if not self._retry_for:
                raise Unreachable(f"no server answers at {self._url} ({cause}); is `pipeline serve` running?")
            raise Unreachable(f"no answer from {self._url} for {now - self._since:.0f} s ({cause}); is it running?")
        if now + pause > self._deadline:
            raise Timeout(f"the call cannot end within its timeout; the last try at {self._url} gave: {cause}")
        if not self._has_warned and now + pause - self._since > 1:
            log.warning("%s: %s; trying again for up to %.0f s", self._url, cause, left)
            self._has_warned = True
        yield Sleep(min(pause, left))


class HttpBackend:
    def __init__(self, url: str, api_key: str | None, retry_for: float) -> None:
        self._url = url
        self._retry_for = retry_for
        self._headers = {"Accept": MSGPACK_TYPE} | ({"Authorization": f"Bearer {api_key}"} if api_key else {})

    def backoff(self, deadline: float = math.inf) -> _Backoff:
        return _Backoff(self._url, self._retry_for, deadline)

    def submit(self, body: RequestBody, wait: float, deadline: float, *, queues: bool = True) -> Plan[Answer]:
        headers = {
            "Idempotency-Key": body.key,
            "Content-Type": body.media_type,
            "Content-Length": str(body.size),
        }
        step = Send("POST", f"/jobs?wait={wait:.3f}", headers, wait + _READ_TIMEOUT, body)
        return _answer((yield from self.send(step, self.backoff(deadline), deadline, queues=queues)))

    def get(self, id: str, wait: float, deadline: float) -> Plan[Answer]:
        return _answer((yield from self._call_job_route(id, "GET", f"?wait={wait:.3f}", deadline, wait)))

    def cancel(self, id: str, deadline: float) -> Plan[Answer]:
        return _answer((yield from self._call_job_route(id, "POST", "/cancel", deadline)))

    def retry(self, id: str) -> Plan[Answer]:
        try:
            return _answer((yield from self._call_job_route(id, "POST", "/retry", math.inf)))
        except Refused as refusal:
            # An earlier try of this call may have reopened the job, and then lost its answer.
            if refusal.status == 409 and not (answer := (yield from self.get(id, 0, math.inf))).job.has_ended:
                return answer
            raise

    def delete(self, id: str, deadline: float) -> Plan[None]:
        try:
            yield from self._call_job_route(id, "DELETE", "", deadline)
        except Refused as refusal:
            if refusal.status != 404:
                raise

    def request(self, method: str, path: str, wait: float) -> Plan[httpx.Response]:
        """Calls any route that takes no body, and asks for JSON. The route may take `wait` seconds to answer."""
        return self.send(Send(method, path, {"Accept": JSON_TYPE}, wait + _READ_TIMEOUT), self.backoff())

    def events(self, id: str) -> "_EventStream":
        return _EventStream(self, id)

    def fetch(self, link: FileLink, sink: IO[bytes]) -> Plan[None]:
        path, backoff = f"/jobs/{link.job}/files/{link.key}/{quote(link.name)}", self.backoff()
        while True:
            sink.seek(0)
            sink.truncate()
            response = yield from self.send(Send("GET", path, {}, _READ_TIMEOUT, streams=True), backoff)
            try:
                return (yield from undo_on_error(_copy(response, sink), partial(_close, response)))
            except httpx.RequestError as error:
                yield from backoff.wait_to_retry(_describe(error))

    def send(
        self, step: Send, backoff: _Backoff, deadline: float = math.inf, *, queues: bool = True
    ) -> Plan[httpx.Response]:
        """Tries until the server answers with a success, and raises for a refusal that is not transient."""
        while True:
            timeout = min(step.timeout, max(0.0, deadline - time.monotonic()) + _GRACE)
            try:
                response: httpx.Response = yield replace(
                    step, headers={**self._headers, **step.headers}, timeout=timeout
                )
            except httpx.RequestError as error:
                cause = _describe(error)
                if isinstance(error, httpx.LocalProtocolError) or "[SSL" in cause:
                    raise Unreachable(f"cannot talk to {self._url} ({cause}).") from None
            else:
                if response.is_success:
                    return response
                refusal = self._refusal(response)
                if refusal.status not in _TRANSIENT or (refusal.status == 429 and not queues):
                    raise refusal
                yield from backoff.wait_to_retry(refusal, _retry_after(response.headers))
                continue
            yield from backoff.wait_to_retry(cause)

    def _call_job_route(
        self, id: str, method: str, rest: str, deadline: float, wait: float = 0
    ) -> Plan[httpx.Response]:
        step = Send(method, f"/jobs/{quote(id, safe='')}{rest}", {}, wait + _READ_TIMEOUT)
        return self.send(step, self.backoff(deadline), deadline)

    def _refusal(self, response: httpx.Response) -> Refused:
        try:
            detail = str(msgspec.json.decode(response.content)["detail"])
        except (msgspec.DecodeError, ValueError, LookupError, TypeError, RecursionError):
            moved = f" to {response.headers['location']}" if response.has_redirect_location else ""
            detail = f"Something other than a pipeline answered at {self._url}: {response.reason_phrase}{moved}."
            advice = {413: "Raise that proxy's limit on a request's size, which in nginx is client_max_body_size."}
            advice |= dict.fromkeys(DOWN, "The server behind that proxy may be down.")
            return RefusedByOther(
                response.status_code, f"{detail} {advice.get(response.status_code, 'Check the address.')}"
            )
        return Refused(response.status_code, detail)


class _EventStream:
    """A job's server-sent events, over as many connections as it takes."""

    def __init__(self, backend: HttpBackend, id: str) -> None:
        self._backend = backend
        self._path = f"/jobs/{quote(id, safe='')}/events"
        self._backoff = backend.backoff()
        self._response: httpx.Response | None = None
        self._parser = EventParser("0")
        self.is_due = True

    def step(self) -> Plan[list[Event]]:
        if self._parser.end is not None:
            self.is_due = False
            self._parser.end.job.result()
            return []
        if self._response is None:
            headers = {"Accept": "text/event-stream", "Last-Event-ID": self._parser.last_id}
            step = Send("GET", self._path, headers, _READ_TIMEOUT, streams=True)
            self._response = yield from self._backend.send(step, self._backoff)
            if not self._response.headers.get("content-type", "").startswith("text/event-stream"):
                raise PipelineError("expected a stream of events, but another kind of answer came; check the URL.")
            self._parser = EventParser(self._parser.last_id)
        try:
            piece, cause = (yield Read(self._response)), "the stream was cut"
        except httpx.RequestError as error:
            piece, cause = b"", _describe(error)
        if piece:
            self._backoff = self._backend.backoff()
            return self._parser.feed(piece)
        yield from self.close()
        yield from self._backoff.wait_to_retry(cause)
        return []

    def close(self) -> Plan[None]:
        response, self._response = self._response, None
        if response is not None:
            yield Close(response)


def _copy(response: httpx.Response, sink: IO[bytes]) -> Plan[None]:
    """httpx closes a response that has been read to its end."""
    while piece := (yield Read(response)):
        sink.write(piece)


def _close(response: httpx.Response) -> Plan[None]:
    yield Close(response)


def _answer(response: httpx.Response) -> Answer:
    return answer_from(response.content, is_json="json" in response.headers.get("content-type", ""))


def _describe(error: Exception) -> str:
    return str(error).rstrip(".") or type(error).__name__


def _retry_after(headers: Mapping[str, str]) -> float | None:
    if (given := headers.get("retry-after", "").strip()).isdecimal():
        return float(given)
    date = email.utils.parsedate_tz(given)
    return max(0.0, email.utils.mktime_tz(date) - time.time()) if date else None
