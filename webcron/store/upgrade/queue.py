"""The statements that convert a queue's table of format 2 or 3, in SQLite and PostgreSQL."""

from collections.abc import Collection

from webcron.queue import schema

_FROM_FORMAT_2 = [
    *(f"DROP INDEX webcron_queue_{name}" for name in ("key", "other_key", "due", "failed")),
    # Format 2 could leave a run marked as running, when the state that held its claim was lost.
    """UPDATE webcron_queue SET state = 'failed', failed_at = started, message = 'interrupted'
        WHERE state = 'running' AND EXISTS (SELECT 1 FROM webcron_queue AS later
            WHERE later.state = 'running' AND later.task = webcron_queue.task
            AND (later.started, later.id) > (webcron_queue.started, webcron_queue.id))""",
    *schema.INDEXES_AND_TOTALS,
]
_FROM_FORMAT_3 = [f"ALTER TABLE webcron_queue_totals ADD COLUMN {schema.LAST_FAILURE_COLUMN}"]


def format_of(columns: Collection[str]) -> int:
    return 4 if "task_name" in columns else 3 if "priority" in columns else 2


def conversion(columns: Collection[str], triggers: list[str]) -> list[str]:
    """For a table with these columns. Its old triggers must be dropped first."""
    added = [f"{name} {kind}" for name, kind in schema.COLUMNS.items() if name not in columns]
    return [
        *(f"ALTER TABLE webcron_queue ADD COLUMN {column}" for column in added),
        *(_FROM_FORMAT_2 if format_of(columns) == 2 else _FROM_FORMAT_3),
        *schema.COUNTERS,
        *triggers,
        schema.NAME_INDEX,
    ]
