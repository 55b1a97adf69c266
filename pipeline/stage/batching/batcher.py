"""One worker's batching. It holds what has been learnt, and decides on each backlog through `batch_choice`."""

from collections.abc import Sequence
from copy import copy
from math import ceil

from msgspec import Struct

from pipeline.core.backlog import BATCH_BYTES, Backlog, Choice, Offer
from pipeline.core.config import StageConfig
from pipeline.stage.batching import batch_choice
from pipeline.stage.batching.arrivals import Population
from pipeline.stage.batching.cost_fit import OVERHEAD, TimedCall
from pipeline.stage.batching.explanation import Explanation, explain
from pipeline.stage.batching.exploration import Explorer
from pipeline.stage.batching.measurements import Measurements
from pipeline.stage.batching.memory_ceiling import MemoryCeiling
from pipeline.stage.batching.wait_policy import GroupMerger, WaitLearner

_LEAST_WINDOW = 32
_GROUPING_WINDOW = 256
_MOST_OVERHEAD = 8 * OVERHEAD
_SMALL_OUTPUTS = 16_384


class Profile(Struct):
    """What is worth keeping over a restart. The costs are fitted again from the samples."""

    samples: list[TimedCall] = []
    output_bytes: float = 0.0
    """For each input."""
    ceiling: MemoryCeiling | None = None


class Batcher:
    def __init__(self, config: StageConfig, stage: int, profile: Profile | None = None) -> None:
        profile = profile or Profile()
        self._config = config
        self._stage = stage
        self._configured_most = config.batch_size or config.max_batch_size
        self._history = Measurements(profile.samples, self._configured_most, config.concurrency)
        self._output_bytes = profile.output_bytes
        self._ceiling = copy(profile.ceiling)
        self._population = Population()
        # What follows a record that found the stage idle says little about one that had to queue, and the reverse.
        self._wait_learners = {"idle": WaitLearner(), "busy": WaitLearner()}
        self._merger = GroupMerger()
        self._explorer = Explorer()
        self._trial_count = 0
        """The size of the batch that it last chose to try out. Others may be reported first, if it claims ahead."""
        self._taken = 0
        self._is_paced = False
        self._overhead = OVERHEAD
        self._replan()

    @property
    def window(self) -> int:
        plan = self._plan
        if plan.groups_by_size:
            return max(plan.most, min(_GROUPING_WINDOW, 32 * plan.most))
        # Beyond the batch itself it must see enough to try a larger one, and to know how long the queue is.
        return max(_LEAST_WINDOW, min(plan.most, 4 * plan.size))

    @property
    def batch_size(self) -> int:
        return max(self._plan.size, self._taken)

    @property
    def max_wait(self) -> float:
        if self._config.max_wait is not None:
            return self._config.max_wait
        return max(learner.budget for learner in self._wait_learners.values())

    @property
    def limit(self) -> int:
        """The most records that the settings, memory and the size of the outputs allow in one call."""
        return min(self._limits().values())

    @property
    def offer(self) -> Offer | None:
        if self._config.max_wait:
            return None
        plan = self._plan
        whole = plan.whole if self._is_paced or self._configured_most == 1 else 0
        return Offer(max(plan.most_cheap, whole), self._stage > 0 or self._population.size == 1)

    def choose(self, backlog: Backlog, now: float) -> Choice:
        plan, sizes, waiting = self._plan, backlog.sizes, len(backlog.sizes)
        if self._config.max_wait and waiting < plan.size:
            left = self._config.max_wait - backlog.oldest_wait
            if left > 0 and (plan.fixed or sum(sizes) < BATCH_BYTES):
                return Choice(wait=left)
        if waiting <= plan.most_cheap or plan.most_cheap == plan.most or self._configured_most == 1:
            return self._take(range(min(waiting, plan.most)), sizes)

        population = self._population
        population.see(backlog, now, last_stage=self._stage == len(backlog.paces) - 1)
        load = batch_choice.read_load(plan.costs, backlog, self._stage, population.size)
        self._is_paced = load.paced
        if self._config.max_wait is None and (wait := self._wait_for_more(backlog, load, now)):
            return Choice(wait=wait)

        queued = backlog.unfinished if waiting >= self.window else waiting
        lone_job = population.lone_job(backlog) if load.concurrent_batches > 1.5 else 0
        most, pressure = batch_choice.bounds(plan, load, waiting, queued, lone_job)
        take = batch_choice.select_batch(plan, backlog, most, pressure)
        if load.paced and backlog.oldest_wait < plan.costs.usual(len(take)) / 2:
            # It is keeping up, so it has nothing to gain, and a trial would break up the batches that it is handed.
            return self._take(take, sizes)
        trial = self._explorer.instead_of(take, plan, backlog, most, pressure, self._history.clock)
        self._trial_count = len(trial) or self._trial_count
        return self._take(trial or take, sizes)

    def predict(self, sizes: Sequence[int]) -> float:
        """The seconds that a call will take."""
        return self._history.costs.predict(len(sizes), max(sizes), sum(sizes))

    def efficiency(self, count: int) -> float:
        return self._plan.efficiency(count)

    def observe(self, sizes: Sequence[int], seconds: float, output_bytes: int, now: float) -> None:
        history, is_trial = self._history, len(sizes) == self._trial_count
        is_routine = output_bytes < _SMALL_OUTPUTS and not (self._ceiling or is_trial)
        if not sizes or (is_routine and history.passes_over(len(sizes), seconds)):
            return
        history.add(sizes, seconds, awaited=is_trial)
        self._trial_count = 0 if is_trial else self._trial_count
        self._explorer.earn(seconds, history.clock - history.changed_at)
        self._population.ran(len(sizes), seconds, now)
        # Larger outputs are believed at once and smaller ones slowly, since the error that matters is too much memory.
        each = output_bytes / len(sizes)
        self._output_bytes = max(each, 0.9 * self._output_bytes + 0.1 * each)
        outdated = history.costs is not self._planned_costs or self._output_limit() != self._planned_output_limit
        if self._ceiling and self._ceiling.survived(len(sizes)):
            outdated = True
            if self._ceiling.size > self._configured_most:
                self._ceiling = None
        if outdated:
            self._replan()

    def observe_overhead(self, seconds: float) -> None:
        """What a batch took outside the predictor. Much more than usual is a wait, or the cost of large values."""
        self._overhead += 0.1 * (min(seconds, _MOST_OVERHEAD) - self._overhead)

    def observe_example(self, sizes: Sequence[int], seconds: float) -> None:
        """Like `observe`, for a call on the example, which counts only until real calls say otherwise."""
        self._history.add_example(sizes, seconds)
        self._replan()

    def lower_ceiling(self, failed_size: int) -> None:
        size = max(1, failed_size // 2)
        self._ceiling = self._ceiling or MemoryCeiling(size)
        self._ceiling.lower(size)
        self._taken = 0
        self._replan()

    def profile(self) -> Profile:
        return Profile(self._history.kept(), self._output_bytes, copy(self._ceiling))

    def explain(self) -> Explanation:
        plan = self._plan
        limit = next((name for name, most in self._limits().items() if most == plan.most), None)
        if limit is None and plan.most < plan.costs.reach:
            limit = "timeout"
        return explain(plan, self.max_wait, measured=bool(self._history.samples), limit=limit)

    def _wait_for_more(self, backlog: Backlog, load: batch_choice.PipelineLoad, now: float) -> float:
        plan, population, waiting = self._plan, self._population, len(backlog.sizes)
        busy = population.found_busy(backlog, now)
        smallest = waiting <= population.smallest_lately(ceil(load.concurrent_batches))
        merged = batch_choice.worth_merging(plan, load, waiting, population.size) if smallest and not load.paced else 0
        if wait := self._merger.hold(waiting, merged, ceil(load.concurrent_batches), plan.costs.usual(waiting), now):
            return wait
        learner = self._wait_learners["busy" if busy else "idle"]
        due = population.size - population.downstream(load.later, now)
        wanted = 0 if load.paced else batch_choice.worth_awaiting(plan, load, due)
        if waiting >= wanted:
            learner.filled(min(waiting, load.share), now)
        elif wait := learner.hold(waiting, wanted, plan.costs.seconds, now):
            return wait
        self._merger.started(without_pause=busy)
        return 0.0

    def _take(self, take: Sequence[int], sizes: Sequence[int]) -> Choice:
        if not self._plan.fixed:
            take = batch_choice.within_bytes(take, sizes)
        self._taken = len(take)
        return Choice(take)

    def _output_limit(self) -> int:
        return max(1, min(self._configured_most, int(BATCH_BYTES / max(1.0, self._output_bytes))))

    def _limits(self) -> dict[str, int]:
        if self._config.batch_size:
            limits = {"batch_size": self._configured_most}
        else:
            limits = {"max_batch_size": self._configured_most, "the size of the outputs": self._output_limit()}
        if self._ceiling:
            limits["an earlier lack of memory"] = self._ceiling.size
        return limits

    def _replan(self) -> None:
        config = self._config
        self._planned_output_limit, self._planned_costs = self._output_limit(), self._history.costs
        self._plan = batch_choice.make_plan(
            self._history.costs,
            self.limit,
            fixed=config.batch_size is not None,
            timeout=config.timeout,
            overhead=self._overhead,
        )
