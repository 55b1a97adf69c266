import contextlib
import re
import stat
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from tests.http.harness import FIRST, on_both_paths, refusal
from tests.served import write_folder

KEYS = ["first-secret-0123456789", "second-secret-0123456789"]
KEY = {"Authorization": f"Bearer {KEYS[1]}"}
PAGE = "https://app.example"
JOB = {"inputs": [1]}


@pytest.fixture(scope="module")
def local(serve_for_module):
    return serve_for_module(FIRST)


@pytest.fixture(scope="module")
def keyed(serve_for_module, tmp_path_factory):
    config = {"api_keys": KEYS, "cors_origins": [PAGE], "root_path": "/ml/a/"}
    return serve_for_module(folder=write_folder(tmp_path_factory.mktemp("keyed"), FIRST, config=config))


@contextlib.contextmanager
def proxy(server, strip):
    target = f"http://127.0.0.1:{httpx.URL(server.url).port}"

    class Forward(BaseHTTPRequestHandler):
        def do_GET(self):
            if not self.path.startswith("/ml/a/"):
                return self.send_error(404)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            url = target + self.path.removeprefix(strip)
            reply = server.http.request(self.command, url, content=body, headers=self.headers.items())
            self.send_response_only(reply.status_code)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(reply.content)

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Forward) as front:
        threading.Thread(target=front.serve_forever, args=[0.01]).start()
        try:
            url = f"http://127.0.0.1:{front.server_port}"
            with httpx.Client(base_url=url, headers=KEY, timeout=60, trust_env=False, verify=False) as client:
                yield client
        finally:
            front.shutdown()


def test_every_route_but_health_needs_a_key(keyed):
    paths = keyed.http.get("/openapi.json", headers=KEY).json()["paths"]
    unguarded = {
        path: reply.status_code
        for path, methods in (paths | {"/nothing": ["get"], "/health/live/x": ["get"]}).items()
        for method in methods
        if (reply := keyed.http.request(method, path)).status_code != 401
    }
    assert unguarded == {"/health/live": 200, "/health/ready": 200}


@pytest.mark.parametrize("header", ["", "Bearer", KEYS[0], f"Basic {KEYS[0]}", f"Bearer {KEYS[0]}x", "Bearer first"])
@on_both_paths
def test_a_wrong_key_is_refused(keyed, header):
    reply = keyed.http.post("/predict", json=JOB, headers={"Authorization": header})
    assert "api_keys" in refusal(reply, 401) and reply.headers["www-authenticate"] == "Bearer"


@on_both_paths
def test_all_keys_see_the_same_jobs_and_none_is_shown(keyed):
    id = keyed.http.post("/predict", json=JOB, headers={"Authorization": f"bearer  {KEYS[0]}"}).json()["id"]
    assert keyed.http.get(f"/jobs/{id}", headers=KEY).json()["outputs"] == [1]
    shown = [keyed.http.get(path, headers=KEY).text for path in ("/stages", "/metrics", "/openapi.json")]
    assert "-secret-" not in str([keyed.log, shown, [process.cmdline() for process in keyed.tree()]])


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST.:80", "a.localhost:1", "127.0.0.1:1", "[::1]:8080"])
def test_a_server_without_keys_answers_to_local_names(local, host):
    assert local.http.post("/predict", json=JOB, headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize("host", ["page.example", "localhost.page.example", "127.0.0.1.page.example:80"])
@on_both_paths
def test_only_a_server_with_keys_answers_to_other_names(local, keyed, host):
    assert "api_keys" in refusal(local.http.get("/jobs", headers={"Host": host}), 403)
    assert keyed.http.get("/jobs", headers=KEY | {"Host": host}).status_code == 200
    assert "api_keys" in refusal(local.http.post("/predict", json=JOB, headers={"Host": host}), 403)
    assert keyed.http.post("/predict", json=JOB, headers=KEY | {"Host": host}).status_code == 200


@pytest.mark.parametrize("method", ["POST", "GET", "OPTIONS"])
@pytest.mark.parametrize("origin", ["null", "http://127.0.0.1:1", f"{PAGE}.other.example", "http://app.example"])
def test_a_page_from_another_origin_is_refused(local, keyed, origin, method):
    for server in (local, keyed):
        headers = KEY | {"Origin": origin, "Access-Control-Request-Method": "POST"}
        reply = server.http.request(method, "/jobs", json=JOB, headers=headers)
        assert "cors_origins" in refusal(reply, 403) and "access-control-allow-origin" not in reply.headers


def test_a_listed_origin_passes_its_preflight_and_can_read_replies_and_refusals(keyed):
    asked = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "authorization, prefer"}
    preflight = keyed.http.options("/jobs", headers={"Origin": PAGE} | asked)
    accepted = keyed.http.post("/jobs", json=JOB, headers={"Origin": PAGE} | KEY)
    refused = keyed.http.post("/jobs", json=JOB, headers={"Origin": PAGE})
    replies = [preflight, accepted, refused]
    assert [reply.status_code for reply in replies] == [200, 202, 401]
    assert {reply.headers["access-control-allow-origin"] for reply in replies} == {PAGE}
    assert "authorization" in preflight.headers["access-control-allow-headers"]
    assert "Location" in accepted.headers["access-control-expose-headers"]


@pytest.mark.parametrize("strip", ["/ml/a", ""], ids=["stripping", "not stripping"])
@on_both_paths
def test_links_keep_the_prefix_behind_a_proxy(keyed, strip):
    with proxy(keyed, strip) as client:
        location = client.post("/ml/a/jobs", json=JOB).headers["location"]
        assert client.get(location, params={"wait": 50}).json()["outputs"] == [1]
        [named] = client.get("/ml/a/openapi.json").json()["servers"]
        assert client.post(named["url"] + "/predict", json=JOB).json()["outputs"] == [1]
        assert "/ml/a/openapi.json" in refusal(client.get("/ml/a/nothing"), 404)


def test_the_text_of_a_caller_stays_text(local):
    text = 'first\r\nForged: 1\n\x1b]0;title\x07\x1b[2J\x9b\u2028"} 1\nlast words'
    assert local.predict([{"fail": text}])["errors"][0]["message"].startswith("ValueError: first")
    local.wait_for_log("last words")
    for path in ("/%0d%0aForged:%201", "/jobs/%0d%0aForged:%201", "/jobs?status=%0d%0aForged:%201%1b"):
        reply = local.http.get(path)
        assert refusal(reply, reply.status_code).isprintable() and "forged" not in reply.headers
    for line in local.log.removesuffix("\n").split("\n"):
        assert line.isprintable() and re.match(r"[\d :-]{20}\w+ +\|", line)
    assert "Forged" not in local.http.get("/metrics").text


@pytest.mark.both_indexes
def test_the_state_is_its_owners_alone(local):
    local.result(local.submit(["x" * 2_000_000]))
    state = local.folder / ".pipeline"
    modes = {}
    for path in [state, *state.rglob("*")]:
        with contextlib.suppress(FileNotFoundError):
            modes[str(path.relative_to(state))] = stat.S_IMODE(path.stat().st_mode)
    assert any(name.startswith("spool/") for name in modes) or (local.index and "spool" in modes)
    assert {name: oct(mode) for name, mode in modes.items() if mode & 0o077} == {}
