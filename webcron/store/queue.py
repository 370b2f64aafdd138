"""The queue: an indexed table, with the same SQL in SQLite and PostgreSQL."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Protocol

from msgspec.structs import asdict

from webcron.core.models import QueuedRun, QueueSummary

MAX_RUNS = 100_000
KEEP_FAILED_FOR = 30 * 86400
PAGE = 80  # Old versions of SQLite take 999 parameters in a statement.

SCHEMA = """
    CREATE TABLE webcron_queue (
        id {id_type}, key text NOT NULL, task text NOT NULL, args text NOT NULL,
        slot double precision NOT NULL, due double precision NOT NULL,
        queued_at double precision NOT NULL, state text NOT NULL, attempt integer NOT NULL,
        started double precision NOT NULL, failed_at double precision, message text NOT NULL);
    CREATE UNIQUE INDEX webcron_queue_key ON webcron_queue (key) WHERE state = 'waiting';
    CREATE INDEX webcron_queue_other_key ON webcron_queue (key) WHERE state <> 'waiting';
    CREATE INDEX webcron_queue_due ON webcron_queue (state, task, due, id);
    CREATE INDEX webcron_queue_failed ON webcron_queue (task, failed_at)
        WHERE failed_at IS NOT NULL;
    -- Triggers keep the count, because counting the rows would make each insert slow.
    CREATE TABLE webcron_queue_size (size integer NOT NULL);
    INSERT INTO webcron_queue_size VALUES (0);
"""
_FIELDS = QueuedRun.__struct_fields__[1:]
_COLUMNS = ", ".join(_FIELDS)
_SELECT = f"SELECT id, {_COLUMNS} FROM webcron_queue"
_NONE_WAITING = "NOT EXISTS (SELECT 1 FROM webcron_queue WHERE key = :key AND state = 'waiting')"
_ADD = f"""INSERT INTO webcron_queue ({_COLUMNS}) SELECT {", ".join(f":{f}" for f in _FIELDS)}
    WHERE (SELECT size FROM webcron_queue_size) < :limit OR NOT {_NONE_WAITING}
    ON CONFLICT (key) WHERE state = 'waiting'
    DO UPDATE SET {", ".join(f"{f} = excluded.{f}" for f in _FIELDS[1:])}"""
# One row for each task. The recursion steps through an index from one task's name to the next,
# so the length of the queue doesn't matter.
_FIRST_OF_EACH_TASK = f"""WITH RECURSIVE names (name) AS (
        SELECT min(task) FROM webcron_queue WHERE {{where}}
        UNION ALL SELECT (SELECT min(task) FROM webcron_queue WHERE {{where}} AND task > name)
        FROM names WHERE name IS NOT NULL)
    {_SELECT} WHERE id IN (SELECT (
        SELECT id FROM webcron_queue WHERE {{where}} AND task = name ORDER BY {{order}} LIMIT 1
    ) FROM names)"""
_FIRST_WAITING = _FIRST_OF_EACH_TASK.format(where="state = 'waiting'", order="due, id")
_LAST_FAILED = _FIRST_OF_EACH_TASK.format(where="failed_at IS NOT NULL", order="failed_at DESC")


class Database(Protocol):
    """Each statement is a transaction of its own. Parameters are written as :name."""

    def query(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]: ...

    def change(self, sql: str, values: dict[str, object]) -> bool:
        """Returns whether any row changed."""


class Queue:
    def __init__(self, database: Database) -> None:
        self._database = database

    def _select(self, sql: str, **values: object) -> list[QueuedRun]:
        return [QueuedRun(*row) for row in self._database.query(sql, values)]

    def _change(self, sql: str, **values: object) -> bool:
        return self._database.change(sql, values)

    def add(self, run: QueuedRun) -> bool:
        """Replaces a waiting run with the same key. Returns False if the queue is full."""
        return self._change(_ADD, limit=MAX_RUNS, **asdict(run))

    def summary(self) -> QueueSummary:
        waiting, failed = self._select(_FIRST_WAITING), self._select(_LAST_FAILED)
        return QueueSummary({run.task: run for run in waiting}, {run.task: run for run in failed})

    def take(self, run: QueuedRun, started: float) -> bool:
        """Mark it as running, unless it was cancelled or replaced. Safe to repeat."""
        sql = """UPDATE webcron_queue SET state = 'running', started = :started
            WHERE id = :id AND queued_at = :queued_at AND args = :args AND due = :due
            AND task = :task AND (state = 'waiting' OR started = :started)"""
        return self._change(sql, **asdict(run) | {"started": started})

    def finish(self, run: QueuedRun, after: QueuedRun | None) -> None:
        """A run that would wait again gives way to a newer one with its key."""
        is_ours = "id = :id AND state = 'running' AND started = :started"
        if after:
            changes = ", ".join(f"{field} = :{field}" for field in _FIELDS)
            key_is_free = _NONE_WAITING if after.state == "waiting" else "1 = 1"
            sql = f"UPDATE webcron_queue SET {changes} WHERE {is_ours} AND {key_is_free}"
            if self._change(sql, **asdict(after)):
                return
        self._change(f"DELETE FROM webcron_queue WHERE {is_ours}", id=run.id, started=run.started)

    def running(self) -> list[QueuedRun]:
        return self._select(f"{_SELECT} WHERE state = 'running'")

    def find(self, key: str) -> list[QueuedRun]:
        both = (f"{_SELECT} WHERE key = :key AND state {test} 'waiting'" for test in ("=", "<>"))
        return self._select(" UNION ALL ".join(both) + " ORDER BY id", key=key)

    def cancel(self, run: QueuedRun) -> bool:
        """Unless it has started meanwhile."""
        sql = "DELETE FROM webcron_queue WHERE id = :id AND state = :state"
        return self._change(sql, id=run.id, state=run.state)

    def retry(self, run: QueuedRun, now: float) -> bool:
        sql = f"""UPDATE webcron_queue SET state = 'waiting', due = :now, attempt = 1
            WHERE id = :id AND state = 'failed' AND {_NONE_WAITING}"""
        return self._change(sql, id=run.id, key=run.key, now=now)

    def delete_expired(self, now: float) -> None:
        sql = "DELETE FROM webcron_queue WHERE state = 'failed' AND failed_at < :oldest"
        self._change(sql, oldest=now - KEEP_FAILED_FOR)

    def delete_task(self, task_id: str) -> None:
        for state in ("waiting", "failed"):
            sql = "DELETE FROM webcron_queue WHERE state = :state AND task = :task"
            self._change(sql, state=state, task=task_id)

    def size(self) -> int:
        return int(self._database.query("SELECT size FROM webcron_queue_size", {})[0][0])

    def page(self, offset: int, limit: int) -> list[QueuedRun]:
        """The failed ones first, then the running ones, then the rest by due time."""
        order = "ORDER BY state, due, id LIMIT :limit OFFSET :offset"
        sql = (
            f"{_SELECT} WHERE id IN (SELECT id FROM webcron_queue {order}) ORDER BY state, due, id"
        )
        return self._select(sql, limit=limit, offset=offset)

    def by_due_time(self) -> Iterator[QueuedRun]:
        ids = [
            row[0]
            for row in self._database.query("SELECT id FROM webcron_queue ORDER BY due, id", {})
        ]
        for first in range(0, len(ids), 250):
            page = ", ".join(map(str, ids[first : first + 250]))
            yield from self._select(f"{_SELECT} WHERE id IN ({page}) ORDER BY due, id")

    def __iter__(self) -> Iterator[QueuedRun]:
        """In the order in which they were queued, a page at a time."""
        last = 0
        while page := self._select(f"{_SELECT} WHERE id > :last ORDER BY id LIMIT 250", last=last):
            yield from page
            last = page[-1].id

    def replace_all(self, runs: Iterable[QueuedRun]) -> None:
        some = "SELECT id FROM webcron_queue LIMIT 5000"
        while self._change(f"DELETE FROM webcron_queue WHERE id IN ({some})"):
            pass
        remaining = iter(runs)
        while page := list(islice(remaining, PAGE)):
            rows = ", ".join(
                f"({', '.join(f':{f}{n}' for f in _FIELDS)})" for n in range(len(page))
            )
            values = {f"{f}{n}": getattr(run, f) for n, run in enumerate(page) for f in _FIELDS}
            sql = f"INSERT INTO webcron_queue ({_COLUMNS}) VALUES {rows} ON CONFLICT DO NOTHING"
            self._change(sql, **values)
