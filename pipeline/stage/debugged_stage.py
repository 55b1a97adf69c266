"""A stage that prints what each of its calls gives, for `pipeline check --debug`."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from pipeline.core.child_protocol.shared_status import SharedStatus
from pipeline.core.records import Batch, Outcome, is_output
from pipeline.core.states import Delay, Failure
from pipeline.stage.failure_isolation import BatchResult
from pipeline.stage.invoker import Call
from pipeline.stage.loaded_stage import LoadedStage
from pipeline.stage.previews import preview_of
from pipeline.stage.worker_files import WorkerFiles

_MOST_SHOWN = 8


class DebuggedStage(LoadedStage):
    def run(self, batch: Batch, *arguments: Any, **keywords: Any) -> BatchResult:
        """A server passes over a call that fails only with several inputs. A check must not."""
        result = super().run(batch, *arguments, **keywords)
        if (fault := result.first_fault) and not result.too_many and all(map(is_output, result.outcomes)):
            message = f"a call with several inputs failed, though calls with fewer did not: {fault.message}"
            result.outcomes[:] = [replace(fault, message=message)] * len(result.outcomes)
        return result

    def _equip(self, worker_files: WorkerFiles, status: SharedStatus) -> None:
        super()._equip(worker_files, status)
        vars(self._invoker)["call"] = self._printing(self._invoker.call)

    def _log(self, failure: Failure, opening: str) -> None:
        """The command prints each traceback once, at its end."""

    def _printing(self, call: Callable[..., Call]) -> Callable[..., Call]:
        def printing(batch: Batch, group: Sequence[int], *arguments: Any, **keywords: Any) -> Call:
            made = call(batch, group, *arguments, **keywords)
            outcomes = made.outcomes or list(made.ended.values())
            lines = [self._describe(outcome) for outcome in outcomes[:_MOST_SHOWN] if outcome is not None]
            if len(outcomes) > _MOST_SHOWN:
                lines.append(f"and {len(outcomes) - _MOST_SHOWN} more")
            if made.fault and len(group) > 1:
                lines.append(f"failed on {len(group)} inputs, and is called again with fewer: {made.fault.message}")
            elif made.fault:
                lines.append(self._describe(made.fault))
            for line in lines:
                print(f"{self.model.stage}: {' '.join(line.splitlines())}", flush=True)
            return made

        return printing

    def _describe(self, outcome: Outcome) -> str:
        if isinstance(outcome, Failure):
            return f"failed with {outcome.code}: {outcome.message}"
        if isinstance(outcome, Delay):
            return "answered with Retry" + (f", because of {outcome.cause}" if outcome.cause else "")
        return f"returned {preview_of(outcome, self.worker_files, self._spec.config.stages)}"
