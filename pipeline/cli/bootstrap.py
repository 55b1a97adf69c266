"""The script that every child starts as: `python bootstrap.py MODULE`, for a module beside it.

It imports this very package, whatever the interpreter has installed, so that no stage can run another version. Any
Python 3 must be able to run `versions`, so that an old one can be named as such.
"""

import importlib
import importlib.util
import os
import sys


def _print_versions(names: "list[str]") -> None:
    import json
    import platform

    versions = dict.fromkeys(names, "")
    for name in names:
        try:  # noqa: SIM105 - also where there is no importlib.metadata
            versions[name] = importlib.import_module("importlib.metadata").version(name)
        except ImportError:
            pass
    print(json.dumps([platform.python_version(), versions]))


def _run(module: str) -> None:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("pipeline", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["pipeline"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pipeline"])
    importlib.import_module("pipeline.cli." + module).main()


if __name__ == "__main__":
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    word = sys.argv.pop(1)
    if word == "versions":
        _print_versions(sys.argv[1:])
    else:
        _run(word)
