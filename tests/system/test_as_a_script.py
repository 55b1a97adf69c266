"""A predictor and its children behave as under plain `python`, or the error says what to do instead."""

import json
import os
import subprocess
import sys

import pytest

from tests.served import COMMAND, PATIENCE, environment, run_command, write_folder

HELPER = """
import json, os, signal, sys

def facts(_=None):
    numbers = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGTTIN, signal.SIGTTOU)
    os.umask(umask := os.umask(0))
    return {
        "handlers": [getattr(handler, "__name__", handler) for handler in map(signal.getsignal, numbers)],
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "stdin": open("/dev/stdin").read(),
        "folder": [os.getcwd(), os.environ["PWD"], sys.path[0]],
        "umask": umask,
        "cores": os.cpu_count() if sys.platform == "darwin" else list(os.sched_getaffinity(0)),
    }

if __name__ == "__main__":
    print(json.dumps([facts(), os.listdir("/dev/fd")]))
"""
SCRIPT = """
import atexit, json, multiprocessing, pickle, subprocess, sys
from concurrent.futures import ProcessPoolExecutor
import helper, probe

class Net:
    pass

def in_child():
    return [helper.facts(), sys.argv]

def predictor(inputs):
    atexit.register(probe.note, "exited", True)
    found = {"pickled by a script": type(pickle.loads(b"c__main__\\nNet\\n)R.")).__name__}
    found["subprocess"] = json.loads(subprocess.check_output([sys.executable, "helper.py"], close_fds=False))
    for method in ("fork", "spawn", "forkserver"):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            found[method] = pool.submit(in_child).result()
    child = multiprocessing.get_context("fork").Process(target=probe.hold, args=["for ever"])
    child.start()
    child.terminate()
    child.join()
    return [found | {"terminated": child.exitcode}]

if __name__ == "__main__":
    print(json.dumps(predictor([0])))
"""


@pytest.mark.slow
def test_children_start_as_those_of_a_script(serve, tmp_path):
    folder = write_folder(tmp_path.resolve() / "model", SCRIPT)
    (folder / "helper.py").write_text(HELPER)
    env = environment(PWD=str(folder))
    plain = subprocess.check_output([sys.executable, "predictor_1.py"], cwd=folder, env=env, stdin=subprocess.DEVNULL)
    server = serve(folder=folder)
    assert server.result(server.submit([0]))["outputs"] == json.loads(plain)
    assert server.stop() == 0
    assert server.notes("exited") == [True, True]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import getpass\ngetpass.getpass('Token: ')", "failed to load: EOFError at the prompt 'Token: '"),
        ("def predictor(inputs):\n    return [input('Sure? ')]", "at the prompt in `return [input('Sure? ')]`"),
        pytest.param(
            "import subprocess\nsubprocess.run('read x </dev/tty', shell=True, check=True)",
            "non-zero exit status",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_prompt_fails_at_once_in_a_terminal(tmp_path, source, words):
    folder = write_folder(tmp_path, source, example=[1])
    ours, terminal = os.openpty()
    take_terminal = "import os, sys; os.login_tty(0); os.dup2(int(sys.argv[1]), 2); os.execv(sys.argv[2], sys.argv[2:])"
    with open(ours, "rb"), open(terminal, "rb"), open(tmp_path / "errors", "w") as errors:
        command = [sys.executable, "-c", take_terminal, str(errors.fileno()), *COMMAND, "check", folder]
        ended = subprocess.run(command, stdin=terminal, pass_fds=[errors.fileno()], env=environment(), timeout=PATIENCE)
    assert ended.returncode == 1
    assert words in (tmp_path / "errors").read_text()


CONNECTING = """
import asyncio, socket, pipeline

ours, theirs = socket.socketpair()
reader, writer = {run}(asyncio.open_connection(sock=ours))

async def predictor(inputs):
    asyncio.get_running_loop().call_soon(theirs.send, b"pong")
    return [(await reader.read(4)).decode()] * len(inputs)
"""


def test_what_run_async_opens_serves_the_calls_in_every_rank_and_in_a_test(tmp_path):
    source = CONNECTING.format(run="pipeline.run_async")
    folder = write_folder(tmp_path, source, example=[1], config={"stages": {"default": {"ranks": 2}}})
    assert "ok, returned 'pong'" in run_command("check", folder).stdout
    test = "import pipeline, predictor_1; print(pipeline.run_async(predictor_1.predictor([1])))"
    assert subprocess.check_output([sys.executable, "-c", test], cwd=folder, text=True) == "['pong']\n"


@pytest.mark.parametrize(
    "source",
    [
        CONNECTING.format(run="asyncio.run"),
        pytest.param(CONNECTING.format(run="await "), marks=pytest.mark.slow),
        pytest.param(
            CONNECTING.format(run="asyncio.run").replace("asyncio.get_running_loop()", "writer.close()  #"),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["a different loop", "a bare await", "a closed loop"],
)
def test_the_error_of_another_way_names_run_async(tmp_path, source):
    failed = run_command("check", write_folder(tmp_path, source, example=[1]))
    assert failed.returncode == 1 and "pipeline.run_async(" in failed.stderr
