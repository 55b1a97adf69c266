"""The settings of several pipelines, and of teams."""

import os
from urllib.parse import unquote

import pytest

from pipeline.core.errors import SetupError
from pipeline.core.settings.listing import find_top
from pipeline.core.teams import TeamRate
from pipeline.processes.server_settings import ServerSettings
from tests.served import ECHO, write_folder

TWO = "pipelines:\n  a: ./a\n  b: ./b\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    def read(top, a=None, **environ):
        for name, text in (("a", a), ("b", None)):
            (write_folder(tmp_path / name, ECHO) / "config.yaml").write_text(text or "")
        (tmp_path / "config.yaml").write_text(top)
        monkeypatch.setattr(os, "environ", environ)
        return ServerSettings(find_top(tmp_path), {}, no_workers=False).read()

    return read


@pytest.mark.parametrize(
    ("top", "a", "expected"),
    [
        ("pipelines:\n  my model: ./a", None, "/config.yaml, line 2: pipelines expects a name of .*got 'my model'"),
        ("pipelines: {a/b: ./a}", None, "line 1: pipelines expects a name .*'a/b'"),
        ("pipelines: {..: ./a}", None, "line 1: pipelines expects a name"),
        ("pipelines: {a: ./a, A: ./b}", None, "pipelines.A differs from a only in case"),
        ("pipelines: [./a, ./b]", None, "line 1: pipelines expects lines of `name: folder`"),
        (TWO + "  c: b/../a/", None, "/config.yaml, line 4: pipelines.c names the same folder as a"),
        (TWO + "  c: ./c", None, "/config.yaml, line 4: pipelines.c cannot be served. There is no folder"),
        (TWO + "  c: .", None, "line 4: pipelines.c cannot be served. It is the folder that lists"),
        (TWO + "  c:", None, "line 4: pipelines.c expects a path"),
        (TWO, "\nport: 9000", "/a/config.yaml, line 2: port is a key of the server"),
        (TWO, "api_keys: [k]", "/a/config.yaml, line 1: api_keys is a key of the server"),
        (TWO, "pipelines: {b: ../b}", "/a/config.yaml, line 1: pipelines is a key of the server"),
        (TWO + "stages: {default: {workers: 2}}", None, "/config.yaml, line 4: stages is a key of one pipeline"),
        (TWO, "state: ../b/.pipeline", "/b/config.yaml: state is the same as that of a"),
        (TWO, "stages: {default: {workers: 3, max_workers: 2}}", "max_workers is 2, below the workers of predictor_1"),
        (TWO + "teams: {red: {share: 2}}", None, "line 4: teams.red has no way in"),
        (TWO + "teams: {red: {keys: [k], shares: 2}}", None, "did you mean share"),
        (TWO + "teams: {red: {keys: [k], share: 0}}", None, "teams.red.share expects a number from 0.01"),
        (TWO + "teams: {red: {keys: [k], rate_limit: 5 calls/s}}", None, "a rate of inputs"),
        (TWO + "teams: {red: {keys: [k], pipelines: [c]}}", None, "teams.red.pipelines names c, but .* are a, b"),
        (TWO + "teams: {red: {key_file: nowhere}}", None, "line 4: teams.red.key_file names .*nowhere, which cannot"),
        (TWO + "teams: {default: {keys: [k]}}", None, "choose another name"),
        (TWO + "teams: {red: {keys: [s3cr3t]}, blue: {keys: [s3cr3t]}}", None, "teams.blue has a key that teams.red"),
        (TWO + "api_keys: [s3cr3t]\nteams: {red: {keys: [s3cr3t]}}", None, "teams.red has a key that api_keys"),
        (TWO + "teams: {red: {keys: [s3cr3t s3cr3t]}}", None, "teams.red.keys expects keys of printable ASCII"),
        (TWO + "teams: {red: s3cr3t}", None, "teams.red expects lines of `key: value`"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_its_key(read, top, a, expected):
    with pytest.raises(SetupError, match=expected) as raised:
        read(top, a)
    assert "s3cr3t" not in str(raised.value)


def test_server_keys_come_from_the_top_and_job_keys_from_each_folder(read, tmp_path):
    top = TWO + "host: 0.0.0.0\nwebhook_hosts: [h.example]\nteams: {Red-1: {keys: ['${K}'], rate_limit: 10/5m}}"
    unrelated = {"PIPELINE_TEAMS": "x", "PIPELINE_TEAM": "x", "PIPELINE_PIPELINES": "x", "PIPELINE_NAME": "x"}
    settings = read(
        top, "queue_timeout: 5", K="k", PIPELINE_KEEP_RESULTS="7", PIPELINE_STAGES_PREDICTOR_9_WORKERS="2", **unrelated
    )
    a, b = (config for _, config in settings.pipelines.values())
    assert [(own.queue_timeout, own.keep_results, own.webhook_hosts) for own in (a, b)] == [
        (5, 7, ("h.example",)),
        (3600, 7, ("h.example",)),
    ]
    assert (a.state, a.root_path) == (str(tmp_path / "a/.pipeline"), "/pipelines/a")
    assert (settings.config.teams["Red-1"].keys, a.teams["Red-1"].rate_limit) == (("k",), TeamRate(10, 300))


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("", '?options=-csearch_path="pipeline_b"'),
        ("?sslmode=require&options=-csearch_path%3Dml", '?sslmode=require&options=-csearch_path="ml_b"'),
        ("?options=-c%20work_mem%3D8MB", '?options=-c work_mem=8MB -csearch_path="pipeline_b"'),
    ],
)
def test_a_state_and_an_index_for_all_give_each_its_own_unless_it_names_one(read, tmp_path, query, expected):
    url = "postgresql://user@host/db"
    settings = read(TWO, "index: ${PIPELINE_INDEX}\nstate: own", PIPELINE_INDEX=url + query, PIPELINE_STATE="./all")
    a, b = (config for _, config in settings.pipelines.values())
    assert (a.index, unquote(b.index)) == (url + query, url + expected)
    assert (a.state, b.state) == (str(tmp_path / "a/own"), str(tmp_path / "all/pipelines/b"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("text", ["one\ntwo", "one\r\n\r\n  two \r\n", "# until März\none\ntwo\n\n"])
def test_a_key_file_is_read_as_people_save_it(read, tmp_path, text, encoding):
    (tmp_path / "keys.txt").write_bytes(text.encode(encoding))
    assert read(TWO + "teams: {red: {key_file: keys.txt, keys: [own]}}").config.teams["red"].keys == (
        "own",
        "one",
        "two",
    )
