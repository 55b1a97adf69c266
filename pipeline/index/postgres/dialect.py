"""The statements of `index/sql/`, and their values, as PostgreSQL wants them."""

import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

_HINT = re.compile(r" INDEXED BY \w+")
_JOIN = re.compile(r"CROSS JOIN (\w+)(?: (\w+))? ON (.+?)(?= CROSS JOIN | WHERE |$)")
_PLACEHOLDER = re.compile(r"\?(\d*)")
_TEXT, _BINARY = 0, 1


@functools.cache
def respelt(sql: str) -> bytes:
    sql = _HINT.sub("", " ".join(sql.split())).replace("carray(?) c", "unnest(?::bigint[]) c (value)")
    numbers = itertools.count(1)
    return _PLACEHOLDER.sub(lambda match: f"${match[1] or next(numbers)}", _JOIN.sub(_look_up, sql)).encode()


def _look_up(join: re.Match[str]) -> str:
    """SQLite's CROSS JOIN fixes the order of the loops, and so of the rows. OFFSET keeps this planner to it too."""
    table, alias, condition = join[1], join[2] or join[1], join[3]
    return f"CROSS JOIN LATERAL (SELECT * FROM {table} {alias} WHERE {condition} ORDER BY 1 OFFSET 0) {alias}"


@functools.cache
def returns_rows(sql: str) -> bool:
    return sql.lstrip().startswith("SELECT") or " RETURNING " in sql


def parameters(values: Sequence[Any]) -> tuple[list[Any], list[int]]:
    """With their formats. All but bytes go as text of no type, which then takes that of its column."""
    spelt: list[Any] = []
    formats = [_TEXT] * len(values)
    for value in values:
        if isinstance(value, int):
            value = b"%d" % value
        elif isinstance(value, float):
            value = b"%r" % value
        elif isinstance(value, str):
            value = value.replace("\0", "\N{SYMBOL FOR NULL}").encode(errors="backslashreplace")
        else:
            formats[len(spelt)] = _BINARY
        spelt.append(value)
    return spelt, formats
