"""Parses the text of a setting as a number, a word, a path or a name.

Every source gives text, so a value means the same in the file, in a variable and in a flag, and YAML's own
guesses (`no` is false, `1:30` is 90, `0755` is 493) never apply.
"""

import os
import re
from collections.abc import Callable
from decimal import Decimal
from typing import TypeVar

from pipeline.core.config import Rate
from pipeline.core.teams import TeamRate

T = TypeVar("T")

_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*(?:\.[0-9]*)?|\.[0-9]+)(?:e[+-]?[0-9]{1,3})?"
_LONGEST = 64
_MOST_SECONDS = 3650 * 86400
_MOST_BYTES = 10**15
_TIME_UNITS = {
    ("us", "µs"): "0.000001",
    ("ms", "msec", "millisecond", "milliseconds"): "0.001",
    ("s", "sec", "secs", "second", "seconds"): "1",
    ("m", "min", "mins", "minute", "minutes"): "60",
    ("h", "hr", "hrs", "hour", "hours"): "3600",
    ("d", "day", "days"): "86400",
}


class BadValueError(Exception):
    """Its text completes "expected ...", and never repeats the value: only the caller knows if that is safe."""


def whole(text: str, least: int = 1, most: int = 10**9) -> int:
    match = re.fullmatch(rf"\+?({_NUMBER})", _folded(text))
    if match and not _may_be_thousands(match[1]):
        number = Decimal(match[1])
        if least <= number <= most and number == int(number):
            return int(number)
    hint = ", with no comma, point or space in it" if re.search(r"[0-9][,.\s'][0-9]", text) else ""
    raise BadValueError(f"a whole number from {least} to {most}{hint}")


def duration(text: str, zero: bool = False) -> float:
    seconds = _seconds(_folded(text).removeprefix("+"))
    if seconds is None:
        hint = " (with a colon it could be minutes or hours: write 1m30s or 1h30m)" if ":" in text else ""
        hint = " (a fraction takes a point, not a comma)" if "," in text else hint
        raise BadValueError(f"seconds, or a duration such as 5ms, 30s, 2m, 1h or 1d{hint}")
    if seconds > _MOST_SECONDS or (float(seconds) == 0 and not zero):
        raise BadValueError(f"a duration {'of' if zero else 'above zero and of'} at most 3650d")
    return float(seconds)


def rate(text: str) -> Rate | None:
    if (parts := _rate_parts(text)) is None:
        return None
    count, seconds, counts_calls = parts
    return Rate(float(seconds / count), counts_calls)


def team_rate(text: str) -> TeamRate | None:
    if (parts := _rate_parts(text)) is None:
        return None
    if parts[2]:
        raise BadValueError("a rate of inputs, as in 200/s or 10000/h, and not of calls")
    return TeamRate(float(parts[0]), float(parts[1]))


def share(text: str) -> float:
    if (
        re.fullmatch(_NUMBER, folded := _folded(text))
        and not _may_be_thousands(folded)
        and 0.01 <= float(folded) <= 1e4
    ):
        return float(folded)
    raise BadValueError("a number from 0.01 to 10000, such as 2")


def duration_or_never(text: str) -> float | None:
    return None if _folded(text) == "never" else duration(text)


def url_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,47}", text := text.strip()):
        raise BadValueError("a name of at most 48 ASCII letters, digits and ._- that starts with a letter or a digit")
    return text


def model_name(text: str) -> str:
    if not (0 < len(text := text.strip()) <= 200 and text.isprintable()):
        raise BadValueError("a name of at most 200 characters, on one line")
    return text


def label(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9._-]{1,64}", text := text.strip()):
        raise BadValueError("a label of at most 64 ASCII letters, digits and ._-, such as 2.1")
    return text


def size(text: str) -> int:
    match = re.fullmatch(rf"\+?({_NUMBER}) ?(?:([kmgt])(i?)b?|b|bytes?)?", _folded(text))
    if match:
        number, prefix, binary = match.groups()
        count = Decimal(number)
        if prefix:
            count *= (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1)
        if 1 <= count <= _MOST_BYTES and (prefix or (count == int(count) and not _may_be_thousands(number))):
            return int(count)
    raise BadValueError("a whole number of bytes above zero, or a size such as 64MB, 64MiB or 1.5GB")


def boolean(text: str) -> bool:
    word = _folded(text)
    if word in ("true", "yes", "on", "y", "1"):
        return True
    if word in ("false", "no", "off", "n", "0"):
        return False
    raise BadValueError("true or false")


def one_of(text: str, words: tuple[str, ...]) -> str:
    if (word := _folded(text)) in words:
        return word
    raise BadValueError(" or ".join(words))


def auto_or(text: str, parse: Callable[[str], T]) -> T | None:
    if _folded(text) == "auto":
        return None
    try:
        return parse(text)
    except BadValueError as error:
        raise BadValueError(f"auto, or {error}") from None


def param_name(text: str) -> str:
    if len(text.split()) != 1:
        raise BadValueError("names of params, with commas between them")
    return text.strip()


def stage_name(text: str) -> str:
    if len(text.split()) != 1:
        raise BadValueError("names of earlier stages or `input`, with commas between them")
    return text.strip()


def path(text: str) -> str:
    text = text.strip()
    if not text or min(text) < " ":
        raise BadValueError("a path")
    try:
        os.fsencode(text)
    except UnicodeEncodeError:
        raise BadValueError("a path that this locale can spell; set PYTHONUTF8=1, or keep to ASCII") from None
    return text


def device(text: str) -> int:
    if match := re.fullmatch(r"(?:cuda:)?([0-9]{1,3})", text.strip().lower()):
        return int(match[1])
    raise BadValueError("a list of GPU numbers such as [0, 1], counted among those that are visible")


def variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name.strip()) or "\0" in value:
        raise BadValueError("lines of `NAME: value`, each name made of letters, digits and underscores")
    return name.strip(), value


def _folded(text: str) -> str:
    """No number or word is long, and the patterns need not meet one that is."""
    return " ".join(text.lower().split()) if len(text) <= _LONGEST else ""


def _rate_parts(text: str) -> tuple[Decimal, Decimal, bool] | None:
    """So many in so many seconds, and whether they are calls."""
    if (folded := _folded(text)) == "none":
        return None
    if match := re.fullmatch(rf"\+?({_NUMBER}) ?(?:inputs?|(calls?))? ?(?:/|per ) ?([0-9.].*[a-z]|([a-z]+))", folded):
        count, calls, period, bare_unit = match.groups()
        seconds = _seconds(f"1{period}" if bare_unit else period)
        if seconds and not _may_be_thousands(count) and seconds / _MOST_SECONDS <= Decimal(count) <= seconds * 10**9:
            return Decimal(count), seconds, calls is not None
    hint = ", with no comma, point or space between thousands" if re.search(r"[0-9][,.\s'][0-9]{3}", text) else ""
    raise BadValueError(f"a rate above zero, of inputs as in 50/s, 3000/m or 100/h, or of calls as in 50 calls/s{hint}")


def _may_be_thousands(number: str) -> bool:
    """`10.000` is ten to some people, and ten thousand to others."""
    return re.fullmatch(r"[0-9]{1,3}\.[0-9]{3}", number) is not None


def _seconds(text: str) -> Decimal | None:
    if re.fullmatch(_NUMBER, text):
        return Decimal(text)
    term = rf"({_NUMBER}) ?([a-zµ]+) ?"
    if not re.fullmatch(rf"(?>{term})+", text):
        return None
    total = Decimal(0)
    for number, unit in re.findall(term, text):
        seconds = next((seconds for names, seconds in _TIME_UNITS.items() if unit in names), None)
        if seconds is None:
            return None
        total += Decimal(number) * Decimal(seconds)
    return total
