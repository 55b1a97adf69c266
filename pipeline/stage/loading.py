"""Importing the user's files, as `python` would run them."""

import contextlib
import importlib.util
import inspect
import os
import sys
import warnings
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import SetupError
from pipeline.stage.faults import describe, own_traceback


class Predictor:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        try:
            self._takes_batch_size = "batch_size" in list(inspect.signature(function).parameters)[1:]
        except ValueError:  # Native code may have no signature.
            self._takes_batch_size = False
        self._loop: Any = None

    def __call__(self, inputs: list[Any], batch_size: int) -> object:
        result = self._function(inputs, batch_size=batch_size) if self._takes_batch_size else self._function(inputs)
        return self._await(result) if type(result) is not list and inspect.isawaitable(result) else result

    def _await(self, result: Awaitable[object]) -> object:
        # One loop for all calls, because clients and locks belong to the loop that first used them.
        self._loop = self._loop or _event_loop()
        return self._loop.run_until_complete(result)


def _event_loop() -> Any:
    """The loop that the predictor set up while it loaded, or else a new one."""
    import asyncio

    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        if not (loop := asyncio.get_event_loop()).is_closed():
            return loop
    asyncio.set_event_loop(loop := asyncio.new_event_loop())
    return loop


def enter(code: Path, stage: str) -> None:
    os.chdir(code)
    sys.path.insert(0, str(code))
    sys.argv = [f"{stage}.py"]


def load_predictor(code: Path, stage: str) -> Predictor:
    function = getattr(_import(code, stage), "predictor", None)
    if not callable(function):
        raise SetupError(f"{stage}.py has no function named predictor; add `def predictor(inputs): ...`.")
    return Predictor(function)


def load_example(code: Path) -> list[Any]:
    if not (code / "example.py").exists():
        return []
    example = getattr(_import(code, "example"), "example", None)
    if not isinstance(example, list | tuple):
        found = "none" if example is None else f"a {type(example).__name__}"
        raise SetupError(f"example.py must set `example` to a list of inputs, but it has {found}.")
    return list(example)


def _import(code: Path, name: str) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, code / f"{name}.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException as error:
        print(own_traceback(error), file=sys.stderr)
        reason = f"{name}.py failed to load: {describe(error)}"
        if isinstance(error, ImportError) and (code / "requirements.txt").exists():
            reason += f". Install what it needs with `pip install -r {code / 'requirements.txt'}`."
        raise SetupError(reason) from None
    return module
