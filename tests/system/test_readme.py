"""The README's examples run, and give what it says."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]
README = (REPOSITORY / "README.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", README, re.DOTALL)


def shell(script, server):
    script = script.replace("localhost:8080", server.url.removeprefix("http://"))
    return subprocess.run(["sh", "-ec", script], capture_output=True, text=True, check=True, timeout=60).stdout


def test_the_pipeline_of_your_own_answers_as_shown(serve, tmp_path, program):
    program("curl")
    for source in blocks("python"):
        path = tmp_path / source.partition("\n")[0].removeprefix("# ")
        path.parent.mkdir(exist_ok=True)
        path.write_text(source)
    server = serve(folder=tmp_path / "my-model")

    exchanges = blocks("console")[0].strip().split("\n\n")
    assert len(exchanges) == 2
    for exchange in exchanges:
        *commands, shown = exchange.splitlines()
        reply = shell("\n".join(command.removeprefix("$ ") for command in commands), server)
        assert re.fullmatch(".*".join(map(re.escape, shown.replace(" ", "").split("..."))), reply.replace(" ", ""))


@pytest.mark.timeout(900)  # The first run downloads the model.
def test_the_first_curl_line_gets_embeddings_from_the_repositorys_pipeline(serve, tmp_path, program):
    program("curl")
    pytest.importorskip("onnxruntime")
    shutil.copytree(REPOSITORY / "predictors", tmp_path / "predictors")
    server = serve(folder=tmp_path, ready=False).wait_until_ready(800)

    reply = shell(next(block for block in blocks("sh") if block.startswith("curl")), server)

    assert [len(vector.split(",")) for vector in re.findall(r"\[(-?\d[^\]]*)\]", reply)] == [384, 384]


def test_links_lead_to_files():
    pages = [REPOSITORY / "README.md", *REPOSITORY.glob("docs/*.md"), *REPOSITORY.glob("benchmarks/*.md")]
    pages += REPOSITORY.glob("examples/*/*.md")
    links = [page.parent / link for page in pages for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text())]

    assert len(links) > 10
    assert [link for link in links if not link.exists()] == []
