"""The commands, as somebody at a terminal meets them."""

import json
import socket
import subprocess

import pytest

from tests.served import ECHO, environment, run_command, write_folder

TELLS_OF_LOADING = "import probe\nprobe.note('loaded', 1)\n" + ECHO


def test_a_new_folder_passes_its_check_and_the_curl_line_in_the_log_works(serve, tmp_path, program):
    folder = tmp_path / "my model"
    assert run_command("init", folder).returncode == 0
    checked = run_command("check", cwd=folder)
    assert checked.returncode == 0
    assert "predictor_2: ok, returned {" in checked.stdout
    assert not (folder / ".pipeline").exists()

    server = serve(folder=folder, env={"PIPELINE_API_KEYS": "a-long-secret"})

    program("curl")
    line = server.wait_for_log(r"\| +(curl .*)\n")[1]
    reply = subprocess.run(line, shell=True, capture_output=True, env=environment(API_KEY="a-long-secret"), check=True)
    assert json.loads(reply.stdout)["outputs"][0]["words"] == 6
    assert (
        server.log.index("predictor_2 | loading") < server.log.index("predictor_1 | ready") < server.log.index("curl")
    )
    assert (folder / ".pipeline" / ".gitignore").read_text() == "*\n"


def test_init_overwrites_nothing(tmp_path):
    (tmp_path / "config.yaml").write_text("port: 1\n")

    refused = run_command("init", tmp_path)

    assert (refused.returncode, "config.yaml is there already" in refused.stderr) == (1, True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["port: 1\n"]


def test_check_says_when_it_could_not_call_the_stages(tmp_path):
    checked = run_command("check", write_folder(tmp_path, ECHO))

    assert checked.returncode == 0
    assert "predictor_1: loaded, but not called" in checked.stdout
    assert "example.py" in checked.stdout


@pytest.mark.parametrize("place", [".", "predictors"])
def test_a_failed_import_points_to_the_requirements(tmp_path, place):
    write_folder(tmp_path / "predictors", "import not_installed")
    (requirements := tmp_path / place / "requirements.txt").write_text("not-installed\n")

    checked = run_command("check", tmp_path)

    assert checked.returncode == 1
    assert f"pip install -r {requirements}`" in checked.stdout + checked.stderr


def test_a_port_that_is_taken_is_one_line_before_any_model_loads(tmp_path):
    write_folder(tmp_path, TELLS_OF_LOADING)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        refused = run_command("serve", tmp_path, "--port", port)

    [line] = (refused.stdout + refused.stderr).splitlines()
    assert refused.returncode == 1
    assert f"cannot listen on 127.0.0.1:{port}" in line
    assert not (tmp_path / "loaded.notes").exists()


def test_a_folder_that_is_served_already_is_one_line_and_the_first_server_goes_on(serve):
    server = serve(TELLS_OF_LOADING)

    refused = run_command("serve", server.folder, "--port", 0)

    [line] = (refused.stdout + refused.stderr).splitlines()
    assert refused.returncode == 1
    assert f"in use by another server (pid {server.process.pid})" in line
    assert server.notes("loaded") == [1]
    assert server.predict([1])["outputs"] == [1]


@pytest.mark.parametrize(
    ("config", "flags", "words"),
    [
        ("port: 0\nstages:\n  default: {batchsize: 4}\n", [], ["line 3", "batch_size"]),
        ("stages:\n  predictor_7: {workers: 2}\n", [], ["line 2", "predictor_1"]),
        ("", ["--host", "0.0.0.0"], ["api_keys"]),
        ("state: others\n", [], ["holds other files"]),
    ],
)
def test_bad_settings_stop_the_start(tmp_path, config, flags, words):
    write_folder(tmp_path, TELLS_OF_LOADING)
    write_folder(tmp_path / "others")
    (tmp_path / "config.yaml").write_text(config)

    refused = run_command("serve", tmp_path, "--port", 0, *flags)

    [line] = (refused.stdout + refused.stderr).splitlines()
    assert refused.returncode == 1
    assert all(word in line for word in words), line
    assert not (tmp_path / "loaded.notes").exists()


def test_tune_measures_once_and_then_shows_what_is_kept(tmp_path):
    flat_cost = (
        "import time, probe\nprobe.note('loaded', 1)\ndef predictor(inputs):\n    time.sleep(0.02)\n    return inputs\n"
    )
    write_folder(tmp_path, flat_cost, example=["a"], config={"stages": {"default": {"max_batch_size": 16}}})

    first, second = run_command("tune", tmp_path), run_command("tune", tmp_path)

    assert "predictor_1: batch size 16" in first.stdout
    assert "max_batch_size" in first.stdout
    assert "inputs a second" in second.stdout
    assert first.stdout.endswith(second.stdout)
    assert (tmp_path / "loaded.notes").read_text() == "1\n"
