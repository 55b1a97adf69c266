"""The stored format, and the way from each version of it to the next. docs/storage.md explains the columns."""

import contextlib
from collections.abc import Sequence
from typing import Any

import msgspec
import psycopg
from psycopg import sql

from pipeline.core.errors import SetupError
from pipeline.index.postgres import dialect
from pipeline.index.sql import migration
from pipeline.index.sql.summary import Summary

LOCK_SPACE = 0x50504C4E
"""The first key of our advisory locks. The second is 0 for migrating, or else INDEX_OID."""
INDEX_OID = "'summary'::regclass::oid::int"
"""Tells this index from others in the same database, which share its advisory locks and its channels."""
_OLDEST_SERVER = 13

# Vacuum would lock a table to shorten its file.
_FORMAT_1 = """
CREATE TABLE pipeline_format (version integer NOT NULL);
INSERT INTO pipeline_format VALUES (0);

CREATE TABLE ledger (id bigint PRIMARY KEY CHECK (id = 0), content bytea NOT NULL)
    WITH (toast_tuple_target = 8160, vacuum_truncate = false);
ALTER TABLE ledger ALTER content SET STORAGE MAIN;
INSERT INTO ledger VALUES (0, '');

CREATE TABLE chains (id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY, stages text NOT NULL, gathers text NOT NULL);

CREATE TABLE jobs (
    id bigint PRIMARY KEY,
    token text NOT NULL,
    chain bigint NOT NULL,
    total bigint NOT NULL,
    open bigint NOT NULL,
    state bigint NOT NULL,
    brief bigint NOT NULL,
    phase bigint NOT NULL,
    due float8 NOT NULL,
    opened float8 NOT NULL,
    queue_timeout float8 NOT NULL,
    created_at float8 NOT NULL,
    finished_at float8,
    key text COLLATE "C",
    fingerprint bytea,
    has_options bigint NOT NULL
) WITH (vacuum_truncate = false);
CREATE INDEX jobs_due ON jobs (phase, due);
CREATE INDEX jobs_open ON jobs (id) WHERE phase = 0;
CREATE UNIQUE INDEX jobs_key ON jobs (key) WHERE key IS NOT NULL;
CREATE INDEX jobs_unsuccessful ON jobs (state, id) WHERE state > 1;

CREATE TABLE options (
    job bigint PRIMARY KEY,
    function text NOT NULL,
    webhook text NOT NULL,
    params bytea NOT NULL,
    names bytea
);

CREATE TABLE records (
    id bigint PRIMARY KEY,
    job bigint NOT NULL,
    stage bigint NOT NULL,
    state bigint NOT NULL DEFAULT 0,
    priority bigint NOT NULL,
    turn bigint NOT NULL,
    marks bigint NOT NULL,
    parent bigint NOT NULL DEFAULT 0,
    deadline float8 NOT NULL,
    since float8 NOT NULL,
    alone bigint NOT NULL DEFAULT 0,
    attempts bigint NOT NULL DEFAULT 0,
    deaths bigint NOT NULL DEFAULT 0,
    size bigint NOT NULL,
    trail bytea NOT NULL DEFAULT '',
    failure bytea,
    file text COLLATE "C",
    value bytea NOT NULL
) WITH (toast_tuple_target = 8160, vacuum_truncate = false);
ALTER TABLE records ALTER value SET STORAGE EXTERNAL;
CREATE INDEX records_queue ON records (stage, priority DESC, turn, id) WHERE state = 0;
CREATE INDEX records_file ON records (file) WHERE file IS NOT NULL;

CREATE TABLE splits (
    id bigint PRIMARY KEY,
    root bigint NOT NULL,
    parent bigint NOT NULL,
    first bigint NOT NULL,
    parts bigint NOT NULL,
    open bigint NOT NULL,
    passed bigint NOT NULL,
    family bigint NOT NULL,
    path bytea NOT NULL
);
CREATE INDEX splits_root ON splits (root);

CREATE TABLE events (
    id bigint GENERATED ALWAYS AS IDENTITY,
    job bigint NOT NULL,
    input bigint NOT NULL,
    path bytea NOT NULL,
    stage bigint NOT NULL,
    data bytea,
    PRIMARY KEY (job, id)
) WITH (vacuum_truncate = false);

CREATE TABLE files (key text COLLATE "C" PRIMARY KEY, job bigint NOT NULL, name text NOT NULL);
CREATE INDEX files_job ON files (job);

CREATE TABLE pieces (key text COLLATE "C", number bigint, data bytea NOT NULL, PRIMARY KEY (key, number))
    WITH (vacuum_truncate = false);
ALTER TABLE pieces ALTER data SET STORAGE EXTERNAL;
CREATE TABLE loose (
    key text COLLATE "C" PRIMARY KEY,
    touched timestamptz NOT NULL DEFAULT now(),
    is_doomed boolean NOT NULL DEFAULT false
) WITH (vacuum_truncate = false);

CREATE TABLE webhooks (
    id text COLLATE "C" PRIMARY KEY,
    url text NOT NULL,
    receiver text COLLATE "C" NOT NULL,
    due float8 NOT NULL,
    tries bigint NOT NULL DEFAULT 0,
    job bigint,
    body bytea
);
CREATE INDEX webhooks_due ON webhooks (receiver, due);
CREATE INDEX webhooks_job ON webhooks (job);

CREATE TABLE workers (name text COLLATE "C" PRIMARY KEY, account bytea NOT NULL, is_dismissed bigint NOT NULL);

CREATE TABLE seats (name text COLLATE "C" PRIMARY KEY, seen float8 NOT NULL);

CREATE TABLE notices (
    id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    time float8 NOT NULL,
    source text NOT NULL,
    text text NOT NULL
);

CREATE TABLE examples (stage bigint PRIMARY KEY, content bytea NOT NULL);
"""

# Half of each page of `records` is left free, so that claiming a record changes no index.
_FORMAT_2 = f"""
ALTER TABLE pipeline_format ADD PRIMARY KEY (version);
ALTER SEQUENCE chains_id_seq RENAME TO stage_lists_id_seq;
{migration.RENAMES}
ALTER TABLE pieces RENAME TO file_pieces;
ALTER TABLE loose RENAME TO unused_files;
ALTER TABLE unused_files RENAME COLUMN is_doomed TO is_discarded;
ALTER TABLE splits ADD COLUMN size bigint NOT NULL DEFAULT 0, ADD COLUMN timings bytea NOT NULL DEFAULT '';
ALTER TABLE splits ADD COLUMN progress bytea NOT NULL DEFAULT '';
ALTER TABLE records ADD COLUMN claim bigint NOT NULL DEFAULT 0, SET (fillfactor = 50);
ALTER TABLE records ADD COLUMN tries bigint, ADD COLUMN retry_at float8, ADD COLUMN retry_cause text;
CREATE TABLE schemas (stage bigint PRIMARY KEY, content bytea NOT NULL);
CREATE TABLE rate_limits (stage bigint PRIMARY KEY, paid_until float8 NOT NULL) WITH (vacuum_truncate = false);
CREATE TABLE team_rates (team bigint PRIMARY KEY, paid_until float8 NOT NULL) WITH (vacuum_truncate = false);
ALTER TABLE options ADD COLUMN trace bytea NOT NULL DEFAULT '';
ALTER TABLE jobs ADD COLUMN metadata bytea;
CREATE TABLE runners (
    id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    worker text COLLATE "C" NOT NULL UNIQUE,
    version text NOT NULL
);
CREATE TABLE reports (id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY, content bytea NOT NULL)
    WITH (vacuum_truncate = false);
CREATE TABLE stored_files (
    id text COLLATE "C" PRIMARY KEY,
    team bigint NOT NULL,
    kept_until float8 NOT NULL,
    content bytea NOT NULL
);
CREATE TABLE file_runs (
    id text COLLATE "C" PRIMARY KEY,
    team bigint NOT NULL,
    kept_until float8 NOT NULL,
    content bytea NOT NULL,
    is_open bigint NOT NULL
) WITH (vacuum_truncate = false);
CREATE TABLE run_lines (
    run text COLLATE "C",
    position bigint,
    job bigint NOT NULL,
    is_error bigint,
    content bytea NOT NULL,
    PRIMARY KEY (run, is_error, position)
) WITH (vacuum_truncate = false);
CREATE SEQUENCE job_ids;
CREATE SEQUENCE part_ids;
CREATE TABLE claims (
    worker text COLLATE "C",
    number bigint,
    stage bigint NOT NULL,
    records bigint[] NOT NULL,
    serial bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (worker, number)
) WITH (toast_tuple_target = 8160, vacuum_truncate = false);
CREATE INDEX claims_order ON claims (worker, serial);
ALTER TABLE workers ADD COLUMN claims_from bigint NOT NULL DEFAULT 0;
CREATE TABLE writers (id bigint PRIMARY KEY) WITH (vacuum_truncate = false);
CREATE TABLE shares (
    writer bigint,
    version bigint DEFAULT 0,
    touched timestamptz NOT NULL DEFAULT now(),
    queue bytea NOT NULL,
    counters bytea NOT NULL,
    PRIMARY KEY (writer, version)
) WITH (fillfactor = 10, toast_tuple_target = 8160, vacuum_truncate = false);
CREATE TABLE released_files (id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY, key text COLLATE "C" NOT NULL)
    WITH (vacuum_truncate = false);
CREATE TABLE tasks (
    id bigint PRIMARY KEY GENERATED ALWAYS AS IDENTITY,
    job bigint NOT NULL,
    kind bigint NOT NULL,
    record bigint NOT NULL DEFAULT 0,
    cursor bigint NOT NULL DEFAULT 0,
    file text COLLATE "C",
    content bytea
) WITH (vacuum_truncate = false);
{migration.NEW_INDEXES}
"""
_RENAMED_TABLES = {
    "ledger": "summary",
    "chains": "stage_lists",
    "seats": "supervisors",
    "pieces": "file_pieces",
    "loose": "unused_files",
}
_CONSTRAINTS = "SELECT conname::text FROM pg_constraint WHERE conrelid = ?::regclass AND starts_with(conname, ?)"
# The first is the one for which a format 1 writer waits, so that no new write begins while those under way end.
_LOCK_FORMAT_1 = "LOCK ledger, chains, jobs, options, records, splits, webhooks, workers, seats, loose, pieces"
_TRIES = 5
_LOCK_SECONDS = 2


def _to_format_1(connection: psycopg.Connection[Any]) -> None:
    connection.execute(_FORMAT_1)


def _to_format_2(connection: psycopg.Connection[Any]) -> None:
    def rows(statement: str, values: Sequence[Any] = ()) -> list[Any]:
        cursor = psycopg.RawCursor(connection).execute(dialect.respelt(statement), values)
        return cursor.fetchall() if cursor.description else []

    connection.execute(_LOCK_FORMAT_1)
    connection.execute(_FORMAT_2)
    for old, table in _RENAMED_TABLES.items():
        for (name,) in rows(_CONSTRAINTS, (table, old)):
            names = map(sql.Identifier, (table, name, table + name.removeprefix(old)))
            connection.execute(sql.SQL("ALTER TABLE {} RENAME CONSTRAINT {} TO {}").format(*names))
    migration.convert_rows(rows)
    [(content,)] = rows("SELECT content FROM summary")
    summary = msgspec.msgpack.decode(content, type=Summary) if content else Summary()
    for sequence, next_id in (("job_ids", summary.next_id), ("part_ids", summary.next_part)):
        rows("SELECT setval(?, ?, false)", (sequence, next_id))
    for worker, claims in summary.leases.items():
        for number, claim in claims.items():
            held = list(claim.ids())
            # Nothing has the id 0, which stands for those that a cancel has taken out.
            rows(
                "INSERT INTO claims VALUES (?, ?, ?, ?)",
                (worker, number, claim.stage, held + [0] * (claim.taken - len(held))),
            )
            rows("UPDATE records SET claim = ? WHERE id = ANY (?::bigint[])", (number, held))
    summary.leases = {}
    rows("UPDATE summary SET content = ?", (msgspec.msgpack.encode(summary),))


MIGRATIONS = (_to_format_1, _to_format_2)
"""Entry n turns format n into format n + 1; format 0 has no tables. Released entries never change."""


def migrate(connection: psycopg.Connection[Any], name: str) -> None:
    """Brings the first schema of the search path to the present format, all at once or not at all."""
    if (major := connection.info.server_version // 10_000) < _OLDEST_SERVER:
        raise SetupError(f"{name} runs on PostgreSQL {major}; the index needs {_OLDEST_SERVER} or later.")
    if (encoding := connection.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise SetupError(f"{name} has the encoding {encoding}; make one with `createdb -E UTF8 -T template0`.")
    for _ in range(_TRIES):
        # An older server's readers take their locks in any order, and a backup keeps its own for long.
        with contextlib.suppress(psycopg.errors.DeadlockDetected, psycopg.errors.LockNotAvailable):
            return _migrate(connection, name)
    raise SetupError(
        f"{name} must be upgraded to format {len(MIGRATIONS)}, but others keep its tables locked. Stop the older "
        "servers and workers, let any pg_dump end, then start again. Nothing was changed."
    )


def _migrate(connection: psycopg.Connection[Any], name: str) -> None:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s, 0)", (LOCK_SPACE,))
        version = _version(connection)
        if version > len(MIGRATIONS):
            raise SetupError(
                f"{name} is in format {version}, and this predictor-pipeline reads up to format {len(MIGRATIONS)}. "
                "Upgrade predictor-pipeline, or set `index` to another database. Nothing was changed."
            )
        if steps := MIGRATIONS[version:]:
            connection.execute(f"SET LOCAL lock_timeout = '{_LOCK_SECONDS} s'")
            for step in steps:
                step(connection)
            # Last, because a table that is published cannot be updated before it has its primary key.
            connection.execute("UPDATE pipeline_format SET version = %s", (len(MIGRATIONS),))


def _version(connection: psycopg.Connection[Any]) -> int:
    """It reads the catalogs, because this connection's caches of them may be from before the wait for the lock."""
    [(path,)] = connection.execute("SHOW search_path")
    if (first := path.partition(",")[0]).strip('" ') not in ("", "$user"):
        [(schema,)] = connection.execute("SELECT (parse_ident(%s))[1]", (first,))
        if not connection.execute("SELECT FROM pg_namespace WHERE nspname = %s", (schema,)).rowcount:
            connection.execute(sql.SQL("CREATE SCHEMA {}").format(sql.Identifier(schema)))
    find = "SELECT FROM pg_tables WHERE schemaname = current_schema() AND tablename = 'pipeline_format'"
    if not connection.execute(find).rowcount:
        return 0
    [(version,)] = connection.execute("SELECT version FROM pipeline_format")
    return int(version)
