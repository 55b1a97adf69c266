"""The dashboard in a browser, against real servers."""

import json
import re
import subprocess

import pytest
from playwright.sync_api import Error, expect

from tests.http.dashboard.pages import EXAMPLE, KEY, outputs, picture, send_files, send_json, write
from tests.http.dashboard.proxy import PREFIX, proxy
from tests.served import ECHO, until

MARKUP = "<img src=x onerror=\"document.title='run'\"><b>bold</b> &amp;"
DRAGGED = """bytes => {
    const dragged = new DataTransfer();
    dragged.items.add(new File([new Uint8Array(bytes)], "a.png"));
    return dragged;
}"""


def tab_to(page, target):
    for _ in range(60):
        if target.evaluate("element => element === document.activeElement"):
            return
        page.keyboard.press("Tab")
    pytest.fail(f"Tab does not reach {target}")


def test_the_example_is_sent_as_it_stands_and_with_options(page, program):
    expect(page).to_have_title("words")
    expect(page.locator("#health")).to_have_text("Ready")
    expect(page.get_by_label("Text to send")).to_have_value("one two\nthree")
    page.get_by_role("button", name="Send").click()
    expect(outputs(page)).to_have_text(EXAMPLE)
    expect(page.locator("#answer .timings tbody th")).to_have_text(["predictor_1", "predictor_2"])

    page.get_by_label("Text to send").fill("it's\n\n$HOME \n")
    page.get_by_text("Options").click()
    page.get_by_label("Function").select_option("shout")
    page.get_by_label("Text to send").press("Control+Enter")
    expect(outputs(page)).to_have_text(["IT'S", "$HOME"])
    command = page.locator("#curl").text_content().replace("curl", f"{program('curl')} -s --noproxy '*'", 1)
    assert json.loads(subprocess.check_output(command, shell=True))["outputs"] == ["IT'S", "$HOME "]

    page.get_by_label("Function").select_option("")
    page.get_by_label("Params").fill('{"top": 3}')
    send_json(page, "[9007199254740993]")
    expect(outputs(page)).to_have_text(['[9007199254740993, {"top": 3}]'])


@pytest.mark.slow
def test_what_cannot_be_sent_says_why_and_is_kept(page):
    for typed, why in [("", "nothing to send"), ("['a']", '"double quotes"'), ('{"a": 1}', "must be a list")]:
        send_json(page, typed)
        expect(page.locator("#unsent")).to_contain_text(why)
    page.get_by_text("Options").click()
    page.get_by_label("Priority").fill("5000")
    send_json(page, "[1]")
    expect(page.locator("#unsent")).to_contain_text(re.compile("priority.*1000"))
    expect(page.get_by_label("Inputs, as a JSON list")).to_have_value("[1]")


def test_the_bottleneck_is_named_and_a_waiting_job_is_cancelled(visit, server, gate):
    server.submit([{"hold": gate}])
    server.wait_until_held(gate)
    id = server.submit([1, 2, 3])
    until(lambda: (stage := server.stages()[1])["depth"] == 3 and stage["oldest_seconds"] > 1)
    page = visit(f"{server.url}/#job={id}")
    expect(page.locator("#finding p")).to_contain_text(re.compile("predictor_2 is the bottleneck.* 3 inputs wait"))
    expect(page.locator("#finding code")).to_contain_text(["_2_BATCH_SIZE=auto", "_2_WORKERS=2"])
    expect(page.locator(".stage.flagged h3")).to_have_text("predictor_2")
    expect(page.locator("[data-figure=waiting]")).to_have_text(["0", "3"])
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#opened .state")).to_have_text("cancelled")
    assert server.job(id)["status"] == "cancelled"
    expect(page.locator("[data-figure=waiting]")).to_have_text(["0", "0"])


@pytest.mark.slow
def test_a_failure_is_found_and_retried_by_keyboard_and_its_text_stays_text(visit, server, gate):
    id = server.submit([MARKUP, {"fail": MARKUP, "until": gate}, {"chunks": [MARKUP]}])
    server.result(id)
    page = visit(server.url)
    expect(page.locator("#notices .text", has_text="bold")).to_have_text(MARKUP)
    row = page.locator(f"#failures a[href$='{id}']")
    expect(row).to_contain_text(f"ValueError: {MARKUP}")
    expect(row).to_contain_text("predictor_2 · predictor error · 1 of 3 inputs")
    tab_to(page, row)
    with page.expect_response(re.compile("/failures")):
        pass  # The lists are drawn again, and the focus has to stay.
    page.keyboard.press("Enter")
    expect(page.locator("#opened .text")).to_have_text([MARKUP, MARKUP, f"ValueError: {MARKUP}"])
    expect(page.locator("#opened .timings .bad th")).to_have_text("predictor_2")
    assert page.locator("b, img[src=x]").count() == 0
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("document.body.innerHTML = '<b>'")

    server.release(gate)
    tab_to(page, page.get_by_role("button", name="Retry"))
    page.keyboard.press("Enter")
    expect(page.locator("#opened .state")).to_have_text("succeeded")
    page.keyboard.press("Escape")
    expect(page).to_have_url(f"{server.url}/")


@pytest.mark.slow
def test_chunks_show_as_they_come_and_those_of_a_run_that_died_are_dropped(page, server, gate):
    send_json(page, [{"chunks": ["Grüße ", {"hold": gate}, "aus ", {"die_once": gate}, "Köln"]}])
    expect(page.locator("#answer .stream")).to_have_text("Grüße")
    server.release(gate)
    expect(page.locator("#answer .state")).to_have_text("succeeded")
    expect(page.locator("#answer .text")).to_have_text(["Grüße aus Köln"])


@pytest.mark.slow
def test_a_long_job_shows_its_failure_first_and_the_rest_on_request(page):
    send_json(page, [*range(24), {"fail": "late", "until": "never"}])
    expect(outputs(page)).to_have_text(["ValueError: late", *map(str, range(19))])
    page.get_by_role("button", name="Show 5 more outputs").click()
    expect(outputs(page)).to_have_count(25)


@pytest.mark.slow
def test_jobs_are_listed_in_pages_filtered_and_found(visit, server):
    ids = [server.result(server.submit([number]))["id"] for number in range(9)]
    page = visit(server.url)
    rows = page.locator("#jobs a .mono")
    expect(rows).to_have_text([id[:8] for id in ids[:0:-1]])
    page.get_by_role("button", name="Older").click()
    expect(rows.first).to_have_text(ids[0][:8])
    page.get_by_label("Status of the jobs listed").select_option("timed_out")
    expect(page.locator("#jobs")).to_have_text("There are no timed out jobs.")
    page.get_by_label("Open a job by its id").fill("no such/id")
    page.keyboard.press("Enter")
    expect(page.locator("#opened .error").first).to_contain_text("There is no")
    page.get_by_role("button", name="Close").click()
    expect(page).not_to_have_url(re.compile("#job="))
    page.get_by_label("Open a job by its id").fill(ids[0][:8])
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(f"#job={ids[0]}$"))


@pytest.mark.slow
def test_on_a_dark_phone_it_fits_and_the_plots_have_the_time_before_it_opened(visit, server):
    def rates():
        return [point["rate"] for point in server.http.get("/_dashboard/overview").json()["points"]]

    until(lambda: server.predict([1]) and len(rates()) > 1 and any(rates()))
    page = visit(server.url, viewport={"width": 320, "height": 640}, has_touch=True, color_scheme="dark")
    line = page.locator(".tile .line").first.get_attribute("d")
    assert len(re.findall("[ML]", line)) > 1 and ",2.0" in line, "the peak is at the top"
    send_json(page, ["wide" * 200, list(range(200))])
    expect(outputs(page)).to_have_count(2)
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    page.locator(".tile .plot").first.hover(position={"x": 2, "y": 9})
    expect(page.locator(".plot .cursor")).to_have_count(4 + 2 * 4)

    def lightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    assert lightness() < 50
    page.get_by_role("button", name="Theme").click()
    page.reload()
    expect(page.get_by_role("button", name="Theme: light")).to_be_visible()
    assert lightness() > 200


@pytest.mark.slow
def test_a_prefix_that_only_the_proxy_knows_works_without_its_slash(visit, server):
    with proxy(server, strips=True) as front:
        page = visit(front.url)
        expect(page.locator("#main")).to_be_visible()
        dragged = page.evaluate_handle(DRAGGED, list(picture()))
        page.get_by_label("Text to send").dispatch_event("drop", {"dataTransfer": dragged})
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#answer img")).to_have_js_property("naturalWidth", 32)
        assert page.url == f"{front.url}/"


@pytest.mark.slow
def test_with_a_key_under_a_prefix_files_and_streams_work_and_outlast_a_restart(visit, serve, tmp_path):
    folder = write(tmp_path / "keyed", api_keys=[KEY], root_path=PREFIX)
    server = serve(folder=folder)
    with proxy(server, strips=False) as front:
        page, asked = visit(front.url), []
        expect(page.get_by_label("API key")).to_be_visible()
        page.on("request", lambda request: asked.append(request.url))
        page.get_by_label("API key").fill("wrong")
        page.keyboard.press("Enter")
        expect(page.locator("#refused")).to_contain_text("does not accept")
        page.get_by_label("API key").fill(f" {KEY} ")
        page.keyboard.press("Enter")
        expect(page.locator("#main")).to_be_visible()
        page.reload()

        drawing = b'<svg xmlns="http://www.w3.org/2000/svg"><script>1</script></svg>'
        send_files(page, **{"a.png": picture(), "ü #1.svg": drawing})
        expect(page.locator("#answer img")).to_have_js_property("naturalWidth", 32)
        with page.expect_download() as saved:
            page.get_by_role("button", name="Save ü #1.svg").click()
        assert saved.value.path().read_bytes() == drawing
        assert page.locator("#answer img").count() == 1

        send_json(page, [{"url": f"{front.url}/elsewhere", "content_type": "image/png", "size": 1}])
        expect(outputs(page)).to_contain_text("/elsewhere")

        send_json(page, [{"chunks": ["before ", {"hold": "restart"}, "after"]}])
        expect(page.locator("#answer .stream")).to_have_text("before")
        front.target = None
        server.kill()
        expect(page.locator("#health")).to_have_text("Offline")
        expect(page.locator("#lost")).to_contain_text("These figures are from")
        server.release("restart")
        front.target = serve(folder=folder)
        expect(page.locator("#answer .state")).to_have_text("succeeded")
        expect(page.locator("#answer .text")).to_have_text(["before after"])
        expect(page.locator("#lost")).to_be_hidden()
        expect(page.locator("#answer .error")).to_have_text(["", ""])

        page.get_by_role("button", name="Forget key").click()
        expect(page.get_by_label("API key")).to_be_visible()
        assert [url for url in asked if KEY in url or "elsewhere" in url] == []
        assert all(url.startswith((f"{front.url}/", "blob:")) for url in asked)


@pytest.mark.sqlite_only
@pytest.mark.slow
def test_a_server_that_cannot_store_jobs_is_not_shown_as_ready(visit, serve):
    server = serve(ECHO)
    page = visit(server.url)
    expect(page.locator("#health")).to_have_text("Ready")
    (server.folder / ".pipeline" / "index.db").unlink()
    expect(page.locator("#health")).to_have_text("Not ready")
    expect(page.locator("#lost")).to_contain_text("index.db was removed")
