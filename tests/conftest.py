import contextlib
import itertools
import os
import shutil
import signal

import pytest

from tests import postgres
from tests.command import invoke
from tests.served import Served, write_folder
from tests.workers import standalone_in


@contextlib.contextmanager
def _servers(root):
    started, numbers = [], itertools.count()

    def serve(*predictors, example=None, config=None, folder=None, flags=(), ready=True, **options):
        """Writes the predictors, if any, and serves the folder. Called again, it serves the same folder again."""
        folder = folder or root / "model"
        if predictors:
            write_folder(folder, *predictors, example=example, config=config)
        served = Served(folder, root / f"server-{next(numbers)}.log", *flags, **options)
        started.append(served)
        served.wait_until_listening()
        return served.wait_until_ready() if ready else served

    try:
        yield serve
    finally:
        for served in started:
            served.close()
            print(served.log[-20_000:])


@pytest.fixture
def serve(tmp_path):
    with _servers(tmp_path) as serve:
        yield serve


@pytest.fixture(scope="module")
def serve_for_module(tmp_path_factory):
    """For a server that the tests of one file share."""
    with _servers(tmp_path_factory.mktemp("shared")) as serve:
        yield serve


@pytest.fixture
def standalone(tmp_path):
    """Starts `pipeline worker`."""
    with standalone_in(tmp_path) as standalone:
        yield standalone


@pytest.fixture
def cli():
    """Runs a command in this process, and checks its exit status."""

    def run(*words, status=0, env=None):
        result = invoke(words, env or {}, color=True)
        assert result.exit_code == status, result.output
        return result

    return run


@pytest.fixture
def program():
    """Finds a program that not every machine has, or skips the test."""

    def find(name):
        return shutil.which(name) or pytest.skip(f"{name} is not installed")

    return find


def pytest_configure(config):
    config.addinivalue_line("markers", "sqlite_only: is about SQLite's own ways, and is left out on PostgreSQL")
    config.addinivalue_line("markers", "slow_on_postgres: its `postgres` case counts as slow")
    config.add_cleanup(postgres.close_shared)
    # The tests start hundreds of processes, and each would compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:  # Under nohup. Children do not inherit a handler.
        signal.signal(signal.SIGHUP, lambda *_: None)
    # A shell starts a background job with SIGINT ignored, and so would be every process that a test interrupts.
    if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(config, items):
    def is_on_postgres(item):
        return hasattr(item, "callspec") and "postgres" in item.callspec.id.split("-")

    def is_left_out(item):
        return item.get_closest_marker("sqlite_only") and (postgres.IS_SERVED or is_on_postgres(item))

    for item in items:
        if item.get_closest_marker("slow_on_postgres") and is_on_postgres(item):
            item.add_marker(pytest.mark.slow)
    config.hook.pytest_deselected(items=list(filter(is_left_out, items)))
    items[:] = itertools.filterfalse(is_left_out, items)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("TESTS_MUST_NOT_SKIP"):
        report.outcome, report.longrepr = "failed", f"skipped, where no test may be: {report.longrepr}"
    return report
