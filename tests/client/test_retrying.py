"""Client and AsyncClient when the way to the server, or the server, fails."""

import asyncio
import contextlib
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from pipeline import AsyncClient, Client, PipelineError
from pipeline.client import Timeout, Unreachable, Upload
from tests.client.model import FIRST, awaited_client
from tests.served import until

CONFIG = {"limits": {"queued": 40}, "stages": {"default": {"batch_size": 16}}}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, config=CONFIG)


@pytest.fixture(params=[Client, awaited_client])
def connect(request):
    return request.param


class Proxy:
    """Passes bytes on, but cuts each connection once it has carried as many back as the next of `cuts` says."""

    def __init__(self, server):
        self.cuts = []
        self.server = server
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._sockets = [self._listener]
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                self._sockets.append(near)
                if (server := self.server) is None:
                    near.close()
                    continue
                self._sockets.append(far := socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)))
                most = self.cuts.pop(0) if self.cuts else 1 << 60
                threading.Thread(target=self._carry, args=[near, far, 1 << 60], daemon=True).start()
                threading.Thread(target=self._carry, args=[far, near, most], daemon=True).start()

    def _carry(self, source, sink, most):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data[:most])
                if (most := most - len(data)) <= 0:
                    break
        for end in (source, sink):
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def close(self):
        for end in self._sockets:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
            end.close()


@pytest.fixture
def proxy(server):
    with contextlib.closing(Proxy(server)) as proxy:
        yield proxy


def jobs_of(server):
    return server.http.get("/jobs", params={"limit": 1000}).json()["jobs"]


@pytest.mark.parametrize("value", ["a", Upload("a.txt", b"a")])
def test_a_job_whose_answer_is_lost_is_made_once(connect, server, proxy, value):
    before, proxy.cuts = len(jobs_of(server)), [0, 30, 200]

    with connect(proxy.url) as client:
        assert len(client.predict([value])) == 1

    assert (len(jobs_of(server)), proxy.cuts) == (before + 1, [])


def test_a_stream_that_is_cut_misses_and_repeats_nothing(connect, server, proxy):
    words = [f"w{number}" for number in range(60)]
    id = server.submit([" ".join(words)], function="words")
    proxy.cuts = list(range(330, 700, 67))

    with connect(proxy.url) as client:
        assert [event.data for event in client.job(id).stream()] == words
    assert proxy.cuts == []


def test_a_download_that_is_cut_ends_whole(connect, server, proxy):
    with Client(server.url) as direct:
        [output] = direct.predict([Upload("a.txt", b"abc" * 100_000)])
    proxy.cuts = [100_000, 10]

    with connect(proxy.url) as client:
        assert client.read(output["copy"] | {"url": server.url + output["copy"]["url"]}) == b"ABC" * 100_000
    assert proxy.cuts == [], "a host in the file's url must be ignored"


def test_map_fits_itself_to_a_short_queue_and_leaves_no_results_behind(connect, server):
    before = len(jobs_of(server))

    with connect(server.url) as client:
        assert list(client.map(range(300))) == list(range(300))

    assert len(jobs_of(server)) == before


def test_map_sends_a_job_again_if_it_was_forgotten(server, monkeypatch):
    monkeypatch.setattr("pipeline.client.map._LINGER", float("inf"))
    known = {job["id"] for job in jobs_of(server)}
    with Client(server.url) as client:
        outputs = client.map(range(100))
        assert next(outputs) == 0
        ids = {job["id"] for job in jobs_of(server)} - known
        assert [server.http.delete(f"/jobs/{id}").status_code for id in ids].count(204) > 1

        assert list(outputs) == list(range(1, 100))


@pytest.mark.slow
def test_every_call_rides_out_a_restart(serve):
    first = serve(FIRST, config={"stages": {"default": {"batch_size": 16}}})
    with contextlib.closing(Proxy(first)) as proxy, Client(proxy.url) as client, ThreadPoolExecutor(3) as pool:

        async def predict():
            async with AsyncClient(proxy.url) as other:
                return await other.predict(["a"])

        events = client.stream(["a hold-it b"], function="words")
        assert next(events).data == "a"
        calls = [pool.submit(list, events), pool.submit(list, client.map(range(200)))]
        calls.append(pool.submit(asyncio.run, predict()))
        until(lambda: len(jobs_of(first)) >= 10)
        proxy.server = None
        first.kill()
        first.release("hold-it")
        proxy.server = serve()

        events, mapped, predicted = [call.result() for call in calls]

    assert [event.data or event.kind for event in events] == ["reset", "a", "hold-it", "b"]
    assert (mapped, predicted) == (list(range(200)), ["a"])


def test_cancelling_a_task_cancels_its_job(server):
    async def leave():
        async with AsyncClient(server.url) as client:
            task = asyncio.create_task(client.predict(["hold task"]))
            await asyncio.to_thread(server.wait_until_held, "task")
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task

    asyncio.run(leave())

    assert jobs_of(server)[0]["status"] == "cancelled"
    server.release("task")


def test_an_async_map_takes_an_async_source(server):
    async def numbers():
        for number in range(50):
            yield number

    async def collect():
        async with AsyncClient(server.url) as client:
            return [output async for output in client.map(numbers())]

    assert asyncio.run(collect()) == list(range(50))


def test_a_server_that_is_not_there_is_named(connect):
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        named = pytest.raises(Unreachable, match=f"no answer from http://{address} for")
        with connect(f"http://me:secret@{address}", retry_for=0.1) as client, named:
            client.predict(["a"])
        with connect(address) as client, pytest.raises(Timeout, match="the last try"):
            client.predict(["a"], timeout=0.1)
        with pytest.raises(PipelineError, match=r"expected a server's URL"):
            Client(f"ws://{address}")


@pytest.mark.parametrize("address", ["", "[", "127.0.0.1:port", "127.0.0.1:99999", "a..b", "a b", "127.0.0.1/?a=1"])
def test_a_url_that_cannot_be_called_is_refused_without_its_password(address):
    with pytest.raises(PipelineError, match="expected a server's URL") as caught:
        Client(f"http://me:secret@{address}")
    assert "secret" not in str(caught.value)


def test_a_closed_client_says_so(server):
    with Client(server.url) as client:
        pass
    with pytest.raises(PipelineError, match="the client is closed"):
        client.predict(["a"])
