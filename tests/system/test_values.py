"""A value reaches the next stage as it left, and a caller in a portable form."""

import bisect

import msgspec
import pytest

SHAPES = """
import collections, dataclasses, datetime, decimal, enum
import numpy as np
from PIL import Image

@dataclasses.dataclass
class Point:
    x: int
    y: tuple

class Opaque:
    pass

def frozen(array):
    array.flags.writeable = False
    return array

def cycle():
    value = []
    value.append(value)
    return value

def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value

def same(got, sent):
    if type(got) is not type(sent):
        return False
    if isinstance(sent, np.ndarray):
        equal = got.dtype == sent.dtype and got.shape == sent.shape and bool((got == sent).all())
        got[...] = sent
        return equal
    if isinstance(sent, dict):
        return list(got) == list(sent) and all(same(got[key], sent[key]) for key in sent)
    return got == sent
"""
# The input is an expression. The last stage compares what came with what that gives, or else returns it.
FIRST = """
    import shapes

    async def predictor(inputs):
        return tuple((kind, code, eval(code, vars(shapes)) if kind == "pass" else None) for kind, code in inputs)
"""
LAST = """
    import shapes

    def predictor(inputs, **options):
        assert not options
        made = [(kind, got, eval(code, vars(shapes))) for kind, code, got in inputs]
        return [shapes.same(got, sent) if kind == "pass" else sent for kind, got, sent in made]
"""


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("values")
    (folder / "shapes.py").write_text(SHAPES)
    return serve_for_module(FIRST, LAST, folder=folder)


@pytest.mark.parametrize(
    "code",
    [
        "(1, (2, [3]))",
        "b'\\x00\\xff'",
        "b'\\x80' * 500_000",
        "bytearray(50_000)",
        "{1: 'a', (2, 3): None}",
        "{1, 2}",
        "10**40",
        "'\\ud800'",
        "Point(1, (2,))",
        "Image.new('RGB', (200, 200), 'red')",
        "np.float32(1.5)",
        "np.array(3)",
        "np.zeros((0, 4))",
        "np.arange(6, dtype='f2')",
        "np.arange(5000.0)",
        "np.arange(500_000.0)",
        "frozen(np.arange(6))",
        "frozen(np.arange(500_000))",
        "np.frombuffer(bytes(80_000))",
        "np.broadcast_to(np.arange(3), (9000, 3))",
        "np.arange(100_000)[::2]",
        "np.arange(100_000).reshape(100, -1).T",
        "np.arange(24_000).reshape(20, 30, 40).transpose(1, 0, 2)",
        "frozen(np.arange(100_000).view(np.recarray))",
        "np.array(['a', None], dtype=object)",
        "np.arange(9000).astype('datetime64[s]')",
        "{'ids': frozen(np.arange(9000)), 'mask': np.ones(9000, bool), 'more': np.ones(9001)}",
    ],
)
def test_a_value_reaches_the_next_stage_as_it_left_and_writable(server, code):
    job = server.predict([["pass", code]] * 2)
    assert (job["errors"], job["outputs"]) == ([], [True, True])


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("None", None),
        ("np.arange(4).reshape(2, 2).T", [[0, 2], [1, 3]]),
        ("np.ones(50_000, 'f4')", [1.0] * 50_000),
        ("[np.float16(0.5), np.float64(2), np.int8(3), np.bool_(True), np.str_('a')]", [0.5, 2, 3, True, "a"]),
        ("np.ones(2, np.longdouble)", [1.0, 1.0]),
        ("[float('nan'), float('-inf'), np.array([np.inf, 1])]", [None, None, [None, 1]]),
        ("b'\\x00\\xff'", "AP8="),
        ("-(10**40)", -(10**40)),
        ("[2**64, float('nan'), b'a', np.arange(2)]", [2**64, None, "YQ==", [0, 1]]),
        ("{1: (2,), np.int64(3): {4}}", {"1": [2], "3": [4]}),
        ("Point(1, (2,))", {"x": 1, "y": [2]}),
        ("collections.Counter('aa')", {"a": 2}),
        ("[datetime.date(2030, 1, 2), decimal.Decimal('1.5')]", ["2030-01-02", "1.5"]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_final_output_has_its_json_form(server, code, expected):
    job = server.predict([["end", code]])
    assert (job["errors"], job["outputs"]) == ([], [expected])


def test_msgpack_keeps_bytes(server):
    reply = server.http.post("/predict", json={"inputs": [["end", "b'a'"]]}, headers={"Accept": "application/msgpack"})
    assert msgspec.msgpack.decode(reply.content)["outputs"] == [b"a"]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("Opaque()", "Opaque"),
        ("{'a': [Opaque()]}", "Opaque"),
        ("np.array([1j])", "complex"),
        ("{(1, 2): 3}", "keys"),
        ("'\\ud800'", "surrogates"),
        ("10**5000", "int"),
        ("cycle()", "RecursionError"),
    ],
)
def test_an_output_with_no_json_form_fails_its_own_input(server, code, words):
    job = server.predict([["end", "1"], ["end", code], ["end", "2"]])
    [error] = job["errors"]
    assert (job["outputs"], error["code"]) == ([1, None, 2], "bad_output")
    assert words in error["message"]


@pytest.mark.parametrize("first", [1, 10**40])
def test_a_deep_output_is_delivered_whole_or_else_fails_its_own_input(server, first):
    """How deep is too deep depends on the version of Python, so the edge is searched for."""

    def is_delivered(depth):
        reply = server.http.post("/predict", json={"inputs": [["end", "1"], ["end", f"[{first}, nested({depth})]"]]})
        if reply.status_code == 200:
            assert f'"outputs":[1,[{first},{"[" * (depth + 1)}{"]" * (depth + 1)}]]' in reply.text
            return True
        [error] = reply.json()["errors"]
        assert (reply.json()["outputs"], error["code"]) == ([1, None], "bad_output")
        assert "RecursionError" in error["message"]
        return False

    depths = range(400, 200_000)
    assert 0 < bisect.bisect(depths, False, key=lambda depth: not is_delivered(depth)) < len(depths)
