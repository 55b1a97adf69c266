"""The process that runs a folder's `extra_prometheus_metrics.py`, as the HTTP process starts it.

Its arguments are a socket, the file, and the names that are taken. For each line that comes on the socket it sends one
of JSON: the metrics as text, and what went wrong. The first is sent once the file has loaded.
"""

import importlib
import json
import os
import re
import socket
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pipeline.core.text import encodable
from pipeline.stage import loading
from pipeline.stage.faults import describe, own_traceback

_LABEL = r'([a-zA-Z_]\w*)="(?:[^"\\\n]|\\[\\"n])*"'
_SERIES = rf"([a-zA-Z_:][\w:]*)(\{{(?:{_LABEL}(?:, ?{_LABEL})*,?)?\}})?"
_SHAPE = "{name: {'type': ..., 'help': ..., 'value': ...}}"


def exposition(metrics: object, taken: Collection[str]) -> tuple[str, str]:
    """Prometheus drops a whole scrape for one bad line, so an entry that would make one is left out."""
    if metrics is None:
        return "", ""
    if not isinstance(metrics, Mapping):
        return "", f"get_prometheus_metrics() must return {_SHAPE}, not a {type(metrics).__name__}"
    families: dict[str, list[str]] = {}
    complaints = []
    for series, entry in metrics.items():
        try:
            name, value = _name_in(series, taken), _value_in(entry)
        except ValueError as error:
            complaints.append(f"{series!r} is left out: {error}")
            continue
        kind = str(entry.get("type")).lower()
        meaning = str(entry.get("help", "")).replace("\\", "\\\\").replace("\n", "\\n")
        heading = [f"# HELP {name} {meaning}", f"# TYPE {name} {kind if kind in ('counter', 'gauge') else 'untyped'}"]
        families.setdefault(name, heading).append(f"{series} {value}")
    return "".join(f"{line}\n" for lines in families.values() for line in lines), "; ".join(complaints)


def _name_in(series: object, taken: Collection[str]) -> str:
    match = re.fullmatch(_SERIES, series, re.ASCII) if isinstance(series, str) else None
    labels = re.findall(_LABEL, match[2] or "") if match else []
    if match is None or len(set(labels)) < len(labels):
        raise ValueError('a name has only letters, digits and `_`, and may end in labels such as {gpu="0"}')
    if match[1] in taken:
        raise ValueError("the server has a metric of that name")
    return match[1]


def _value_in(entry: Any) -> str:
    try:
        number = float(entry["value"])
    except (LookupError, TypeError, ValueError, OverflowError):
        raise ValueError("it needs a dict whose 'value' is a number") from None
    return {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}.get(repr(number), repr(number).removesuffix(".0"))


def main() -> None:
    descriptor, file, taken = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]
    os.set_inheritable(descriptor, False)
    channel = socket.socket(fileno=descriptor)
    loading.enter(file.parent, file.stem)
    get = None
    while channel.recv(1):
        reply = "", ""
        try:
            if get is None:
                get = importlib.import_module(file.stem).get_prometheus_metrics
            else:
                reply = exposition(get(), taken)
        except Exception as error:
            reply = "", own_traceback(error).strip() or describe(error)
        channel.sendall(json.dumps(list(map(encodable, reply))).encode() + b"\n")
    os._exit(0)  # Python would first wait for every thread that the file started.


if __name__ == "__main__":
    main()
