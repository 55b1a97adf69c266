"""Sends the webhooks that are due, as Standard Webhooks specifies."""

import asyncio
import base64
import contextlib
import hmac
import time
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from pipeline.core.child_protocol.events import Notice
from pipeline.core.errors import PipelineError
from pipeline.core.jobs import RESULTS_A_READ, Job
from pipeline.core.text import timestamp
from pipeline.core.webhooks import RETRY_SECONDS, Webhook
from pipeline.http.delivery import job_response
from pipeline.http.delivery.large_reply import JobChanged
from pipeline.http.dialects.fastdeploy.reply_encoding import WEBHOOK_FORMAT, ReplyEncoding
from pipeline.http.service import Service
from pipeline.index.contract import DiskFull, Unavailable
from pipeline.jobs.building import allowed_url
from pipeline.jobs.refusals import Problem

if TYPE_CHECKING:
    import httpx  # It is imported only when needed, since most servers send nothing.

AT_ONCE = 16
"""For each receiver, so that a dead one takes up nothing of another's."""

_TIMEOUT = 15.0
_SECONDS_BETWEEN_SEARCHES = 0.005
_GONE = 410
_LEASE = 10.0
"""For this long after the death of a server, no other makes the try that it was making."""

_Source: TypeAlias = Callable[[], AsyncIterator[bytes]]


class WebhookSender:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._link = service.link
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._in_flight: Counter[str] = Counter()
        self._clients: dict[tuple[str, str | None], httpx.AsyncClient] = {}
        """By the scheme of the URL, and the proxy."""
        self._opening = asyncio.Lock()
        self._failing: set[str] = set()
        """Receivers that have had their notice. Without it, a notice that cannot be sent would cause the next."""
        self._wakeup = asyncio.Event()
        if service.config.webhook_hosts:
            service.watcher.on_update = self._wakeup.set

    async def run(self) -> None:
        self._service.start(self._look_now_and_then())
        try:
            await self._send_those_due()
        finally:
            for task in list(self._sending.values()):
                task.cancel()
            for client in self._clients.values():
                await client.aclose()

    async def _look_now_and_then(self) -> None:
        while True:
            self._wakeup.set()
            await self._service.pause(1.0)

    async def _send_those_due(self) -> None:
        was_failing = False
        while await self._wakeup.wait():
            self._wakeup.clear()
            try:
                for webhook in await self._due():
                    if webhook.id not in self._sending and self._in_flight[webhook.receiver] < AT_ONCE:
                        self._in_flight[webhook.receiver] += 1
                        self._sending[webhook.id] = asyncio.create_task(self._deliver(webhook))
                was_failing = False
            except PipelineError:
                pass  # The supervisor reports an index that cannot be read.
            except Exception as error:
                if not was_failing:
                    self._link.report_failure("the search for webhooks that are due", error)
                was_failing = True
            await asyncio.sleep(_SECONDS_BETWEEN_SEARCHES)

    async def _due(self) -> list[Webhook]:
        # On a shared index, what has been settled meanwhile cannot be leased.
        reads = self._service.slow_reads if self._service.is_shared else self._service.reads
        return await reads.do(lambda jobs: jobs.due_webhooks(AT_ONCE))

    async def _deliver(self, webhook: Webhook) -> None:
        renewing = None
        try:
            if self._service.is_shared:
                if not await self._service.writes.do(lambda jobs: jobs.lease_webhook(webhook, _LEASE)):
                    return
                renewing = asyncio.create_task(self._renew(webhook))
            failure, is_final = await self._post(webhook)
            again_in = None if is_final or webhook.tries >= len(RETRY_SECONDS) else RETRY_SECONDS[webhook.tries]
            self._report(webhook, failure, is_last=again_in is None)
            await self._settle(webhook, again_in, failure)
        except (Unavailable, DiskFull):
            await asyncio.sleep(1)
        except Exception as error:
            traceback.print_exc()
            self._report(webhook, repr(error), is_last=False)
            await asyncio.sleep(_TIMEOUT)
        finally:
            if renewing is not None:
                renewing.cancel()
            del self._sending[webhook.id]
            self._in_flight -= Counter([webhook.receiver])
            self._wakeup.set()

    def _report(self, webhook: Webhook, failure: str | None, *, is_last: bool) -> None:
        if failure is None:
            self._failing.discard(webhook.receiver)
            return
        what = f"the webhook of {f'job {webhook.job}' if webhook.job else 'a notice'} to {webhook.receiver}"
        if is_last and webhook.job:
            self._notify(f"gave up {what}: {failure}")
        elif webhook.receiver not in self._failing:
            self._failing.add(webhook.receiver)
            self._notify(f"{what} failed{'' if is_last else ', and will be tried again'}: {failure}")

    def _notify(self, text: str) -> None:
        self._link.send(Notice(text, pipeline=self._service.config.listed_as))

    async def _renew(self, webhook: Webhook) -> None:
        while True:
            await asyncio.sleep(_LEASE / 4)
            with contextlib.suppress(Unavailable, DiskFull):
                await self._service.writes.do(lambda jobs: jobs.lease_webhook(webhook, _LEASE, renews=True))

    async def _settle(self, webhook: Webhook, again_in: float | None, failure: str | None) -> None:
        while True:
            with contextlib.suppress(Unavailable, DiskFull):
                return await self._service.writes.do(lambda jobs: jobs.settle_webhook(webhook.id, again_in, failure))
            await asyncio.sleep(1)

    async def _post(self, webhook: Webhook) -> tuple[str | None, bool]:
        """Returns why it was not delivered, and whether that is the end of it."""
        import httpx

        from pipeline.core.proxies import BadVariable, proxy_for, proxy_note

        try:
            if (source := await self._source(webhook)) is None:
                return None, True
            headers, body = await _signed(webhook.id, source, self._service.config.webhook_secret)
        except JobChanged:
            return None, True  # A retry owes a webhook of its own.
        except Problem as problem:
            return problem.detail, True
        url = httpx.URL(webhook.url)
        try:
            client = await self._client_for(url.scheme, proxy_for(url))
            client.cookies.clear()  # What a receiver set for one caller's webhook is not for another's.
            async with (
                asyncio.timeout(_TIMEOUT),
                client.stream("POST", url, content=body, headers=headers) as reply,
            ):
                if reply.is_success:
                    return None, True
                return f"it answered {reply.status_code}{proxy_note(url)}", reply.status_code == _GONE
        except BadVariable as error:
            return str(error), False
        except TimeoutError:
            return f"it did not answer within {_TIMEOUT:g} s{proxy_note(url)}", False
        except Exception as error:  # httpx lets through errors of the libraries under it, and each is a failed try.
            return f"{type(error).__name__}: {error}".removesuffix(": ") + proxy_note(url), False

    async def _client_for(self, scheme: str, proxy: str | None) -> "httpx.AsyncClient":
        async with self._opening:
            if (scheme, proxy) not in self._clients:
                # Loading the certificates takes long enough to be felt on the loop.
                self._clients[scheme, proxy] = await asyncio.to_thread(_open_client, scheme, proxy)
        return self._clients[scheme, proxy]

    async def _source(self, webhook: Webhook) -> _Source | None:
        """None if there is nothing to tell any more. Raises Problem if the settings now forbid it."""
        service, id = self._service, webhook.job
        if id is None:
            return partial(_whole, webhook.body or b"") if webhook.url == service.config.notice_webhook else None
        allowed_url(webhook.url, service.config)
        if (job := (await service.reads.do(lambda jobs: jobs.read_ended([id], RESULTS_A_READ))).get(id)) is None:
            return None
        return partial(ReplyEncoding().webhook_pieces if webhook.format == WEBHOOK_FORMAT else _pieces, service, job)


async def _whole(body: bytes) -> AsyncIterator[bytes]:
    yield body


async def _pieces(service: Service, job: Job) -> AsyncIterator[bytes]:
    opening = msgspec.json.encode({"type": f"job.{job.status}", "timestamp": timestamp(job.finished_at or 0.0)})
    async for piece in job_response.pieces_of(service, job):
        yield opening[:-1] + b"," + piece[1:] if opening else piece
        opening = b""


def _open_client(scheme: str, proxy: str | None) -> "httpx.AsyncClient":
    import httpx

    from pipeline.core.proxies import tls_context

    # The client of http URLs never meets a certificate, so a wrong SSL_CERT_FILE must not stop it.
    verify = tls_context() if scheme == "https" else False
    limits = httpx.Limits(max_connections=None)
    return httpx.AsyncClient(proxy=proxy, verify=verify, trust_env=False, limits=limits, timeout=None)


async def _signed(id: str, source: _Source, secret: str | None) -> tuple[dict[str, str], bytes | AsyncIterator[bytes]]:
    """The headers and the body. The length and the signature go first, so a body of many pieces is made twice."""
    now, length, piece = str(int(time.time())), 0, b""
    digest = hmac.new(base64.b64decode(secret or ""), f"{id}.{now}.".encode(), "sha256")
    async for piece in source():
        length += len(piece)
        digest.update(piece)
    headers = {
        "content-type": "application/json",
        "content-length": str(length),
        "webhook-id": id,
        "webhook-timestamp": now,
    }
    if secret is not None:
        headers["webhook-signature"] = f"v1,{base64.b64encode(digest.digest()).decode()}"
    return headers, piece if len(piece) == length else source()
