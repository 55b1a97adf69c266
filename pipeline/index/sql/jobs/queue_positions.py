"""Where in the first stage's queue a job stands."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pipeline.core.jobs import EXACT_POSITIONS
from pipeline.core.records import FIRST_PART
from pipeline.core.states import Flag, State
from pipeline.core.teams import priorities_of, team_of
from pipeline.index.sql.database import Database
from pipeline.index.sql.summary import Summary

_BEGUN_BRANCHES = f"""
CASE WHEN r.state = {State.SPLIT:d} AND r.stage = 0 THEN (
    SELECT count(*) FROM splits s, records b WHERE s.id = r.id AND b.id > s.first AND b.id < s.first + s.parts
        AND (b.state <> 0 OR b.flags & {Flag.RETRIED:d} <> 0)
) ELSE 0 END
"""
# NULL for a job that has begun, unless its records are only claimed. A batch always takes the oldest record, so a
# large job shows that near its start.
QUEUED_PRIORITY = f"""
CASE WHEN j.phase = 0 AND j.open = j.total THEN (
    SELECT CASE max(stage + (flags & {Flag.RETRIED:d}) + {_BEGUN_BRANCHES}) WHEN 0 THEN max(priority) END FROM records r
    WHERE id >= j.id AND id < j.id + CASE WHEN j.total < {EXACT_POSITIONS} THEN j.total ELSE {EXACT_POSITIONS} END
) END
"""
_OF_PRIORITY = "FROM records INDEXED BY records_queue WHERE state = 0 AND stage = ?1 AND priority = ?2"
_FRONT = f"SELECT queue_order {_OF_PRIORITY} AND queue_order < ?3 ORDER BY queue_order LIMIT ?4"
_LAST = f"SELECT max(queue_order) {_OF_PRIORITY}"
FROM_RECORDS = "FROM carray(?) c CROSS JOIN records r ON r.id = c.value"


def queue_positions(db: Database, rows: Sequence[Any]) -> dict[int, int]:
    """For the queued among the jobs, how many inputs go before each. The cost does not grow with the queue.

    A row has the job's number first, its total fourth, and QUEUED_PRIORITY last.
    """
    claimed = db.claims.held(0) if db.is_concurrent else None  # It shares the round trip of the rows.
    if not (unbegun := [(row[0], row[3], row[-1]) for row in rows if row[-1] is not None]):
        return {}
    held = sorted(db.claims.held(0) if claimed is None else claimed)
    if held and held[0] >= FIRST_PART:  # They are branches, and stand for their inputs.
        held = sorted(parent for (parent,) in db.rows(f"SELECT parent {FROM_RECORDS}", (db.bound(held),)))
    most, newest = EXACT_POSITIONS + len(held), max(unbegun)[0]
    asked = {
        priority: (db.rows(_FRONT, (0, priority, newest, most)), db.rows(_LAST, (0, priority)))
        for priority in {priority for _, _, priority in unbegun}
    }
    held_rows = db.rows(f"SELECT -priority, r.id {FROM_RECORDS}", (db.bound(held),)) if held else ()
    counts, held_in_order, positions = db.summary().by_priority, sorted(held_rows), {}
    for number, total, priority in unbegun:
        if bisect_left(held, number) < bisect_left(held, number + total):
            continue
        (front, [(last,)]), (_, highest) = asked[priority], priorities_of(team_of(priority))
        if (ahead := bisect_left(front, (number,))) == most:
            ahead = max(ahead, round((counts[priority] - 1) * (number - front[0][0]) / (last - front[0][0])))
        ahead += sum(count for other, count in counts.items() if priority < other <= highest)
        ahead -= bisect_left(held_in_order, (-priority, number)) - bisect_left(held_in_order, (-highest,))
        positions[number] = ahead + _of_other_teams(db.summary(), team_of(priority), ahead)
    return positions


def _of_other_teams(summary: Summary, team: int, ahead: int) -> int:
    """About how many of their inputs have their turns while those of this team do."""
    waiting, shares = Counter[int](), summary.team_shares
    for priority, count in summary.by_priority.items() if summary.by_team else ():
        waiting[team_of(priority)] += count
    turns = ahead / shares.get(team, 1.0)
    return sum(min(count, round(turns * shares.get(other, 1.0))) for other, count in waiting.items() if other != team)
