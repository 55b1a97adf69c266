"""Writes the state folder and the PostgreSQL dump beside it: `python -m tests.index.format_1.write`.

Once format 1 is released, this must not be run again: they stand for what users have stored.
"""

from functools import partial
from pathlib import Path

import msgspec

from pipeline.core.encoded_values import JSON, tagged
from pipeline.core.jobs import Options
from pipeline.core.records import Chunk, DoneOutput, ManyOutput, Report
from pipeline.core.states import Code, Failure
from pipeline.index.sqlite.schema import MIGRATIONS
from pipeline.jobs.submission import Submission, fingerprint
from pipeline.stage import encoding
from pipeline.stage.worker_files import WorkerFiles
from tests.index.rig import stages
from tests.index.samples import write_sample

HERE = Path(__file__).parent
STAGES = stages("predictor_1", "predictor_2")


def write(rig):
    ids, worker_files = {}, WorkerFiles(rig.index.files)
    for_caller, for_next_stage = (
        partial(encoding.for_caller, worker_files=worker_files),
        partial(encoding.for_next_stage, worker_files=worker_files),
    )

    def submit(name, *inputs, **fields):
        ids[name] = rig.submit(*[tagged(JSON, msgspec.json.encode(value)) for value in inputs], **fields)

    def between(*texts):
        return [for_next_stage((text, "stored")) for text in texts]

    submit("empty")
    submit("succeeded", "a", "b")
    rig.run(0, *between("a", "b"))
    rig.run(1, for_caller({"text": "a"}), for_caller("b" * 17_000))
    digest = fingerprint(Submission([msgspec.Raw(b'"c"')], False, None, None, 0), rig.index.files)
    submit("keyed", "c", key="order-1", fingerprint=digest)
    rig.run(0, *between("c"))
    rig.run(1, for_caller("C"))
    submit("failed", "d", "e")
    rig.run(0, *between("d", "e"))
    rig.run(1, for_caller("D"), Failure(Code.PREDICTOR_ERROR, "ValueError: no text", "Traceback"))
    submit("timed_out", "f", queue_timeout=600)
    rig.time += 600
    rig.index.expire()
    submit("cancelled", "g")
    rig.index.cancel(ids["cancelled"])
    with worker_files.new_file("n.txt", 1) as (file, path):
        path.write_text("n")
    options = Options(b'J{"end": "!"}', names=["../n.txt"], files=[file], webhook="http://receiver.invalid/owed")
    ids["uploaded"] = rig.submit(file.as_input(), options=options)
    rig.run(0, file.as_input())
    worker, batch = rig.hold(1)
    rig.index.emit(worker, batch, [Chunk(0, for_caller("chunk"))], Report([None], 0.5))
    rig.retire(worker)
    rig.index.cancel(ids["uploaded"])
    submit("split", "o")
    rig.run(0, ManyOutput([*between("p", "q"), DoneOutput(for_next_stage("r"))]))
    rig.run(1, for_next_stage("P"), most=1)
    submit("later", "h", "i")
    rig.run(0, *between("h", "i" * 17_000))
    submit("held", "j", "k")
    rig.hold(0)
    submit("queued", "l", "m")
    return ids


def main():
    assert len(MIGRATIONS) == 1, "this code no longer writes format 1"
    write_sample(HERE, write, stages=STAGES)


if __name__ == "__main__":
    main()
