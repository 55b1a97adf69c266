"""Imports the user's files, as `python` would run them."""

import functools
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Collection
from pathlib import Path
from types import ModuleType
from typing import Any

from pipeline.core.errors import Interrupted, SetupError
from pipeline.core.event_loop import run_async
from pipeline.core.stage_discovery import requirements_of
from pipeline.stage.annotations import signature_of
from pipeline.stage.kept_code import KeptCode
from pipeline.stage.predictor_errors import describe, own_traceback

_NAMED = "predictor_"


class Model:
    """A stage's file. Making the model imports it."""

    def __init__(self, code: Path, stage: str) -> None:
        enter(code, stage)
        module = _import(code, stage)
        default = getattr(module, "predictor", None)
        if not callable(default):
            raise SetupError(f"{stage}.py has no function named predictor; add `def predictor(inputs): ...`.")
        # A model or a class that happens to have such a name was not meant for callers.
        named = {
            name.removeprefix(_NAMED): value
            for name, value in vars(module).items()
            if name.startswith(_NAMED) and (inspect.isroutine(value) or isinstance(value, functools.partial))
        }
        self.stage = stage
        self.functions = tuple(filter(None, named))
        self.callables: dict[str, Callable[..., Any]] = named | {"": default}
        self._functions = {name: (function, _keywords(function)) for name, function in self.callables.items()}
        self.admitting = {name for name, (_, keywords) in self._functions.items() if "batch" in keywords}
        """The functions that take in new inputs as they run."""
        self.streams = bool(self.admitting) or any(_is_generator(function) for function, _ in self._functions.values())
        self._finalize: Any = getattr(module, "finalize", None)
        # `from weakref import finalize` is no hook.
        self.has_finalize = callable(self._finalize) and not inspect.isclass(self._finalize)

    def call(self, name: str, inputs: list[Any], batch_size: int, params: Callable[[], object], batch: Any) -> Any:
        result = self.start(name, inputs, batch_size, params, batch)
        return run_async(result) if type(result) is not list and inspect.isawaitable(result) else result

    def start(self, name: str, inputs: list[Any], batch_size: int, params: Callable[[], object], batch: Any) -> Any:
        """As `call`, but it awaits nothing."""
        function, keywords = self._functions[name]
        if not keywords:
            return function(inputs)
        given = {"batch_size": batch_size, "batch": batch}
        return function(inputs, **{word: params() if word == "params" else given[word] for word in keywords})

    def finalize(self, inputs: list[Any], outputs: object) -> None:
        if inspect.isawaitable(result := self._finalize(inputs, outputs)):
            run_async(result)

    def close(self) -> None:
        """Only a model of several ranks has anything to close."""


def _keywords(function: Callable[..., Any]) -> list[str]:
    later = list(signature_of(function).parameters.values())[1:]
    required = [one.name for one in later if one.default is one.empty and one.kind is not one.VAR_KEYWORD]
    return [one.name for one in later if one.name in ("batch_size", "params") or one.name == "batch" in required]


def _is_generator(function: Callable[..., Any]) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def enter(code: Path, script: str) -> None:
    os.chdir(code)
    os.environ["PWD"] = str(code)
    sys.path.insert(0, str(code))
    sys.argv = [f"{script}.py"]

    def find_in_script(name: str) -> object:
        """A model that a script has pickled whole names its class as `__main__.Net`."""
        if name.startswith("__") or not hasattr(sys.modules.get(script), name):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return getattr(sys.modules[script], name)

    vars(sys.modules["__main__"])["__getattr__"] = find_in_script
    if (code / "pipeline.py").is_file():  # The folder's own. What a worker needs of ours is imported by now.
        del sys.modules["pipeline"]


def load_example(code: Path, kept: Collection[str]) -> tuple[list[Any], dict[str, Any], str]:
    """The inputs, the params and the pipeline's name."""
    if not ("example.py" in kept if kept else (code / "example.py").exists()):
        return [], {}, ""
    module = _import(code, "example")
    example, params = getattr(module, "example", None), getattr(module, "params", None) or {}
    if isinstance(params, ModuleType):  # `import params` sets none.
        params = {}
    if not isinstance(example, list | tuple):
        found = "none" if example is None else f"a {type(example).__name__}"
        raise SetupError(f"example.py must set `example` to a list of inputs, but it has {found}.")
    if not isinstance(params, dict):
        raise SetupError(f"example.py must set `params` to one dict for all inputs, not a {type(params).__name__}.")
    name = getattr(module, "name", "")
    return list(example), params, name if isinstance(name, str) else ""


def _import(code: Path, name: str) -> ModuleType:
    if name in sys.modules:
        return sys.modules[name]
    kept = (finder.find_spec(name, None) for finder in sys.meta_path if isinstance(finder, KeptCode))
    spec = next(kept, None) or importlib.util.spec_from_file_location(name, code / f"{name}.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Interrupted:
        raise
    except BaseException as error:
        print(own_traceback(error), file=sys.stderr)
        reason = f"{name}.py failed to load: {describe(error)}"
        if isinstance(error, ImportError) and (lists := requirements_of(code)):
            reason += f". Install what it needs with `pip install {' '.join(f'-r {path}' for path in lists)}`."
        raise SetupError(reason) from None
    return module
