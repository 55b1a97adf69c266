"""Where a claim begins to read its stage's queue while many dead rows lie before the front (see dead_rows.py).

Each priority is then read from a little before its last known front. A record can come to lie further back, as one that
is retried does. If the queue is short, the summary's count shows at once that one is missing, and the next claims look
ever further back. In a long queue, it waits for the next full scan.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import chain, pairwise
from typing import Any

from pipeline.core.teams import priorities_of
from pipeline.index.postgres import summary_shares
from pipeline.index.postgres.dead_rows import FullScans
from pipeline.index.postgres.dialect import id_array
from pipeline.index.postgres.statements import Statements

_ENDLESS = 1 << 62
_SHORT_QUEUE = 1000
_LEAST_MARGIN = 64
_MOST_PRIORITIES = 32
_TEAM_STAYS = 100

Ranges = tuple[str, str, str, bool]
"""Three arrays: the highest and the lowest priority of each range, and the `queue_order` at which it begins.

The last says whether each range has a limit of its own, as it must when several teams have work.
"""


def in_ranges(columns: str, condition: str, first: int) -> str:
    """Selects at most ?2 records of the stage ?1, in the queue's order. The values from ?`first` on are Ranges."""
    arrays = ", ".join(f"?{number}::bigint[]" for number in range(first, first + 3))
    return f"""
    SELECT found.* FROM unnest({arrays}) g (highest, lowest, start), LATERAL (
        SELECT {columns} FROM records r
        WHERE state = 0 AND stage = ?1 AND priority <= g.highest AND priority >= g.lowest AND queue_order >= g.start
            AND {condition}
        ORDER BY priority DESC, queue_order, id LIMIT ?2
    ) found LIMIT CASE WHEN NOT ?{first + 3}::boolean THEN ?2::bigint END
    """


# One statement, so that the records and the summary are those of one moment.
_SURVEY = f"""
SELECT content, {summary_shares.QUEUES}, (SELECT last_value FROM job_ids), ARRAY(
    SELECT ARRAY[priority, min(queue_order), count(*)] FROM ({in_ranges("priority, queue_order", "true", 3)}) seen
    GROUP BY priority
) FROM summary WHERE id = 0
"""
_FIRST_BELOW = in_ranges("priority, since", "claim = 0 AND priority < ?3", 4)


class QueueFront:
    """What a handle knows of a stage's queue. A claim reads the `ranges`, calls `survey`, and later `learn`."""

    def __init__(self, statements: Statements, stage: int, clock: Callable[[], float]) -> None:
        self.ranges: Ranges | None = None
        """None while the queue is to be read from its start, as one."""
        self._teams: dict[int, int] = {}
        """Those whose records are read apart, with the claims for which each has had no work."""
        self._rows = statements.rows
        self._stage = stage
        self._full_scans = FullScans(statements, "records_queue", clock)
        self._fronts: dict[int, int] = {}
        """By priority, with the one that was seen last at the end."""
        self._margin = _LEAST_MARGIN
        self._survey: Sequence[Any] = ()
        self._is_full = self._guesses = False

    def part_by(self, teams: Sequence[int]) -> bool:
        """Returns whether the ranges had to change. A team stays for a while, since that costs a claim a round trip."""
        if not (teams or self._teams):
            return False
        before = self._teams
        self._teams = {team: idle + 1 for team, idle in before.items() if idle < _TEAM_STAYS} | dict.fromkeys(teams, 0)
        if self._teams.keys() != before.keys():
            self._set_ranges()
        return not before.keys() >= set(teams)

    def survey(self) -> bool:
        """Asks for the front, if it is time to, and returns whether it did."""
        self._is_full = self._full_scans.is_due
        if self._is_full:
            self._survey = self._full_scans.run(_SURVEY, (self._stage, _SHORT_QUEUE, *_ranges({}, self._teams)))
        elif self._guesses:
            self._survey = self._rows(_SURVEY, (self._stage, _SHORT_QUEUE, *_ranges(self._starts(), self._teams)))
        return self._is_full or self._guesses

    def learn(self) -> bool:
        """From the answer to `survey`. Returns whether the claim missed a record that another may find."""
        [(base, queues, last_id, seen)] = self._survey
        live, starts = sum(count for _, _, count in seen), self._starts()
        if self._is_full:
            self._full_scans.note(live)
            has_missed = self._guesses and any(front < starts.get(own, front) for own, front, _ in seen)
        else:
            is_short = live < min(_SHORT_QUEUE, summary_shares.queue_length(base, queues, self._stage))
            has_missed = is_short and max(starts.values(), default=0) > 0
            self._margin = 8 * self._margin if has_missed else max(_LEAST_MARGIN, self._margin * 3 // 4)
        for priority, front, _ in seen:
            self._fronts.pop(priority, None)
            self._fronts[priority] = min(front, last_id)  # A new job goes before most of a large job's parts.
        self._fronts = dict(list(self._fronts.items())[-_MOST_PRIORITIES:])
        self._guesses = self._full_scans.are_costly
        self._set_ranges()
        return has_missed

    def first_arrivals(self) -> list[float]:
        """For each priority, when its first unclaimed record came to the stage. Call it in a read."""
        if self.survey():
            self.learn()
        arrivals, priority = [], _ENDLESS
        while rows := self._rows(
            _FIRST_BELOW, (self._stage, 1, priority, *(self.ranges or _ranges({}, ()))[:3], False)
        ):
            [(priority, since)] = rows
            arrivals.append(since)
        return arrivals

    def _set_ranges(self) -> None:
        is_plain = not (self._guesses or self._teams)
        self.ranges = None if is_plain else _ranges(self._starts() if self._guesses else {}, self._teams)

    def _starts(self) -> dict[int, int]:
        return {priority: front - self._margin for priority, front in self._fronts.items()}


def _ranges(starts: dict[int, int], teams: Collection[int]) -> Ranges:
    """Any other priority is read from its start."""
    own = [(priority, priority - 1) for priority in starts]
    own += [(highest, lowest - 1) for lowest, highest in map(priorities_of, teams)]
    edges = sorted({_ENDLESS, -_ENDLESS, *chain(*own)}, reverse=True)
    ranges = [(highest, below + 1, starts.get(highest, -_ENDLESS)) for highest, below in pairwise(edges)]
    highest, lowest, start = map(id_array, zip(*ranges, strict=True))
    return highest, lowest, start, bool(teams)
