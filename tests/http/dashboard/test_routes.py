import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.served import ECHO, until

KEY = {"Authorization": "Bearer a-key-for-the-tests"}
REPOSITORY = Path(__file__).parents[3]
[STATIC] = (page.parent for page in REPOSITORY.glob("pipeline/**/index.html"))
PARTIALS = STATIC.with_name("partials")


@pytest.fixture(scope="module")
def server(serve_for_module):
    config = {"api_keys": ["a-key-for-the-tests"], "root_path": "/dashboard", "stages": {"default": {"workers": 0}}}
    return serve_for_module(ECHO, config=config, ready=False)


def test_every_file_of_the_page_is_served_without_a_key_and_no_data_is(server):
    for file in set(STATIC.iterdir()) - {STATIC / "pipelines.html"}:  # Only a server of several has that one.
        reply = server.http.get({"index.html": "/", "docs.html": "/docs"}.get(file.name, f"/_dashboard/{file.name}"))
        expected = file.read_bytes()
        for partial in PARTIALS.iterdir():
            expected = expected.replace(f"<!-- include {partial.stem} -->".encode(), partial.read_bytes())
        assert (reply.status_code, reply.content) == (200, expected), file
        assert server.http.get(reply.url, headers={"If-None-Match": reply.headers["etag"]}).status_code == 304
    assert "default-src 'none'" in server.http.get("/").headers["content-security-policy"]
    for name in ("overview", "jobs", "failures", "form", "routes.py"):
        assert server.http.get(f"/_dashboard/{name}").status_code == 401


@pytest.mark.slow
def test_the_wheel_carries_the_page(tmp_path):
    shutil.copytree(REPOSITORY / "pipeline", tmp_path / "pipeline", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, tmp_path)
    subprocess.run([sys.executable, "-m", "uv", "build", "-q", "--wheel", "-p", sys.executable, tmp_path], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        carried = {Path(name).name for name in wheel.namelist() if Path(name).parent.name in ("static", "partials")}
    assert carried == {file.name for file in (*STATIC.iterdir(), *PARTIALS.iterdir())}


def test_a_stage_left_to_other_workers_is_named_and_its_timeouts_are_failures(server):
    job = server.http.post("/predict", json={"inputs": [1, 2], "queue_timeout": 0.01}, headers=KEY).json()
    [failure] = server.http.get("/_dashboard/failures", headers=KEY).json()
    assert {"id": job["id"], "stage": "predictor_1", "code": "queue_timeout", "failed": 2}.items() <= failure.items()
    finding = server.http.get("/_dashboard/overview", headers=KEY).json()["finding"]
    assert (finding["kind"], finding["remedies"][0]["command"]) == ("unstaffed", "pipeline worker --stage predictor_1")
    server.http.delete(f"/jobs/{job['id']}", headers=KEY)
    assert server.http.get("/_dashboard/failures", headers=KEY).json() == []


def test_the_page_gets_only_the_points_that_it_lacks(server):
    def overview(after):
        return server.http.get("/_dashboard/overview", params={"after": after}, headers=KEY)

    first = until(lambda: overview(0).json()["points"])[0]
    assert first not in overview(int(1000 * first["time"]) + 1).json()["points"]
    assert "`after` must be a whole number" in overview("soon").json()["detail"]


@pytest.mark.slow
def test_the_job_time_is_that_of_a_real_job_and_too_many_ids_are_refused(serve):
    server = serve(ECHO, config={"stages": {"default": {"workers": 0}}}, ready=False)

    def points():
        return server.http.get("/_dashboard/overview").json()["points"]

    until(points)
    ids = [server.submit([1], queue_timeout=seconds) for seconds in (0.26, 0.3, 0.45)]
    assert {server.result(id)["status"] for id in ids} == {"timed_out"}
    jobs = server.http.get("/_dashboard/jobs", params={"ids": ",".join([*ids, "gone"])}).json()
    _, median, longest = sorted(job["finished_at"] - job["created_at"] for job in jobs)
    truth = pytest.approx((median, longest), rel=0.01)
    until(lambda: any(point["p95"] and (point["median"], point["p95"]) == truth for point in points()))
    assert "can name 100 jobs" in server.http.get("/_dashboard/jobs", params={"ids": "a," * 100}).json()["detail"]
