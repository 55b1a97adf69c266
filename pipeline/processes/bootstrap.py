"""The script that every child starts as: `python bootstrap.py ROLE`.

It imports this very package, whatever the interpreter has installed, so that no stage can run another version. Any
Python 3 must be able to run `versions`, so that an old one can be named as such.
"""

import contextlib
import gc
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
    print(json.dumps([platform.python_version().rstrip("+"), versions]))


def _leave_terminal() -> None:
    """A child is in the terminal's background, where a prompt would stop it for good. With none, the prompt fails."""
    import fcntl
    import termios

    with contextlib.suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        fcntl.ioctl(terminal, termios.TIOCNOTTY)


def _import_package() -> None:
    package = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    spec = importlib.util.spec_from_file_location("pipeline", os.path.join(package, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules["pipeline"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["pipeline"])


def _run(role: str) -> None:
    _leave_terminal()
    for stream in (sys.stdout, sys.stderr):  # The supervisor reads them, whatever the locale.
        stream.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    gc.disable()  # What imports make lives for good, and looking through it for cycles is a tenth of a start.
    _import_package()
    if role == "worker_process":
        from pipeline.processes.worker_process import main
    elif role == "companion_process":
        from pipeline.processes.companion_process import main
    elif role == "http_process":
        from pipeline.processes.http_process import main
    elif role == "gateway_process":
        from pipeline.processes.gateway_process import main
    elif role == "metrics_process":
        from pipeline.processes.metrics_process import main
    else:
        assert role == "local_supervisor"
        from pipeline.processes.local_supervisor import main
    gc.freeze()
    gc.enable()
    main()


if __name__ == "__main__":
    if sys.path and os.path.realpath(sys.path[0]) == os.path.dirname(os.path.realpath(__file__)):
        del sys.path[0]
    word = sys.argv.pop(1)
    if word == "versions":
        _print_versions(sys.argv[1:])
    else:
        _run(word)
elif __name__ == "__mp_main__" and not os.path.isfile(os.path.join(sys.path[0], "pipeline.py")):
    _import_package()  # multiprocessing has spawned a predictor's child, which may import us as the predictor does.
