import contextlib
import functools
import uuid

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.http.dashboard.pages import NEW, OLD, write
from tests.http.dashboard.proxy import proxy
from tests.served import ECHO, PATIENCE

FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def launch():
    """Starts Chromium once for a file, and gives the window that its tests share, as each new one costs a second.

    Playwright holds the thread's event loop, so it must not outlast the file.
    """
    expect.set_options(timeout=1000 * PATIENCE)
    with contextlib.ExitStack() as stack:

        @functools.cache
        def launch(path):
            chromium = stack.enter_context(sync_playwright()).chromium
            window = stack.enter_context(chromium.launch(executable_path=path, args=FLAGS)).new_context()
            window.new_page()  # It keeps the window open between tests.
            return window

        yield launch


@pytest.fixture
def visit(launch, program):
    """Opens an address in a new tab. The tabs of one test share their storage, which starts empty.

    The test fails if a script raises, or the page's own policy has to block something.
    """
    faults, origins = [], set()
    with contextlib.ExitStack() as stack:

        def visit(url, viewport=None, **options):
            """With `options`, the tab has a window and storage of its own."""
            window = launch(program("chromium"))
            if options:
                window = stack.enter_context(window.browser.new_context(**options))
            page = stack.enter_context(window.new_page())
            if viewport:
                page.set_viewport_size(viewport)
            if (origin := "/".join(url.split("/")[:3])) not in origins:
                origins.add(origin)
                everything = {"origin": origin, "storageTypes": "all"}
                window.new_cdp_session(page).send("Storage.clearDataForOrigin", everything)
            page.set_default_timeout(1000 * PATIENCE)
            page.on("pageerror", lambda error: faults.append(error))
            page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
            page.goto(url, wait_until="commit")
            return page

        yield visit
    assert not faults


@pytest.fixture(scope="module")
def server(serve_for_module, tmp_path_factory):
    return serve_for_module(folder=write(tmp_path_factory.mktemp("page") / "words"))


@pytest.fixture
def page(visit, server):
    page = visit(server.url)
    expect(page.locator("#main")).to_be_visible()
    return page


@pytest.fixture
def gate(server):
    """A name for `probe.hold`, which is opened at the end so that a failed test leaves no worker held."""
    name = uuid.uuid4().hex
    yield name
    server.release(name)


@pytest.fixture(scope="module")
def servers(serve_for_module, tmp_path_factory):
    """One for each key. Behind the proxy, they stand for one server before and after its key is changed."""

    def serve(key):
        config = {"api_keys": [key], "stages": {"default": {"workers": 0}}}
        return serve_for_module(ECHO, config=config, folder=tmp_path_factory.mktemp("keyed"), ready=False)

    return {key: serve(key) for key in (OLD, NEW)}


@pytest.fixture
def front(servers):
    with proxy(servers[OLD], strips=True) as front:
        yield front
