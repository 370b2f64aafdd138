"""The queue's tables, and the step from those of format 2. The SQL suits SQLite and PostgreSQL."""

_TIME = "double precision NOT NULL"
FIRST_COLUMNS = {
    **dict.fromkeys(("key", "task", "args"), "text NOT NULL"),
    **dict.fromkeys(("slot", "due", "queued_at"), _TIME),
    "state": "text NOT NULL",
    "attempt": "integer NOT NULL",
    "started": _TIME,
    "failed_at": "double precision",
    "message": "text NOT NULL",
}
# Format 2 lacks these. Each has its type, and the value that an old row gets.
ADDED_COLUMNS = {
    "priority": ("integer NOT NULL", "0"),
    "label": ("text NOT NULL", "''"),
    "waits_for_hit": ("boolean NOT NULL", "false"),
    "token": ("text NOT NULL", "''"),
    "lane": ("text NOT NULL", "'main'"),
    "deadline": (_TIME, "0"),
    "ended": (_TIME, "0"),
    "outcome": ("text NOT NULL", "''"),
    "no_retry": ("boolean NOT NULL", "false"),
    "errors": ("text NOT NULL", "'[]'"),
    "value": ("text", "NULL"),
}
OPEN = "state IN ('waiting', 'running', 'failed')"
CLOSED = "state IN ('done', 'cancelled')"
# Waiting runs of one kind start in order of due time. It is a single value, because SQLite scans
# for a comparison of several columns. {0} is a table's name with its dot, or nothing.
KIND = "(CAST({0}priority AS text) || CASE WHEN {0}waits_for_hit THEN '+' ELSE ' ' END || {0}task)"

# For reading a table of format 2 without changing it.
FORMAT_2_ROWS = "(SELECT id, {}, {} FROM webcron_queue)".format(
    ", ".join(FIRST_COLUMNS),
    ", ".join(f"{old} AS {name}" for name, (_, old) in ADDED_COLUMNS.items()),
)
# A trigger's condition and statement. So one UPDATE ends an attempt, and keeps the totals.
ATTEMPT_ENDED = "OLD.state = 'running' AND NEW.outcome <> ''"
ADD_TO_TOTALS = """INSERT INTO webcron_queue_totals VALUES (
        NEW.task, NEW.started, NEW.ended, NEW.outcome,
        CASE NEW.outcome WHEN 'ok' THEN NEW.started ELSE 0 END,
        CASE NEW.state WHEN 'failed' THEN 1 ELSE 0 END)
    ON CONFLICT (task) DO UPDATE SET
        started = excluded.started, ended = excluded.ended, outcome = excluded.outcome,
        success = CASE excluded.outcome WHEN 'ok' THEN excluded.success
            ELSE webcron_queue_totals.success END,
        failures = webcron_queue_totals.failures + excluded.failures"""

_ADDED = [f"{name} {kind} DEFAULT {old}" for name, (kind, old) in ADDED_COLUMNS.items()]
_INDEXES_AND_TOTALS = [
    "CREATE UNIQUE INDEX webcron_queue_key ON webcron_queue (key, task) WHERE state = 'waiting'",
    "CREATE INDEX webcron_queue_any_key ON webcron_queue (key)",
    f"""CREATE INDEX webcron_queue_due ON webcron_queue ({KIND.format("")}, due, id)
        WHERE state = 'waiting'""",
    "CREATE UNIQUE INDEX webcron_queue_running ON webcron_queue (task) WHERE state = 'running'",
    """CREATE INDEX webcron_queue_failed ON webcron_queue (task, state, failed_at)
        WHERE failed_at IS NOT NULL""",
    f"CREATE INDEX webcron_queue_closed ON webcron_queue (ended) WHERE {CLOSED}",
    f"""CREATE TABLE webcron_queue_totals (task text PRIMARY KEY, started {_TIME}, ended {_TIME},
        outcome text, success {_TIME}, failures integer NOT NULL)""",
]


def creation(id_type: str) -> list[str]:
    columns = [
        f"id {id_type}",
        *(f"{name} {kind}" for name, kind in FIRST_COLUMNS.items()),
        *_ADDED,
    ]
    return [
        f"CREATE TABLE webcron_queue ({', '.join(columns)})",
        # Triggers count the open runs, because counting the rows would make each insert slow.
        "CREATE TABLE webcron_queue_size (size integer NOT NULL)",
        "INSERT INTO webcron_queue_size VALUES (0)",
        *_INDEXES_AND_TOTALS,
    ]


CONVERSION = [
    *(f"ALTER TABLE webcron_queue ADD COLUMN {column}" for column in _ADDED),
    *(f"DROP INDEX webcron_queue_{name}" for name in ("key", "other_key", "due", "failed")),
    # Format 2 could leave a run marked as running, when the state that held its claim was lost.
    """UPDATE webcron_queue SET state = 'failed', failed_at = started, message = 'interrupted'
        WHERE state = 'running' AND EXISTS (SELECT 1 FROM webcron_queue AS later
            WHERE later.state = 'running' AND later.task = webcron_queue.task
            AND (later.started, later.id) > (webcron_queue.started, webcron_queue.id))""",
    *_INDEXES_AND_TOTALS,
]
