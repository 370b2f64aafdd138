"""Telling everyone of a pass's attempts: the history, the logs and the waiting worker."""

import os
from contextlib import suppress

from msgspec.structs import replace

from webcron.core import fates
from webcron.core.attempts import FAILURES, QUEUE, AttemptResult, HistoryEntry, RunningAttempt
from webcron.core.outcomes import INTERRUPTED, STOPPED, history_entry, result_in
from webcron.core.state import TaskState
from webcron.queue.models import QueuedRun
from webcron.runner.protocol import Progress
from webcron.store import StoreError, running_attempt
from webcron.store.history import History
from webcron.store.state import StateStore
from webcron.text import iso, one_line, quoted, shorten_bytes

# With JSON's escapes, the text must still fit into one atomic write to a pipe.
MAX_LINE_BYTES, MAX_OUTPUT_BYTES = 700, 1200


class Recorder:
    def __init__(self, state_store: StateStore, server_log: int | None) -> None:
        self._state_store, self._store = state_store, state_store.store
        self._server_log = server_log
        self.error: str | None = None  # Why the history can't be written.
        self._unwritten: list[tuple[str, HistoryEntry]] = []

    def add(self, task_id: str, entry: HistoryEntry) -> None:
        try:
            self._append(task_id, entry)
        except StoreError as error:
            self.error = str(error)
            self._unwritten.append((task_id, entry))
        brief = replace(
            entry, message="", output="", key=None, args="", label="", value=None, error_type=""
        )
        line, output = _log_line(entry), entry.output * (entry.outcome in FAILURES)
        with suppress(StoreError):
            self._store.log(line)
        progress = Progress(run=brief, log=_log_text(line, output))
        if self._server_log:
            with suppress(OSError):
                os.write(self._server_log, progress.log.encode())
            progress.log = ""
        progress.send()

    def retry_unwritten(self) -> None:
        """Write the entries that `add` could not. A failed write may still have stored one."""
        for task_id, entry in self._unwritten:
            with suppress(StoreError):
                if not self._last_entry(task_id, entry.started):
                    self._append(task_id, entry)

    def add_skips(self, record: TaskState) -> bool:
        """Move the task's skipped slots to its history. Return whether that has worked."""
        try:
            history = self._store.history([record.id])
            for entry in fates.unrecorded(record, record.position.skips, history):
                self._append(record.id, entry)
        except StoreError as error:
            self.error = str(error)
        return not self.error

    def _append(self, task_id: str, entry: HistoryEntry) -> None:
        state = self._state_store.state
        record = state.by_id(task_id)
        History(self._store, state.meta.store_id).add(
            replace(entry, task=task_id),
            record.task.timezone if record else "UTC",
            durable=entry.source != QUEUE,  # A queued run's row is its record.
        )

    def _last_entry(self, task_id: str, started: float) -> HistoryEntry | None:
        """Return the task's newest entry, if it is of the attempt that started then."""
        newest = self._store.history([task_id], 1)
        return next((entry for entry in newest if entry.started == started), None)

    def result_of_dead_attempt(
        self, record: TaskState, attempt: RunningAttempt, run: QueuedRun | None = None
    ) -> AttemptResult:
        """Return its result from the history, which is written first, or else record it now."""
        if entry := self._last_entry(record.id, attempt.started):
            return result_in(entry)
        result = STOPPED if running_attempt.is_stop_requested(self._store, attempt) else INTERRUPTED
        result = replace(result, output=running_attempt.read_output(self._store, attempt))
        self.add(record.id, history_entry(record.task.name, attempt, result, run))
        return result


def _log_line(entry: HistoryEntry) -> str:
    missed = f", {entry.missed} missed" if entry.missed else ""
    key = "" if entry.key is None else f"key {quoted(entry.key)}, "
    key += entry.label and f"{entry.label}, "
    return one_line(
        f"[{iso(entry.started // 1)}] {entry.task}: {entry.outcome} in {entry.seconds:.2f}s "
        f"({key}slot {iso(entry.slot)}, attempt {entry.attempt}{missed}) {entry.message}"
    ).rstrip()


def _log_text(line: str, output: str) -> str:
    """`line` with the end of a failure's output, marked so that it can't pass for a log line."""
    lines = output[-MAX_OUTPUT_BYTES:].splitlines()
    marked = [f"  | {shorten_bytes(one, 300)}\n" for one in lines]
    while len("".join(marked).encode()) > MAX_OUTPUT_BYTES:
        del marked[0]
    return f"{shorten_bytes(line, MAX_LINE_BYTES)}\n{''.join(marked)}"
