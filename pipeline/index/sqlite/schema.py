"""The stored format, and the way from each version of it to the next. docs/storage.md explains the columns."""

import contextlib
import shutil
import time
from pathlib import Path

import apsw

from pipeline.core.errors import SetupError
from pipeline.index.contract import Damaged
from pipeline.index.sql import migration

APPLICATION_ID = 0x50504C4E
_SAFE_SQLITE = (3, 51, 3)  # Earlier ones can lose commits when processes write and checkpoint together.
_CHECK_SECONDS = 0.5
_SMALLEST_PAGE = 512
_WAIT_FOR_OTHERS_MS = 1000

_FORMAT_1 = """
CREATE TABLE ledger (id INTEGER PRIMARY KEY CHECK (id = 0), content BLOB NOT NULL);

CREATE TABLE chains (id INTEGER PRIMARY KEY, stages TEXT NOT NULL, gathers TEXT NOT NULL);

CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    token TEXT NOT NULL,
    chain INTEGER NOT NULL,
    total INTEGER NOT NULL,
    open INTEGER NOT NULL,
    state INTEGER NOT NULL,
    brief INTEGER NOT NULL,
    phase INTEGER NOT NULL,
    due REAL NOT NULL,
    opened REAL NOT NULL,
    queue_timeout REAL NOT NULL,
    created_at REAL NOT NULL,
    finished_at REAL,
    key TEXT,
    fingerprint BLOB,
    has_options INTEGER NOT NULL
);
CREATE INDEX jobs_due ON jobs (phase, due);
CREATE UNIQUE INDEX jobs_key ON jobs (key) WHERE key IS NOT NULL;
CREATE INDEX jobs_unsuccessful ON jobs (state) WHERE state > 1;

CREATE TABLE options (
    job INTEGER PRIMARY KEY,
    function TEXT NOT NULL,
    webhook TEXT NOT NULL,
    params BLOB NOT NULL,
    names BLOB
);

CREATE TABLE records (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    stage INTEGER NOT NULL,
    state INTEGER NOT NULL DEFAULT 0,
    priority INTEGER NOT NULL,
    turn INTEGER NOT NULL,
    marks INTEGER NOT NULL,
    parent INTEGER NOT NULL DEFAULT 0,
    deadline REAL NOT NULL,
    since REAL NOT NULL,
    alone INTEGER NOT NULL DEFAULT 0,
    attempts INTEGER NOT NULL DEFAULT 0,
    deaths INTEGER NOT NULL DEFAULT 0,
    size INTEGER NOT NULL,
    trail BLOB NOT NULL DEFAULT x'',
    failure BLOB,
    file TEXT,
    value BLOB NOT NULL
);
CREATE INDEX records_queue ON records (stage, priority DESC, turn, id, size, alone, marks) WHERE state = 0;
CREATE INDEX records_file ON records (file) WHERE file IS NOT NULL;

CREATE TABLE splits (
    id INTEGER PRIMARY KEY,
    root INTEGER NOT NULL,
    parent INTEGER NOT NULL,
    first INTEGER NOT NULL,
    parts INTEGER NOT NULL,
    open INTEGER NOT NULL,
    passed INTEGER NOT NULL,
    family INTEGER NOT NULL,
    path BLOB NOT NULL
);
CREATE INDEX splits_root ON splits (root);

CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    input INTEGER NOT NULL,
    path BLOB NOT NULL,
    stage INTEGER NOT NULL,
    data BLOB
);
CREATE INDEX events_job ON events (job);

CREATE TABLE files (key TEXT PRIMARY KEY, job INTEGER NOT NULL, name TEXT NOT NULL) WITHOUT ROWID;
CREATE INDEX files_job ON files (job);

CREATE TABLE webhooks (
    id TEXT PRIMARY KEY,
    url TEXT NOT NULL,
    receiver TEXT NOT NULL,
    due REAL NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0,
    job INTEGER,
    body BLOB
);
CREATE INDEX webhooks_due ON webhooks (receiver, due);
CREATE INDEX webhooks_job ON webhooks (job);

CREATE TABLE workers (name TEXT PRIMARY KEY, account BLOB NOT NULL, is_dismissed INTEGER NOT NULL) WITHOUT ROWID;

CREATE TABLE seats (name TEXT PRIMARY KEY, seen REAL NOT NULL) WITHOUT ROWID;

CREATE TABLE notices (id INTEGER PRIMARY KEY, time REAL NOT NULL, source TEXT NOT NULL, text TEXT NOT NULL);

CREATE TABLE examples (stage INTEGER PRIMARY KEY, content BLOB NOT NULL);
"""

_FORMAT_2 = f"""
{migration.RENAMES}
ALTER TABLE splits ADD COLUMN size INTEGER NOT NULL DEFAULT 0;
ALTER TABLE splits ADD COLUMN timings BLOB NOT NULL DEFAULT x'';
ALTER TABLE splits ADD COLUMN progress BLOB NOT NULL DEFAULT x'';
ALTER TABLE records ADD COLUMN tries INTEGER;
ALTER TABLE records ADD COLUMN retry_at REAL;
ALTER TABLE records ADD COLUMN retry_cause TEXT;
CREATE TABLE schemas (stage INTEGER PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE rate_limits (stage INTEGER PRIMARY KEY, paid_until REAL NOT NULL);
CREATE TABLE team_rates (team INTEGER PRIMARY KEY, paid_until REAL NOT NULL);
ALTER TABLE options ADD COLUMN trace BLOB NOT NULL DEFAULT x'';
ALTER TABLE jobs ADD COLUMN metadata BLOB;
CREATE TABLE runners (id INTEGER PRIMARY KEY, worker TEXT NOT NULL UNIQUE, version TEXT NOT NULL);
CREATE TABLE reports (id INTEGER PRIMARY KEY, content BLOB NOT NULL);
CREATE TABLE stored_files (id TEXT PRIMARY KEY, team INTEGER NOT NULL, kept_until REAL NOT NULL, content BLOB NOT NULL);
CREATE TABLE file_runs (
    id TEXT PRIMARY KEY,
    team INTEGER NOT NULL,
    kept_until REAL NOT NULL,
    content BLOB NOT NULL,
    is_open INTEGER NOT NULL
);
CREATE TABLE run_lines (
    run TEXT NOT NULL,
    position INTEGER NOT NULL,
    job INTEGER NOT NULL,
    is_error INTEGER NOT NULL,
    content BLOB NOT NULL,
    PRIMARY KEY (run, is_error, position)
);
CREATE TABLE tasks (
    id INTEGER PRIMARY KEY,
    job INTEGER NOT NULL,
    kind INTEGER NOT NULL,
    record INTEGER NOT NULL DEFAULT 0,
    cursor INTEGER NOT NULL DEFAULT 0,
    file TEXT,
    content BLOB
);
{migration.NEW_INDEXES}
"""
# A changed page goes to the WAL and then to the file. A split grows by 24 bytes a stage, into half-full pages.
_SPACE_FOR_FORMAT_2 = """
SELECT 1000000 + 4 * (SELECT count(*) FROM splits)
    * (SELECT 16 + 24 * coalesce(max(json_array_length(stages)), 0) FROM chains)
    + (SELECT sum(pgsize * iif(name LIKE 'splits%', 4, 2)) FROM dbstat('main', 1)
        WHERE name IN ('splits', 'splits_root', 'options', 'webhooks'))
"""


def _to_format_1(connection: apsw.Connection) -> None:
    connection.execute(_FORMAT_1)


def _to_format_2(connection: apsw.Connection) -> None:
    connection.execute(_FORMAT_2)
    migration.convert_rows(lambda sql, values: connection.execute(sql, values).fetchall())


MIGRATIONS = (_to_format_1, _to_format_2)
"""Entry n turns format n into format n + 1; format 0 has no tables. Released entries never change."""


def damaged(path: Path, cause: object) -> Damaged:
    return Damaged(
        f"{path} is damaged ({cause}), and nothing was deleted. Restore the state folder from a backup, or move it "
        "aside to start empty; `sqlite3 index.db .recover` can rescue jobs from it."
    )


def require_safe_sqlite() -> None:
    version = apsw.sqlite_lib_version()
    if tuple(map(int, version.split("."))) < _SAFE_SQLITE:
        raise SetupError(f"apsw carries SQLite {version}, which can lose commits; run `pip install --upgrade apsw`.")


def refuse_empty(path: Path) -> None:
    """SQLite would take it for a new database, and could delete the WAL beside it."""
    with contextlib.suppress(FileNotFoundError):
        if path.is_file() and path.stat().st_size < _SMALLEST_PAGE:
            raise damaged(path, "it is empty or cut short")


def format_of(connection: apsw.Connection, path: Path) -> int:
    """Raises unless this code can read or migrate it."""
    version: int = connection.pragma("user_version")
    if connection.pragma("application_id") != APPLICATION_ID:
        raise damaged(path, "it is some other program's database")
    if version > len(MIGRATIONS):
        raise SetupError(
            f"{path} is in format {version}, and this predictor-pipeline reads up to format {len(MIGRATIONS)}. "
            "Upgrade predictor-pipeline, or set `state` to another folder. Nothing was changed."
        )
    return version


def migrate(connection: apsw.Connection, path: Path) -> None:
    """Brings the file to the present format. The caller holds the write lock, and closes the connection afterwards."""
    version = format_of(connection, path)
    if connection.pragma("journal_mode", "wal") != "wal":
        raise SetupError(f"{path} cannot be put in WAL mode; set `state` to a folder on a local disk.")
    if 0 < version < len(MIGRATIONS):
        _lock_out_others(connection, path)
    if version == 1:
        _require_space(path, connection.execute(_SPACE_FOR_FORMAT_2).get)
    if steps := MIGRATIONS[version:]:
        connection.pragma("temp_store", "MEMORY")  # Otherwise it would need space on a second disk.
        with connection:
            for step in steps:
                step(connection)
            connection.pragma("user_version", len(MIGRATIONS))
        shutil.rmtree(path.with_name("bells"), ignore_errors=True)  # Format 1's name for pipes/.


def _lock_out_others(connection: apsw.Connection, path: Path) -> None:
    """An older process would go on deleting the files that only newer tables refer to."""
    connection.set_busy_timeout(_WAIT_FOR_OTHERS_MS)
    connection.pragma("locking_mode", "EXCLUSIVE")
    try:
        connection.execute("BEGIN EXCLUSIVE; COMMIT")
    except apsw.BusyError:
        raise SetupError(
            f"{path} must be upgraded to format {len(MIGRATIONS)}, but another process has it open. Stop the older "
            "server and each `pipeline worker` that uses this folder, then start again. Nothing was changed."
        ) from None


def _require_space(path: Path, needed: int) -> None:
    if (free := shutil.disk_usage(path.parent).free) < needed:
        raise SetupError(
            f"upgrading {path} to format {len(MIGRATIONS)} needs {needed:,} bytes of free space, and its disk has "
            f"{free:,}. Make room, then start again. Nothing was changed."
        )


def check(connection: apsw.Connection, path: Path) -> None:
    """Looks for damage for as long as a start can afford. Damage beyond that stops the server when it is met."""
    until = time.monotonic() + _CHECK_SECONDS
    connection.set_progress_handler(lambda: time.monotonic() > until, 1000)
    try:
        verdict = connection.execute("PRAGMA quick_check(1)").get
    except apsw.InterruptError:
        return
    finally:
        connection.set_progress_handler(None)
    if verdict != "ok":
        raise damaged(path, " ".join(verdict.split()))
