"""A value reaches the next stage as it left, and a caller in a portable form."""

import bisect
from datetime import datetime

import msgspec
import pytest

TOKYO = "2031-05-06T01:00:00+09:00"
SHAPES = """
import collections, dataclasses, datetime, decimal, enum, fractions, ipaddress
import pathlib, re, types, typing, uuid, zoneinfo
import numpy as np
import pandas as pd
import pydantic
from PIL import Image

TOKYO = datetime.datetime.fromisoformat("2031-05-06T01:00:00+09:00")

def model(**fields):
    config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    kind = pydantic.create_model("Model", __config__=config, **{name: (of, ...) for name, (of, _) in fields.items()})
    return kind(**{name: value for name, (_, value) in fields.items()})

def subclass(base, *arguments):
    return type("Sub", (base,), {})(*arguments)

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


@pytest.mark.both_indexes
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
        ("[TOKYO, {TOKYO: 1}, Point(1, (TOKYO,))]", [TOKYO, {TOKYO: 1}, {"x": 1, "y": [TOKYO]}]),
        ("[TOKYO, 10**30]", [TOKYO, 10**30]),
        ("TOKYO.replace(tzinfo=zoneinfo.ZoneInfo('America/St_Johns'))", "2031-05-06T01:00:00-02:30"),
        ("[TOKYO.astimezone(datetime.UTC), TOKYO.replace(tzinfo=None)]", ["2031-05-05T16:00:00Z", TOKYO[:-6]]),
        ("[TOKYO.timetz(), datetime.timedelta(minutes=-1)]", ["01:00:00+09:00", "-PT60S"]),
        ("collections.Counter(n > 1 for n in (1, 2, 3))", {"false": 1, "true": 2}),
        ("[{None: 1}, {np.True_: {np.float32(0.5): 2}}]", [{"null": 1}, {"true": {"0.5": 2}}]),
        ("[collections.deque([1]), range(1), {2: 3}.keys(), {2: 3}.values()]", [[1], [0], [2], [3]]),
        ("[fractions.Fraction(1, 3), ipaddress.ip_network('::1'), re.compile('a+')]", ["1/3", "::1/128", "a+"]),
        ("[pathlib.PurePath('a/b'), types.SimpleNamespace(a=1)]", ["a/b", {"a": 1}]),
        ("[subclass(bytes, b'a'), subclass(datetime.date, 2031, 5, 6)]", ["YQ==", "2031-05-06"]),
        ("subclass(datetime.timedelta, 1)", "P1D"),
        ("[np.dtype(code).type(1) for code in np.typecodes['AllInteger'][:10] + 'efdg']", [1] * 14),
        ("[np.uint64(2**64 - 1), np.bytes_(b'a'), np.ma.masked_equal([1, 2], 2)]", [2**64 - 1, "YQ==", [1, None]]),
        ("np.array([['2031-05-06', 'NaT']], 'M8[ns]')", [["2031-05-06T00:00:00", None]]),
        ("np.array('2031-05-06T01:00:00.000000001', 'M8[ns]')", "2031-05-06T01:00:00.000000001"),
        ("[np.datetime64('2031-05-06'), np.datetime64('12031-05-06')]", ["2031-05-06", "12031-05-06"]),
        ("[np.timedelta64(-5, unit) for unit in ('M', 's', 'ns')]", ["-P5M", "-PT5S", "-PT0.000000005S"]),
        ("np.array([2 * 10**9], 'm8[ns]')", ["PT2S"]),
        ("np.array([(1, '2031-05-06')], [('n', 'i4'), ('day', 'M8[ns]')])", [[1, "2031-05-06T00:00:00"]]),
        (
            "pd.DataFrame({'day': [pd.Timestamp('2031-05-06'), None]}).to_dict('records')",
            [{"day": "2031-05-06T00:00:00"}, {"day": None}],
        ),
        ("[pd.Timestamp(TOKYO), pd.Timedelta('90s'), pd.NA, pd.NaT]", [TOKYO, "PT90S", None, None]),
        ("[pd.Period('2031Q2'), pd.offsets.Day(2), {pd.Interval(0, 1): 5}]", ["2031Q2", "2D", {"(0, 1]": 5}]),
        ("[pd.Series([1, None], dtype='Int64'), pd.Categorical(['a', None])]", [[1, None], ["a", None]]),
        ("pd.Series([TOKYO, None])", [TOKYO, None]),
        ("pd.DataFrame({'n': [1, 2, 3]}).query('n > 1')", [{"n": 2}, {"n": 3}]),
        ("pd.DataFrame({'id': [7, 7], 'n': [1, 2]}).groupby('id').sum()", [{"id": 7, "n": 3}]),
        ("model(at=(pydantic.AwareDatetime, TOKYO), data=(bytes, b'\\xff'))", {"at": TOKYO, "data": "/w=="}),
        ("model(url=(pydantic.HttpUrl, 'http://a'), v=(np.ndarray, np.ones(1)))", {"url": "http://a/", "v": [1]}),
        ("model(key=(pydantic.SecretStr, 'a'), ip=(pydantic.IPvAnyAddress, '::1'))", {"key": "*" * 10, "ip": "::1"}),
        ("model(n=(typing.Iterable[int], [1]), f=(pydantic.ImportString, 'math.cos'))", {"n": [1], "f": "math.cos"}),
        ("model(a=(pydantic.Base64Bytes, b'aGk='), b=(bytes, b'hi'))", {"a": "aGk=", "b": "aGk="}),
        ("model(a=(typing.Any, [pydantic.RootModel[pydantic.Base64UrlBytes](b'_w==')]))", {"a": ["_w=="]}),
        ("pydantic.RootModel[list[pydantic.ByteSize]](['1kb'])", [1000]),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_final_output_has_its_json_form(server, code, expected):
    job = server.predict([["end", code]])
    assert (job["errors"], job["outputs"]) == ([], [expected])


def test_msgpack_keeps_bytes(server):
    reply = server.http.post("/predict", json={"inputs": [["end", "b'a'"]]}, headers={"Accept": "application/msgpack"})
    assert msgspec.msgpack.decode(reply.content)["outputs"] == [b"a"]


def test_msgpack_has_a_timestamp_for_utc_and_text_for_a_time_with_another_offset(server):
    inputs = [["end", "TOKYO"], ["end", "TOKYO.astimezone(datetime.UTC)"]]
    reply = server.http.post("/predict", json={"inputs": inputs}, headers={"Accept": "application/msgpack"})
    assert msgspec.msgpack.decode(reply.content)["outputs"] == [TOKYO, datetime.fromisoformat(TOKYO)]


@pytest.mark.slow
def test_no_library_is_imported_for_a_predictor_that_did_not(serve):
    source = """
        import collections, sys

        def predictor(inputs):
            return [{None: collections.deque({"numpy", "pandas", "pydantic"} & set(sys.modules))} for _ in inputs]
    """
    server = serve(source)
    assert [server.predict([1])["outputs"] for _ in range(2)] == [[{"null": []}]] * 2


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("Opaque()", "Opaque"),
        ("{'a': [Opaque()]}", "Opaque"),
        ("np.array([1j])", "complex"),
        ("np.ones(1, np.clongdouble)", "complex"),
        ("{(1, 2): 3}", "keys"),
        ("{None: 1, 'null': 2}", "two keys"),
        ("pd.DataFrame([[1, 2]], columns=['a', 'a'])", "same name"),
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
