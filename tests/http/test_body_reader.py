"""What the reader accepts, and what it says about the rest."""

import asyncio
import gzip
import json
import math
import mmap
import pickle
import sys
import tracemalloc
import zlib

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.requests import ClientDisconnect

from pipeline.core.config import Limits
from pipeline.http.body.reader import BodyReader
from pipeline.http.body.submission import JobRequest
from pipeline.http.body.submission import fingerprint as digest
from pipeline.http.problems import Problem
from tests.drafts import files_in

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

pack = msgspec.msgpack.encode
MSGPACK = {b"content-type": b"application/msgpack"}
GZIP = {b"content-encoding": b"gzip"}
ZSTD = {b"content-encoding": b"zstd"}
INPUTS = ["caf\xe9 \u20ac", {"a": [1, 0.001, None]}]
TEXT = json.dumps({"inputs": INPUTS, "priority": 1}, ensure_ascii=False, indent=1)
JSON = TEXT.encode()
PACKED = pack({"inputs": INPUTS, "priority": 1})


class Caller:
    """Sends the chunks as fast as they are asked for, or after a pause each, and counts what was taken."""

    def __init__(self, chunks, pause=None):
        self.chunks = iter(chunks)
        self.next = next(self.chunks, b"")
        self.pause = pause
        self.sent = 0

    async def receive(self):
        if self.pause is not None:
            await asyncio.sleep(self.pause)
        chunk, self.next = self.next, next(self.chunks, None)
        self.sent += len(chunk)
        return {"type": "http.request", "body": chunk, "more_body": self.next is not None}


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("scratch")


@pytest.fixture(params=[None, 1], ids=["whole", "bytewise"])
def read(request, scratch):
    def read(body, headers=None, /, **limits):
        caller = Caller(cut(body, request.param))
        return asyncio.run(BodyReader(Limits(**limits), scratch, files_in(scratch)).read(headers or {}, caller.receive))

    return read


def fingerprint(submission):
    return digest(submission, files=None)


def cut(body, size):
    return [body[at : at + size] for at in range(0, len(body), size)] if size else [body]


def values(submission):
    return [(msgspec.msgpack if submission.msgpack else msgspec.json).decode(raw) for raw in submission.inputs]


def refusal(call, *args, **kwargs):
    with pytest.raises(Problem) as caught:
        call(*args, **kwargs)
    return caught.value


def content_type(value):
    return {b"content-type": value.encode()}


def nested(levels):
    return json.loads("[" * levels + "]" * levels)


SAME_REQUEST = {
    "no type": (JSON, {}),
    "curl": (JSON, content_type("application/x-www-form-urlencoded")),
    "text": (JSON, content_type("text/plain;charset=UTF-8")),
    "suffix": (JSON, content_type("Application/Vnd.Acme+JSON")),
    "identity": (JSON, {b"content-encoding": b"Identity"}),
    "msgpack": (PACKED, MSGPACK),
    "x-msgpack": (PACKED, content_type("application/X-MsgPack")),
    "vnd.msgpack": (zstd.compress(PACKED), content_type("application/vnd.msgpack") | ZSTD),
    "gzip": (gzip.compress(JSON), {b"content-encoding": b"GZIP"}),
    "members": (gzip.compress(JSON[:2]) + gzip.compress(b"") + gzip.compress(JSON[2:]), GZIP),
    "frames": (zstd.compress(JSON[:2]) + zstd.compress(b"") + zstd.compress(JSON[2:]), ZSTD),
    "crlf": (JSON.replace(b"\n", b"\r\n"), {}),
    "exponent": (JSON.replace(b"0.001", b"1e-3"), {}),
    "letter case": (JSON.replace(b"inputs", b"Inputs").replace(b"priority", b"PRIORITY"), {}),
    "whole float": (JSON.replace(b'"priority": 1', b'"priority": 1.0, "queue_timeout": null'), {}),
    "windows-1252": (TEXT.encode("cp1252"), content_type('application/json; Charset="Windows-1252"')),
    "mark beats header": (TEXT.encode("utf-8-sig"), content_type("text/plain; charset=ISO-8859-1")),
    "gzipped utf-16": (gzip.compress(TEXT.encode("utf-16")), content_type("application/json; charset=utf-16") | GZIP),
    **{
        f"{encoding} {len(mark)} marks": ((mark + TEXT).encode(encoding), {})
        for encoding in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for mark in ("", "\ufeff")
    },
}


@pytest.mark.parametrize("form", SAME_REQUEST)
def test_every_form_of_a_request_gives_the_same_submission(read, form):
    submission = read(*SAME_REQUEST[form])
    assert repr((values(submission), submission.priority, submission.queue_timeout)) == repr((INPUTS, 1, None))
    assert fingerprint(submission) == fingerprint(read(JSON))


REFUSALS = [
    (b"", {}, 400, "empty"),
    (b"", GZIP, 400, "empty"),
    (b'["a"]', {}, 422, "bare list"),
    (pack(["a"]), MSGPACK, 422, "bare list"),
    (b'"a"', {}, 422, "is a string"),
    (b"{}", {}, 422, "`inputs` is missing"),
    (b'{"inputs": "a"}', {}, 422, "must be a list, not a string"),
    (b'{"input": []}', {}, 422, "Did you mean `inputs`?"),
    (b'{"inputs": [], "options": {}}', {}, 422, "Unknown field `options`"),
    (b'{"\\n' + b"x" * 500 + b'": 1}', {}, 422, "`\\nxxx"),
    (pack({1: 2}), MSGPACK, 422, "must be text"),
    (b'{"inputs": [1], "inputs": [2]}', {}, 422, "`inputs` more than once"),
    (b'{"inputs": [1], "Inputs": [2]}', {}, 422, "`inputs` more than once"),
    (b'{"inputs": [], "priority": 1, "priority": 2}', {}, 422, "more than once"),
    (b"\x82" + (pack("inputs") + pack([])) * 2, MSGPACK, 422, "`inputs` more than once"),
    (b'{"inputs": [], "priority": 1001}', {}, 422, "-1000 to 1000, not `1001`"),
    (b'{"inputs": [], "priority": 1.5}', {}, 422, "whole number"),
    (b'{"inputs": [], "priority": true}', {}, 422, "whole number"),
    (b'{"inputs": [], "queue_timeout": 0}', {}, 422, "above 0"),
    (b'{"inputs": [], "queue_timeout": "30s"}', {}, 422, "number of seconds"),
    (pack({"inputs": [], "queue_timeout": math.nan}), MSGPACK, 422, "queue_timeout"),
    (pack({"inputs": [], "queue_timeout": math.inf}), MSGPACK, 422, "queue_timeout"),
    (b'{"inputs": [NaN]}', {}, 400, "no NaN or Infinity"),
    (b'{"inputs": [nan, 1]}', {}, 400, "no NaN or Infinity"),
    (b'{"inputs": [-Infinity]}', {}, 400, "no NaN or Infinity"),
    (b"{'inputs': []}", {}, 400, "single quotes"),
    ('{"inputs": [\u201ca\u201d]}'.encode(), {}, 400, "curly"),
    (b"{inputs: [a]}", {}, 400, "your shell"),
    (b'{"inputs": [True]}', {}, 400, "true, false and null"),
    (b'{"inputs": [1,]}', {}, 400, "trailing comma"),
    (b'{"inputs": [1]}\n{"inputs": [2]}', {}, 400, "JSON Lines"),
    (b'{"inputs": [1]', {}, 400, "missing bracket"),
    (b'{"inputs": ["C:\\Users"]}', {}, 400, "backslash"),
    (b'{"inputs": ["a\nb"]}', {}, 400, "line break"),
    (b'```json\n{"inputs": []}\n```', {}, 400, "Markdown"),
    (b"inputs=a&inputs=b", {}, 400, "form"),
    (b'{"inputs": ["\\ud800"]}', {}, 400, "\\ud800 is a lone surrogate"),
    (b'{"inputs": ["\\ud83d and more"]}', {}, 400, "\\ud83d is a lone surrogate"),
    (b'{"inputs": ["\\udc00"]}', {}, 400, "\\udc00 is a lone surrogate"),
    (b'{"inputs": [1, [1e999]]}', {}, 422, "inputs[1] cannot be decoded: number out of range"),
    (b"\x81" + pack("inputs") + b"\x92\x01\x81\x80\x01", MSGPACK, 422, "inputs[1]"),
    (b"\x81" + pack("inputs") + b"\x91\xa1\xe9", MSGPACK, 422, "inputs[0]"),
    (b"\x81" + pack("inputs") + b"\x91\xdd\xff\xff\xff\xff", MSGPACK, 400, "truncated"),
    (b"\x81" + pack("inputs") + b"\x91\xc1", MSGPACK, 400, "0xC1"),
    (PACKED * 2, MSGPACK, 400, "More bytes follow"),
    (b'{"inputs": ["caf\xe9"]}', {}, 400, "0xE9 at offset 16"),
    (b'{"inputs": ["caf\xe9"]}', {}, 400, "charset=windows-1252"),
    (TEXT.encode("utf-16")[:-1], {}, 400, "not valid utf-16"),
    (JSON, content_type("application/json; charset=zlib"), 415, "charset `zlib`"),
    (JSON, content_type("image/png"), 415, "files as `multipart/form-data`"),
    (JSON, content_type("application/x-python-pickle"), 415, "Pickle"),
    (pickle.dumps({"inputs": []}), {}, 415, "Pickle"),
    (JSON, {b"content-encoding": b"br"}, 415, "`br`"),
    (JSON, {b"content-encoding": b"gzip, zstd"}, 415, "Content-Encoding"),
    (JSON, {b"content-length": b"many"}, 400, "Content-Length"),
    (PACKED, {}, 400, "Content-Type: application/msgpack"),
    (JSON, MSGPACK, 400, "Content-Type: application/json"),
    (gzip.compress(JSON), {}, 400, "Content-Encoding: gzip"),
    (zstd.compress(PACKED), MSGPACK, 400, "Content-Encoding: zstd"),
    (gzip.compress(gzip.compress(JSON)), GZIP, 400, "compress it once"),
    (gzip.compress(JSON)[:-1], GZIP, 400, "truncated"),
    (zstd.compress(JSON)[:-1], ZSTD, 400, "truncated"),
    (gzip.compress(JSON)[:-8] + bytes(8), GZIP, 400, "not valid gzip"),
    (JSON, ZSTD, 400, "not valid zstd"),
    (b"\x28\xb5\x2f\xfd\x00\x88" + b"\x09\x00\x00{", ZSTD, 400, "window over 8 MiB"),
]


@pytest.mark.parametrize(("body", "headers", "status", "words"), REFUSALS, ids=[case[3] for case in REFUSALS])
def test_a_refusal_names_the_cause(read, body, headers, status, words):
    problem = refusal(read, body, headers)
    assert words in problem.detail
    assert problem.status == status
    assert len(problem.detail) < 250


@pytest.mark.parametrize(("encode", "headers"), [(msgspec.json.encode, {}), (pack, MSGPACK)], ids=["json", "msgpack"])
def test_each_limit_is_exact(read, encode, headers):
    inputs = [nested(4), "[[[[[,,,", {"inputs": [1, 2, 3, 4, 5]}]
    body = encode({"inputs": inputs})
    limits = {"body": len(body), "inputs": 3, "nesting": 4}
    submission = read(body, headers, **limits)
    assert (values(submission), submission.size) == (inputs, len(body))
    for name, limit in limits.items():
        problem = refusal(read, body, headers, **limits | {name: limit - 1})
        assert (problem.status, f"limits.{name}" in problem.detail) == (413, True)
    assert refusal(read, encode({"inputs": [1, 2]}), headers, inputs=1).status == 413


def test_a_high_nesting_limit_stops_where_decoders_do(read):
    def body(levels):
        return b'{"inputs": [' + b"[" * levels + b"9" * 30 + b"]" * levels + b"]}"

    assert len(fingerprint(read(body(500), nesting=10**6))) == 32
    assert "500 levels" in refusal(read, body(5000), nesting=10**6).detail


def test_an_announced_excess_is_refused_unread(scratch):
    caller = Caller([JSON])
    reading = BodyReader(Limits(), scratch, files_in(scratch)).read({b"content-length": b"100000001"}, caller.receive)
    assert (refusal(asyncio.run, reading).status, caller.sent) == (413, 0)


def gigabyte(head, filler, compression):
    compressor = {"gzip": zlib.compressobj(wbits=31), "zstd": zstd.ZstdCompressor()}.get(compression)
    block = filler * (2**18 // len(filler))
    for chunk in [head, *[block] * 4096]:
        yield compressor.compress(chunk) if compressor else chunk


@pytest.mark.parametrize("compression", ["identity", "gzip", "zstd"])
@pytest.mark.parametrize(
    ("head", "filler", "headers", "setting"),
    [
        (b'{"inputs": ["', b"a", {}, "limits.body"),
        (b'{"inputs": [', b"1,", {}, "limits.inputs"),
        (b'{"inputs": [', b"[", {}, "limits.nesting"),
        (b"\x81\xa6inputs\x91\xc6\x7f\xff\xff\xff", b"a", MSGPACK, "limits.body"),
        (b"\x81\xa6inputs\xdd\x7f\xff\xff\xff", b"\x01", MSGPACK, "limits.inputs"),
        (b"\x81\xa6inputs", b"\x91", MSGPACK, "limits.nesting"),
    ],
)
def test_a_gigabyte_is_refused_as_it_streams_in_flat_memory(scratch, head, filler, headers, setting, compression):
    caller = Caller(gigabyte(head, filler, compression))
    reader = BodyReader(Limits(body=20_000_000), scratch, files_in(scratch))
    tracemalloc.start()
    try:
        problem = refusal(
            asyncio.run, reader.read(headers | {b"content-encoding": compression.encode()}, caller.receive)
        )
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (problem.status, setting in problem.detail) == (413, True)
    assert caller.sent < 21_000_000
    assert peak < 6_000_000


def test_a_large_body_is_mapped_not_copied_and_lets_the_loop_turn(scratch, monkeypatch):
    inputs = [str(position) * 100_000 for position in range(30)]
    caller = Caller(cut(json.dumps({"inputs": inputs}).encode(), 2**16))
    mappings, real_mmap, sent_by_turn = [], mmap.mmap, set()
    monkeypatch.setattr(mmap, "mmap", lambda *a, **k: mappings.append(real_mmap(*a, **k)) or mappings[0])

    async def main():
        reading = asyncio.create_task(BodyReader(Limits(), scratch, files_in(scratch)).read({}, caller.receive))
        while not reading.done():
            sent_by_turn.add(caller.sent)
            await asyncio.sleep(0)
        return reading.result()

    submission = asyncio.run(main())
    assert values(submission) == inputs
    assert len(sent_by_turn) > 50
    assert list(scratch.iterdir()) == []
    with pytest.raises(BufferError):
        mappings[0].close()


@pytest.mark.parametrize("size", [None, 1000])
@pytest.mark.parametrize(("compress", "headers"), [(gzip.compress, GZIP), (zstd.compress, ZSTD)], ids=["gzip", "zstd"])
def test_a_compressed_body_of_many_pieces_arrives_whole(scratch, compress, headers, size):
    inputs = ["a" * 300_000, list(range(50_000))]
    body = json.dumps({"inputs": inputs}).encode()
    caller = Caller(cut(compress(body[: 2**16]) + compress(body[2**16 :]), size))
    submission = asyncio.run(BodyReader(Limits(), scratch, files_in(scratch)).read(headers, caller.receive))
    assert (values(submission), submission.size) == (inputs, len(body))


def test_a_small_body_that_is_already_there_needs_no_event_loop(scratch):
    with pytest.raises(StopIteration) as done:
        BodyReader(Limits(), scratch, files_in(scratch)).read({}, Caller([JSON]).receive).send(None)
    assert values(done.value.value) == INPUTS


def script(*messages):
    """A `receive` that gives these messages, then nothing for ever."""
    pending = list(messages)

    async def receive():
        return pending.pop(0) if pending else await asyncio.Future()

    return receive


PART = {"type": "http.request", "body": b'{"inputs": [', "more_body": True}


@pytest.mark.parametrize("before", [[], [PART]])
def test_a_silent_caller_is_cut_off(scratch, before):
    problem = refusal(
        asyncio.run, BodyReader(Limits(), scratch, files_in(scratch), patience=0.01).read({}, script(*before))
    )
    assert (problem.status, problem.headers) == (408, {"Connection": "close"})


def test_a_trickle_is_cut_off_and_a_steady_caller_is_not(scratch):
    def send(min_rate):
        caller = Caller([JSON, *[b" "] * 120], pause=0.005)
        return asyncio.run(
            BodyReader(Limits(), scratch, files_in(scratch), patience=0.5, min_rate=min_rate).read({}, caller.receive)
        )

    assert "too slowly" in refusal(send, min_rate=1e6).detail
    assert values(send(min_rate=1)) == INPUTS


@pytest.mark.parametrize("before", [[], [PART]])
def test_a_caller_who_leaves_is_reported_as_such(scratch, before):
    with pytest.raises(ClientDisconnect):
        asyncio.run(
            BodyReader(Limits(), scratch, files_in(scratch)).read({}, script(*before, {"type": "http.disconnect"}))
        )


def test_cancelling_a_read_is_not_taken_for_a_slow_caller(scratch):
    async def main():
        async with asyncio.timeout(0.01):
            await BodyReader(Limits(), scratch, files_in(scratch)).read({}, script())

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_fingerprints_tell_contents_apart(read):
    ext = msgspec.msgpack.Ext
    singles = [True, 1, 1.0, "1", b"1", "MQ==", None, math.nan, [1], {"1": 1}, {1: 1}, {1: True}, {1: [[], 1]}]
    singles += [{1: [[1]]}, {1: ext(1, b"a")}, {1: ext(1, b"b")}]
    requests = [{"inputs": [value]} for value in singles]
    requests += [{"inputs": [1, 2]}, {"inputs": [2, 1]}, {"inputs": [[1, 2]]}]
    requests += [{"inputs": [1], "priority": 1}, {"inputs": [1], "queue_timeout": 1}]
    assert len({fingerprint(read(pack(request), MSGPACK)) for request in requests}) == len(requests)


@pytest.mark.parametrize(
    ("encode", "headers", "value"),
    [
        (pack, MSGPACK, {"a": 1, "b": 2}),
        (pack, MSGPACK, {1: 1, "b": 2, (1, 2): msgspec.msgpack.Ext(1, b"")}),
        (msgspec.json.encode, {}, {"a": 10**30, "b": 2}),
    ],
)
def test_fingerprints_ignore_key_order(read, encode, headers, value):
    one = read(encode({"inputs": [[value]], "queue_timeout": 5}), headers)
    other = read(encode({"queue_timeout": 5.0, "inputs": [[dict(reversed(value.items()))]]}), headers)
    assert fingerprint(one) == fingerprint(other)


def test_the_schema_states_what_is_enforced():
    schema = msgspec.json.schema_components([JobRequest])[1]["JobRequest"]
    assert schema["additionalProperties"] is False
    assert all(field["description"] for field in schema["properties"].values())
    assert {"type": "integer", "minimum": -1000, "maximum": 1000} in schema["properties"]["priority"]["anyOf"]


@st.composite
def damaged_requests(draw):
    body, headers = draw(st.sampled_from([*SAME_REQUEST.values(), *(case[:2] for case in REFUSALS)]))
    for _ in range(draw(st.integers(0, 3))):
        at = draw(st.integers(0, len(body)))
        body = body[:at] + draw(st.binary(max_size=3)) + body[at + draw(st.integers(0, 3)) :]
    return body, headers


@settings(derandomize=True, deadline=None, database=None, max_examples=400)
@given(damaged_requests() | st.tuples(st.binary(), st.sampled_from([{}, MSGPACK, GZIP, ZSTD])), st.integers(1, 9))
def test_any_bytes_give_a_submission_or_a_problem_however_they_are_cut(scratch, request_, size):
    body, headers = request_

    def outcome(chunks):
        try:
            return fingerprint(
                asyncio.run(BodyReader(Limits(), scratch, files_in(scratch)).read(headers, Caller(chunks).receive))
            )
        except Problem as problem:
            assert problem.response().status_code in (400, 413, 415, 422)
            return None

    assert outcome([body]) == outcome(cut(body, size))
