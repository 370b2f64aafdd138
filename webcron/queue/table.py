"""The queue: an indexed table, with the same SQL in SQLite and PostgreSQL."""

import json
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol

from msgspec import Struct
from msgspec.structs import asdict, astuple, replace

from webcron.core.due import CLOCK_CORRECTION
from webcron.core.outcomes import INTERRUPTED
from webcron.queue import health as queue_health
from webcron.queue.models import (
    LEFT_OUT,
    MAX_SMALL_SIZE,
    FailedRuns,
    QueuedRun,
    QueueSummary,
    QueueTotals,
    size_of,
)
from webcron.queue.schema import CLOSED, KIND, NAME_AND_TASK

KEEP_FAILED_FOR, KEEP_CLOSED_FOR = 30 * 86400, 7 * 86400
MAX_CLOSED = 10_000
OPEN_STATES = ("waiting", "running", "failed")
NEWEST_FAILURES = 5
MAX_PARAMETERS = 999  # In one statement, in old versions of SQLite.
MAX_INSERT_SIZE = 2**20  # A statement ends with the row that passes it.

_RESTORE_MARK = "restore "  # Begins the token of a run that a restore has replaced.
_FIELDS = QueuedRun.__struct_fields__[1:]
_TOTALS_FIELDS = QueueTotals.__struct_fields__
_COLUMNS = ", ".join(_FIELDS)
_SELECT_WHOLE = f"SELECT id, {_COLUMNS} FROM webcron_queue"
_IF_SMALL = f"CASE WHEN {{0}}_size > {MAX_SMALL_SIZE} THEN '{LEFT_OUT}' ELSE {{0}} END"
_SMALL_COLUMNS = ", ".join(_IF_SMALL.format(f) if f in ("args", "value") else f for f in _FIELDS)
_SELECT = f"SELECT id, {_SMALL_COLUMNS} FROM webcron_queue AS run"
_STORED = (*_FIELDS, "args_size", "value_size")
_SAME_KEY = "FROM webcron_queue WHERE key = :key AND task = :task AND state = 'waiting'"
_KEY_IS_FREE = f"NOT EXISTS (SELECT 1 {_SAME_KEY})"
_REPLACED_SIZE = f"coalesce((SELECT args_size {_SAME_KEY}), 0)"
_NEXT_SERIAL = "(SELECT serial + 1 FROM webcron_queue_size)"
_GIVEN = [name for name in _STORED if name != "serial"]
_ADD = f"""INSERT INTO webcron_queue ({", ".join(_GIVEN)}, serial)
    SELECT :{", :".join(_GIVEN)}, serial + 1 FROM webcron_queue_size
    WHERE (size < :max_runs OR NOT {_KEY_IS_FREE})
        AND (bytes + :args_size <= :max_bytes
            OR bytes + :args_size - {_REPLACED_SIZE} <= :max_bytes)
    ON CONFLICT (key, task) WHERE state = 'waiting'
    DO UPDATE SET {", ".join(f"{f} = excluded.{f}" for f in _STORED[2:])}"""
_FIRST_WAITING = f"""SELECT id FROM webcron_queue AS later WHERE state = 'waiting' AND %s
    ORDER BY {KIND}, due, id LIMIT 1"""
# The recursion steps through an index from one kind of run to the next, so the length of the
# queue doesn't matter.
_NEXT_KIND = f"{KIND} > (SELECT {KIND} FROM webcron_queue WHERE id = first_id)"
_FIRST_AND_RUNNING = f"""WITH RECURSIVE firsts (first_id) AS (
        SELECT ({_FIRST_WAITING % "true"})
        UNION ALL SELECT ({_FIRST_WAITING % _NEXT_KIND})
        FROM firsts WHERE first_id IS NOT NULL)
    {_SELECT} WHERE id IN (SELECT first_id FROM firsts
        UNION ALL SELECT id FROM webcron_queue AS run WHERE state = 'running')"""
_FIRST_NAME = f"""SELECT {NAME_AND_TASK} FROM webcron_queue WHERE {NAME_AND_TASK} > %s
    ORDER BY 1 LIMIT 1"""
_NAMES = f"""WITH RECURSIVE names (pair) AS (SELECT ({_FIRST_NAME % "''"})
        UNION ALL SELECT ({_FIRST_NAME % "pair"}) FROM names WHERE pair IS NOT NULL)
    SELECT pair FROM names WHERE pair IS NOT NULL"""
_ENDED_FIELDS = "slot due attempt failed_at message waits_for_hit ended outcome errors"
_SET_ENDED = ", ".join(f"{f} = :{f}" for f in _ENDED_FIELDS.split())
_SET_VALUE = "value = :value, value_size = :value_size"
# A run that would wait again gives way to a newer one with its key.
_STATE_UNLESS_CANCELLED = f"""CASE WHEN no_retry OR (:state = 'waiting' AND NOT {_KEY_IS_FREE})
    THEN 'cancelled' ELSE :state END"""
_HAS_TEXT = """(lower(key || '\n' || label || '\n' || args) LIKE lower(:text) ESCAPE '!'
    OR (:json_text <> :text AND lower(args) LIKE lower(:json_text) ESCAPE '!'))"""
_IS_OUR_CLAIM = "id = :id AND token = :token AND state = 'running' AND {holds_lock}"


class Database(Protocol):
    """Each statement is a transaction of its own. Parameters are written as :name."""

    def query(self, sql: str, values: dict[str, object]) -> list[tuple[Any, ...]]: ...

    def change(self, sql: str, values: dict[str, object], *, durable: bool = True) -> int:
        """Returns how many rows changed. `{holds_lock}` tests that a lane's lock is still ours."""

    def sync_queue(self) -> None:
        """Make all changes durable."""

    def queue_columns(self) -> list[str]: ...

    def convert_queue(self) -> None:
        """Convert the table in one transaction, and keep a copy. An old runner can go on."""


class RunFilter(Struct, frozen=True):
    """A field that is empty matches every run."""

    states: Sequence[str] = OPEN_STATES
    task: str | None = None  # Its id.
    key: str | None = None
    id: int | None = None
    queued_by: float | None = None
    unadopted: Sequence[str] = ()  # Unknown task ids whose runs belong to `task`.
    text: str = ""  # Part of the key, the label or the arguments.

    def sql(self) -> tuple[str, dict[str, object]]:
        values = {name: value for name, value in asdict(self).items() if value is not None}
        tasks = [values.pop("task"), *self.unadopted] if self.task is not None else []
        del values["states"], values["unadopted"], values["text"]
        tests = ["queued_at <= :queued_by" if n == "queued_by" else f"{n} = :{n}" for n in values]
        for column, choices in (("state", self.states), ("task", tasks)):
            named = {f"{column}{n}": choice for n, choice in enumerate(choices)}
            tests += [f"{column} IN (:{', :'.join(named)})"] if named else []
            values |= named
        if self.text:
            tests.append(_HAS_TEXT)
            in_json = json.dumps(self.text, ensure_ascii=False)[1:-1]
            values |= {"text": _like_pattern(self.text), "json_text": _like_pattern(in_json)}
        return " AND ".join(tests) or "true", values


def _like_pattern(part: str) -> str:
    return "%" + re.sub("[%_!]", r"!\g<0>", part) + "%"


def new_token() -> str:
    return os.urandom(8).hex()


class Queue:
    """A table of an earlier format is converted at the first change. Until then a copy is read."""

    def __init__(self, database: Database) -> None:
        self._database, self._is_converted = database, False

    @property
    def _is_old(self) -> bool:
        self._is_converted = self._is_converted or "task_name" in self._database.queue_columns()
        return not self._is_converted

    @cached_property
    def _converted_copy(self) -> Database:
        from webcron.queue.memory import MemoryDatabase  # SQLite is optional with PostgreSQL.

        old, copy = self._database, Queue(MemoryDatabase())
        columns = old.queue_columns()
        rows = old.query(f"SELECT {', '.join(columns)} FROM webcron_queue", {})
        copy._insert("webcron_queue", columns, rows)
        if "priority" in columns:  # Format 2 had no totals, and format 3 lacks their last field.
            fields = _TOTALS_FIELDS[:-1]
            rows = old.query(f"SELECT {', '.join(fields)} FROM webcron_queue_totals", {})
            copy._insert("webcron_queue_totals", fields, rows)
        return copy._database

    def _query(self, sql: str, **values: object) -> list[tuple[Any, ...]]:
        return (self._converted_copy if self._is_old else self._database).query(sql, values)

    def _select(self, sql: str, **values: object) -> list[QueuedRun]:
        return [_run_of(row) for row in self._query(sql, **values)]

    def _change(self, sql: str, *, durable: bool = True, **values: object) -> int:
        self.convert()
        return self._database.change(sql, values, durable=durable)

    def convert(self) -> None:
        if self._is_old:
            self._database.convert_queue()

    def add(self, run: QueuedRun) -> bool:
        """Replaces the task's waiting run with the same key. Returns False if the queue is full."""
        values = _values_of(replace(run, uid=new_token()))
        values.update(
            token=new_token(), max_runs=queue_health.MAX_RUNS, max_bytes=queue_health.MAX_BYTES
        )
        while not self._change(_ADD, **values):
            [(replaced,)] = self._query(f"SELECT {_REPLACED_SIZE}", key=run.key, task=run.task)
            if not self._make_room(values["args_size"] - replaced):
                # Another process may have made room since the first try.
                return bool(self._change(_ADD, **values))
        return True

    def _make_room(self, needed: int) -> bool:
        """Delete the oldest finished runs, if that makes room for `needed` bytes."""
        sql = f"SELECT id, args_size + value_size FROM webcron_queue WHERE {CLOSED} ORDER BY ended"
        if (excess := self.bytes() + needed - queue_health.MAX_BYTES) <= 0:
            return False
        for limit in (" LIMIT 50", ""):  # Mostly, a few are enough.
            ids, freed = [], 0
            for run_id, size in self._query(sql + limit):
                ids.append(run_id)
                if (freed := freed + size) >= excess:
                    delete = f"DELETE FROM webcron_queue WHERE {CLOSED} AND id IN"
                    for some in _batches(ids, 2000):
                        self._change(f"{delete} ({some})", durable=False)
                    return True
        return False

    def claim(self, seen: QueuedRun, run: QueuedRun) -> QueuedRun | None:
        """Mark a run as running, unless it has changed or its task is running. Safe to repeat.

        Returns `run` with its arguments, even if they were left out.
        """
        sql = """UPDATE webcron_queue SET state = 'running', token = :token, lane = :lane,
            started = :started, deadline = :deadline, outcome = ''
            WHERE id = :id AND ((state = 'waiting' AND token = :seen) OR token = :token)
            AND {holds_lock}"""
        if not self._change(sql, seen=seen.token, **asdict(run)):
            return None
        return self._whole(run)

    def save_value(self, run: QueuedRun, value: str) -> None:
        """Put a value into its running row. `finish` keeps it, if it is given LEFT_OUT."""
        self._make_room(size := size_of(value))
        sql = f"UPDATE webcron_queue SET {_SET_VALUE} WHERE {_IS_OUR_CLAIM}"
        # Durable, because the history's entry for the attempt will rely on it.
        self._change(sql, id=run.id, token=run.token, value=value, value_size=size)

    def finish(self, run: QueuedRun) -> None:
        """Save the end of an attempt. The next claim or `sync` makes that durable."""
        state = "'done'" if run.state == "done" else _STATE_UNLESS_CANCELLED
        changes = _SET_ENDED if run.value == LEFT_OUT else f"{_SET_ENDED}, {_SET_VALUE}"
        sql = f"UPDATE webcron_queue SET state = {state}, {changes} WHERE {_IS_OUR_CLAIM}"
        values: dict[str, Any] = asdict(run) | {"value_size": size_of(run.value)}
        # The second try is for a run with its key that was being queued at the same moment.
        _ = self._change(sql, durable=False, **values) or self._change(sql, **values)

    def sync(self) -> None:
        self._database.sync_queue()

    def with_next_runs(self, summary: QueueSummary) -> QueueSummary:
        """Reads only what each run changes: which runs are next, and which are running."""
        waiting: dict[str, list[QueuedRun]] = {}
        running = {}
        for run in self._select(_FIRST_AND_RUNNING):
            if run.state == "running":
                running[run.task] = run
            else:
                waiting.setdefault(run.task, []).append(run)
        return replace(summary, waiting=waiting, running=running)

    def summary(self) -> QueueSummary:
        counts = """SELECT task, sum(CASE state WHEN 'failed' THEN 1 ELSE 0 END) FROM webcron_queue
            WHERE failed_at IS NOT NULL AND state <> 'cancelled' GROUP BY task"""
        newest = f"""{_SELECT} WHERE task = :task AND state = 'failed' AND failed_at IS NOT NULL
            ORDER BY failed_at DESC LIMIT {NEWEST_FAILURES}"""
        # First, so that an attempt that ends meanwhile is seen as running or in the totals.
        summary, failed = self.with_next_runs(QueueSummary()), {}
        totals = {one.task: _without_future_times(one) for one in self.totals()}
        for task, count in self._query(counts):
            runs = self._select(newest, task=task)
            failed[task] = FailedRuns(count if len(runs) == NEWEST_FAILURES else len(runs), runs)
        return replace(summary, totals=totals, failed=failed, size=self.size(), names=self.names())

    def totals(self) -> list[QueueTotals]:
        sql = f"SELECT {', '.join(_TOTALS_FIELDS)} FROM webcron_queue_totals"
        return [QueueTotals(*row) for row in self._query(sql)]

    def names(self) -> dict[str, list[str]]:
        """For each task id, the names that its runs were queued under."""
        names: dict[str, list[str]] = {}
        for (pair,) in self._query(_NAMES):
            name, _, task = pair.partition("\n")
            # Before format 4, an id was the task's first name, at most with a second line.
            names.setdefault(task, []).append(name or task.partition("\n")[0])
        return names

    def adopt(self, old: str, new: str, name: str, now: float) -> None:
        """Give one task id's runs to another. Of two waiting runs with one key, the newer stays."""
        cancel = """UPDATE webcron_queue SET state = 'cancelled', ended = :now
            WHERE state = 'waiting' AND task IN (:old, :new) AND EXISTS (
                SELECT 1 FROM webcron_queue AS other WHERE other.key = webcron_queue.key
                AND other.state = 'waiting' AND other.task IN (:old, :new)
                AND (other.queued_at, other.id) > (webcron_queue.queued_at, webcron_queue.id))"""
        move = """UPDATE webcron_queue SET task = :new, task_name = :name WHERE id IN (
            SELECT id FROM webcron_queue WHERE task = :old AND (state <> 'running' OR NOT EXISTS (
                SELECT 1 FROM webcron_queue WHERE task = :new AND state = 'running')) LIMIT 2000)"""
        self._change(cancel, old=old, new=new, now=now)
        while self._change(move, old=old, new=new, name=name):
            pass
        # If the new id has totals of its own, this changes nothing.
        self._change(
            "UPDATE webcron_queue_totals SET task = :new WHERE task = :old", old=old, new=new
        )

    def count_due(self, now: float) -> dict[str, int]:
        """By task."""
        sql = "SELECT task, count(*) FROM webcron_queue WHERE state = 'waiting' AND due <= :now"
        return dict(self._query(f"{sql} GROUP BY task", now=now))

    def newest(self, which: RunFilter) -> QueuedRun | None:
        test, values = which.sql()
        runs = self._select(
            f"{_SELECT} WHERE {test} ORDER BY queued_at DESC, id DESC LIMIT 1", **values
        )
        return self._whole(runs[0]) if runs else None

    def _whole(self, run: QueuedRun) -> QueuedRun | None:
        """Read the row again if anything was left out. None if it has gone since."""
        if LEFT_OUT not in (run.args, run.value):
            return run
        return next(iter(self._select(f"{_SELECT_WHOLE} WHERE id = :id", id=run.id)), None)

    def count(self, which: RunFilter) -> int:
        test, values = which.sql()
        return int(self._query(f"SELECT count(*) FROM webcron_queue WHERE {test}", **values)[0][0])

    def cancel(self, which: RunFilter, now: float, mark: str) -> Counter[str]:
        """Cancel runs, and count them by their former state. `uncancel` finds them by `mark`."""
        changes = {
            "waiting": "state = 'cancelled', ended = :now, token = :mark",
            "failed": "state = 'cancelled', ended = :now, token = :mark",
            "running": "no_retry = true",  # Last, for a run that starts meanwhile.
        }
        counts: Counter[str] = Counter()
        for state, change in changes.items():
            if state in which.states:
                ids = [row[0] for row in self._rows("id", replace(which, states=[state]))]
                counts[state] = self._change_all(ids, state, change, now=now, mark=mark + state)
        return +counts

    def uncancel(self, mark: str) -> int:
        """Undo a `cancel`, except for a waiting run whose key has been used again."""
        sql = f"SELECT id, task, key FROM webcron_queue WHERE {CLOSED} AND token = :token"
        is_newest = """AND NOT EXISTS (SELECT 1 FROM webcron_queue AS other
            WHERE other.key = webcron_queue.key AND other.task = webcron_queue.task
            AND other.queued_at > webcron_queue.ended AND other.state <> 'cancelled')"""
        failed = self._query(sql, token=f"{mark}failed")
        waiting = self._query(f"{sql} {is_newest}", token=f"{mark}waiting")
        count = self._change_all([row[0] for row in failed], "cancelled", "state = 'failed'")
        return count + self._requeue(waiting, "cancelled", "")

    def retry(self, which: RunFilter, now: float) -> int:
        """Queue failed runs again, except where the task has a waiting run with the same key."""
        rows = self._rows("id, task, key", replace(which, states=["failed"]))
        return self._requeue(
            rows, "failed", ", due = :now, attempt = 1, waits_for_hit = false", now=now
        )

    def _requeue(self, rows: list[tuple[Any, ...]], state: str, more: str, **values: object) -> int:
        newest_of_each_key = {(task, key): run_id for run_id, task, key in sorted(rows)}
        is_free = """AND NOT EXISTS (SELECT 1 FROM webcron_queue AS other
            WHERE other.state = 'waiting' AND other.key = webcron_queue.key
            AND other.task = webcron_queue.task)"""
        change = f"state = 'waiting', token = :token, serial = {_NEXT_SERIAL}{more}"
        ids = list(newest_of_each_key.values())
        return self._change_all(ids, state, change, is_free, token=new_token(), **values)

    def _change_all(
        self, ids: list[int], state: str, change: str, test: str = "", **values: Any
    ) -> int:
        """Update these rows in batches, so that no statement outlasts the time limit."""
        sql = f"UPDATE webcron_queue SET {change} WHERE state = :state {test} AND id IN"
        return sum(
            self._change(f"{sql} ({some})", state=state, **values) for some in _batches(ids, 2000)
        )

    def _rows(self, columns: str, which: RunFilter, order: str = "") -> list[tuple[Any, ...]]:
        test, values = which.sql()
        return self._query(f"SELECT {columns} FROM webcron_queue WHERE {test} {order}", **values)

    def delete_expired(self, now: float) -> None:
        sql = f"""DELETE FROM webcron_queue WHERE id IN (
            SELECT id FROM webcron_queue WHERE state = 'failed' AND failed_at < :failed_before
            UNION ALL SELECT id FROM webcron_queue WHERE {CLOSED} AND ended < :closed_before
            UNION ALL SELECT id FROM (SELECT id FROM webcron_queue WHERE {CLOSED}
                ORDER BY ended DESC LIMIT 1000000 OFFSET {MAX_CLOSED}) AS oldest)"""
        self._change(
            sql,
            durable=False,
            failed_before=now - KEEP_FAILED_FOR,
            closed_before=now - KEEP_CLOSED_FOR,
        )
        self._make_room(0)  # Small values are saved without a test of the limit.

    def delete_task(self, task_id: str) -> None:
        for table in ("webcron_queue", "webcron_queue_totals"):
            self._change(f"DELETE FROM {table} WHERE task = :task", task=task_id)

    def size(self) -> int:
        """How many runs are waiting, running or failed."""
        return int(self._query("SELECT size FROM webcron_queue_size")[0][0])

    def bytes(self) -> int:
        """The size of all arguments and values, except those from before format 4."""
        return int(self._query("SELECT bytes FROM webcron_queue_size")[0][0])

    def last_serial(self) -> int:
        """Each run that is added, replaced, requeued or restored from now on has a greater one."""
        return int(self._query("SELECT serial FROM webcron_queue_size")[0][0])

    def page(self, which: RunFilter, offset: int, limit: int) -> list[QueuedRun]:
        """Failed, running and waiting runs by due time, and then the others, newest first."""
        order = f"ORDER BY {CLOSED}, CASE WHEN {CLOSED} THEN -ended ELSE 0 END, state, due, id"
        rows = self._rows("id", which, f"{order} LIMIT {limit} OFFSET {offset}")
        return list(self._by_ids([row[0] for row in rows]))

    def by_due_time(self, which: RunFilter) -> Iterator[QueuedRun]:
        """Whole runs. Only one large run is in memory at a time."""
        ids = [row[0] for row in self._rows("id", which, "ORDER BY due, id")]
        return filter(None, map(self._whole, self._by_ids(ids)))

    def _by_ids(self, ids: list[int]) -> Iterator[QueuedRun]:
        places = {run_id: place for place, run_id in enumerate(ids)}
        for some in _batches(ids, 250):
            yield from sorted(
                self._select(f"{_SELECT} WHERE id IN ({some})"), key=lambda run: places[run.id]
            )

    def __iter__(self) -> Iterator[QueuedRun]:
        """All rows, in the order in which they were queued, a page at a time."""
        last = 0
        while page := self._select(f"{_SELECT} WHERE id > :last ORDER BY id LIMIT 250", last=last):
            yield from filter(None, map(self._whole, page))
            last = page[-1].id

    def merge(
        self, runs: Iterable[QueuedRun], totals: Iterable[QueueTotals] = (), now: float = 0
    ) -> None:
        """Add a backup's unknown runs, and end those that it shows as ended. Safe to repeat."""
        known: dict[str, tuple[int, str, bool]] = {}
        newest: dict[tuple[str, str], tuple[float, int, str]] = {}
        for one in self:
            known[one.identity] = one.id, one.state, one.failed_at is not None
            place = one.task, one.key
            newest[place] = max(newest.get(place, (0, 0, "")), (one.queued_at, one.id, one.state))

        running = self.with_next_runs(QueueSummary()).running

        def new_runs() -> Iterator[QueuedRun]:
            for run in runs:
                queued_at, run_id, state = newest.get((run.task, run.key), (0, 0, ""))
                if run.identity in known:
                    self._end_like(run, *known[run.identity])
                elif run.state == "running" and run.task in running:  # A task has one such row.
                    yield replace(run, state="failed", failed_at=now, message=INTERRUPTED.message)
                elif run.state != "waiting":
                    yield run
                elif run.queued_at >= queued_at:  # As in `add`, the newer run replaces the older.
                    if state == "waiting":
                        older = RunFilter(["waiting"], id=run_id, queued_by=queued_at)
                        self.cancel(older, now, _mark_of_restore(now))
                    yield run

        serial = self.last_serial() + 1
        added = (replace(run, serial=serial, restored_at=now) for run in new_runs())
        self._insert("webcron_queue", _STORED, (tuple(_values_of(r).values())[1:] for r in added))
        for some in totals:
            sql = "DELETE FROM webcron_queue_totals WHERE task = :task AND ended < :ended"
            self._change(sql, durable=False, task=some.task, ended=some.ended)
            self._insert("webcron_queue_totals", _TOTALS_FIELDS, [astuple(some)])
        self.sync()

    def _end_like(self, ended: QueuedRun, run_id: int, state: str, has_failed: bool) -> None:
        """A failure ends only a run that has not failed here, because that may be a retry."""
        is_over = ended.state not in OPEN_STATES or (ended.state == "failed" and not has_failed)
        if is_over and state in OPEN_STATES:
            sql = f"""UPDATE webcron_queue SET state = :state, started = :started, {_SET_ENDED},
                {_SET_VALUE} WHERE id = :id AND uid = :uid"""
            self._change(sql, durable=False, **_values_of(replace(ended, id=run_id)))

    def cancel_restored(self, since: float, now: float) -> None:
        """Cancel the waiting runs that restores added from `since` until before `now`.

        They get another uid, so that a further restore can add them again. The runs that they
        replaced wait again.
        """
        sql = """SELECT id FROM webcron_queue
            WHERE state = 'waiting' AND restored_at >= :since AND restored_at < :now"""
        ids = [row[0] for row in self._query(sql, since=since, now=now)]
        change = "state = 'cancelled', ended = :now, uid = :uid || CAST(id AS text)"
        self._change_all(ids, "waiting", change, now=now, uid=new_token())
        sql = f"""SELECT DISTINCT ended FROM webcron_queue
            WHERE {CLOSED} AND ended >= :since AND ended < :now
            AND substr(token, 1, {len(_RESTORE_MARK)}) = '{_RESTORE_MARK}'"""
        for (began,) in self._query(sql, since=since, now=now):
            self.uncancel(_mark_of_restore(began))

    def _insert(self, table: str, fields: Sequence[str], items: Iterable[tuple[Any, ...]]) -> None:
        for page in _pages(items, MAX_PARAMETERS // len(fields)):
            rows = ", ".join(f"({', '.join(f':{f}{n}' for f in fields)})" for n in range(len(page)))
            values = {f"{f}{n}": row[i] for n, row in enumerate(page) for i, f in enumerate(fields)}
            sql = f"INSERT INTO {table} ({', '.join(fields)}) VALUES {rows} ON CONFLICT DO NOTHING"
            self._change(sql, durable=False, **values)


def _mark_of_restore(began: float) -> str:
    return f"{_RESTORE_MARK}{began} "


def _values_of(run: QueuedRun) -> dict[str, Any]:
    return asdict(run) | {"args_size": size_of(run.args), "value_size": size_of(run.value)}


def _pages(rows: Iterable[tuple[Any, ...]], length: int) -> Iterator[list[tuple[Any, ...]]]:
    page, size = [], 0
    for row in rows:
        page.append(row)
        size += sum(len(one) for one in row if isinstance(one, str))
        if len(page) == length or size > MAX_INSERT_SIZE:
            yield page
            page, size = [], 0
    if page:
        yield page


def _batches(ids: list[int], size: int) -> Iterator[str]:
    return (", ".join(map(str, ids[first : first + size])) for first in range(0, len(ids), size))


def _run_of(row: tuple[Any, ...]) -> QueuedRun:
    run = QueuedRun(*row)
    # SQLite has no booleans.
    return replace(run, waits_for_hit=bool(run.waits_for_hit), no_retry=bool(run.no_retry))


def _without_future_times(totals: QueueTotals) -> QueueTotals:
    """Drop the times of a clock that was ahead. They would hold up a task with "min_gap"."""
    is_ahead = totals.ended > time.time() + CLOCK_CORRECTION
    return QueueTotals(totals.task, failures=totals.failures) if is_ahead else totals
