"""A folder's predictors as plain functions, for the peers and for the reference answers.

As a program it calls the chain directly: `python -m benchmarks.chain FOLDER < inputs.json > outputs.json`.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import msgspec

Predictor = Callable[..., Sequence[Any]]


def stage_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("predictor_*.py"), key=lambda file: int(file.stem.removeprefix("predictor_")))


def load(file: Path) -> Predictor:
    if str(file.parent) not in sys.path:
        sys.path.insert(0, str(file.parent))
    return importlib.import_module(file.stem).predictor


def call(predictors: Sequence[Predictor], inputs: Sequence[Any], batch_size: int) -> Sequence[Any]:
    for predictor in predictors:
        inputs = predictor(list(inputs), batch_size=batch_size)
    return inputs


def to_json(value: Any) -> bytes:
    return msgspec.json.encode(value, enc_hook=lambda array: array.tolist())


def main() -> None:
    predictors = [load(file) for file in stage_files(Path(sys.argv[1]))]
    inputs = msgspec.json.decode(sys.stdin.buffer.read())
    sys.stdout.buffer.write(to_json([call(predictors, [value], 1)[0] for value in inputs]))


if __name__ == "__main__":
    main()
