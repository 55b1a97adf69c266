import base64
import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from standardwebhooks import Webhook

from tests.http.harness import FIRST, refusal
from tests.served import PATIENCE, until

AT_ONCE = 16  # For each receiver, as docs/webhooks.md says.
SECRET = "whsec_" + base64.b64encode(bytes(range(32))).decode()
CONFIG = {"webhook_hosts": ["127.0.0.1", "one-port.invalid:8443"], "webhook_secret": SECRET}


class Receiver(ThreadingHTTPServer):
    """Answers with `status`, once `is_awake` is set."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/hook"
        self.calls, self.status, self.is_awake = [], 204, threading.Event()
        self.is_awake.set()

    def await_calls(self, count):
        """Each call's id and payload, as the published library verifies them."""
        until(lambda: len(self.calls) >= count, f"{count} calls")
        return [(headers["webhook-id"], Webhook(SECRET).verify(body, headers)) for _, headers, body in self.calls]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        status, body = self.server.status, self.rfile.read(int(self.headers["content-length"]))
        self.server.calls.append((self.path, dict(self.headers), body))
        self.server.is_awake.wait(PATIENCE)
        with contextlib.suppress(OSError):
            self.send_response(status)
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def receive():
    started = []

    def receive():
        started.append(receiver := Receiver())
        threading.Thread(target=receiver.serve_forever, args=(0.02,)).start()
        return receiver

    yield receive
    for receiver in started:
        receiver.is_awake.set()
        receiver.shutdown()
        receiver.server_close()


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(FIRST, config=CONFIG)


@pytest.mark.both_indexes
@pytest.mark.parametrize(("inputs", "fragment"), [(["é"], ""), ([], ""), (["é"], "#fastdeploy")])
def test_the_job_is_posted_signed(server, receive, inputs, fragment):
    receiver = receive()
    id = server.submit(inputs, webhook=receiver.url + fragment)
    [(_, payload)] = receiver.await_calls(1)
    job = server.job(id)
    assert payload == {"type": "job.succeeded", "timestamp": job["finished_at"]} | job


def test_a_receiver_from_fastdeploy_gets_what_it_expects(server, receive):
    receiver = receive()
    id = server.http.post("/async", json={"data": ["é"], "webhook": f"{receiver.url}?a=1#b"}).json()["unique_id"]
    [(_, payload)] = receiver.await_calls(1)
    assert payload == {"success": True, "unique_id": id, "prediction": server.job(id)["outputs"], "reason": None}
    assert receiver.calls[0][0] == "/hook?a=1"


@pytest.mark.both_indexes
def test_a_retried_job_ends_with_a_new_webhook(server, receive):
    receiver = receive()
    id = server.submit([{"fail": "no"}], webhook=receiver.url)
    receiver.await_calls(1)
    server.release("mended")
    server.http.post(f"/jobs/{id}/retry")
    (first, failed), (second, succeeded) = receiver.await_calls(2)
    assert (failed["type"], succeeded["type"]) == ("job.failed", "job.succeeded")
    assert first != second


@pytest.mark.both_indexes
def test_a_redirect_is_a_failure_and_is_not_followed(server, receive):
    receiver = receive()
    receiver.status = 307
    id = server.submit(["a"], webhook=receiver.url)
    first, second, *_ = receiver.await_calls(2)
    server.http.delete(f"/jobs/{id}")
    assert first == second
    assert {path for path, _, _ in receiver.calls} == {"/hook"}


@pytest.mark.both_indexes
def test_a_receiver_that_is_gone_is_given_up_with_a_notice(server, receive):
    receiver = receive()
    receiver.status = 410
    server.wait_for_log(f"notice: gave up the webhook of job {server.submit(['a'], webhook=receiver.url)}")


@pytest.mark.both_indexes
def test_a_receiver_that_never_answers_delays_nobody(server, receive):
    dead, live = receive(), receive()
    dead.is_awake.clear()
    for _ in range(2 * AT_ONCE):
        assert server.predict(["a"], webhook=dead.url)["status"] == "succeeded"
    server.submit(["b"], webhook=live.url)
    live.await_calls(1)
    assert len(dead.await_calls(AT_ONCE)) == AT_ONCE
    dead.is_awake.set()
    assert len(dict(dead.await_calls(2 * AT_ONCE))) == 2 * AT_ONCE


@pytest.mark.parametrize(
    "url",
    [
        "http://other.invalid/",
        "https://one-port.invalid/",
        "http://127.0.0.1.other.invalid/",
        "http://127.0.0.1@other.invalid/",
        "http://other.invalid#@127.0.0.1/",
        "ftp://127.0.0.1:{port}/",
        "127.0.0.1:{port}/hook",
        "http://127.0.0.1:{wrapped}/",
        "http://[/",
        "http://127.0.0.1:{port}/\r\nX: y",
    ],
)
def test_only_listed_hosts_can_be_named(server, receive, url):
    port = receive().server_port
    url = url.format(port=port, wrapped=port + 65536)
    assert "`webhook`" in refusal(server.http.post("/jobs", json={"inputs": [], "webhook": url}), 422)


@pytest.mark.both_indexes
@pytest.mark.slow
def test_a_webhook_outlives_a_kill_and_keeps_its_job_until_it_is_delivered(serve, receive):
    receiver = receive()
    receiver.status = 503
    server = serve(FIRST, config=CONFIG | {"keep_results": "1ms"})
    id = server.submit(["a"], webhook=receiver.url)
    receiver.await_calls(2)
    server.kill()
    failed, receiver.status = len(receiver.calls), 200
    server = serve()
    calls = receiver.await_calls(failed + 1)
    assert calls[-1] == calls[0]
    until(lambda: server.http.get(f"/jobs/{id}").status_code == 404, "the job to be swept")


@pytest.mark.both_indexes
def test_notices_go_to_the_log_and_the_webhook_and_are_limited(serve, receive):
    receiver = receive()
    source = """
        import pipeline
        pipeline.notice("loading\\nweights")
        def predictor(inputs):
            for n in range(1000):
                pipeline.notice(f"number {n}")
            return inputs
    """
    server = serve(source, config={"notice_webhook": receiver.url, "webhook_secret": SECRET})
    [(_, payload)] = receiver.await_calls(1)
    assert (payload["type"], payload["source"], payload["text"]) == ("notice", "predictor_1", "loading\nweights")
    server.predict(["a"])
    assert "number 0" in [payload["text"] for _, payload in receiver.await_calls(10)]
    server.stop()
    assert "predictor_1 | notice: number 0\n" in server.log
    assert server.log.count("notice: ") < 25
    assert SECRET[6:] not in server.log


def with_proxies(**variables):
    """In place of any that this machine sets. A name in lower case wins over the same in upper case."""
    names = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
    return {name: variables.pop(name.upper(), "") for name in names} | variables


def notices(server):
    return [notice["text"] for notice in server.http.get("/notices").json()["notices"]]


def test_variables_that_a_webhook_does_not_need_do_not_stop_it(serve, receive):
    direct, proxy = receive(), receive()
    env = with_proxies(
        HTTP_PROXY=f"127.0.0.1:{proxy.server_port}",
        HTTPS_PROXY=f"ftp://127.0.0.1:{proxy.server_port}",
        ALL_PROXY=f"socks5://127.0.0.1:{proxy.server_port}",
        NO_PROXY="fd00::/8, [::1], 127.0.0.0/8,,.internal",
        SSL_CERT_FILE="/no/such/file.pem",
    )
    server = serve(FIRST, config=CONFIG, env=env)
    server.submit(["a"], webhook=direct.url)
    server.submit(["a"], webhook="http://one-port.invalid:8443/hook")
    direct.await_calls(1), proxy.await_calls(1)
    assert [path for path, _, _ in proxy.calls] == ["http://one-port.invalid:8443/hook"]
    assert notices(server) == []


@pytest.mark.parametrize(
    ("variable", "value", "named"),
    [
        pytest.param("ALL_PROXY", "socks5://me:hidden@{proxy}", "all_proxy", marks=pytest.mark.slow),
        pytest.param(
            "HTTPS_PROXY",
            "ftp://me:hidden@{proxy}",
            "https_proxy is no http, https or socks5 URL",
            marks=pytest.mark.slow,
        ),
        ("HTTPS_PROXY", "http://me:hidden@{proxy}", "through the proxy in https_proxy"),
        pytest.param("SSL_CERT_FILE", "/no/such/file.pem", "SSL_CERT_FILE=/no/such/file.pem", marks=pytest.mark.slow),
    ],
)
def test_a_variable_that_stops_webhooks_is_named_in_a_notice(serve, receive, variable, value, named):
    proxy = f"127.0.0.1:{receive().server_port}"
    env = with_proxies(**{"ALL_PROXY": proxy, variable: value.format(proxy=proxy)})
    server = serve(FIRST, config=CONFIG | {"notice_webhook": "https://notices.invalid/"}, env=env)
    id = server.submit(["a"], webhook="https://one-port.invalid:8443/")
    of_notice, of_job = until(lambda: len(found := notices(server)) >= 2 and found, "two notices")
    assert f"job {id}" in of_job and "of a notice" in of_notice
    assert named in of_job and named in of_notice
    assert "hidden" not in server.log and "Traceback" not in server.log


@pytest.mark.slow
def test_a_receiver_that_keeps_failing_gets_one_notice_until_it_has_recovered(server, receive):
    receiver = receive()

    def told():
        return [text for text in notices(server) if f":{receiver.server_port} failed" in text]

    receiver.status = 503
    server.submit(["a"], webhook=receiver.url)
    receiver.await_calls(2)
    receiver.status = 204
    receiver.await_calls(3)
    assert len(told()) == 1
    receiver.status = 500
    server.result(server.submit(["a"], webhook=receiver.url))
    until(lambda: len(told()) == 2, "a second notice")
