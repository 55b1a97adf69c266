"""What an index does, cut by who needs it. `tests/index/contract/` holds the rules as tests.

A handle belongs to one thread at a time. Each operation is atomic, but leaves to `advance` what would make it long.
The index owns the clock, which stands still while no server runs.
"""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from pipeline.core.backlog import Chooser
from pipeline.core.counters import JobTimes, Snapshot
from pipeline.core.errors import PipelineError
from pipeline.core.file_references import File
from pipeline.core.job_records import JobDetails, LoggedJobs
from pipeline.core.jobs import Admission, DatedNotice, Events, Job, NewJob, Page, QueueFull, ResultRange, Sample, Status
from pipeline.core.records import Batch, Chunk, Example, Idle, Report, Worker
from pipeline.core.schemas import StageSchemas
from pipeline.core.states import Loss
from pipeline.core.teams import Team
from pipeline.core.traces import Traced
from pipeline.core.webhooks import Webhook
from pipeline.index.file_runs import FileRuns


class Busy(PipelineError):
    """A handle that was told not to wait would have had to. Nothing was changed."""


class DiskFull(PipelineError):
    """There is too little space for the write. Nothing was changed."""


class Unwritable(DiskFull):
    """One of our own files cannot be used, though there is space. Those who wait for space wait for this too."""


class TooLarge(PipelineError):
    """One value is larger than a file may be, so trying again cannot help. Nothing was changed."""

    size = 0
    """The value's, if that is known."""


class QueueLimit(PipelineError):
    """A retry would take the queue past `limits.queued`, or its team past a quota. No job was changed."""

    def __init__(self, limit: int, refusal: QueueFull) -> None:
        cause = refusal.quota or f"The queue is full: limits.queued allows {limit} unfinished inputs"
        super().__init__(f"{cause}. Try again later.")
        self.retry_after = refusal.retry_after


class Unavailable(PipelineError):
    """The index cannot be reached just now. A write may or may not have been made. The handle recovers by itself."""


class Damaged(PipelineError):
    """The stored state cannot be read."""


class LeaseLost(PipelineError):
    """The worker was retired, and what it held belongs to others."""


class Conflict(PipelineError):
    """The job's state does not allow the operation."""


class Files(Protocol):
    """Jobs' files. Each is written as a draft, and becomes its job's in the commit that names it."""

    def create(self, key: str | None = None) -> tuple[str, Path]:
        """A key, and the empty draft to fill. A remote worker has chosen its own, since its values hold them."""

    def require_room(self, size: int, *, for_new_job: bool) -> None:
        """Raises DiskFull."""

    def path(self, key: str) -> Path:
        """Of a job's file, or of this process's draft. It must not be changed.

        It may have to be fetched first, so open it at once, and never ask on an event loop. Any thread may ask.
        """

    def discard(self, keys: Iterable[str]) -> None:
        """Removes those that are still drafts."""

    def scratch(self) -> Path:
        """A folder for this process to make and use, which is removed some time after its end."""


class Queue(Protocol):
    """A worker's side."""

    @property
    def files(self) -> Files: ...

    def register(self, worker: Worker, schemas: bytes | None = None) -> None:
        """Gives the worker a fresh lease. What an earlier one of its name held goes back, at no cost to any input.

        `schemas`, a `StageSchemas` in JSON, replaces its stage's. Raises SetupError if the index serves other stages.
        """

    def heartbeat(self, worker: Worker) -> bool:
        """Renews the worker's account of itself and adds to its up time. Raises LeaseLost.

        Returns whether the operator has dismissed it.
        """

    def claim(self, worker: Worker, chooser: Chooser) -> Batch | Idle:
        """Takes waiting records of the worker's stage. An overdue record never comes.

        A suspect comes alone, and while it is first in line, a chooser that `is_busy` gets nothing.
        Teams that have records waiting get them taken in proportion to their shares, and priority counts within a team.
        A batch agrees on its function and on the stage's `batch_by`. Chunks that its records sent before are voided.
        Nothing is claimed while a reader of the stage has too much waiting. Raises LeaseLost.

        A claim counts as one call against the stage's `rate_limit`, so with one, that call must start at once.
        """

    def finish(self, worker: Worker, batch: Batch, report: Report, then: Chooser | None = None) -> Batch | Idle:
        """Commits the outcome of each record that the claim still holds, and with `then` claims again.

        An output that is too large to store fails its input, and one whose files have vanished runs again.
        Raises LeaseLost, or DiskFull or Unavailable, after which the same call can be made again. A batch that was
        claimed by a call that raised goes back at the worker's next claim through this handle.
        """

    def emit(self, worker: Worker, batch: Batch, chunks: Sequence[Chunk], report: Report) -> Collection[int]:
        """Commits chunks, and then the outcomes that are not None, while the batch runs on. Fenced like `finish`.

        Returns the ids of the records that the claim still holds, and of those whose outcomes it has just kept.
        """

    def reserve_call(self, worker: Worker, inputs: int, longest_wait: float | None = None) -> float | None:
        """Counts any other call against the stage's `rate_limit`, and returns the seconds until it may start.

        It counts nothing, and returns None, if that would be more than `longest_wait`.
        """

    def wait(self, worker: Worker, seconds: float) -> Batch | None:
        """Returns when there may be something to claim, or after `seconds`.

        It may bring a batch that was claimed for the worker, within the offer of the chooser that last found nothing.
        """

    def example(self, stage: int) -> Example | None:
        """The example as the stage before stored it, or None while an earlier stage that is loading has left none."""

    def leave_example(self, stage: int, example: Example, files: Sequence[File] = ()) -> None:
        """Stores the example for `stage`, unless it has one from the same code."""


class PipelinedQueue(Queue, Protocol):
    """That of a worker for which another process commits and claims. Several threads may use it at once.

    From a `claim` until a `pause`, or a `finish` that claims nothing, it is supplied with a batch for each free call.
    """

    @property
    def is_up(self) -> bool:
        """Whether that process has started."""

    @property
    def is_stalled(self) -> bool:
        """Whether that process has for a while owed an answer, as it does while the index cannot be written."""

    def hand_in(self, batch: Batch, report: Report, *, confirms: bool = False) -> Collection[int]:
        """As `finish`, but it leaves the next batch to `wait`. Only if it `confirms` does it say what was committed."""

    def defer(self, batch: Batch, chunk: Chunk) -> None:
        """Sends it with the batch's next `emit`, or in a few milliseconds. An `emit` must precede the batch's end."""

    def admit(self, batch: Batch, places: int) -> list[Batch]:
        """What has been claimed to join that batch's call, which wants to hold `places` inputs. 0 ends that."""

    def pause(self) -> None:
        """Gives back the batches that it has not delivered. It returns when all that was sent is committed."""


class DirectQueue(Queue, Protocol):
    """That of a process which has the index itself, and so can work on others' behalf."""

    def exchange(
        self, worker: Worker, finished: Sequence[tuple[Batch, Report]], then: Chooser | None, most: int
    ) -> list[Batch | Idle]:
        """`finish` for any number of batches, and with `then` up to `most` claims, in one transaction.

        The list is never empty. An Idle can only come last, and without one there may be more to claim at once.
        """

    def wakeup(self, stage: int) -> int:
        """A descriptor that is readable when `wait` would return at once."""

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None:
        """As in `Registry`."""

    def wake(self) -> None:
        """As in `Registry`."""

    def close(self) -> None: ...


class Jobs(FileRuns, Protocol):
    """The callers' side. An id that names no job gives None, False or no entry."""

    @property
    def files(self) -> Files: ...

    def submit(self, jobs: Sequence[NewJob]) -> list[Admission]:
        """Commits the jobs together. One that is refused costs the others nothing. Raises DiskFull or TooLarge."""

    def check_storage(self) -> None:
        """Raises DiskFull, with the cause, unless there is space for a job and our own files can be written."""

    def read(self, ids: Collection[str], most: int = sys.maxsize) -> list[Job]:
        """A job of more than `most` inputs comes without its results. It takes two round trips at most."""

    def read_ended(self, ids: Collection[str], most: int) -> dict[str, Job | None]:
        """As `read`, in one round trip. An open job has no entry, and one that is gone has None."""

    def results(self, id: str, start: int, most: int) -> ResultRange | None:
        """The cost does not depend on the size of the job."""

    def details(self, id: str, most_failed: int) -> JobDetails | None: ...

    def has_work_from_before(self, time: float) -> bool:
        """Whether a job that was accepted by that Unix time is open, or owes a webhook that has not been tried."""

    def ended(self, ids: Collection[str]) -> list[str]:
        """Those of the ids whose jobs have ended or are gone."""

    def of_team(self, ids: Collection[str], team: int) -> list[str]:
        """Those of the ids whose jobs that team has submitted."""

    def events(self, id: str, after: int) -> Events | None:
        """The next few of a job's events."""

    def file(self, id: str, key: str) -> File | None: ...

    def due_webhooks(self, most: int) -> list[Webhook]:
        """Up to `most` for each receiver. A job is kept for as long as its webhook is owed."""

    def lease_webhook(self, webhook: Webhook, seconds: float, *, renews: bool = False) -> bool:
        """Keeps this try from being due to any other server for that long. False if another has it, or has made it."""

    def settle_webhook(self, id: str, again_in: float | None, failure: str | None = None) -> None:
        """Counts a try, and with no `again_in` forgets the webhook. Its job keeps how that went."""

    def page(self, status: Status | None, start: int | None, limit: int, team: int | None = None) -> Page:
        """Newest first. The pages together hold every job that was accepted before the first was read."""

    def cancel(self, id: str) -> bool:
        """Ends the open records. A job that has ended stays as it is.

        As with `retry` and `delete`, the call decides the matter for good, and `advance` finishes it for a large job.
        """

    def retry(self, id: str, teams: Collection[Team] = ()) -> bool:
        """Reopens what did not succeed. Raises Conflict for an open job, or one that went through other stages.

        Its inputs need room as a new job's do, also in its team's quotas, so it raises QueueLimit and DiskFull too.
        """

    def delete(self, id: str) -> bool: ...

    def keep(self, ids: Collection[str]) -> None:
        """Makes brief jobs ordinary ones, because their callers will poll after all."""

    def take_reports(self, most: int) -> list[Traced | LoggedJobs]:
        """Removes the oldest of what traced jobs have done, and of the job log. No two servers get the same."""

    def updates_descriptor(self) -> int:
        """A descriptor that is readable when `updated_jobs` has something.

        Ask again every second, and watch it anew: it may have become another pipe's. Only the first call may wait,
        and one thread may use these two methods while another uses the rest.
        """

    def updated_jobs(self) -> list[str]:
        """Ids of jobs that may have ended, or have new events, since the last call. Some can be missing."""

    def snapshot(self) -> Snapshot: ...

    def job_times(self, earlier: JobTimes | None, most: int) -> JobTimes:
        """Samples about `most` jobs at most. A first reading has no sample."""

    def workers(self) -> list[Worker]: ...

    def dismiss(self, name: str) -> bool:
        """Tells a worker, at its next heartbeat, to finish its batch and go."""

    def notices(self) -> list[DatedNotice]:
        """The last notices, newest first."""

    def sample(self) -> Sample:
        """Empty until the first stage has loaded."""

    def schemas(self) -> dict[int, StageSchemas]:
        """By the position of the stage, those of the worker that last became ready."""

    def close(self) -> None: ...


class Registry(Protocol):
    """Where any supervisor reports: the index itself, or the server that it has connected to."""

    def attend(self) -> None:
        """Renews the leases of its workers, and retires those of supervisors that were silent for LEASE_SECONDS.

        Call it every second. Raises SetupError if the index now serves other stages.
        """

    def leave(self) -> None:
        """Retires this supervisor and its workers."""

    def retire(self, name: str, stage: int, loss: Loss, *, replaced: bool) -> None:
        """Ends a worker's lease, and settles what it held by `states.after_loss`.

        A gateway's name stands for all its workers, whose names are that, a dot, and their own.
        """

    def announce(self, notice: DatedNotice, url: str | None) -> None:
        """Keeps a notice, and with `url` owes a webhook of it."""

    def wake(self) -> None:
        """Wakes the workers of every stage."""


class Maintenance(Registry, Protocol):
    """The side of a supervisor that has the index itself."""

    def start(self, supervisor: str = "", *, cancel_unfinished: bool = False) -> int:
        """Takes over from the last supervisor of that name, and frees what its workers held.

        If no other is running, it frees what any worker held, and the clock goes on from where it stopped.
        Returns the number of unfinished inputs. Raises SetupError if they were accepted for other stages.
        """

    def hold_inputs(self) -> int:
        """Lets no worker claim at the first stage, until `release_inputs` or this supervisor's end.

        Returns how many records are still on their way through the stages.
        """

    def release_inputs(self, changed: Mapping[str, tuple[str, str]]) -> list[str]:
        """`changed` has stages' old and new versions. The old, and any other that a worker has, may not claim.

        Returns the stages that have such workers. A start with no other supervisor running lifts every bar.
        """

    def allow_versions(self, versions: Mapping[str, str]) -> None: ...

    def advance(self) -> bool:
        """Does a step of the work that large jobs have left: adding, stopping, reopening or deleting many records.

        Returns whether more may be left.
        """

    def expire(self) -> bool:
        """Times out some overdue records, and ends some delays that are over. Returns whether more may be left."""

    def sweep(self) -> bool:
        """Forgets some jobs that have been kept long enough, with their files. Returns whether more may be left."""

    def check_storage(self) -> None:
        """As in `Jobs`."""

    def snapshot(self) -> Snapshot: ...

    def wakeup(self, stage: int) -> int:
        """As in `DirectQueue`. Reading it may take a wake-up from a worker, which then finds its work late."""

    def close(self) -> None: ...

    def repair(self, *, is_server: bool) -> list[str]:
        """Makes again what has been removed from the state folder, and returns what to tell the operator.

        Call it twice a second, and after `leave`. Raises SetupError if this supervisor cannot go on.
        """

    def tidy(self) -> None:
        """Does the index's own clean-up, so that no caller or worker pays for it. Call it a few times a second."""
