import contextlib
import functools

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.served import PATIENCE

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def launch():
    """Starts Chromium once for a file. Playwright holds the thread's event loop, so it must not outlast that."""
    expect.set_options(timeout=1000 * PATIENCE)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def launch(path):
            chromium = stack.enter_context(sync_playwright()).chromium
            return stack.enter_context(chromium.launch(executable_path=path, args=FLAGS))

        yield launch


@pytest.fixture
def visit(launch, program):
    """Opens an address. The test fails if a script raises, or the page's own policy has to block something."""
    faults = []
    with contextlib.ExitStack() as stack:

        def visit(url, **options):
            page = stack.enter_context(launch(program("chromium")).new_context(**options)).new_page()
            page.set_default_timeout(1000 * PATIENCE)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.goto(url, wait_until="commit")
            return page

        yield visit
    assert not faults
