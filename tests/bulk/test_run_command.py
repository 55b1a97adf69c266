"""`pipeline run`, from its flags to its output."""

import json
import os
import pty
import random
import re
import signal
import subprocess
import sys
import termios
import time

import pytest
from click.testing import CliRunner

from tests.command import main
from tests.served import COMMAND, PATIENCE, Running, is_gone, until, write_folder

MODEL = """
import probe
from pathlib import Path

def predictor(inputs, params):
    probe.note("seen", [str(value) for value in inputs])
    return [one(value, options) for value, options in zip(inputs, params)]

def one(value, options):
    if isinstance(value, Path):
        value.write_bytes(value.read_bytes().upper())
        return [value, value]
    if not isinstance(value, str):
        return [value, options]
    if value.startswith("hold"):
        probe.hold(value)
    if value.startswith("bad") and not (probe.HERE / f"{value}.open").exists():
        return ValueError(f"no {value}")
    return value.upper() * options.get("times", 1)
"""
CONFIG = {"stages": {"default": {"batch_size": 64}}}


@pytest.fixture(scope="module")
def server(serve_for_module):
    return serve_for_module(MODEL, config=CONFIG)


class Place:
    def __init__(self, folder, server):
        self.folder, self.server = folder, server
        self.input, self.output = folder / "rows.txt", folder / "out.jsonl"

    def write(self, rows):
        self.input.write_text("".join(f"{row}\n" for row in rows))

    def words(self, *flags):
        return ["run", "--url", self.server.url, "--input", str(self.input), "--output", str(self.output), *flags]

    def run(self, *flags, status=0):
        """In this process. Returns what it printed."""
        (self.server.folder / "seen.notes").unlink(missing_ok=True)
        result = CliRunner().invoke(main, self.words(*flags), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    def start(self, *flags):
        return Running(self.server.folder, self.folder / "log", [*COMMAND, *self.words(*flags)])

    def refuses(self, message, *flags):
        before = self.output.read_bytes()
        assert message in self.run(*flags, status=2)
        assert self.output.read_bytes() == before

    @property
    def lines(self):
        """Without their versions, which test_nightly_runs.py looks at."""
        lines = map(json.loads, self.output.read_bytes().splitlines())
        return [{name: value for name, value in line.items() if name != "version"} for line in lines]

    @property
    def seen(self):
        return sorted(value for batch in self.server.notes("seen") for value in batch)


@pytest.fixture
def place(tmp_path, server):
    return Place(tmp_path, server)


def size_of(path):
    return path.stat().st_size if path.exists() else 0


def test_a_table_becomes_one_line_for_each_row(place):
    place.input = place.folder / "rows.csv"
    place.input.write_bytes("Reviews\r\n\r\nID;Text \r\n007;café\r\n;\r\n8;bad\r\n9;a;b\r\n10;\r\n".encode("cp1252"))

    said = place.run("--column", "text", "--keep", "id", "--params", '{"times": 2}', status=5)

    lines = place.lines
    errors = [line.pop("error") for line in lines if "error" in line]
    assert lines == [
        {"row": 1, "input": "café", "keep": {"id": "007"}, "output": "CAFÉCAFÉ"},
        {"row": 2, "input": "bad", "keep": {"id": "8"}},
        {"row": 3, "input": "9;a;b"},
        {"row": 4, "input": "", "keep": {"id": "10"}, "output": ""},
    ]
    assert errors[0] == {"stage": "predictor_1", "code": "predictor_error", "message": "ValueError: no bad"}
    assert "Windows-1252 with semicolons and its header on line 3; each input is the cell in column 'Text'" in said
    assert "2 succeeded, 2 failed" in said
    assert "1 bad_row, first at row 3: line 7 has 3 cells" in said


@pytest.mark.parametrize("has_server", [True, False])
def test_numbers_of_any_size_stay_numbers_also_after_a_stop(place, has_server):
    huge = 12345678901234567890123
    rows, params = [[huge], {"id": [-huge, str(huge)]}, 2**64, 1e22, 0.1, 1.0], {"seed": huge}
    place.input = place.folder / "rows.jsonl"
    place.write(map(json.dumps, rows))
    words = place.words("--params", json.dumps(params))
    words[1:3] = words[1:3] if has_server else [str(place.server.folder)]
    expected = [{"row": at, "input": row, "output": [row, params]} for at, row in enumerate(rows, 1)]

    for _ in range(2):
        assert CliRunner().invoke(main, words, catch_exceptions=False).exit_code == 0
        assert json.dumps(place.lines) == json.dumps(expected)
        os.truncate(place.output, size_of(place.output) // 2)


def test_a_long_line_fails_alone_and_a_long_output_is_read_back(place):
    place.write(["a" * 700_000, "é" * 600_000, "c"])
    place.run("--max-row", "1MB", "--params", '{"times": 3}', status=5)
    whole = place.output.read_bytes()

    assert [len(line.get("output", "")) for line in place.lines] == [2_100_000, 0, 3]
    assert place.lines[1]["error"]["message"].startswith("line 2 is longer than 1,000,000 bytes; raise --max-row")
    for cut, seen in [(2_000_000, 2), (len(whole) - 5, 1)]:
        place.output.write_bytes(whole[:cut] + bytes(3_000_000))
        place.run("--max-row", "1MB", "--params", '{"times": 3}', status=5)
        assert (place.output.read_bytes() == whole, len(place.seen)) == (True, seen)


def test_two_outputs_do_not_share_a_folder_of_files(place):
    (place.folder / "in").mkdir()
    place.input = place.folder / "in"
    (place.input / "a.txt").write_text("first")
    place.run()
    (place.input / "a.txt").write_text("second")
    place.output = place.folder / "out.json"

    assert "out.files, which is in use" in place.run(status=2)
    assert (place.folder / "out.files" / "1" / "a.txt").read_text() == "FIRST"
    (place.folder / "out.jsonl").unlink()
    place.run()


def test_it_goes_on_from_a_cut_at_any_byte(place):
    place.write(["é", "bad", "c"])
    place.run(status=5)
    whole = place.output.read_bytes()
    ends = [at for at, byte in enumerate(whole, 1) if byte == 10]

    for cut in sorted({1, 7, 8, 19, *ends, *(end + step for end in ends for step in (-2, -1, 1, 9))}):
        place.output.write_bytes(whole[:cut] + bytes(cut % 3 * 20 * (cut < len(whole))))
        place.run(status=5)

        assert place.output.read_bytes() == whole
        assert place.seen == sorted(["é", "bad", "c"][whole[:cut].count(b"\n") :])


@pytest.mark.parametrize("retrying", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_killed_again_and_again_it_misses_and_doubles_no_row(place, retrying):
    chance, flags = random.Random(0), ["--params", '{"times": 300}', *["--retry-failed"] * retrying]
    rows = [f"bad-{retrying}" if retrying and number % 2 else f"row {number}" for number in range(1500)]
    place.write(rows)
    written = place.folder / ".out.jsonl.run" / "retry.jsonl" if retrying else place.output
    if retrying:
        place.run(*flags, status=5)
        place.server.release(rows[1])
    cuts = []

    for growth in [0, 1, *(chance.randrange(200_000) for _ in range(3))]:
        goal, running = size_of(written) + growth, place.start(*flags)
        while running.process.poll() is None and not (written.exists() and size_of(written) >= goal):
            time.sleep(0.001)
        running.process.kill()
        if running.process.wait() < 0:
            cuts.append(size_of(written))
    place.run(*flags)

    assert place.lines == [{"row": at, "input": row, "output": row.upper() * 300} for at, row in enumerate(rows, 1)]
    assert any(0 < cut < size_of(place.output) for cut in cuts)


def test_failed_rows_run_again_only_when_asked_and_may_be_mended_first(place):
    place.write(["a", "bad-1", "c", "bad-2", "bad-3"])
    place.run(status=5)
    place.output.chmod(0o640)

    assert "nothing left to run" in place.run(status=5)
    assert place.seen == []
    place.server.release("bad-1")
    place.write(["a", "bad-1", "c", "mended", "bad-3", "added"])
    place.refuses("give --retry-failed")
    assert "Ran 4 rows" in place.run("--retry-failed", status=5)

    assert place.seen == ["added", "bad-1", "bad-3", "mended"]
    assert [line.get("output") for line in place.lines] == ["A", "BAD-1", "C", "MENDED", None, "ADDED"]
    assert place.output.stat().st_mode & 0o777 == 0o640
    assert "nothing left to run" in place.run(status=5)


def test_a_changed_input_or_other_options_are_noticed(place):
    place.write("abc")
    place.run()
    place.output.write_bytes(place.output.read_bytes().partition(b"\n")[0] + b"\n")

    place.refuses("other --params", "--params", '{"times": 2}')
    place.write("abx")
    place.refuses("rows.txt has changed")
    place.write("xbc")
    place.refuses("Row 1 is not the one", "--retry-failed")
    place.write("")
    place.refuses("only 0 rows now", "--retry-failed")
    place.input.write_bytes("a\r\n\r\nb\r\nc".encode("utf-16"))
    place.run()
    assert place.seen == ["b", "c"]
    place.output.unlink()
    place.write("x")
    place.run("--params", '{"times": 2}')
    assert place.lines == [{"row": 1, "input": "x", "output": "XX"}]


def test_a_file_that_is_not_its_own_is_left_alone(place):
    place.write("ab")
    place.output.write_text("my notes")
    place.refuses("was not written by `pipeline run`")
    assert sorted(os.listdir(place.folder)) == ["out.jsonl", "rows.txt"]

    place.output.write_text("")
    place.run()
    first, second = place.output.read_text().splitlines(keepends=True)
    for foreign in ["my notes", second, first + "my notes", first + second + second]:
        place.output.write_text(foreign)
        place.refuses("is not what `pipeline run` wrote")
    place.output = place.input
    place.refuses("--output is the input")
    place.output = place.folder
    assert "--output must be a file" in place.run(status=2)


def test_a_run_keeps_out_a_second_and_notices_a_change_under_it(place):
    place.write(["hold-1", "b"])
    running = place.start()
    try:
        place.server.wait_until_held("hold-1")
        assert "another `pipeline run` is writing" in place.run(status=1)
        place.write(["hold-1", "another"])
        place.server.release("hold-1")

        assert running.process.wait(PATIENCE) == 2
    finally:
        running.kill()
    assert "was changed during the run" in running.log


def test_a_column_of_paths_sends_the_files(place):
    (clips := place.folder / "clips").mkdir()
    (clips / "sub").mkdir()
    (clips / "sub" / "a.txt").write_text("first")
    names = ["sub/a.txt", " sub\\a.txt ", clips / "sub" / "a.txt", "late.txt", "", "sub", "x" * 5000]
    place.input = place.folder / "clips.csv"
    place.write(["id,path", *(f"{number},{name}" for number, name in enumerate(names))])
    flags = ["--files-in", str(clips), "--column", "path", "--keep", "id"]

    def results():
        return [
            line["error"]["message"] if "error" in line else (place.folder / line["output"][0]["path"]).read_text()
            for line in place.lines
        ]

    assert "give --column" in place.run(*flags[:2], status=2)
    assert "is no folder" in place.run("--files-in", str(place.input), status=2)
    place.run(*flags, status=5)
    assert results()[:5] == ["FIRST"] * 3 + [f"there is no file {clips / 'late.txt'}", "it names no file"]
    assert [line["keep"]["id"] for line in place.lines] == list("0123456")

    (clips / "late.txt").write_text("late")
    place.run(*flags, "--retry-failed", status=5)
    assert (results()[3], len(place.server.notes("seen"))) == ("LATE", 1)
    (clips / "late.txt").write_text("other")
    place.refuses("Row 4 is not the one", *flags)


@pytest.mark.parametrize("name", ["out.csv", "out.XLSX", "out.gz"])
def test_an_output_is_not_written_under_another_formats_name(place, name):
    place.write(["a"])
    place.output = place.folder / name

    assert f"name it {place.folder / 'out.jsonl'}." in place.run(status=2)
    assert os.listdir(place.folder) == ["rows.txt"]


def test_a_folder_of_files_with_files_for_outputs(place):
    place.input, place.output = place.folder, place.folder / "out.jsonl"
    (place.folder / "sub").mkdir()
    for name in ["b.txt", "sub/a.txt"]:
        (place.folder / name).write_text(name)

    place.run()

    assert [line["input"] for line in place.lines] == ["b.txt", "sub/a.txt"]
    paths = [file["path"] for file in place.lines[1]["output"]]
    assert paths == ["out.files/2/a.txt", "out.files/2/2-a.txt"]
    assert [(place.folder / path).read_text() for path in paths] == ["SUB/A.TXT"] * 2
    assert "nothing left to run" in place.run()
    (place.folder / "b.txt").write_text("B.TXT")
    place.refuses("Row 1 is not the one")
    place.output = place.folder / "other.jsonl"
    (place.folder / "other.files" / "1").mkdir(parents=True)
    assert "other.files, which is in use" in place.run(status=2)


def test_a_full_disk_is_named_and_loses_nothing(place):
    place.write(range(50))
    script = "from resource import *; import runpy; setrlimit(RLIMIT_FSIZE, (500, 500))\n"
    script += "runpy.run_module('pipeline', run_name='__main__')"

    done = subprocess.run(
        [sys.executable, "-Bc", script, *place.words()], capture_output=True, text=True, timeout=PATIENCE
    )

    assert (done.returncode, size_of(place.output)) == (1, 500)
    assert re.search(r"cannot write .*out.jsonl: File too large. The same command goes on", done.stderr)
    place.run()
    assert [line["output"] for line in place.lines] == list(map(str, range(50)))


def test_slips_in_the_flags_leave_nothing_behind(place):
    place.write("a")

    assert "no stage defines" in place.run("--function", "nope", status=1)
    assert "expected a JSON object" in place.run("--params", "{top: 3}", status=2)
    assert "takes no jobs; check --url" in place.run("--url", f"{place.server.url}/wrong", status=1)
    assert "cannot read" in place.run("--input", str(place.folder / "gone.csv"), status=2)
    assert "Give FOLDER or --url" in place.run(".", status=2)
    assert os.listdir(place.folder) == ["rows.txt"]


@pytest.mark.slow
def test_without_a_server_it_survives_an_interrupt_and_shows_progress(tmp_path):
    folder = write_folder(tmp_path / "model", MODEL, config=CONFIG)
    rows = [*map(str, range(200)), "hold", "z"]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    output = tmp_path / "new" / "out.jsonl"
    words = ["run", folder, "-i", tmp_path / "rows.json", "-o", output]
    running = Running(folder, tmp_path / "log", [*COMMAND, *words])
    try:
        running.wait_until_held("hold")
        processes = running.tree()
        running.process.send_signal(signal.SIGINT)
        running.release("hold")
        assert running.process.wait(PATIENCE) == 130
        until(lambda: all(map(is_gone, processes)), "the stages to end")
    finally:
        running.kill()
    assert "The same command goes on" in running.log
    output.write_bytes(b"".join(output.read_bytes().splitlines(keepends=True)[:1]))

    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 100))
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        done = subprocess.run([*COMMAND, *words], stdout=subprocess.PIPE, stderr=stderr, timeout=PATIENCE, text=True)
        drawn = b""
        while not re.search(rb"100%.* 202/202 \[[\d:]+<00:00", drawn):
            drawn += shown.read(65536)

    assert (done.returncode, "202 succeeded, 0 failed" in done.stdout) == (0, True)
    assert [json.loads(line)["output"] for line in output.read_text().splitlines()] == [row.upper() for row in rows]
