"""Reading a tasks file into the state: new, renamed and removed tasks."""

import hashlib
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from webcron.alerts import rules as alert_rules
from webcron.core import pauses
from webcron.core.edits import UNDO_WITHIN, redefine
from webcron.core.problems import Problem
from webcron.core.schedules import After
from webcron.core.state import Definition, Meta, Position, State, TaskState
from webcron.core.task import Options, Task

MAX_FILE_SWITCHES = 6


class ParsedFile(Struct):
    """What a tasks file says. If `options` is None, the file is unusable as a whole."""

    options: Options | None = None
    raw_entries: dict[str, dict[str, Any]] = field(default_factory=dict)  # Valid or not, by name.
    tasks: dict[str, Task] = field(default_factory=dict)  # The valid ones.
    renamed_from: dict[str, str] = field(default_factory=dict)
    has_nameless: bool = False
    missing: bool = False
    problems: list[Problem] = field(default_factory=list)


def apply_file(state: State, parsed: ParsedFile, now: float) -> None:
    state.meta.file_problems, state.meta.file_missing = parsed.problems, parsed.missing
    if parsed.options is None:
        for name in state.tasks_with_lost_zone():
            state.tasks[name] = state.tasks[name].with_definition(broken=True)
        return
    if state.options.notify and not parsed.options.notify:
        alert_rules.add_last_message(state, state.options.notify, now)
    state.meta.options = parsed.options
    before, state.tasks = _apply_renames(state, parsed, now), {}
    # Not random, so that a sync in memory gives the ids that the next saved sync will give.
    seed = f"{state.meta.store_id} {state.meta.tasks_added}"
    state.meta.tasks_added += len(parsed.raw_entries.keys() - before.keys())
    for name, raw_entry in parsed.raw_entries.items():
        record = before.pop(name, None) or new_task(name, now, seed)
        if old_name := _new_rename(parsed, name, record):
            record = record.with_definition(former_name=old_name, renamed_at=now)
        elif record.definition.former_name and record.definition.renamed_at is None:
            record = record.with_definition(renamed_at=now)
        record = _bring_back(pauses.end_timed_pause(record, now), now)
        task = parsed.tasks.get(name)
        record = redefine(record, task, raw_entry, now) if task else record
        state.tasks[name] = record.with_definition(raw_entry=raw_entry, broken=task is None)
    for name, record in before.items():
        if not record.is_removed:
            # An entry with no readable name may be this task, which must then keep its slots.
            removed_at = None if parsed.has_nameless else now
            record = pauses.skip_while_off(record, now)
            record = record.with_definition(broken=parsed.has_nameless, removed_at=removed_at)
        state.tasks[name] = record
    state.meta.followers = {}
    for name, record in state.tasks.items():
        if isinstance(leader := record.task.schedule, After):
            state.meta.followers.setdefault(leader.task, []).append(name)


def note_file_read(meta: Meta, path: str, digest: str, now: float) -> None:
    """Keep what `health` needs to notice two tasks files that take turns on one store."""
    if digest != meta.file_digest:
        switches = meta.file_switches or [(now, meta.file_path)]
        # The first switch stays, to tell how long this has gone on.
        switches = [switches[0], *switches[1:][1 - MAX_FILE_SWITCHES :], (now, path)]
        meta.file_switches = switches if digest in meta.earlier_digests else []
        meta.earlier_digests = [*meta.earlier_digests, meta.file_digest][-MAX_FILE_SWITCHES:]
    meta.file_digest, meta.file_path = digest, path


def _new_rename(parsed: ParsedFile, name: str, record: TaskState | None) -> str:
    """The entry's "renamed_from", unless the record has seen it: a rename is applied once."""
    seen = record.definition.raw_entry.get("renamed_from") if record else None
    return "" if seen == parsed.raw_entries[name].get("renamed_from") else parsed.renamed_from[name]


def _renames(state: State, parsed: ParsedFile, now: float) -> dict[str, str]:
    """Return the new name for each old name that this file renames."""
    tasks, renames = state.tasks, dict[str, str]()
    # During a rolling deploy, an old machine's file finds its task by the former name.
    recent = {
        record.definition.former_name: name
        for name, record in tasks.items()
        if not record.is_removed and now - (record.definition.renamed_at or now) <= UNDO_WITHIN
    }
    # Names that were renamed before. If a new task has one, a leftover "renamed_from" spares it.
    given_up = {
        *recent,
        *(str(one.definition.raw_entry.get("renamed_from")) for one in tasks.values()),
    }
    for new in parsed.raw_entries:
        old = _new_rename(parsed, new, tasks.get(new))
        is_old_file = new not in tasks and recent.get(new, new) not in parsed.raw_entries
        is_leftover = old in parsed.raw_entries and (is_old_file or old in given_up or old == new)
        if old in tasks and not is_leftover:
            renames[old] = new
        elif is_old_file:
            renames.setdefault(recent[new], new)
    # A task with a past of its own is never replaced, unless it is renamed too.
    while blocked := [
        old for old, new in renames.items() if new not in renames and _has_past(state, new)
    ]:
        renames = {old: new for old, new in renames.items() if old not in blocked}
    return renames


def _has_past(state: State, name: str) -> bool:
    if (record := state.tasks.get(name)) is None:
        return False
    return bool(state.running(record) or (state.last_run(record).outcome and not record.is_removed))


def _apply_renames(state: State, parsed: ParsedFile, now: float) -> dict[str, TaskState]:
    renames = _renames(state, parsed, now)
    tasks = {name: record for name, record in state.tasks.items() if name not in renames}
    for old, new in renames.items():
        task = replace(state.tasks[old].task, name=new)
        tasks[new] = state.tasks[old].with_definition(task=task, former_name=old, renamed_at=now)
    for name, record in tasks.items() if renames else ():
        if isinstance(leader := record.task.schedule, After) and leader.task in renames:
            task = replace(record.task, schedule=After(renames[leader.task]))
            tasks[name] = record.with_definition(task=task)
    return tasks


def new_task(name: str, now: float, seed: str = "") -> TaskState:
    task_id = hashlib.sha256(f"{seed} {name}".encode()).hexdigest()[:12]
    return TaskState(Definition(Task(name), {}, id=task_id), Position(now, unseen=True))


def _bring_back(record: TaskState, now: float) -> TaskState:
    removed_at = record.definition.removed_at
    was_away = removed_at is not None and now - removed_at > UNDO_WITHIN
    record = pauses.skip_while_off(record, now) if was_away else record
    record = record.with_definition(removed_at=None, deleted_text=None)
    return pauses.reactivate(record, now) if was_away and record.is_active else record
