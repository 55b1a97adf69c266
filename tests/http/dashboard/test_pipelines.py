"""The overview of several pipelines, and a team's view of one."""

import pytest
from playwright.sync_api import expect

from tests.served import ECHO, write_folder

pytestmark = pytest.mark.slow


def test_one_key_leads_from_the_overview_to_a_pipeline_and_back(visit, serve, tmp_path):
    top = tmp_path / "company"
    write_folder(top / "resting", ECHO, example=["x"], config={"stages": {"default": {"unload_after": "1s"}}})
    write_folder(top / "broken", "raise ValueError('<b>no weights</b>')")
    write_folder(top / "hidden", ECHO)
    teams = {"red": {"keys": ["red"], "pipelines": ["resting", "broken"]}}
    pipelines = {name: name for name in ("resting", "broken", "hidden")}
    server = serve(folder=write_folder(top, config={"pipelines": pipelines, "teams": teams, "api_keys": ["plain"]}))
    server.http.post("/pipelines/resting/jobs", json={"inputs": [1]}, headers={"Authorization": "Bearer plain"})

    page = visit(server.url, viewport={"width": 360, "height": 740})
    page.get_by_label("API key").fill("red")
    page.keyboard.press("Enter")
    expect(page.locator("#pipelines .badge")).to_have_text(["failed", "unloaded"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_role("link", name="resting").click()
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.locator("#stages")).to_contain_text("Unloaded until an input comes")
    expect(page.locator("#notices")).to_contain_text("A team's key cannot read the notices.")
    expect(page.locator("#jobs")).to_have_text("No jobs of your team yet, or none still kept.")
    page.get_by_role("link", name="Try it").click()
    expect(page.locator("#send")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    page.goto(f"{server.url}/pipelines/hidden/")
    expect(page.locator("#health")).to_have_text("Not found")
    page.get_by_role("link", name="All pipelines").click()
    page.get_by_role("button", name="Forget key").click()
    page.get_by_label("API key").fill("plain")
    page.keyboard.press("Enter")
    expect(page.locator("#pipelines li")).to_have_count(3)
    expect(page.locator("#pipelines")).to_contain_text("<b>no weights</b>")
