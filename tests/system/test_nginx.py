"""The shipped nginx file, in a real nginx."""

import contextlib
import json
import socket
import subprocess
from pathlib import Path

import pytest

from tests.served import PATIENCE, run_command, until
from tests.workers import KEY

SHIPPED = (Path(__file__).parents[2] / "examples/deploy/nginx/pipeline.conf").read_text()
DEFAULTS = "server { listen 80; location / { proxy_pass http://127.0.0.1:8080; } }"
AROUND = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    include site.conf;
}
"""
MODEL = """
import pathlib, time, probe
from pipeline import End

def predictor(inputs):
    for at, value in enumerate(inputs):
        yield at, "first"
        if value == "hold":
            probe.hold("stream")
        time.sleep(62 * (value == "slow"))
        yield at, End(value.stat().st_size if isinstance(value, pathlib.Path) else value)
"""


@pytest.fixture
def behind(program, tmp_path):
    """Puts nginx before a server, whose `url` and `http` then go through it."""

    def start(server, site=SHIPPED):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        site = site.replace("listen 80", f"listen {address}").replace(
            "127.0.0.1:8080", server.url.removeprefix("http://")
        )
        (tmp_path / "site.conf").write_text(site)
        (tmp_path / "nginx.conf").write_text(AROUND)
        nginx = stack.enter_context(
            subprocess.Popen([program("nginx"), "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"])
        )
        stack.callback(nginx.terminate)
        until((tmp_path / "nginx.pid").exists, "nginx to listen")
        server.url = server.http.base_url = f"http://{address}"
        return server

    with contextlib.ExitStack() as stack:
        yield start


def run_photos(server, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    (photos / "large.jpg").write_bytes(bytes(2_700_000))
    return run_command("run", "--url", server.url, "-i", photos, "-o", tmp_path / "out.jsonl")


def test_uploads_streams_and_remote_workers(serve, behind, standalone, tmp_path):
    server = behind(serve(MODEL, config={"worker_keys": [KEY], "stages": {"default": {"workers": 0}}}, ready=False))
    worker = standalone.remote(server, "predictor_1")
    assert run_photos(server, tmp_path).returncode == 0
    assert json.loads((tmp_path / "out.jsonl").read_text())["output"] == 2_700_000
    with server.events(server.submit(["hold"])) as events:
        assert next(events)[1]["data"] == "first"
        worker.release("stream")
        assert next(events)[1]["outputs"] == ["hold"]


@pytest.mark.slow
def test_a_refusal_by_the_proxy_is_no_rows_fault(serve, behind, tmp_path):
    done = run_photos(behind(serve(MODEL), DEFAULTS), tmp_path)
    assert (done.returncode, "client_max_body_size" in done.stderr) == (1, True)
    assert not (tmp_path / "out.jsonl").exists()


@pytest.mark.slow
@pytest.mark.timeout(180)
def test_a_predict_of_over_a_minute(serve, behind):
    reply = behind(serve(MODEL)).http.post("/predict", json={"inputs": ["slow"]}, timeout=2 * PATIENCE)
    assert reply.json()["outputs"] == ["slow"]


@pytest.mark.slow
def test_the_dashboard_sends_a_job_and_shows_its_details(serve, behind, program):
    from playwright.sync_api import expect, sync_playwright

    server = behind(serve(MODEL, example=["an example"]))
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program("chromium")) as browser:
        (page := browser.new_page()).goto(server.url)
        page.get_by_role("button", name="Send").click()
        expect(page.locator(".state", has_text="succeeded").first).to_be_visible()
        page.get_by_text("Params, versions and workers").click()
        [stage] = server.stages()
        expect(page.locator(".facts")).to_contain_text(
            f"version {stage['version']}, worker {stage['workers'][0]['id']}"
        )
