"""What the index holds. Each job has a higher priority than the last, so that its records are claimed first."""

import itertools
import json
import tempfile
from pathlib import Path
from unittest import mock

import msgspec
from msgspec.structs import replace
from pipeline.http.dialects.openai.asked import Asked

from pipeline.core.encoded_values import JSON, MSGPACK, tagged
from pipeline.core.jobs import DatedNotice, Options
from pipeline.core.records import Chunk, DoneOutput, Example, ManyOutput, Report, ToOutput, Worker
from pipeline.core.request_files import FileRun, LineJob, LineResult, StoredFile, new_id
from pipeline.core.states import Code, Delay, Failure
from pipeline.core.traces import JobTrace
from pipeline.http.dialects.openai.batch_lines import _Context
from pipeline.index.sql import task_runner
from pipeline.index.sql.database import Database
from pipeline.jobs.submission import Submission, fingerprint
from pipeline.stage import encoding
from pipeline.stage.worker_files import WorkerFiles
from tests.index.rig import Take, new_job

NOW = 1_700_000_000.0
FAR_OFF = 1e10
"""Files and batches expire by Unix time, which does not stand still."""
LARGE = 17_000
BROKEN = Failure(Code.PREDICTOR_ERROR, "ValueError: no text", "Traceback")


def write_jobs(rig):
    writer = Writer(rig)
    ended_jobs(writer)
    batches(writer)
    open_jobs(writer)
    # As if each writer died just after its commit, and its job were large.
    with (
        mock.patch.object(Database, "rows_a_step", 2),
        mock.patch.multiple(task_runner, catch_up=mock.DEFAULT, finish=mock.DEFAULT),
    ):
        jobs_with_tasks(writer)
    writer.submit("of a team", "t", team=rig.config.teams["search"])
    return writer.ids


class Writer:
    def __init__(self, rig):
        self.rig, self.index, self.ids = rig, rig.index, {}
        self.files = WorkerFiles(rig.index.files)
        self._numbers = itertools.count()

    def submit(self, name, *inputs, **fields):
        values = [value if type(value) is bytes else tagged(JSON, msgspec.json.encode(value)) for value in inputs]
        self.ids[name] = self.rig.submit(*values, **{"priority": len(self.ids)} | fields)
        return self.ids[name]

    def hold(self, stage, most=1):
        self.rig.time += 0.25
        name = f"worker-{next(self._numbers)}"
        worker = Worker(name, stage, 1, "host", "cpu", "ready", functions=("named",), version=f"v1-{stage}")
        self.index.register(worker, b'{"": {}}')
        return worker, self.index.claim(worker, Take(most))

    def run(self, stage, *outputs, chunk=None):
        """A text or a Path is encoded as a worker would. Anything else is an outcome already."""
        worker, batch = self.hold(stage, len(outputs))
        if chunk is not None:
            self.index.emit(worker, batch, [Chunk(0, self.encoded(3, chunk))], Report([None], 0.5))
        outcomes = [self.encoded(stage, own) if isinstance(own, str | dict | Path) else own for own in outputs]
        files, self.files.unassigned = self.files.unassigned, []
        self.index.finish(worker, batch, Report(outcomes, 0.5, files={0: files} if files else {}))
        self.rig.retire(worker)

    def through(self, *outputs, chunk=None):
        for stage in range(3):
            self.run(stage, *["on its way"] * len(outputs))
        self.run(3, *outputs, chunk=chunk)

    def encoded(self, stage, value):
        return (encoding.for_caller if stage == 3 else encoding.for_next_stage)(value, self.files)

    def parts(self, *texts):
        return ManyOutput([self.encoded(0, text) for text in texts])

    def draft(self, name, text):
        with self.files.new_file(name, len(text)) as (_, path):
            path.write_text(text)
        return self.files.unassigned.pop()


def trace(letter):
    return msgspec.msgpack.encode(JobTrace(letter * 16, b"s" * 8, b"p" * 8, "", NOW))


def ended_jobs(w):
    teams = w.rig.config.teams
    w.submit("empty")
    w.submit("succeeded", "a", "b", metadata=b'{"order":7}', options=Options(trace=trace(b"e")))
    w.through({"text": "a", "large": 2**70}, "b" * LARGE)
    digest = fingerprint(Submission([msgspec.Raw(b'"c"')], False, None, None, 0), w.index.files)
    w.submit("keyed", "c", key="order-1", fingerprint=digest, team=teams["search"])
    w.through("C", chunk="chunk")
    w.submit("at its rate", "d", "e", team=teams["slow"])
    w.through("D", "E")
    w.submit("returned a file", "f", options=Options(webhook="http://receiver.invalid/owed"))
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "out.txt")).write_text("F")
        w.through(path)
    [webhook] = w.index.due_webhooks(1)
    w.index.settle_webhook(webhook.id, 0.1, "it answered 503")
    w.index.announce(DatedNotice(NOW, "pipeline", "a stored notice"), "http://receiver.invalid/notice")
    w.index.leave_example(1, Example([w.encoded(0, "example")], code="other"))

    w.submit("failed in a branch", "g")
    w.run(0, "gA")
    w.run(1, "gAB")
    w.run(2, BROKEN)
    w.submit("invalid", "h")
    w.run(0, Failure(Code.INVALID_INPUT, "too short"))
    w.submit("timed out", "i", queue_timeout=60)
    w.rig.time += 60
    w.index.expire()
    w.index.cancel(w.submit("cancelled", "j"))
    w.rig.settle()


def batches(w):
    """One that has ended, and one with a line answered, a line failed, a line on its way and a line not yet fed."""
    lines = [{"custom_id": id, "url": "/v1/embeddings", "body": {"input": f"embed {id}"}} for id in "abcd"]
    text = "".join(json.dumps({"method": "POST"} | line) + "\n" for line in lines)
    team = w.rig.config.teams["search"]
    key = w.draft("requests.jsonl", text).key
    w.index.add_file(file := StoredFile(new_id("file-"), team.number, "in.jsonl", len(text), NOW, FAR_OFF, key))
    w.ids["file"] = file.id

    def begin(name):
        facts = team.number, file.id, key, "/v1/embeddings", {"night": "1"}, FAR_OFF, "validating", {"validating": NOW}
        w.index.add_run(run := FileRun(new_id("batch_"), *facts, FAR_OFF))
        w.ids[name] = run.id
        return w.index.change_run(run.id, lambda run: replace(run, total=4).moved_to("in_progress")).id

    def result(position, body, status=200):
        line = {"custom_id": "abcd"[position], "response": {"status_code": status, "body": body}, "error": None}
        return LineResult(position, status != 200, msgspec.json.encode(line) + b"\n")

    def job(position):
        context = _Context(position + 1, "abcd"[position], Asked("embeddings", "sample", "float", None))
        new = new_job(b'J"embed"', priority=-1000, options=Options(is_of_file=True), team=team)
        return LineJob(position, msgspec.msgpack.encode(context), new)

    w.index.feed(id := begin("ended batch"), [result(position, "stored") for position in range(4)])
    w.index.change_run(id, lambda run: run.moved_to("completed"))
    w.index.feed(begin("open batch"), [result(0, "stored", 400), job(1), job(2)])
    w.through(encoding.for_caller([0.5], w.files))
    w.hold(0)


def open_jobs(w):
    w.submit("half joined", "k", options=Options(trace=trace(b"o"), webhook="http://receiver.invalid/later"))
    w.run(0, "k" * LARGE + "A")
    w.run(1, "kAB")
    w.submit("joined", "l")
    for stage, text in enumerate(["lA", "lAB", "lAC"]):
        w.run(stage, text)
    w.submit("one branch chosen", "m")
    w.run(0, ToOutput(w.encoded(0, "mA"), (2,)))
    w.submit("split", "n")
    w.run(0, ManyOutput([*w.parts("nA", "oA").outputs, DoneOutput(w.encoded(0, "done"))]))
    w.run(1, "nAB")
    w.run(2, "nAC")
    w.run(3, w.encoded(0, "parked"))
    file = w.draft("p.txt", "p")
    w.submit("uploaded", file.as_input(), options=Options(b'J{"mark": "!"}', names=["../p.txt"], files=[file]))
    w.run(0, w.files.lend(file))
    w.submit("streaming", "q")
    w.run(0, "qA")
    worker, batch = w.hold(1)
    w.index.emit(worker, batch, [Chunk(0, w.encoded(3, "void"))], Report([None], 0.5))
    w.submit("claimed", "r", "s")
    w.hold(0, 2)
    w.submit("long delayed", "u")
    w.run(0, Delay(86_400.0, "a day"))
    w.submit("waiting", tagged(MSGPACK, msgspec.msgpack.encode("w")), ["x", "y"], metadata=b'{"order":8}')
    w.submit("named", "z", options=Options(function="named"))


def jobs_with_tasks(w):
    w.submit("parts to add", "a")
    w.run(0, w.parts(*"abcde"))
    w.submit("fork to end", "b")
    w.run(0, "bA")
    w.run(1, DoneOutput(w.encoded(3, "early")))
    w.submit("to reopen", "c")
    w.run(0, BROKEN)
    w.index.retry(w.ids["to reopen"])
    w.submit("delayed", "v")
    w.run(0, Delay(0.5, "a moment"))
    w.submit("inputs to add", *"0123456789")
    w.index.cancel(w.submit("to cancel", "d"))
    w.index.delete(w.submit("to delete", "e"))
