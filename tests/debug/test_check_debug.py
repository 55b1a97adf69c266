"""`pipeline check --debug`, with the real pdb at the other end of standard input."""

import json
import os
import pty
import re
import select
import signal
import subprocess
import sys

import psutil
import pytest

from tests.command import run_here
from tests.served import COMMAND, ECHO, PATIENCE, environment, is_gone, run_command, until, write_folder

STOPS = """
def predictor(inputs):
    doubled = [2 * value for value in inputs]
    breakpoint()
    return doubled
"""
ADVICE = "Run `pipeline check --debug`"


def debug(folder, *flags, typed="", **variables):
    return run_command("check", "--debug", folder, *flags, input=typed, env=environment(**variables))


def outputs(ran):
    assert ran.returncode == 0, ran.stdout + ran.stderr
    return [json.loads(text) for text in re.findall(r"^Output \d+: (.*)", ran.stdout, re.MULTILINE)]


def test_pdb_stops_in_every_kind_of_predictor_for_longer_than_any_timeout(tmp_path):
    waits = """
        import asyncio, pdb
        async def predictor(inputs):
            await asyncio.sleep(0)
            pdb.set_trace()
            return inputs
    """
    joins = """
        from pipeline import End
        def predictor(inputs, batch):
            running = dict(enumerate(inputs))
            breakpoint()
            for _ in range(8):
                running |= {i: value for i, value, _ in batch.admit()}
                __import__("time").sleep(0.03)
            for i, value in running.items():
                yield i, value
                yield i, End()
    """
    stages = {"default": {"timeout": 0.1}, "predictor_2": {"concurrency": 4}}
    write_folder(tmp_path, STOPS, waits, joins, example=[1, 2], config={"stages": stages, "queue_timeout": 0.3})
    sit = "import time; time.sleep(0.5)"

    ran = debug(tmp_path, typed=f"p doubled\n!doubled[0] = 70\n{sit}\nc\np 'at', inputs\n{sit}\nc\np running\nc\n")

    assert outputs(ran) == [[70], [4]]
    assert re.findall(r"\(Pdb\) ([\[({][^P].*)", ran.stdout) == ["[2, 4]", "('at', [70, 4])", "{0: 70, 1: 4}"]
    assert "predictor_1: returned 70\npredictor_1: returned 4\n" in ran.stdout
    assert not (tmp_path / ".pipeline").exists()


def test_parts_retries_files_params_and_named_functions_work_as_when_serving(tmp_path):
    splits = """
        from pipeline import Done, Many
        def predictor(inputs):
            return [Many(words) if (words := path.read_text().split()) else Done("empty") for path in inputs]
    """
    retries = """
        from pipeline import Retry
        seen = set()
        predictor = list
        def predictor_loud(inputs, params):
            answers = [word.upper() + own["end"] if word in seen else Retry(0) for word, own in zip(inputs, params)]
            seen.update(inputs)
            return answers
    """
    gathers = "def predictor(inputs):\n    return [' '.join(words) for words in inputs]"
    write_folder(tmp_path, splits, retries, gathers, config={"stages": {"predictor_3": {"gather": True}}})
    (tmp_path / "full.txt").write_text(" ".join("abcdefghijk"))
    (tmp_path / "empty.txt").touch()
    example = "from pathlib import Path\nexample = [Path('full.txt'), Path('empty.txt')]\nparams = {'end': '!'}"
    (tmp_path / "example.py").write_text(example)

    ran = debug(tmp_path, "--function", "loud")

    assert outputs(ran) == ["A! B! C! D! E! F! G! H! I! J! K!", "empty"]
    assert "predictor_1: returned Many of 11 parts\npredictor_1: returned Done('empty')\n" in ran.stdout
    assert ran.stdout.count("predictor_2: answered with Retry") == 11


def test_a_graph_is_followed_by_both_kinds_of_check(tmp_path):
    routes = "from pipeline import To\ndef predictor(inputs):\n    return [To('predictor_2', n) for n in inputs]"
    after = {
        "predictor_3": {"after": ["predictor_1"]},
        "predictor_4": {"after": ["predictor_2", "predictor_3", "input"]},
    }
    write_folder(tmp_path, routes, STOPS, ECHO, ECHO, example=[1, 2], config={"stages": after})

    ran = debug(tmp_path, "--input", "4", typed="c\n")
    checked = run_command("check", tmp_path, env=environment(PYTHONBREAKPOINT="0"))

    assert outputs(ran) == [{"predictor_2": 8, "input": 4}]
    assert checked.returncode == 0
    assert "predictor_2 (after predictor_1): ok, returned 2" in checked.stdout, "PYTHONBREAKPOINT must be heeded"
    assert "predictor_3 (after predictor_1): loaded, but not called" in checked.stdout
    assert "predictor_4 (after predictor_2, predictor_3, input): ok, returned {" in checked.stdout
    assert "The example did not reach every stage" in checked.stdout


@pytest.mark.slow
def test_each_stage_has_its_own_variables_and_its_own_copy_of_the_folders_modules(tmp_path):
    tells = """
        import os, threading, time
        import settings, yaml
        threading.Thread(target=time.sleep, args=[600]).start()
        def predictor(inputs):
            settings.calls += 1
            seen = [settings.MODEL, os.environ.get("ONLY"), settings.calls, yaml.OWN, os.getpid()]
            return [[*value, seen] for value in inputs]
    """
    stages = {
        "predictor_1": {"env": {"MODEL": "a", "ONLY": "1", "LD_LIBRARY_PATH": "/nowhere"}},
        "predictor_2": {"env": {"MODEL": "b"}},
        "predictor_3": {"env": {"MODEL": "c"}, "python": sys.executable},
        "predictor_4": {"env": {"MODEL": "d"}, "ranks": 2},
    }
    write_folder(tmp_path, *[tells] * 2, *[tells.replace("threading.Thread", "# ")] * 2, config={"stages": stages})
    (tmp_path / "settings.py").write_text("import os\nMODEL = os.environ['MODEL']\ncalls = 0")
    (tmp_path / "yaml.py").write_text("OWN = True")

    ran = debug(tmp_path, "--input", "[]")

    [seen] = outputs(ran)
    pids = [own.pop() for own in seen]
    assert seen == [["a", "1", 1, True], ["b", None, 1, True], ["c", None, 1, True], ["d", None, 1, True]]
    assert (pids[0] == pids[1], len(set(pids))) == (True, 3)
    assert "predictor_1: its LD_LIBRARY_PATH may have no effect" in ran.stdout
    assert "predictor_3: runs in its usual process, because it has its own `python`" in ran.stdout
    assert "predictor_4: runs in its usual process, because it has `ranks`" in ran.stdout
    assert "predictor_3: returned [['a'" in ran.stdout


def test_a_failure_has_its_traceback_and_spares_the_other_inputs(tmp_path):
    write_folder(tmp_path, ECHO, "def predictor(inputs, params):\n    return [params[0]['of'] / n for n in inputs]")

    ran = debug(tmp_path, "--input", "4", "--input", "0", "--params", '{"of": 2}')

    assert ran.returncode == 1
    assert "Output 0: 0.5\nInput 1: predictor_error at predictor_2: ZeroDivisionError" in ran.stdout
    assert 'predictor_2.py", line 2, in predictor' in ran.stdout
    assert ran.stderr == "Error: predictor_2 fails on input 1: ZeroDivisionError: division by zero\n"


@pytest.mark.parametrize(
    ("source", "flags", "words"),
    [
        ("def predictor(inputs):\n    return inputs[:1]", [], "returned 1 output for 2 inputs"),
        ("import absent", [], "predictor_1.py failed to load: ModuleNotFoundError"),
        pytest.param(
            "import sys\ndef predictor(inputs):\n    sys.exit(0)",
            [],
            "predictor_1 ended its worker with sys.exit(0)",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "def predictor(inputs: list[int]):\n    return inputs",
            ["--input", '"one"'],
            "Expected `int`, got `str`",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            ECHO, ["--function", "absent"], "no stage defines a function 'predictor_absent'", marks=pytest.mark.slow
        ),
        pytest.param(
            "import pipeline\ndef predictor(inputs):\n    raise pipeline.Retry(9)",
            [],
            "queue_timeout of 0.2 s",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_what_cannot_pass_ends_with_one_line_and_status_1(tmp_path, source, flags, words):
    config = {"queue_timeout": 0.2, "stages": {"default": {"validate": "--input" in flags}}}

    ran = debug(write_folder(tmp_path, source, example=[1], config=config), *flags)

    assert ran.returncode == 1
    assert words in ran.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--input", "1"], "--input works only with --debug"),
        (["--debug", "--input", "some text"], "such as '\"some text\"'"),
        (["--debug", "--input", "[" * 5000], "expected one input as JSON"),
        (["--debug", "--params", "[]"], "expected a JSON object"),
    ],
)
def test_a_wrong_command_line_is_refused_before_anything_loads(tmp_path, flags, words):
    ran = run_here("check", write_folder(tmp_path, "print('loading')"), *flags)

    assert (ran.returncode, ran.stdout, words in ran.stderr) == (2, "", True)


def test_with_nothing_to_run_it_loads_the_stages_and_says_how_to_call_them(tmp_path):
    ran = debug(write_folder(tmp_path, ECHO))

    assert outputs(ran) == []
    assert "predictor_1: loaded\n\nTo have the stages called, give --input" in ran.stdout


@pytest.mark.parametrize(
    ("source", "keys"),
    [
        (STOPS, b"q\n"),
        (STOPS, b"\x03"),
        pytest.param("breakpoint()\n" + ECHO, b"q\n", marks=pytest.mark.slow),
        pytest.param(
            "import time\ndef predictor(inputs):\n    print('(Pdb) ')\n    time.sleep(600)",
            b"\x03",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["quit", "ctrl-c at the prompt", "quit while loading", "ctrl-c in a call"],
)
def test_at_a_terminal_quit_and_ctrl_c_end_it_and_leave_nothing(tmp_path, source, keys):
    folder, temporary = write_folder(tmp_path / "folder", source, example=[1, 2]), tmp_path / "temporary"
    temporary.mkdir()
    terminal, inner = pty.openpty()
    command = subprocess.Popen(
        ["setsid", "--ctty", *COMMAND, "check", "--debug", folder],
        stdin=inner,
        stdout=inner,
        stderr=inner,
        env=environment(TMPDIR=str(temporary)),
    )
    shown = bytearray()

    def shows(text):
        while select.select([terminal], [], [], 0)[0]:
            shown.extend(os.read(terminal, 4096))
        return text in shown

    try:
        until(lambda: shows(b"(Pdb) ") and psutil.Process(command.pid).status() == psutil.STATUS_SLEEPING, "the prompt")
        children = psutil.Process(command.pid).children(recursive=True)
        os.write(terminal, keys)
        assert command.wait(PATIENCE) == 1
        assert shows(b"Error: stopped before the job had ended.")
    finally:
        command.send_signal(signal.SIGKILL)
        os.close(terminal)
        os.close(inner)
    assert (shown.count(b"(Pdb) "), b"Traceback" in shown) == (1, False)
    assert children and all(map(is_gone, children))
    assert not list(temporary.iterdir())


@pytest.mark.slow
def test_a_breakpoint_in_a_server_names_the_command_which_leaves_that_server_alone(serve):
    stops = """
        import pdb
        def predictor(inputs):
            pdb.set_trace() if inputs == ["pdb"] else breakpoint()
            return inputs
    """
    server = serve(stops)
    for value in ("builtin", "pdb"):
        [error] = server.predict([value])["errors"]
        assert ADVICE in error["message"]
    before = server.http.get("/jobs").json(), server.stages()[0]["totals"], server.worker(0)

    assert outputs(debug(server.folder, "--input", '"builtin"', typed="c\n")) == ["builtin"]

    assert (server.http.get("/jobs").json(), server.stages()[0]["totals"], server.worker(0)) == before


def test_a_plain_check_names_the_command_at_a_breakpoint(tmp_path):
    refused = run_command("check", write_folder(tmp_path, STOPS, example=[1]))

    assert (refused.returncode, ADVICE in refused.stderr) == (1, True)
