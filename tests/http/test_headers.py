"""What HTTP lets a caller or a proxy say in more than one way."""

import json
import subprocess

import httpx
import pytest

from tests.http.harness import FIRST, address, connect, head, held, post, read_reply, refusal, unique
from tests.served import PATIENCE, until

JSON, MSGPACK = "application/json", "application/msgpack"
CONTENT = bytes(range(250)) * 20


@pytest.fixture(scope="module")
def server(serve_for_module):
    server = serve_for_module(FIRST, config={"root_path": "/model", "cors_origins": ["https://a.example"]})
    yield server
    assert "Traceback" not in server.log


def ask(server, request):
    with connect(server, request) as peer:
        return read_reply(peer)


@pytest.mark.parametrize(
    ("lines", "waits"),
    [
        (["wait=50", "respond-async"], True),
        (["respond-async", "wait=50"], True),
        (["", 'WAIT = "50"; x=1', "wait=0"], True),
        (["wait=0", "wait=50"], False),
        (['other="a, wait=50, b"'], False),
        (["other; wait=50"], False),
    ],
    ids=str,
)
def test_repeated_preferences_are_one_list(server, lines, waits):
    name = unique()
    with connect(server, post("/jobs", [{"hold": name}], *(f"Prefer: {line}" for line in lines))) as peer:
        server.wait_until_held(name)
        if waits:
            server.release(name)
        status = read_reply(peer).status_code
        server.release(name)
    assert status == (200 if waits else 202)


@pytest.mark.parametrize("path", ["/predict", "/jobs", "/infer"])
def test_repeated_encodings_are_one_list(server, path):
    reply = ask(server, post(path, [1], "Content-Encoding: br", "Content-Encoding: identity"))
    assert reply.status_code in (400, 415) and "br, identity" in reply.text


def test_the_lists_that_other_routes_read_may_be_repeated_too(server):
    tag = server.http.get("/").headers["etag"]
    assert ask(server, head("GET /", 'If-None-Match: "old"', f"If-None-Match: {tag}")).status_code == 304
    asking = ["Origin: https://a.example", "Access-Control-Request-Method: POST"]
    names = [f"Access-Control-Request-Headers: {name}" for name in ("prefer", "authorization")]
    allowed = ask(server, head("OPTIONS /jobs", *asking, *names)).headers["access-control-allow-headers"]
    assert allowed == "prefer, authorization"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("Authorization", "Bearer a"),
        ("Content-Type", JSON),
        ("Host", "localhost"),
        ("Idempotency-Key", "a"),
        ("If-Range", '"a"'),
        ("Last-Event-Id", "2"),
        ("Origin", "https://a.example"),
        ("Range", "bytes=0-1"),
    ],
)
def test_a_header_that_is_no_list_may_be_repeated_only_with_the_same_value(server, name, value):
    line = f"{name}: {value}"
    assert ask(server, post("/predict", [1], line, line)).json()["outputs"] == [1]
    for lines in ([line, f"{line}0"], [f"{line}0", line]):
        assert name in refusal(ask(server, post("/predict", [1], *lines)), 400)


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([f"{MSGPACK};q=0, {JSON}"], JSON),
        ([f"{JSON};q=0"], MSGPACK),
        ([f"{JSON};q=0.000, */*"], MSGPACK),
        ([f"{JSON};q=0.5, {MSGPACK};q=0.9"], MSGPACK),
        ([f"{JSON};q=0.5, application/*"], MSGPACK),
        ([f"*/*, {MSGPACK}"], MSGPACK),
        ([f"{MSGPACK}; q=.2, */*; q=.5"], JSON),
        ([f"{MSGPACK}, {JSON}"], MSGPACK),
        ([f"{JSON}, {MSGPACK}"], JSON),
        (["Application/JSON ; Charset=UTF-8 ; Q=0.1 , APPLICATION/X-MSGPACK"], MSGPACK),
        ([f'{MSGPACK};profile="a,b;q=0", {JSON};q=0.9'], MSGPACK),
        ([f"application/problem+json, {MSGPACK}"], MSGPACK),
        (["text/html;note=msgpack"], JSON),
        ([f"{JSON};q=0, {MSGPACK};q=0"], JSON),
        ([f',;,"{MSGPACK};q=nan'], JSON),
        ([f"{MSGPACK};q=x"], MSGPACK),
        ([MSGPACK, "text/html"], MSGPACK),
        (["text/html", MSGPACK], MSGPACK),
    ],
    ids=str,
)
def test_every_route_gives_the_format_that_accept_prefers(server, lines, kind):
    accept, id = [f"Accept: {line}" for line in lines], server.predict([1])["id"]
    requests = [post(path, [1], *accept) for path in ("/predict", "/predict?any", "/jobs")]
    requests += [head(f"GET {path}", *accept) for path in ("/jobs?limit=1", f"/jobs/{id}", f"/jobs/{id}/outputs/0")]
    assert [ask(server, request).headers["content-type"] for request in requests] == [kind] * 6


@pytest.mark.parametrize(
    ("accept", "kind"),
    [
        ("application/openmetrics-text;version=1.0.0;q=0, text/plain", "text/plain"),
        ("application/openmetrics-text;version=1.0.0;q=0.2, text/plain;version=0.0.4;q=0.3", "text/plain"),
        ("text/plain;q=0.1, Application/OpenMetrics-Text; Version=1.0.0", "application/openmetrics-text"),
    ],
)
def test_the_metrics_come_in_the_format_that_accept_prefers(server, accept, kind):
    assert server.http.get("/metrics", headers={"Accept": accept}).headers["content-type"].startswith(kind)


@pytest.mark.parametrize(("accept", "status"), [("TEXT/HTML,*/*;q=0.8", 200), ("text/html;q=0", 404), ("*/*", 404)])
def test_the_bare_root_path_is_the_dashboard_only_for_a_browser(server, accept, status):
    assert ask(server, head("GET /model", f"Accept: {accept}")).status_code == status


def file_url(server, content):
    id = server.http.post("/jobs", files={"inputs": ("a.bin", content)}).json()["id"]
    return server.result(id)["outputs"][0]["url"].removeprefix("/model")


@pytest.fixture(scope="module")
def url(server):
    return file_url(server, CONTENT)


@pytest.mark.parametrize(
    ("asked", "span"),
    [
        ("items=0-1", None),
        ("", None),
        ("bytes=0-9,9000-9100", (0, 9)),
        ("BYTES=5000-, ,-0, 10-19", (10, 19)),
        (f"bytes=1-2,{'9' * 5000}-", (1, 2)),
        ("bytes=4990-9000", (4990, 4999)),
        ("bytes=-10", (4990, 4999)),
        ("bytes=-9000", (0, 4999)),
        ("bytes=20-29,0-9,5-24", (0, 29)),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.both_indexes
def test_a_range_gives_as_much_as_the_file_has(server, url, asked, span):
    reply, bare = (server.http.request(method, url, headers={"Range": asked}) for method in ("GET", "HEAD"))
    if span is None:
        assert (reply.status_code, reply.content) == (200, CONTENT)
    else:
        assert (reply.status_code, reply.content) == (206, CONTENT[span[0] : span[1] + 1])
        assert reply.headers["content-range"] == "bytes {}-{}/5000".format(*span)
    assert (bare.status_code, bare.headers["content-length"]) == (reply.status_code, str(len(reply.content)))


@pytest.mark.both_indexes
def test_several_ranges_come_as_parts(server, url):
    reply = server.http.get(url, headers={"Range": "bytes=0-9,9000-,-5"})
    kind, _, boundary = reply.headers["content-type"].partition("; boundary=")
    assert (reply.status_code, kind) == (206, "multipart/byteranges")
    *parts, end = (b"\r\n" + reply.content).split(f"\r\n--{boundary}".encode())[1:]
    assert [part.partition(b"\r\n\r\n")[2] for part in parts] == [CONTENT[:10], CONTENT[-5:]]
    assert b"bytes 4995-4999/5000" in parts[1] and end.strip() == b"--"


@pytest.mark.parametrize(("asked", "status"), [("5000-,9000-9100", 416), ("-0", 416), ("5-4", 400), ("a-b", 400)])
def test_a_range_that_gives_nothing_is_refused(server, url, asked, status):
    assert "Range" in refusal(server.http.get(url, headers={"Range": f"bytes={asked}"}), status)


@pytest.mark.both_indexes
def test_a_range_counts_only_if_the_file_is_the_one_that_if_range_names(server, url):
    whole = server.http.head(url).headers

    def status(version, asked="bytes=0-9,9000-"):
        return server.http.get(url, headers={"Range": asked, "If-Range": version}).status_code

    assert [status(whole["etag"]), status(whole["last-modified"])] == [206, 206]
    assert [status('"other"'), status(f"W/{whole['etag']}"), status('"other"', "bytes=9000-")] == [200, 200, 200]


@pytest.mark.parametrize("asked", ["bytes=0-", "bytes=-5"])
@pytest.mark.both_indexes
def test_an_empty_file_is_sent_whole(server, asked):
    reply = server.http.get(file_url(server, b""), headers={"Range": asked})
    assert (reply.status_code, reply.content) == (200, b"")


def until_closed(server, request):
    """The head and the body of the reply to a request in HTTP/1.0."""
    with connect(server, request.replace(b"HTTP/1.1", b"HTTP/1.0", 1)) as peer, peer.makefile("rb") as stream:
        return stream.read().split(b"\r\n\r\n", 1)


@pytest.mark.parametrize("more", [(), ("Connection: keep-alive",), ("Connection: Upgrade", "Upgrade: h2c")], ids=str)
@pytest.mark.both_indexes
def test_events_in_http_1_0_are_not_chunked_and_end_with_the_connection(server, more):
    path = f"/jobs/{server.submit([1])}/events"
    opening, body = until_closed(server, head(f"GET {path}", *more))
    assert b"transfer-encoding" not in opening and b"connection: close" in opening
    assert body == server.http.get(path).content and b"event: end" in body
    assert until_closed(server, head(f"HEAD {path}", *more))[1] == b""


@pytest.mark.parametrize("line", ["Expect: 100-continue", "Connection: keep-alive"])
def test_a_request_in_http_1_0_gets_one_reply_of_a_known_length(server, line):
    opening, body = until_closed(server, post("/predict", [1], line))
    assert opening.startswith(b"HTTP/1.1 200") and b"content-length: %d" % len(body) in opening
    assert b"connection: close" in opening and json.loads(body)["outputs"] == [1]


NGINX = """
daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{ listen unix:{socket}; location / {{ proxy_pass http://127.0.0.1:{port}; }} }}
}}
"""


def test_events_pass_through_nginx_as_it_comes(server, program, tmp_path):
    socket = tmp_path / "s"
    (tmp_path / "nginx.conf").write_text(NGINX.format(socket=socket, port=address(server)[1]))
    command = [program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]
    transport = httpx.HTTPTransport(uds=str(socket), retries=3)
    with subprocess.Popen(command) as nginx, httpx.Client(transport=transport, timeout=PATIENCE) as http:
        try:
            until(socket.exists, "nginx to listen")
            with held(server) as id:
                reply = http.send(http.build_request("GET", f"http://localhost/jobs/{id}/events"), stream=True)
                assert reply.status_code == 200  # So nginx holds nothing back until the end.
            assert reply.read() == server.http.get(f"/jobs/{id}/events").content
            assert b"event: end" in reply.content
        finally:
            nginx.terminate()
