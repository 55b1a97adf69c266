"""A Pipeline's processes. Its calls are tested with the clients'."""

import asyncio
import os
import signal
import subprocess
import sys

import psutil
import pytest

from pipeline import Pipeline, PipelineError
from tests.client.model import FIRST
from tests.served import ECHO, PATIENCE, Running, is_gone, run_command, until, write_folder


def supervisor():
    children = [child for child in psutil.Process().children() if not is_gone(child)]
    [process] = [child for child in children if "local_supervisor" in child.cmdline()]
    return process


def test_importing_the_package_loads_none_of_it():
    script = "import pipeline, sys; print(*sys.modules, *dir(pipeline)); pipeline.Client; print(*sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=PATIENCE, check=True)
    bare, with_client = (set(line.split()) for line in done.stdout.splitlines())

    assert "Pipeline" in bare
    assert not bare & {"httpx", "msgspec", "pipeline.client"}
    assert not with_client & {"starlette", "apsw", "pipeline.cli"}


def test_it_works_in_a_running_loop_logs_and_leaves_nothing(tmp_path):
    config = {"host": "0.0.0.0", "state": "kept", "stages": {"default": {"workers": 0}}}
    folder, log = write_folder(tmp_path, "print('hello')\n" + ECHO, config=config), []

    async def cell():
        with Pipeline(folder, log=log.append) as pipeline:
            return pipeline, pipeline.predict([1]), [supervisor(), *supervisor().children(recursive=True)]

    pipeline, outputs, processes = asyncio.run(cell())

    assert outputs == [1]
    assert any(line.endswith("predictor_1 | hello") for line in log)
    assert not any("draining" in line for line in log)
    until(lambda: all(map(is_gone, processes)), "the stages to end")
    assert not (folder / "kept").exists()
    with pytest.raises(PipelineError, match="the pipeline is closed"):
        pipeline.predict([1])


def test_a_stage_that_cannot_load_shows_its_traceback_in_the_error(tmp_path):
    with pytest.raises(PipelineError, match=r'(?s)predictor_1.py", line 2.*ZeroDivisionError') as caught:
        Pipeline(write_folder(tmp_path, "print('so far')\n1 / 0"), log=None)

    assert "so far" in str(caught.value)
    with pytest.raises(PipelineError, match="There is no folder"):
        Pipeline(tmp_path / "nowhere")


def test_a_caller_learns_that_the_stages_are_gone(tmp_path):
    with Pipeline(write_folder(tmp_path, FIRST)) as pipeline:
        job = pipeline.submit(["hold it"])
        supervisor().kill()

        with pytest.raises(PipelineError, match="the stages have stopped, with status -9"):
            job.result()


def test_it_starts_from_what_the_folder_has_learnt(tmp_path):
    source = "import probe\ndef predictor(inputs):\n    probe.note('calls', len(inputs))\n    return inputs"
    folder = write_folder(tmp_path, source, example=[1], config={"stages": {"default": {"max_batch_size": 8}}})
    assert run_command("tune", folder).returncode == 0
    while_tuning = (folder / "calls.notes").read_text().split()
    (folder / "calls.notes").unlink()

    Pipeline(folder).close()

    assert len((folder / "calls.notes").read_text().split()) <= 2 < len(while_tuning)


SCRIPT = """
import os, sys, time, pipeline
stages = pipeline.Pipeline(sys.argv[1])
if os.fork() == 0:
    sys.exit()
os.wait()
try:
    stages.predict(["hold it"])
except KeyboardInterrupt:
    open(os.path.join(sys.argv[1], "it.open"), "w").close()
    print("after the interrupt:", stages.predict(["a"]), flush=True)
if sys.argv[2] == "stay":
    if os.fork() == 0:
        print("fork", os.getpid(), flush=True)
    time.sleep(600)
"""


@pytest.mark.parametrize("ending", ["exit", pytest.param("stay", marks=pytest.mark.slow)])
def test_a_plain_script_survives_an_interrupt_and_takes_the_stages_with_it(tmp_path, ending):
    folder, scratch = write_folder(tmp_path / "model", FIRST), tmp_path / "scratch"
    scratch.mkdir()
    words = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", SCRIPT, folder, ending]
    script = Running(folder, tmp_path / "log", words, {"TMPDIR": str(scratch)})
    try:
        script.wait_until_held("it")
        processes = script.tree()
        os.killpg(script.process.pid, signal.SIGINT)
        script.wait_for_log(r"after the interrupt: \['a'\]")
        fork = psutil.Process(int(script.wait_for_log(r"fork (\d+)\n")[1])) if ending == "stay" else None
        try:
            if fork:
                script.process.kill()
            assert script.process.wait(PATIENCE) == (-9 if fork else 0)
            until(lambda: all(map(is_gone, processes)), "the stages to end")
        finally:
            if fork:
                fork.kill()
    finally:
        script.kill()

    assert list(scratch.iterdir()) == []
    assert "Traceback" not in script.log
