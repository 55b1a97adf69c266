"""The scanners agree with a decoder, wherever the pieces are cut."""

import itertools
import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.jobs.body.limit_scanners import JsonScanner, MsgpackScanner
from pipeline.jobs.body.value_count import has_more_values
from pipeline.jobs.refusals import Problem
from tests.documented import DEFAULTS

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)

texts = st.text('[]{},:"\\ a\n\xe9', max_size=40)
numbers = st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False, allow_infinity=False)
runs = st.builds(lambda some, times: some * times, st.lists(numbers, max_size=3), st.integers(0, 70))
scalars = st.none() | st.booleans() | numbers | texts | runs
blobs = st.builds(lambda size: b"\x91" * size, st.sampled_from([0, 1, 2, 3, 4, 8, 16, 300]))
extensions = st.builds(msgspec.msgpack.Ext, st.integers(0, 127), blobs)
sizes = st.lists(st.integers(1, 700), min_size=1, max_size=4)


def inputs_of(leaves):
    values = st.recursive(leaves, lambda inner: st.lists(inner) | st.dictionaries(texts, inner), max_leaves=8)
    return st.lists(values, min_size=1, max_size=6)


def depth(value):
    if isinstance(value, dict):
        value = list(value.values())
    return 1 + max(map(depth, value), default=0) if isinstance(value, list) else 0


def scan(scanner, body, sizes):
    for start, end in itertools.pairwise(itertools.accumulate(itertools.cycle(sizes), initial=0)):
        if start >= len(body):
            break
        scanner.feed(body[start:end])
    scanner.finish()
    return scanner.fields, scanner.items, scanner.depth


def request_with(inputs):
    return {"before": dict.fromkeys("abcdefgh"), "next": 1, "inputs": inputs}


def weight(value, empty):
    """As docs/http.md counts it. `empty` is what an empty list or object counts for besides."""
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return 3 + (sum(weight(item, empty) for item in value) if value else empty)
    return 1 if value is None or isinstance(value, int | float) else 3


def assert_values_are_counted_exactly(codec, inputs, times):
    is_msgpack, copies = codec is msgspec.msgpack, min(times, 1 + 60_000 // len(codec.encode(inputs)))
    body, count = codec.encode([inputs] * copies), 3 + copies * weight(inputs, 0 if is_msgpack else 1)
    assert [has_more_values(body, most, msgpack=is_msgpack) for most in (count - 1, count)] == [True, False]


@seeded
@given(inputs_of(scalars), sizes, st.booleans(), st.sampled_from([None, 1]), st.integers(1, 400))
def test_json_count_depth_and_values(inputs, sizes, ensure_ascii, indent, times):
    body = json.dumps(request_with(inputs), ensure_ascii=ensure_ascii, indent=indent).encode()
    assert scan(JsonScanner(), body, sizes) == (3, len(inputs), 1 + depth(inputs))
    assert_values_are_counted_exactly(msgspec.json, inputs, times)


@seeded
@given(inputs_of(scalars | blobs | extensions | st.just("a" * 70_000)), sizes, st.integers(1, 400))
def test_msgpack_count_depth_and_values(inputs, sizes, times):
    body = msgspec.msgpack.encode(request_with(inputs))
    assert scan(MsgpackScanner(), body, sizes) == (3, len(inputs), 1 + depth(inputs))
    assert_values_are_counted_exactly(msgspec.msgpack, inputs, times)


@pytest.mark.parametrize("item", [[], {}, [1, 255, 0.5], [None] * 15, [0] * 16, [[]], {"a": 1}])
@pytest.mark.parametrize("size", [7, 10_000])
def test_msgpack_runs_of_short_lists(item, size):
    for inputs in ([item] * 64, [[item] * 70, "a"]):
        body = msgspec.msgpack.encode(request_with(inputs))
        assert scan(MsgpackScanner(), body, [size]) == (3, len(inputs), 1 + depth(inputs))


@seeded
@given(inputs_of(scalars), st.integers(1, 300), st.sampled_from([msgspec.json, msgspec.msgpack]))
@pytest.mark.slow
def test_the_field_that_is_being_read_is_named(inputs, size, codec):
    fields = {"Params": {"inputs": inputs}, "inputs": inputs, 'a,"{b': inputs}
    body = codec.encode({name: [value, "," * 700] for name, value in fields.items()})
    scanner, names = JsonScanner() if codec is msgspec.json else MsgpackScanner(), []
    for at in range(0, len(body), size):
        scanner.feed(body[at : at + size])
        names.append(scanner.name)
    assert [name for name, _ in itertools.groupby(filter(None, names))] == ["params", "inputs", 'a,"{b']


def test_msgpack_lengths_of_four_bytes():
    size = 70_000
    inputs = ["\x91" * size, bytes(size), msgspec.msgpack.Ext(1, bytes(size)), [0] * size, dict.fromkeys(range(size))]
    assert scan(MsgpackScanner(), msgspec.msgpack.encode({"inputs": inputs}), [4093]) == (1, 5, 3)


def test_msgpack_cut_off_anywhere_is_noticed():
    body = msgspec.msgpack.encode({"inputs": [[0.5] * 32, "a" * 40, {"b": [b"c", []]}, 70_000]})
    for end in range(len(body)):
        with pytest.raises(Problem, match="truncated"):
            scan(MsgpackScanner(), body[:end], [1000])


def test_the_items_of_a_bare_list_are_not_taken_for_fields():
    assert scan(JsonScanner(), b"[[1, 2, 3], 4]", [5]) == (0, 0, 2)
    assert scan(MsgpackScanner(), msgspec.msgpack.encode([[1, 2, 3], 4]), [5]) == (0, 0, 2)


@pytest.mark.parametrize(
    "item", [b"0, ", b"[200, 103, 177], ", b"[%b0.5], " % (b"0.125, " * 767)], ids=["mask", "pixels", "vectors"]
)
def test_the_default_allows_the_largest_body_of_numbers_that_json_dumps_writes(item):
    body, values = DEFAULTS["limits.body"], DEFAULTS["limits.values"]
    assert not has_more_values(b"[%b0]" % (item * (body // len(item))), values, msgpack=False)
