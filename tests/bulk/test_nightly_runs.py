"""`pipeline run` as a nightly job: Parquet, versions, resuming, limits and reuse."""

import datetime
import decimal
import gzip
import json
import random
import signal

import duckdb
import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.command import run_here
from tests.served import COMMAND, Running, run_command, until, write_folder

EMBED = """
import numpy as np, probe

def predictor(inputs):
    for text in inputs:
        probe.note("seen", text)
    return [ValueError("no") if text.startswith("bad") else np.full(40, len(text) / 3) for text in inputs]

def predictor_echo(inputs):
    return inputs

def predictor_params(inputs, params):
    return params

def predictor_odd(inputs):
    return [text if text == "odd" else [1] for text in inputs]

def predictor_described(inputs):
    return [{"seen": repr(own), "vector": [0.5] * 40 + [20000001]} for own in inputs]
"""
NAMES = ["out.jsonl", "out.jsonl.gz", "out.parquet"]


class Nightly:
    def __init__(self, top, folder, *where):
        self.top, self.folder, self.where = top, folder, where

    def rows(self, texts, **more):
        pq.write_table(
            pa.table({"text": pa.array(texts, pa.string()), **more}), self.top / "in.parquet", row_group_size=700
        )

    def words(self, name, *flags):
        where = [] if "--url" in flags else self.where
        return ["run", *where, "-i", self.top / "in.parquet", "--column", "text", "-o", self.top / name, *flags]

    def run(self, name, *flags, status=0):
        done = run_here(*self.words(name, *flags))
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    def start(self, name, *flags):
        return Running(self.folder, self.top / "run.log", [*COMMAND, *self.words(name, *flags)])

    def seen(self):
        """The inputs since the last call."""
        notes = self.folder / "seen.notes"
        texts = list(map(json.loads, notes.read_text().splitlines())) if notes.exists() else []
        notes.unlink(missing_ok=True)
        return sorted(texts)

    def read(self, name):
        if name.endswith(".parquet"):
            return pq.read_table(self.top / name).to_pylist()
        with (gzip.open if name.endswith(".gz") else open)(self.top / name, "rt") as lines:
            return list(map(json.loads, lines))

    def lengths(self, name):
        return [own.get("output") and round(3 * own["output"][0]) for own in self.read(name)]


@pytest.fixture
def nightly(tmp_path):
    folder = write_folder(tmp_path / "model", EMBED)
    return Nightly(tmp_path, folder, folder)


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(EMBED)


@pytest.fixture
def served(tmp_path, server):
    """Has the same files as `nightly`, but its runs go to a server, and so start no process."""
    served = Nightly(tmp_path, server.folder, "--url", server.url)
    served.seen()
    return served


def test_embeddings_go_into_parquet_as_float32_beside_the_kept_columns(nightly):
    kept = {
        "id": pa.array(range(2000), pa.int32()),
        "at": pa.array([10**18 + n for n in range(2000)], pa.timestamp("ns", "UTC")),
        "price": [decimal.Decimal("0.10"), None] * 1000,
    }
    nightly.rows(["bad", *["abc"] * 1999], **kept)
    nightly.run("out.parquet", *(f"--keep={name}" for name in kept), status=5)

    table = pq.read_table(path := nightly.top / "out.parquet")
    assert table.schema.names == ["row", *kept, "output", "error", "version", "input_digest"]
    assert table["output"].type == pa.list_(pa.float32()) and table.select(list(kept)) == pa.table(kept)
    frame = pandas.read_parquet(path)
    assert (frame.output[1].dtype, frame.error[0]["message"], frame.version.nunique()) == (
        "float32",
        "ValueError: no",
        1,
    )
    with duckdb.connect() as database:
        query = "SELECT count(output), sum(output[40]), max(id) FROM read_parquet(?)"
        assert database.execute(query, [str(path)]).fetchall() == [(1999, 1999.0, 1999)]
    assert sorted(own.name for own in (nightly.top / ".out.parquet.run").iterdir()) == [
        "about.json",
        "lock",
        "published",
    ]


def test_other_outputs_keep_their_digits_and_kept_text_stays_text(served):
    rows = [{"id": "007", "place": [59.912345678, 10], "n": 1}, {"id": "8", "place": [], "n": 2.5, "tag": "a"}]
    (source := served.top / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = ["--function", "echo", "-i", source, "--keep", "id", "-o", served.top / "o.parquet"]
    assert not run_here("run", *served.where, *flags).returncode
    assert [(own["id"], own["output"]) for own in served.read("o.parquet")] == [
        (row["id"], {"tag": None} | row) for row in rows
    ]


@pytest.mark.parametrize(
    ("way", "name"),
    [*(("served", name) for name in NAMES), pytest.param("nightly", "out.parquet", marks=pytest.mark.slow)],
)
def test_a_limited_run_is_extended_retried_and_guarded_in_every_format(request, way, name):
    nightly = request.getfixturevalue(way)
    nightly.rows(["a", "bad", "ccc", "dddd"])
    nightly.run(name, "--limit", "2", status=5)
    assert (nightly.lengths(name), nightly.seen()) == ([1, None], ["a", "bad"])
    assert "was begun with --limit 2" in nightly.run(name, "--limit", "1", status=2)
    nightly.run(name, status=5)
    assert (nightly.lengths(name), nightly.seen()) == ([1, None, 3, 4], ["ccc", "dddd"])

    whole = (nightly.top / name).read_bytes()
    assert "nothing left to run" in nightly.run(name, status=5)
    nightly.rows(["other", "bad", "ccc", "dddd"])
    assert "Row 1 is not the one" in nightly.run(name, "--retry-failed", status=2)
    assert (nightly.top / name).read_bytes() == whole
    nightly.rows(["a", "bb", "ccc", "dddd"])
    nightly.run(name, "--retry-failed")
    assert (nightly.lengths(name), nightly.seen()) == ([1, 2, 3, 4], ["bb"])


@pytest.mark.parametrize("old", NAMES)
def test_reuse_runs_only_what_has_changed(served, nightly, old):
    texts, reuse = [f"text {n}" for n in range(300)], ["--reuse", served.top / old]
    served.rows(["bad", *texts])
    served.run(old, status=5)
    served.seen()
    served.rows(changed := ["new", *texts[:0:-1], "bad"])
    served.run("new.parquet", *reuse, status=5)
    assert (served.seen(), served.lengths("new.parquet")) == (["bad", "new"], [*map(len, changed[:-1]), None])

    served.rows(texts)
    texts, reuse = texts[:5], [*reuse, "--limit", "5"]
    served.run("params.jsonl", *reuse, "--params", '{"a": 1}')
    assert served.seen() == texts
    nightly.run("same.jsonl", *reuse)
    assert nightly.seen() == []
    write_folder(nightly.folder, config={"version": "2"})
    nightly.run("version.jsonl", *reuse)
    assert nightly.seen() == texts


def test_resuming_under_another_version_warns_and_each_row_has_its_own(nightly):
    nightly.rows(["a", "bad", "bad", "b"])
    assert "Stopped early" in nightly.run("out.jsonl", "--max-failures", "1", status=6)
    write_folder(nightly.folder, config={"version": "2"})
    said = nightly.run("out.jsonl", status=5)
    old, _, new, _ = versions = [own["version"] for own in nightly.read("out.jsonl")]
    assert (
        versions == [old, old, f"2-{old}", new]
        and f"Warning: {nightly.top}/out.jsonl has rows of version {old}," in said
    )


HELD = "import probe\ndef predictor(inputs):\n    probe.hold('second')\n    return inputs"


@pytest.mark.parametrize("is_served", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["folder", "url"])
@pytest.mark.parametrize("number", [pytest.param(signal.SIGINT, marks=pytest.mark.slow), signal.SIGKILL])
def test_a_resumed_run_repeats_no_stage_that_had_finished(nightly, serve, number, is_served):
    write_folder(nightly.folder, EMBED, HELD)
    flags = ["--url", serve(folder=nightly.folder).url] if is_served else []
    nightly.rows(texts := [f"text {n}" for n in range(100)])
    run = nightly.start("out.parquet", *flags)
    try:
        run.wait_until_held("second")
        until(
            lambda: (
                len(run.notes("seen"))
                == 32
                == sum(
                    len(json.loads(line)[1])
                    for path in nightly.top.glob(".*/unwritten/sent-*")
                    for line in path.read_text().split("\n")[1:]
                )
            )
        )
        run.process.send_signal(number)
        run.release("second")
        run.process.wait(60)
        resumed = run_command(*nightly.words("out.parquet", *flags))
        assert resumed.returncode == 0, resumed.stderr
    finally:
        run.kill()
    assert (nightly.seen(), nightly.lengths("out.parquet")) == (sorted(texts), list(map(len, texts)))


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES[1:])
def test_a_kill_at_any_moment_leaves_a_run_that_resumes_to_a_whole_file(nightly, name):
    chance, hidden = random.Random(1), nightly.top / f".{name}.run"
    nightly.rows(texts := ["x" * chance.randrange(1, 30) for _ in range(15_000)])
    for file, size in (("lines.jsonl", 0), ("lines.jsonl", 1_000_000), ("lines.jsonl", 4_500_000), ("packed.new", 0)):
        run = nightly.start(name)
        until(lambda: run.process.poll() is not None or any(own.stat().st_size > size for own in hidden.glob(file)))  # noqa: B023
        run.kill()
        assert not (nightly.top / name).exists() or len(nightly.read(name)) == len(texts)
    nightly.run(name)
    assert nightly.lengths(name) == list(map(len, texts))


def test_errors_name_the_row_or_the_column(served):
    served.rows(["a"] * 2000, row=range(2000), day=[datetime.date(2030, 1, 1)] * 2000)
    assert "has no column 'dya', only 'text', 'row', 'day'" in served.run("o.parquet", "--keep", "dya", status=2)
    assert "has a column 'row' of its own" in served.run("o.parquet", "--keep", "row", status=2)
    assert "--reuse needs an output" in served.run("o.parquet", "--reuse", served.top / "none.jsonl", status=2)
    assert "was not written by" in served.run("o.parquet", "--reuse", served.top / "in.parquet", status=2)

    whole = (source := served.top / "in.parquet").read_bytes()
    at = pq.read_metadata(source).row_group(1).column(0).data_page_offset
    source.write_bytes(whole[:at] + bytes(20) + whole[at + 20 :])
    assert "damaged at or after row 701" in served.run("o.parquet", status=2)
    source.write_bytes(whole[:-100])
    assert "damaged or cut short" in served.run("o.parquet", status=2)
    assert served.seen() == []

    served.rows(["a", "a", "odd", "a"])
    said = served.run("o.parquet", "--function", "odd", status=2)
    assert "the column 'output' fits no one type in Parquet: row 3" in said and not (served.top / "o.parquet").exists()
    assert len(served.read(".o.parquet.run/lines.jsonl")) == 4 and ".o.parquet.run/lines.jsonl" in said


def test_reuse_refuses_a_file_that_was_moved_over_another(served):
    served.rows(["a"])
    served.run("old.jsonl", "--function", "params")
    served.run("new.jsonl", "--function", "params", "--params", '{"a": 1}')
    (served.top / "new.jsonl").replace(served.top / "old.jsonl")
    said = served.run("next.jsonl", "--function", "params", "--reuse", served.top / "old.jsonl", status=2)
    assert "It must be unchanged" in said


@pytest.mark.parametrize("old", NAMES[::2])
def test_values_that_json_or_float32_cannot_hold(served, old):
    flags = ["--function", "described", "--keep", "times"]
    times = pa.array([[10**18 + 1]] * 3, pa.list_(pa.timestamp("ns")))
    pq.write_table(pa.table({"text": [float("nan"), None, float("inf")], "times": times}), served.top / "in.parquet")
    served.run(old, *flags)
    assert "Ran 2 rows" in served.run("new.jsonl", *flags, "--reuse", served.top / old)
    assert [own["output"]["seen"] for own in served.read("new.jsonl")] == ["nan", "None", "inf"]
    assert served.read("new.jsonl")[0]["keep"] == {"times": ["2001-09-09 01:46:40.000000001"]}
