"""Works through a pipeline's batches: checks each file, feeds its lines in as room allows, and collects their results.

It keeps nothing that matters in memory, so any server on the index can go on from where another stopped.
"""

import asyncio
import time

from msgspec.structs import replace

from pipeline.core.errors import PipelineError
from pipeline.core.request_files import BadLine, FileRun, LineResult, RunStatus
from pipeline.http.dialects.openai import batch_file, batch_lines
from pipeline.http.dialects.openai.batch_lines import LineReader
from pipeline.http.dialects.openai.models import name_of_model
from pipeline.http.service import Service
from pipeline.jobs.refusals import Problem

_LINES_IN_FLIGHT = 2048
_RUNS_AT_ONCE = 4
"""For each team. Its other batches wait their turn, so that many of them take no more memory than a few."""
_AT_ONCE = 128
_FEW_RESULTS = 4
"""Jobs of up to so many inputs are read with their results, many at a time. The others are read one by one."""
_PIECE_BYTES = 1_000_000
_QUICKEST, _SLOWEST = 0.02, 0.25
_LOOK_EVERY = 2.0
_SWEEP_EVERY = 60.0
_LOST = BadLine("file_lost", "The file was removed from the server's state folder; upload it again.")


class BatchRunner:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._readers: dict[str, LineReader] = {}
        self._failing: set[str] = set()
        self._sweep_at = 0.0

    async def run(self) -> None:
        service, pause, was_failing = self._service, _QUICKEST, False
        service.start(self._look_now_and_then())
        while await service.has_file_runs.wait():
            service.has_file_runs.clear()
            try:
                while runs := await self._current_runs():
                    has_advanced = any([await self._advance_alone(run) for run in runs])
                    pause = _QUICKEST if has_advanced else min(2 * pause, _SLOWEST)
                    await asyncio.sleep(0 if has_advanced else pause)
                was_failing = False
            except (PipelineError, Problem):
                pass  # The supervisor reports an index that cannot be used, and the next look tries again.
            except Exception as error:
                if not was_failing:
                    service.link.report_failure("the work on a batch", error)
                was_failing = True

    async def _look_now_and_then(self) -> None:
        """For what another server has begun, and for what has expired."""
        try:
            while True:
                self._service.has_file_runs.set()
                await self._service.pause(_LOOK_EVERY)
        finally:
            self._close_readers(set())

    async def _current_runs(self) -> list[FileRun]:
        service, runs, counts = self._service, [], dict[int, int]()
        if time.monotonic() > self._sweep_at or service.has_expired_files:
            service.has_expired_files = await service.large_writes.do(lambda jobs: jobs.sweep_files())
            self._sweep_at = time.monotonic() + _SWEEP_EVERY
            if service.has_expired_files:
                service.has_file_runs.set()
        for run in [] if service.is_draining else await service.slow_reads.do(lambda jobs: jobs.open_runs()):
            counts[run.team] = counts.get(run.team, 0) + 1
            if counts[run.team] <= _RUNS_AT_ONCE or run.status != "in_progress" or _ending_of(run):
                runs.append(run)
        self._close_readers({run.id for run in runs})
        return runs

    def _close_readers(self, kept: set[str]) -> None:
        for id in self._readers.keys() - kept:
            self._readers.pop(id).close()

    async def _advance_alone(self, run: FileRun) -> bool:
        """A fault in one holds up no other."""
        try:
            return await self._advance(run)
        except (PipelineError, Problem):
            raise
        except Exception as error:
            if run.id not in self._failing:
                self._failing.add(run.id)
                self._service.link.report_failure(f"the work on {run.id}", error)
            return False

    async def _advance(self, run: FileRun) -> bool:
        """Returns whether there may be more to do at once."""
        service, before, ending = self._service, run, _ending_of(run)
        if not run.total:
            await self._check(run)
            return True
        if ending:
            for line in await service.slow_reads.do(lambda jobs: jobs.open_lines(run.id, _AT_ONCE, only_ended=False)):
                await service.writes.do(lambda jobs: jobs.cancel(line.job))  # noqa: B023
        if run.fed < run.total and (ending or run.fed - sum(run.counts) <= _LINES_IN_FLIGHT - _AT_ONCE):
            run = await self._feed(run, ending)
        has_fed, run = run.fed > before.fed, await self._collect(run, ending)
        if sum(run.counts) == run.total:
            await service.writes.do(lambda jobs: jobs.change_run(run.id, _ended))
            service.has_expired_files = True  # Its file may have been waiting for that.
        return has_fed or sum(run.counts) - sum(before.counts) >= _AT_ONCE or sum(run.counts) == run.total

    async def _check(self, run: FileRun) -> None:
        service = self._service
        try:
            path = await asyncio.to_thread(service.files.path, run.key)
            total, bad = await asyncio.to_thread(batch_file.check, path, run.endpoint)
        except FileNotFoundError:
            total, bad = 0, [_LOST]

        def checked(run: FileRun) -> FileRun:
            if bad:
                return replace(run, bad_lines=tuple(bad)).moved_to("failed")
            return replace(run, total=total).moved_to("in_progress" if run.status == "validating" else run.status)

        await service.writes.do(lambda jobs: jobs.change_run(run.id, checked))

    async def _feed(self, run: FileRun, ending: RunStatus | None) -> FileRun:
        service = self._service
        if run.id not in self._readers:
            self._readers[run.id] = LineReader(service, await name_of_model(service))
        try:
            lines = await asyncio.to_thread(self._readers[run.id].next_lines, run, ending)
        except BaseException as error:
            self._readers.pop(run.id).close()
            if not isinstance(error, FileNotFoundError):
                raise
            return await service.writes.do(lambda jobs: jobs.change_run(run.id, _without_file))
        return await service.large_writes.do(lambda jobs: jobs.feed(run.id, lines))

    async def _collect(self, run: FileRun, ending: RunStatus | None) -> FileRun:
        service, results, size = self._service, list[LineResult](), 0
        lines = await service.slow_reads.do(lambda jobs: jobs.open_lines(run.id, _AT_ONCE, only_ended=True))
        ended = await service.slow_reads.do(lambda jobs: jobs.read_ended([line.job for line in lines], _FEW_RESULTS))
        for count, line in enumerate((line for line in lines if line.job in ended), 1):
            results.append(await batch_lines.result_of(service, line, ended[line.job], ending))
            if (size := size + len(results[-1].content)) > _PIECE_BYTES:
                break
            if count % 16 == 0:
                await asyncio.sleep(0)
        return await service.large_writes.do(lambda jobs: jobs.settle_lines(run.id, results)) if results else run


def _ending_of(run: FileRun) -> RunStatus | None:
    return "cancelled" if run.status == "cancelling" else "expired" if time.time() > run.expires_at else None


def _ended(run: FileRun) -> FileRun:
    return run.moved_to("failed" if run.bad_lines else _ending_of(run) or "completed")


def _without_file(run: FileRun) -> FileRun:
    """What has been fed still gets its results."""
    return replace(run, total=run.fed, bad_lines=(_LOST,))
