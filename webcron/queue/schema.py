"""The queue's tables. The SQL suits SQLite and PostgreSQL."""

from webcron.core.attempts import FAILURES

_TIME = "double precision NOT NULL"
# The defaults are for rows that an earlier release wrote.
COLUMNS = {
    **dict.fromkeys(("key", "task"), "text NOT NULL"),
    **dict.fromkeys(("slot", "due", "queued_at"), _TIME),
    "state": "text NOT NULL",
    "attempt": "integer NOT NULL",
    "started": _TIME,
    "failed_at": "double precision",
    "message": "text NOT NULL",
    "priority": "integer NOT NULL DEFAULT 0",
    **dict.fromkeys(("label", "token", "outcome", "task_name"), "text NOT NULL DEFAULT ''"),
    **dict.fromkeys(("waits_for_hit", "no_retry"), "boolean NOT NULL DEFAULT false"),
    **dict.fromkeys(("deadline", "ended"), f"{_TIME} DEFAULT 0"),
    "lane": "text NOT NULL DEFAULT 'main'",
    **dict.fromkeys(("django_settings", "uid"), "text NOT NULL DEFAULT ''"),
    "restored_at": f"{_TIME} DEFAULT 0",
    "serial": "bigint NOT NULL DEFAULT 0",
    **dict.fromkeys(("args_size", "value_size"), "integer NOT NULL DEFAULT 0"),  # In bytes.
    # Large columns come last, because SQLite reads through them to reach a later one.
    "errors": "text NOT NULL DEFAULT '[]'",
    "args": "text NOT NULL",
    "value": "text",
}
# Triggers also keep the size of all arguments and values, and the greatest serial so far.
COUNTERS = [
    f"ALTER TABLE webcron_queue_size ADD COLUMN {name} bigint NOT NULL DEFAULT 0"
    for name in ("bytes", "serial")
]
OPEN = "state IN ('waiting', 'running', 'failed')"
CLOSED = "state IN ('done', 'cancelled')"
# Waiting runs of one kind start in order of due time. It is a single value, because SQLite scans
# for a comparison of several columns.
KIND = "(CAST(priority AS text) || CASE WHEN waits_for_hit THEN '+' ELSE ' ' END || task)"
NAME_AND_TASK = "(task_name || '\n' || task)"  # A single value for the same reason.

# A trigger's condition and statement. So one UPDATE ends an attempt, and keeps the totals.
ATTEMPT_ENDED = "OLD.state = 'running' AND NEW.outcome <> ''"
ADD_TO_TOTALS = f"""INSERT INTO webcron_queue_totals VALUES (
        NEW.task, NEW.started, NEW.ended, NEW.outcome,
        CASE NEW.outcome WHEN 'ok' THEN NEW.started ELSE 0 END,
        CASE NEW.state WHEN 'failed' THEN 1 ELSE 0 END,
        CASE WHEN NEW.outcome IN {FAILURES} THEN NEW.started ELSE 0 END)
    ON CONFLICT (task) DO UPDATE SET
        started = excluded.started, ended = excluded.ended, outcome = excluded.outcome,
        success = CASE excluded.outcome WHEN 'ok' THEN excluded.success
            ELSE webcron_queue_totals.success END,
        failed = CASE WHEN excluded.failed > 0 THEN excluded.failed
            ELSE webcron_queue_totals.failed END,
        failures = webcron_queue_totals.failures + excluded.failures"""
LAST_FAILURE_COLUMN = f"failed {_TIME} DEFAULT 0"

NAME_INDEX = f"CREATE INDEX webcron_queue_name ON webcron_queue ({NAME_AND_TASK})"
INDEXES_AND_TOTALS = [
    "CREATE UNIQUE INDEX webcron_queue_key ON webcron_queue (key, task) WHERE state = 'waiting'",
    "CREATE INDEX webcron_queue_any_key ON webcron_queue (key)",
    f"""CREATE INDEX webcron_queue_due ON webcron_queue ({KIND}, due, id)
        WHERE state = 'waiting'""",
    "CREATE UNIQUE INDEX webcron_queue_running ON webcron_queue (task) WHERE state = 'running'",
    """CREATE INDEX webcron_queue_failed ON webcron_queue (task, state, failed_at)
        WHERE failed_at IS NOT NULL""",
    f"CREATE INDEX webcron_queue_closed ON webcron_queue (ended) WHERE {CLOSED}",
    f"""CREATE TABLE webcron_queue_totals (task text PRIMARY KEY, started {_TIME}, ended {_TIME},
        outcome text, success {_TIME}, failures integer NOT NULL, {LAST_FAILURE_COLUMN})""",
]


def creation(id_type: str) -> list[str]:
    columns = [f"id {id_type}", *(f"{name} {kind}" for name, kind in COLUMNS.items())]
    return [
        f"CREATE TABLE webcron_queue ({', '.join(columns)})",
        # Triggers count the open runs, because counting the rows would make each insert slow.
        "CREATE TABLE webcron_queue_size (size integer NOT NULL)",
        "INSERT INTO webcron_queue_size VALUES (0)",
        *COUNTERS,
        *INDEXES_AND_TOTALS,
        NAME_INDEX,
    ]
