"""The files in examples/monitoring/, against Prometheus and promtool."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import httpx
import pytest
import yaml

from tests.served import Running, until, write_folder

FOLDER = Path(__file__).parents[3] / "examples" / "monitoring"
SCRAPE_CONFIGS = [FOLDER / "prometheus.yml", FOLDER.parent / "deploy" / "metrics" / "prometheus.yaml"]
KEY = "a-key-for-the-tests"
PICKY = "def predictor(inputs):\n    return [ValueError('no') if value == 'bad' else value for value in inputs]\n"

STAGE = 'stage="s"'
OK, FAILED, LATE = (f'pipeline_jobs_total status="{status}"' for status in ("succeeded", "failed", "timed_out"))
FAILED_INPUTS, INVALID = f'pipeline_records_total {STAGE},outcome="failed"', f"pipeline_invalid_inputs_total {STAGE}"
WORKERS = {state: f'pipeline_workers {STAGE},state="{state}"' for state in ("loading", "idle", "busy")}
BUSY, UP = (f"pipeline_{kind}_seconds_total {STAGE}" for kind in ("busy", "up"))
OLDEST = f"pipeline_queue_oldest_seconds {STAGE}"
RESTARTS = {why: f'pipeline_worker_restarts_total {STAGE},reason="{why}"' for why in ("crashed", "timeout", "stopped")}
SERVED, WANTED = 'pipeline_up pipeline="a"', f"pipeline_workers_wanted {STAGE}"
REFUSED = 'pipeline_team_refusals_total team="t",quota="queued"'
# For each alert: an hour of samples, one a minute, after which it fires; and then hours after which it must not.
HOURS = {
    "PipelineServerDown": [{"up ": "1x55 0x4"}, {"up ": "1x59 0"}, {"up ": "1x60"}],
    "PipelineIsNotServed": [{SERVED: "1x55 0x4", 'pipeline_up pipeline="b"': "1x60"}, {SERVED: "1x59 0"}],
    "PipelineStageHasNoWorker": [
        {WORKERS["loading"]: "1x60", WORKERS["idle"]: "0x60", WORKERS["busy"]: "0x60", WANTED: "1x60"},
        {WORKERS["idle"]: "0x60", WORKERS["busy"]: "0x60", WANTED: "0x60"},
        {WORKERS["idle"]: "0x60", WORKERS["busy"]: "1x60"},
        {WORKERS["idle"]: "1x55 0x4", WORKERS["busy"]: "0x60"},
    ],
    "PipelineQueueIsOld": [{OLDEST: "400x60"}, {OLDEST: "200x60"}, {OLDEST: "0x57 400x2"}],
    "PipelineStageIsSaturated": [
        {BUSY: "0+57x60", UP: "0+60x60"},
        {BUSY: "0+57x60", UP: "0+120x60"},
        {BUSY: "0x60", UP: "0x60"},
    ],
    "PipelineJobsFail": [
        {OK: "0+93x60", FAILED: "0+7x60", FAILED_INPUTS: "0+7x60", INVALID: "0+1x60"},
        {OK: "0+50x60", FAILED: "0+50x60", FAILED_INPUTS: "0+50x60", INVALID: "0+46x60"},
        {OK: "0+96x60", FAILED: "0+4x60", FAILED_INPUTS: "0+40x60", INVALID: "0x60"},
        {OK: "5x60", FAILED: "5x60", FAILED_INPUTS: "5x60", INVALID: "0x60"},
    ],
    "PipelineJobsTimeOut": [{LATE: "0x55 1x4"}, {LATE: "0x20 9x39"}],
    "PipelineWorkersKeepDying": [
        {RESTARTS["crashed"]: "0x55 2x4", RESTARTS["timeout"]: "0x55 2x4"},
        {RESTARTS["crashed"]: "0x55 3x4"},
        {RESTARTS["stopped"]: "0+1x60"},
    ],
    "PipelineTeamIsRefused": [{REFUSED: "0+1x60"}, {REFUSED: "0x50 1+1x9"}],
}


def promtool(program, *words):
    done = subprocess.run([program("promtool"), *map(str, words)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def filled(expression, pipeline=""):
    """As Grafana sends it."""
    for name, value in {"$job": "pipeline", "$pipeline": pipeline, "$stage": ".*", "$__rate_interval": "5m"}.items():
        expression = expression.replace(name, value)
    return expression


def from_two_servers(hour, job="pipeline"):
    """They share an index, so each series comes twice."""
    return [
        {"series": f'{name}{{job="{job}",instance="{instance}",{labels}}}', "values": values}
        for instance in "ab"
        for (name, _, labels), values in ((key.partition(" "), values) for key, values in hour.items())
    ]


def run_rule_tests(program, folder, tests):
    (folder / "tests.yml").write_text(yaml.safe_dump({"rule_files": [str(FOLDER / "alerts.yml")], "tests": tests}))
    promtool(program, "test", "rules", folder / "tests.yml")


def rule_test(job, alert, hour, fires):
    series = from_two_servers(hour, job)
    count = [{"labels": "{}", "value": 2 if alert == "PipelineServerDown" else 1}] if fires else []
    check = {"expr": f'count(ALERTS{{alertname="{alert}",alertstate="firing"}})', "eval_time": "60m"}
    name = f"{alert} {'fires' if fires else 'is quiet'} on {hour}"
    return {
        "name": name,
        "interval": "1m",
        "input_series": series,
        "promql_expr_test": [check | {"exp_samples": count}],
    }


def job_of(path):
    [scrape] = yaml.safe_load(path.read_text())["scrape_configs"]
    return scrape["job_name"]


@pytest.mark.slow
@pytest.mark.parametrize("path", SCRAPE_CONFIGS, ids=lambda path: path.name)
def test_each_alert_fires_when_it_should_and_only_then(program, tmp_path, path):
    config = yaml.safe_load(path.read_text())
    for key in ("kubernetes_sd_configs", "authorization"):  # Debian's promtool lacks one, and the other names a file.
        config["scrape_configs"][0].pop(key, None)
    (tmp_path / path.name).write_text(yaml.safe_dump(config))
    shutil.copy(FOLDER / "alerts.yml", tmp_path)
    promtool(program, "check", "config", tmp_path / path.name)
    [group] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
    assert [rule["alert"] for rule in group["rules"]] == list(HOURS)
    cases = [(alert, hour, not i) for alert, hours in HOURS.items() for i, hour in enumerate(hours)]
    run_rule_tests(program, tmp_path, [rule_test(job_of(path), *case) for case in cases])


def test_a_pod_that_is_gone_raises_the_alert_unless_another_has_replaced_it(program, tmp_path):
    job = job_of(SCRAPE_CONFIGS[1])
    gone, successor = (
        {"series": f'up{{job="{job}",instance="{pod}"}}', "values": values}
        for pod, values in (("a", "1x30 stale"), ("b", "_x31 1x29"))
    )
    [rule, *_] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"][0]["rules"]
    told = rule["annotations"] | {"summary": f"The server of {job} cannot be scraped."}
    alert = {"exp_labels": {"job": job, "severity": "critical"}, "exp_annotations": told}
    check = {"alertname": "PipelineServerDown", "eval_time": "60m"}
    tests = [
        {"interval": "1m", "input_series": series, "alert_rule_test": [check | {"exp_alerts": alerts}]}
        for series, alerts in (([gone], [alert]), ([gone, successor], []))
    ]
    run_rule_tests(program, tmp_path, tests)


def test_a_second_server_on_the_index_changes_no_panel_but_the_count_of_servers(program, tmp_path):
    rising = [OK, FAILED, BUSY, UP, RESTARTS["crashed"], OLDEST, WORKERS["idle"], f"pipeline_queue_depth {STAGE}"]
    rising += [f'pipeline_records_total {STAGE},outcome="{outcome}"' for outcome in ("succeeded", "failed")]
    rising += [
        WANTED,
        REFUSED,
        *(f'pipeline_team_{name} team="t"' for name in ("busy_seconds_total", "unfinished_inputs")),
    ]
    rising += [f"pipeline_batch_size_{part} {STAGE}" for part in ("sum", "count")]
    for name in ("job", "queue_wait", "batch"):
        rising += [f'pipeline_{name}_seconds_bucket {STAGE},le="{bound}"' for bound in ("1.0", "+Inf")]
    series = from_two_servers({key: f"0+{step}x10" for step, key in enumerate(rising, 1)})
    checks = []
    for panel in json.loads((FOLDER / "grafana.json").read_text())["panels"]:
        for target in panel.get("targets", []) if panel["title"] != "Servers up" else []:
            both, one = target["expr"], target["expr"].replace('job="$job"', 'job="$job", instance="a"')
            same = filled(f"min((({both}) > 0) == bool ({one}))")
            checks.append({"expr": same, "eval_time": "10m", "exp_samples": [{"labels": "{}", "value": 1}]})
    assert len(checks) > 15
    run_rule_tests(program, tmp_path, [{"interval": "1m", "input_series": series, "promql_expr_test": checks}])


def test_the_workers_of_one_pipeline_do_not_hide_that_another_has_none(program, tmp_path):
    hour = {f'{WORKERS["idle"]},pipeline="{name}"': values for name, values in (("a", "0x60"), ("b", "1x60"))}
    run_rule_tests(program, tmp_path, [rule_test("pipeline", "PipelineStageHasNoWorker", hour, True)])


@pytest.fixture(params=["", "listed"])
def name(request):
    return request.param


@pytest.fixture
def server(serve, tmp_path, name):
    config = {"api_keys": [KEY], "teams": {"red": {"keys": ["red"]}}} | ({"pipelines": {name: name}} if name else {})
    write_folder(tmp_path / "model" / name, PICKY, PICKY)
    server = serve(folder=write_folder(tmp_path / "model", config=config))
    server.http.headers["Authorization"] = f"Bearer {KEY}"
    return server


@pytest.fixture
def prometheus(program, server, tmp_path):
    """It scrapes the server as two instances, which is how two servers on one index look."""
    config = yaml.safe_load((FOLDER / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    targets = [{"targets": [server.url.removeprefix("http://")], "labels": {"instance": name}} for name in "ab"]
    config["scrape_configs"][0] |= {"static_configs": targets, "authorization": {"credentials": KEY}}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(FOLDER / "alerts.yml", tmp_path)
    flags = [f"--config.file={tmp_path}/prometheus.yml", f"--storage.tsdb.path={tmp_path}/data"]
    words = [program("prometheus"), *flags, "--web.listen-address=127.0.0.1:0"]
    running = Running(tmp_path, tmp_path / "prometheus.log", words)
    try:
        port = running.wait_for_log(r"Listening on.* address=127\.0\.0\.1:(\d+)")[1]
        running.wait_for_log("Server is ready")
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/api/v1", timeout=60, trust_env=False) as client:
            yield lambda path, **params: client.get(path, params=params).raise_for_status().json()["data"]
    finally:
        running.kill()


@pytest.mark.slow
def test_prometheus_scrapes_us_and_every_panel_has_data(server, prometheus, name):
    def ask(expression):
        found = prometheus("/query", query=filled(expression, name))["result"]
        return {frozenset(series["metric"].items()): float(series["value"][1]) for series in found}

    def has_seen_work():
        for value in ("good", "bad"):
            server.http.post(f"/pipelines/{name}" * bool(name) + "/predict", json={"inputs": [value]})
        rates = ["pipeline_jobs_total{status='failed'}", "pipeline_up_seconds_total", "pipeline_batch_size_count"]
        return [len(ask(f"rate({series}[5m]) > 0")) for series in rates] == [2, 4, 4]

    until(has_seen_work, "two scrapes of each instance")
    dashboard = json.loads((FOLDER / "grafana.json").read_text())
    targets = [(panel["title"], target) for panel in dashboard["panels"] for target in panel.get("targets", [])]
    assert {title for title, _ in targets} == {
        panel["title"] for panel in dashboard["panels"] if panel["type"] != "row"
    }
    for title, target in targets:
        series = ask(target["expr"])
        assert series and all(map(math.isfinite, series.values())), title
        legends = [[value for label, value in sorted(labels) if label in target["legendFormat"]] for labels in series]
        assert len(set(map(tuple, legends))) == len(series), f"{title} has two lines of one name"

    for variable in dashboard["templating"]["list"][1:]:
        series, label = variable["query"].removeprefix("label_values(").removesuffix(")").rsplit(", ", 1)
        expected = {"job": {"pipeline"}, "pipeline": {name} - {""}, "stage": {"predictor_1", "predictor_2"}}
        assert {dict(labels)[label] for labels in ask(series)} == expected[label]

    def health():
        return {rule["health"] for group in prometheus("/rules")["groups"] for rule in group["rules"]}

    until(lambda: health() == {"ok"}, "the rules to be evaluated")
    until(lambda: ask('ALERTS{alertname="PipelineJobsFail"}'), "the failures to be noticed")
