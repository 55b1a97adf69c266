"""A user's program, which is run with the release's package: `release_caller.py URL FOLDER`, in an empty folder."""

import asyncio
import json
import os
import sys
from pathlib import Path

from click.testing import CliRunner

import pipeline
from pipeline.cli.main import main
from pipeline.client import Refused, Upload

LARGE = "x" * 17_000


def raised(kind, call, *arguments):
    try:
        call(*arguments)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__} was raised")


def use_the_client(client):
    """Returns the id of a job that has failed."""
    assert client.predict([[LARGE, "done", ["a"]], "b"]) == [[[LARGE.upper()], "done", ["A"]], ["B"]]
    assert list(client.map(map(str, range(100)))) == [[str(number)] for number in range(100)]
    events = sorted((event.part, event.kind, event.stage, event.data) for event in client.stream([["c", "d"]]))
    assert events == [((0,), "chunk", "predictor_2", "c"), ((1,), "chunk", "predictor_2", "d")], events
    [[file]] = client.predict([Upload("in.txt", LARGE.encode())])
    assert client.read(file) == client.download(file, "out.txt").read_bytes() == LARGE.upper().encode()

    job = client.submit(["e", None], idempotency_key="order-1")
    failure = raised(pipeline.JobFailed, job.result)
    assert (failure.outputs, failure.errors[0].code) == ([["E"], None], "predictor_error")
    assert client.submit(["e", None], idempotency_key="order-1").id == job.id
    assert [stage.name for stage in job.state().stages] == ["predictor_1", "predictor_2", "predictor_3"]
    (other := client.submit(["f"])).delete()
    assert raised(Refused, other.state).status == 404
    return job.id


async def use_the_async_client(url):
    async with pipeline.AsyncClient(url) as client:
        assert await client.predict(["g"]) == [["G"]]
        assert [event.data async for event in client.stream(["h"])] == ["h"]


def command(*words, status=0):
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, (words, result.exit_code, result.output)
    return result.stdout


def use_the_commands(failed, *where):
    assert "predictor_3" in command("status", *where)
    assert len(json.loads(command("status", *where, "--json"))["stages"]) == 3
    assert "predictor_2" in command("workers", "list", *where)
    assert command("jobs", "list", *where, "--status", "failed", "--ids").split() == [failed]
    assert "predictor_error" in command("jobs", "show", failed[:8], *where)
    command("jobs", "retry", failed, *where, "--wait", "50s", status=5)
    command("jobs", "cancel", "0" * len(failed), *where, status=4)


def call(url, folder):
    assert Path(pipeline.__file__).is_relative_to(os.environ["PYTHONPATH"])
    with pipeline.Client(url) as client:
        failed = use_the_client(client)
    asyncio.run(use_the_async_client(url))
    use_the_commands(failed, "--url", url, "--key", "operator-key")
    if "/pipelines/" not in url:
        use_the_commands(failed, folder)
        command("reload", folder, "--stage", "predictor_3")
    Path("rows.txt").write_text("i\nj\n")
    command("run", "--url", url, "--input", "rows.txt", "--output", "rows.jsonl")


if __name__ == "__main__":
    call(*sys.argv[1:])
