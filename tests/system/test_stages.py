"""How stages are found, loaded, warmed up and tuned."""

import textwrap

import pytest

from tests.served import ECHO, is_gone, run_command, until, write_folder

APPENDS = """
import probe

probe.hold("loading")

def predictor(inputs):
    probe.note(__name__, inputs)
    return [f"{x} {__name__[10:]}" for x in inputs]
"""


def test_stages_load_at_once_and_run_in_numeric_order_from_the_example_on(serve, tmp_path):
    folder = write_folder(tmp_path / "model", example=["example"])
    for number in (10, 2, 9):
        (folder / f"predictor_{number}.py").write_text(APPENDS)
    server = serve(ready=False)
    until(lambda: len(server.notes("loading-held")) == 3, "all three to be loading")
    server.release("loading")
    server.wait_until_ready()
    seen = [{x for call in server.notes(f"predictor_{number}") for x in call} for number in (2, 9, 10)]
    assert seen == [{"example"}, {"example 2"}, {"example 2 9"}]
    assert server.predict(["a"])["outputs"] == ["a 2 9 10"]


@pytest.mark.slow
def test_loading_has_no_timeout_and_jobs_are_accepted_meanwhile_also_after_a_hard_kill(serve):
    def health(server):
        return [server.http.get(f"/health/{kind}").status_code for kind in ("live", "ready")]

    first = serve(APPENDS, config={"stages": {"default": {"timeout": 0.5}}}, ready=False)
    first.release("loading")
    first.wait_until_ready()
    first.kill()
    (first.folder / "loading.open").unlink()

    server = serve(ready=False)
    pid = until(lambda: server.notes("loading-held")[1:], "the stage to be loading")[0]
    id = server.submit(["a"])
    assert server.job(id, wait=1.5)["status"] == "queued"
    assert health(server) == [200, 503]
    server.release("loading")
    assert server.result(id)["outputs"] == ["a 1"]
    assert health(server) == [200, 200]
    assert server.worker(0).pid == pid


@pytest.mark.slow
def test_a_profile_spares_a_restart_the_measuring_until_the_code_changes_or_it_is_damaged(serve):
    def measures():
        (folder / "calls.notes").unlink(missing_ok=True)
        server = serve()
        assert server.stop() == 0
        return len(server.notes("calls")) > 1

    source = "import probe\ndef predictor(inputs):\n    probe.note('calls', len(inputs))\n    return inputs\n"
    first = serve(source, example=["a"])
    folder = first.folder
    assert max(first.notes("calls")) >= 16
    assert first.stop() == 0
    assert not measures()
    (folder / "predictor_1.py").write_text(source + "CHANGED = True\n")
    assert measures()
    (folder / ".pipeline" / "profiles.db").write_bytes(b"damaged" * 1000)
    assert measures()


@pytest.mark.both_indexes
def test_a_lone_job_waits_only_for_max_wait_and_a_full_batch_not_at_all(serve):
    stages = {"default": {"batch_size": 4}, "predictor_1": {"max_wait": "500ms"}, "predictor_2": {"max_wait": "10m"}}
    server = serve(ECHO, ECHO, config={"stages": stages})
    assert [(stage["batch_size"], stage["max_wait"]) for stage in server.stages()] == [(4, 0.5), (4, 600)]
    lone = server.submit(["a"])
    until(lambda: server.stages()[1]["depth"] == 1, "the lone job to pass the first stage")
    server.submit(["b", "c", "d"])
    first, second = server.result(lone)["stages"]
    assert (first["batch_size"], second["batch_size"]) == (1, 4)
    assert 0.49 <= first["waited"] < 30
    assert server.result(server.submit([1, 2, 3, 4]))["outputs"] == [1, 2, 3, 4]


def test_an_example_that_fails_is_a_notice_and_every_stage_serves_on(serve):
    server = serve("def predictor(inputs):\n    return [1 / x for x in inputs]\n", ECHO, example=[0])
    assert "notice: the example failed here: ZeroDivisionError" in server.log
    assert server.predict([2])["outputs"] == [0.5]


SCRIPT = """
    import argparse, asyncio, multiprocessing, os, subprocess, sys
    import neighbour

    parser = argparse.ArgumentParser()
    parser.add_argument("--size", default=3)
    SIZE = parser.parse_args().size
    WORDS = open("words.txt").read()
    LOOP = asyncio.new_event_loop()
    asyncio.set_event_loop(LOOP)
    print("printed while loading")

    def double(x):
        return 2 * x

    async def one(x):
        if x == "script":
            print("printed to stderr", file=sys.stderr)
            subprocess.run(["echo", "printed by a child"], check=True)
            return [neighbour.NAME, SIZE, WORDS, sys.stdin.read()]
        if x in ("fork", "spawn"):
            with multiprocessing.get_context(x).Pool(1) as pool:
                return pool.map(double, [1, 2])
        if x == "loop":
            return asyncio.get_running_loop() is LOOP
        return os.environ.get(x)

    async def predictor(inputs):
        await asyncio.sleep(0)
        return [await one(x) for x in inputs]
"""


@pytest.fixture(scope="module")
def script(serve_for_module, tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "predictor.py").write_text(textwrap.dedent(SCRIPT))
    (folder / "neighbour.py").write_text("NAME = 'next door'")
    (folder / "words.txt").write_text("words")
    return serve_for_module(folder=folder, env={"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "7"})


def test_a_lone_predictor_with_no_example_does_what_scripts_do(script):
    assert script.predict(["script"])["outputs"] == [["next door", 3, "words", ""]]
    for words in ("while loading", "to stderr", "by a child"):
        script.wait_for_log(rf"predictor +\| printed {words}\n")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_predictor_can_use_a_pool_of_processes(script, method):
    assert script.predict([method])["outputs"] == [[2, 4]]
    assert script.metric("pipeline_worker_restarts_total") == 0


def test_an_async_predictor_runs_on_the_loop_that_it_set_up_while_loading(script):
    assert script.predict(["loop"])["outputs"] == [True]


def test_the_operators_placement_stands(script):
    assert script.predict(["CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"])["outputs"] == ["", "7"]


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("import not_installed", ['predictor_2.py", line 4, in <module>', "No module named 'not_installed'"]),
        pytest.param("predict = len", ["predictor_2.py has no function named predictor"], marks=pytest.mark.slow),
    ],
)
def test_a_stage_that_cannot_load_stops_the_start_and_leaves_no_process(serve, source, words):
    opening = "import probe, threading\nthreading.Thread(target=probe.hold, args=['never']).start()\n"
    server = serve(APPENDS, f"{opening}probe.hold('second')\n{source}", ready=False)
    server.wait_until_held("loading")
    server.wait_until_held("second")
    tree = server.tree()
    server.release("second")
    assert server.process.wait(30) != 0
    assert [text for text in words if text not in server.log] == []
    assert "loading.py" not in server.log
    until(lambda: all(map(is_gone, tree)), "every process to end")


def test_check_finds_a_miscount_that_one_input_would_hide(tmp_path):
    result = run_command("check", write_folder(tmp_path, "def predictor(inputs):\n    return [0]\n", example=["a"]))
    assert result.returncode != 0
    assert "predictor_1.py returned 1 output for 2 inputs" in result.stderr


@pytest.mark.slow
def test_check_blames_the_stage_that_cannot_read_what_it_is_handed(tmp_path):
    source = """
        class Unloadable:
            def __reduce__(self):
                return int, ("no number",)

        def predictor(inputs):
            return [Unloadable() for _ in inputs]
    """
    result = run_command("check", write_folder(tmp_path, source, ECHO, example=["a"]))
    assert result.returncode != 0
    assert "predictor_2 fails on the example: its stored value cannot be read" in result.stderr
