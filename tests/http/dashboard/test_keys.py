"""All tabs share one API key, and the last one that was entered or forgotten counts."""

import pytest
from playwright.sync_api import expect

from tests.http.dashboard.pages import NEW, OLD

pytestmark = pytest.mark.slow


def enter(page, key, remember=False):
    page.bring_to_front()
    page.get_by_label("Remember it").set_checked(remember)
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Open the dashboard").click()


def expect_in_all(pages, selector):
    for page in pages:
        page.bring_to_front()
        expect(page.locator(selector)).to_be_visible()


@pytest.mark.parametrize("remember", [False, True])
def test_a_key_is_entered_and_forgotten_for_all_tabs(visit, front, remember):
    first = visit(f"{front.url}/")
    enter(first, OLD, remember)
    expect_in_all([first], "#main")
    second = visit(f"{front.url}/")
    expect_in_all([second], "#main")
    assert (OLD in second.evaluate("JSON.stringify(localStorage)")) == remember
    second.get_by_role("button", name="Forget key").click()
    expect_in_all([second, first], "#login")
    for page in (first, second):
        assert OLD not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")


def test_a_tab_that_was_away_does_not_bring_a_forgotten_key_back(visit, front):
    first = visit(f"{front.url}/")
    enter(first, OLD)
    second = visit(f"{front.url}/")
    expect_in_all([first, second], "#main")
    first.goto(f"{front.url}/health/live")
    second.get_by_role("button", name="Forget key").click()
    first.goto(f"{front.url}/")
    expect_in_all([first, second], "#login")


def test_an_old_tab_takes_the_new_key_and_does_not_wipe_it(visit, front, servers):
    old = visit(f"{front.url}/")
    enter(old, OLD, remember=True)
    expect_in_all([old], "#main")
    front.target = servers[NEW]
    new = visit(f"{front.url}/")
    expect(new.locator("#refused")).to_contain_text("does not accept")
    enter(new, NEW, remember=True)
    expect_in_all([new, old], "#main")
    expect_in_all([visit(f"{front.url}/")], "#main")


@pytest.mark.parametrize(("keys", "shown"), [((NEW, OLD), "#main"), ((OLD, NEW), "#refused:not(:empty)")])
def test_of_two_keys_tried_while_the_server_is_down_the_last_counts(visit, front, servers, keys, shown):
    page = visit(f"{front.url}/")
    expect_in_all([page], "#login")
    front.target = None
    for key in keys:
        enter(page, key)
        expect(page.locator("#health")).to_have_text("Offline")
        expect(page.locator("#refused")).to_be_empty()
    front.target = servers[OLD]
    expect_in_all([page], shown)
