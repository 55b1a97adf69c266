"""The package works when it is installed away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).parents[2]

pytestmark = pytest.mark.timeout(600)


def run(*words, **options):
    return subprocess.run(list(map(str, words)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def source(tmp_path):
    shutil.copytree(
        REPOSITORY / "pipeline", tmp_path / "source" / "pipeline", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, tmp_path / "source")
    return tmp_path / "source"


def a_git_url(source, program):
    """Installing from it builds a wheel, of only the files that git keeps."""
    git = [program("git"), "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=false"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        run(*git, *words, cwd=source)
    return f"git+{source.as_uri()}"


@pytest.mark.slow
@pytest.mark.sqlite_only
def test_init_and_serve_work_with_only_the_declared_dependencies(serve, tmp_path, source, program):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(sys.executable, "-m", "uv", "pip", "install", "--quiet", "--python", venv, a_git_url(source, program))
    shutil.rmtree(source)

    run(venv / "bin" / "pipeline", "init", "model", cwd=tmp_path)
    server = serve(folder=tmp_path / "model", command=[str(venv / "bin" / "pipeline")])

    assert server.predict(["one two two"])["outputs"] == [{"words": 3, "commonest": {"two": 2, "one": 1}}]
    assert server.http.get("/openapi.json").json()["info"]["version"]
    assert server.worker(0).cmdline()[0].startswith(str(venv))
