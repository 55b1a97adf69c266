"""The files in examples/deploy, against their schemas and against the product. Nothing here deploys them."""

import contextlib
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import click
import kubernetes_validate.utils as kubernetes
import pytest
import yaml

from tests.command import main
from tests.documented import DEFAULTS
from tests.served import COMMAND, PATIENCE, Running, until

DEPLOY = Path(__file__).parents[2] / "examples" / "deploy"
SETUPS = ("postgres", "remote-workers")


def documents(name):
    return list(yaml.safe_load_all((DEPLOY / f"{name}.yaml").read_text()))


def of_kind(name, kind):
    return {one["metadata"]["name"]: one["spec"] for one in documents(f"kubernetes/{name}") if one["kind"] == kind}


def processes():
    """The words after `pipeline`, the variables' names, and the seconds between SIGTERM and SIGKILL."""
    for setup in SETUPS:
        for service in documents(f"compose/{setup}")[0]["services"].values():
            if "command" in service:
                yield service["command"], list(service["environment"]), int(service["stop_grace_period"][:-1])
        for deployment in of_kind(setup, "Deployment").values():
            pod = deployment["template"]["spec"]
            [container] = pod["containers"]
            pause = int(container["lifecycle"]["preStop"]["exec"]["command"][1]) if "lifecycle" in container else 0
            names = [variable["name"] for variable in container["env"]]
            yield container["args"], names, pod["terminationGracePeriodSeconds"] - pause
    for unit in (DEPLOY / "systemd").iterdir():
        text = unit.read_text()
        words = shlex.split(re.search(r"ExecStart=\S+ (.*)", text)[1])
        yield words, re.findall(r"PIPELINE_\w+", text), int(re.search(r"TimeoutStopSec=(\d+)", text)[1])


def test_every_process_has_time_to_drain_and_only_variables_that_are_read():
    settings = {"PIPELINE_" + key.replace(".", "_").upper() for key in DEFAULTS}
    found = list(processes())

    assert len(found) == 14
    for words, names, grace in found:
        assert grace >= DEFAULTS["drain"] + 5, words
        own = {"PIPELINE_WORKER_KEY"} if "--connect" in words else set()
        assert own <= {name for name in names if name.startswith("PIPELINE_")} <= settings | own, words


def test_the_compose_files_fit_the_specification(tmp_path):
    slip = tmp_path / "slip.yaml"
    slip.write_text((DEPLOY / "compose" / "remote-workers.yaml").read_text().replace("stop_grace_period", "stop_grace"))
    command = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec", slip]

    checked = subprocess.run([*command, *(DEPLOY / "compose").iterdir()], capture_output=True, text=True)

    assert set(re.findall(r"(\S+\.yaml)", checked.stdout)) == {str(slip)}, checked


@pytest.mark.parametrize("setup", SETUPS)
def test_every_compose_service_returns_after_a_reboot(setup):
    assert {one["restart"] for one in documents(f"compose/{setup}")[0]["services"].values()} == {"unless-stopped"}


@pytest.mark.parametrize("setup", SETUPS)
def test_a_worker_that_runs_out_of_memory_on_kubernetes_cannot_take_a_server_with_it(setup):
    containers = {name: one["template"]["spec"]["containers"][0] for name, one in of_kind(setup, "Deployment").items()}
    assert "--no-workers" in containers.pop("model-server")["args"]
    assert len(containers) == 2
    for worker in containers.values():
        assert worker["resources"]["limits"]["memory"] == worker["resources"]["requests"]["memory"]


@pytest.mark.parametrize("version", ["1.30", kubernetes.latest_version()])
def test_the_kubernetes_files_fit_the_schemas(version):
    resources = [one for file in (DEPLOY / "kubernetes").iterdir() for one in documents(f"kubernetes/{file.stem}")]
    for resource in resources:
        kubernetes.validate(resource, version, strict=True)

    slip = next(resource for resource in resources if resource["kind"] == "Deployment")
    slip["spec"]["template"]["spec"]["containers"][0]["readinesProbe"] = {}
    with pytest.raises(kubernetes.ValidationError):
        kubernetes.validate(slip, version, strict=True)


@pytest.mark.parametrize("setup", SETUPS)
def test_the_kubernetes_resources_refer_to_each_other(setup):
    deployments, services = of_kind(setup, "Deployment"), of_kind(setup, "Service")
    assert all(
        one["selector"] == deployments["model-server"]["template"]["metadata"]["labels"] for one in services.values()
    )
    for scaler in of_kind("autoscaling", "HorizontalPodAutoscaler").values():
        [worker] = deployments[scaler["scaleTargetRef"]["name"]]["template"]["spec"]["containers"]
        flags = dict(zip(worker["args"][1::2], worker["args"][2::2], strict=True))
        assert flags["--stage"] == scaler["metrics"][0]["external"]["metric"]["selector"]["matchLabels"]["stage"]
        assert flags["--ready-file"] == worker["readinessProbe"]["exec"]["command"][-1]
        if setup == "remote-workers":  # Or the workers would wait for a server that waits for them.
            assert services[re.search(r"//(.*):", flags["--connect"])[1]]["publishNotReadyAddresses"]


def test_the_autoscaler_sees_one_figure_behind_two_servers(program, tmp_path):
    [rule] = documents("metrics/prometheus-adapter")[0]["rules"]["external"]
    metric = of_kind("autoscaling", "HorizontalPodAutoscaler")["model-predictor-2"]["metrics"][0]["external"]["metric"]
    matchers = ",".join(f'{name}="{value}"' for name, value in metric["selector"]["matchLabels"].items())
    query = rule["metricsQuery"].replace("<<.Series>>", metric["name"]).replace("<<.LabelMatchers>>", matchers)
    series = [
        {"series": f'pipeline_workers_wanted{{app="model",instance="{server}",stage="{stage}"}}', "values": depth}
        for server in "ab"
        for stage, depth in (("predictor_1", "90"), ("predictor_2", "40"))
    ]
    wanted = {"expr": f"sum({query})", "eval_time": "0s", "exp_samples": [{"labels": "{}", "value": 40}]}
    case = {"interval": "10s", "input_series": series, "promql_expr_test": [wanted]}
    (tmp_path / "case.yaml").write_text(yaml.safe_dump({"tests": [case]}))

    subprocess.run([program("promtool"), "test", "rules", tmp_path / "case.yaml"], check=True)


def test_systemd_accepts_the_units(program, tmp_path):
    for unit in (DEPLOY / "systemd").iterdir():
        # It insists that the program exists.
        text = unit.read_text().replace("/opt/pipeline/bin/pipeline", program("true"))
        (tmp_path / unit.name.replace("@", "@predictor_1")).write_text(text)
    (tmp_path / "slip.service").write_text(text.replace("KillMode", "KilMode"))
    command = [program("systemd-analyze"), "verify", "--man=no", *tmp_path.iterdir()]

    # It exits with 0 after a mere warning, and may warn of this machine's own units.
    told = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout

    assert set(re.findall(r"\b(pipeline\S*|slip)\.service", told)) == {"slip"}, told


def test_every_command_line_is_one_that_pipeline_takes():
    for (name, *words), _, _ in processes():
        main.get_command(click.Context(main), name).make_context(name, words)


@pytest.mark.slow
def test_the_commands_of_the_dial_in_file_make_a_cluster_whose_workers_can_be_stopped(cli, serve, tmp_path):
    """As processes on this machine, with its paths and addresses in place of the containers'."""
    folder, services = tmp_path / "model", documents("compose/remote-workers")[0]["services"]
    cli("init", folder, "--streaming")

    def variables(service):
        given = {name: re.match(r"\$\{(\w+)", text)[1].lower() for name, text in service["environment"].items()}
        return given | {"PIPELINE_STATE": tempfile.mkdtemp(dir=tmp_path)}

    own = services.pop("server")
    flags, env = [word.replace("0.0.0.0", "127.0.0.1") for word in own["command"][1:]], variables(own)
    server = serve(folder=folder, flags=flags, env=env, ready=False)
    server.http.headers["Authorization"] = "Bearer api_key"
    with contextlib.ExitStack() as stack:
        workers = []
        for name, service in services.items():
            local = {"ws://server:8080": server.url.replace("http", "ws"), "/tmp/ready": tmp_path / name}
            words = [*COMMAND, *(local.get(word, word) for word in service["command"]), folder]
            workers.append(Running(folder, tmp_path / f"{name}.log", words, variables(service)))
            stack.callback(workers[-1].kill)
        until(lambda: all((tmp_path / name).exists() for name in services), "the ready files")
        until(lambda: server.http.get("/health/ready").status_code == 200, "ready")
        assert len(server.predict(["Hello"], params={"words": 3})["outputs"][0].split()) == 3

        until(lambda: server.stages()[1]["workers"][0]["memory"], "a ping")
        row = cli("workers", "list", env["PIPELINE_STATE"]).stdout.splitlines()[2]
        assert re.match(r"\S+ +predictor_2 .* yes +\d+\.\d\d +\d+ MB", row), row
        cli("workers", "stop", row.split()[0], "--url", server.url, "--key", "api_key")
        assert workers[1].process.wait(PATIENCE) == 0
        assert not (tmp_path / "predictor-2").exists()
