"""Small bodies that would become very many objects, or that are huge outside their inputs."""

import gzip
import json

import msgpack
import pytest
import zstandard

from tests.http.harness import connect, head, read_reply, refusal

COUNT = "def predictor(inputs):\n    return [len(value) for value in inputs]\n"
COMPRESS = {"identity": bytes, "gzip": lambda body: gzip.compress(body, 1), "zstd": zstandard.compress}
ENCODE = {"json": lambda value: json.dumps(value).encode(), "msgpack": msgpack.packb}
ROUTES = {"/jobs": "inputs", "/predict": "inputs", "/infer": "data", "/sync": "data", "/async": "data"}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(COUNT)


@pytest.fixture(scope="module")
def strict(serve_for_module):
    return serve_for_module(COUNT, config={"state": ".strict", "limits": {"values": 300}})


def post(server, path, body, format, compression="identity"):
    headers = {"Content-Type": f"application/{format}", "Content-Encoding": compression, "Accept": "application/json"}
    return server.http.post(path, content=COMPRESS[compression](body), headers=headers)


def packed_list(item, times):
    return b"\xdd" + times.to_bytes(4) + item * times


def reply_to_unfinished(server, path, content_type, body, compression):
    """The body never ends, so only a refusal at the limit can answer it."""
    headers = f"Content-Type: {content_type}", f"Content-Encoding: {compression}", "Content-Length: 90000000"
    with connect(server, head(f"POST {path}", *headers) + COMPRESS[compression](body)) as peer:
        return read_reply(peer)


@pytest.mark.parametrize("compression", ["gzip", "zstd"])
@pytest.mark.parametrize(
    ("format", "opening", "filler", "status", "words"),
    [
        ("json", b'{"inputs": [1], "params": {"a": [', b"[],", 413, "`params`"),
        ("json", b'{"p\\u0061rams": [', b"[],", 413, "`params`"),
        ("json", b'{"webhook": "', b"a", 413, "`webhook`"),
        ("json", b'{"priority": 1', b"0", 413, "`priority`"),
        ("json", b'{"input": [', b"[],", 422, "Did you mean `inputs`?"),
        ("json", b'{"', b"a", 413, "Names"),
        ("json", b"{", b" ", 413, "white space"),
        ("json", b"{", b'"params": {"a": [%b0]},' % (b"[]," * 5000), 413, "`params`"),
        ("json", b"{", b'"inputs": [[%b0]],' % (b"[]," * 9000), 422, "`inputs` more than once"),
        ("json", b"[", b"[],", 422, "bare list"),
        ("json", b"", b'{"inputs": [1]}\n', 400, "JSON Lines"),
        ("msgpack", b"\x82\xa6inputs\x91\x01\xa6params\x81\xa1a\xdd\x01\0\0\0", b"\x90", 413, "`params`"),
        ("msgpack", b"\x81\xa8function\xdb\x01\0\0\0", b"a", 413, "`function`"),
        ("msgpack", b"\x81\xa5other\xdd\x01\0\0\0", b"\x80", 422, "Unknown field `other`"),
        ("msgpack", b"\x81\xdb\x01\0\0\0", b"a", 413, "Names"),
        ("msgpack", b"\x81\xa5files\xdf\x01\0\0\0", b"\xa0", 413, "limits.inputs"),
    ],
    ids=range(16),
)
def test_a_huge_field_is_refused_before_it_ends(server, format, opening, filler, status, words, compression):
    body, path = opening + filler * (300_000 // len(filler)), "/jobs" if compression == "gzip" else "/predict"
    assert words in refusal(reply_to_unfinished(server, path, f"application/{format}", body, compression), status)


@pytest.mark.parametrize("path", ["/infer", "/async", "/result"])
@pytest.mark.parametrize(
    ("format", "opening"),
    [("json", b'{"data": [1], "note": "'), ("msgpack", b"\x82\xa4data\x91\x01\xa4note\xdb\x01\0\0\0")],
)
def test_so_is_one_that_fastdeploy_would_ignore(server, path, format, opening):
    reply = reply_to_unfinished(server, path, f"application/{format}", opening + b"a" * 1_200_000, "gzip")
    assert (reply.status_code, b"`note`" in reply.content) == (413, True)


@pytest.mark.parametrize("path", ["/jobs", "/infer"])
def test_so_is_one_in_a_form(server, path):
    body = b'--B\r\nContent-Disposition: form-data; name="params"\r\n\r\n{"a": [' + b"[]," * 30_000
    reply = reply_to_unfinished(server, path, "multipart/form-data; boundary=B", body, "gzip")
    assert (reply.status_code, "`params` is over 65536" in reply.text) == (413, True)


@pytest.mark.parametrize("format", ENCODE)
def test_full_params_pass_on_either_side_of_large_inputs(server, format):
    params, inputs = {"a": "x" * 65_500}, [[[1]] * 150_000, {"params": "x" * 300_000}]
    for request in ({"params": params, "inputs": inputs}, {"Inputs": inputs, "params": params}):
        assert post(server, "/predict", ENCODE[format](request), format).json()["outputs"] == [150_000, 1]
    late = post(server, "/predict", ENCODE[format]({"inputs": inputs, "params": {"a": [[]] * 500_000}}), format)
    assert "`params`" in refusal(late, 413)


@pytest.mark.parametrize(
    ("format", "inputs"),
    [
        ("msgpack", lambda: b"\x91" + packed_list(b"\x90", 20_000_000)),
        ("msgpack", lambda: b"\x91" + packed_list(b"\xc0", 40_000_000)),
        ("msgpack", lambda: packed_list(packed_list(b"\x80", 2000), 10_000)),
        ("json", lambda: b"[[%b0]]" % (b"[]," * 20_000_000)),
    ],
    ids=["lists", "nulls", "spread maps", "json"],
)
@pytest.mark.slow
def test_millions_of_values_are_refused_by_default(server, format, inputs):
    body = b"\x81\xa6inputs" + inputs() if format == "msgpack" else b'{"inputs": %b}' % inputs()
    assert "limits.values" in refusal(post(server, "/predict", body, format, "zstd"), 413)


@pytest.mark.parametrize("format", ENCODE)
def test_a_large_array_of_numbers_is_served(server, format):
    reply = post(server, "/predict", ENCODE[format]({"inputs": [[[0.125] * 768] * 1000]}), format, "zstd")
    assert reply.json()["outputs"] == [1000]


@pytest.mark.parametrize("compression", COMPRESS)
@pytest.mark.parametrize("format", ENCODE)
@pytest.mark.parametrize("path", ROUTES)
def test_the_limit_on_values_is_exact_on_every_route(strict, path, format, compression):
    def reply(numbers):
        # The request, its field and its three lists count for 15, and the second input's items for 3 and 7.
        request = {ROUTES[path]: [[0] * numbers, ["a", {"b": None}]]}
        return post(strict, path, ENCODE[format](request), format, compression)

    assert reply(275).is_success
    assert (reply(276).status_code, b"limits.values" in reply(276).content) == (413, True)
