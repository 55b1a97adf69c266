"""The step from format 1 to format 2, as far as it is the same on both databases.

Every write of a format 1 server begins by reading the table `ledger`, or on PostgreSQL by writing to `loose` or
`pieces`. Those tables get other names, so such a server can no longer change anything.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from pipeline.core import stage_timings
from pipeline.core.states import State

Rows: TypeAlias = Callable[[str, Sequence[Any]], Sequence[Any]]
"""Runs a statement in SQLite's spelling, inside the migration's one transaction."""

RENAMES = """
ALTER TABLE ledger RENAME TO summary;
ALTER TABLE chains RENAME TO stage_lists;
ALTER TABLE seats RENAME TO supervisors;
ALTER TABLE jobs RENAME COLUMN chain TO stage_list;
ALTER TABLE jobs RENAME COLUMN brief TO keep_briefly;
ALTER TABLE jobs RENAME COLUMN opened TO opened_at;
ALTER TABLE records RENAME COLUMN turn TO queue_order;
ALTER TABLE records RENAME COLUMN marks TO flags;
ALTER TABLE records RENAME COLUMN trail TO timings;
ALTER TABLE splits RENAME COLUMN family TO descendants;
ALTER TABLE splits RENAME COLUMN passed TO stage;
ALTER TABLE workers RENAME COLUMN account TO description;
ALTER TABLE options ADD COLUMN webhook_format TEXT NOT NULL DEFAULT '';
ALTER TABLE options ADD COLUMN is_of_file BIGINT NOT NULL DEFAULT 0;
ALTER TABLE options ADD COLUMN webhook_outcome TEXT NOT NULL DEFAULT '';
ALTER TABLE stage_lists ADD COLUMN sources TEXT NOT NULL DEFAULT '{}';
ALTER TABLE splits ADD COLUMN queue_order BIGINT NOT NULL DEFAULT 0;
ALTER TABLE splits ADD COLUMN is_fork BIGINT NOT NULL DEFAULT 0;
ALTER TABLE jobs ADD COLUMN team BIGINT NOT NULL DEFAULT 0;
DROP INDEX splits_root;
CREATE INDEX splits_root ON splits (root, first);
"""
NEW_INDEXES = f"""
CREATE INDEX records_delayed ON records (stage, retry_at) WHERE state = {State.DELAYED:d};
CREATE INDEX jobs_team ON jobs (team, id) WHERE team > 0;
CREATE INDEX file_runs_open ON file_runs (id) WHERE is_open = 1;
CREATE INDEX run_lines_open ON run_lines (run, position) WHERE job > 0;
CREATE INDEX tasks_order ON tasks (job, kind, record, id);
CREATE INDEX tasks_file ON tasks (file) WHERE file IS NOT NULL;
"""
_MARK = "#fastdeploy"
_WITHOUT_MARK = f"substr(webhook, 1, length(webhook) - {len(_MARK)})"
_HAS_MARK = f"substr(webhook, length(webhook) - {len(_MARK) - 1}) = '{_MARK}'"
_PARKED = f"""
SELECT timings, CAST(sum(size) AS BIGINT) FROM records WHERE id >= ? AND id < ? AND state = {State.PARKED:d}
GROUP BY timings
"""


def convert_rows(rows: Rows) -> None:
    # Format 1 told fastDeploy's payload from ours by the end of the URL. In `webhooks` it can stay: it is never sent.
    rows(f"UPDATE options SET webhook = {_WITHOUT_MARK}, webhook_format = 'fastdeploy' WHERE {_HAS_MARK}", ())
    # A split now keeps the size and the timings of its parked parts, so that closing it reads none of them.
    last = 0
    while splits := rows("SELECT id, first, parts FROM splits WHERE id > ? ORDER BY id LIMIT 1000", (last,)):
        for last, first, parts in splits:
            size, timings = 0, b""
            for own_timings, own_size in rows(_PARKED, (first, first + parts)):
                size, timings = size + own_size, stage_timings.largest_of_two(timings, own_timings)
            rows("UPDATE splits SET size = ?, timings = ? WHERE id = ?", (size, timings, last))
