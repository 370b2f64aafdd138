"""Backing up a site with its tasks file, and restoring it while it may be running."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from msgspec.structs import asdict

from webcron.alerts.urls import urls_from_variable
from webcron.backup.file import make_backup, read_backup
from webcron.backup.restore import finish_restore, live_state, merges_queue, restore_backup
from webcron.backup.rules import is_same_site
from webcron.core.reconcile import ParsedFile
from webcron.core.state import State
from webcron.core.task import Options
from webcron.manage.control import announce_change
from webcron.settings import Settings
from webcron.store import Store, StoreError
from webcron.tasks_file import LAST_GOOD_FILE, TasksFile
from webcron.tasks_file.keys import TOP_KEYS
from webcron.tasks_file.parse import parse_file
from webcron.tasks_file.writer import decode
from webcron.text import format_time, plural, quoted, shorten


def back_up_site(settings: Settings, store: Store) -> Iterator[bytes]:
    return make_backup(store, _text_of(TasksFile(settings.tasks), store))


def _text_of(file: TasksFile, store: Store) -> str | None:
    """On a computer that has only the database's URL, the store's copy stands in for the file."""
    raw = store.read(LAST_GOOD_FILE) if file.error else file.raw
    return decode(raw)[0] if raw else None


def _settings_of(options: Options | None) -> dict[str, object]:
    defaults, given = asdict(Options()), asdict(options or Options())
    return {key: given[key] for key in TOP_KEYS if given.get(key) != defaults.get(key)}


def _rebuilt_tasks_file(state: State) -> str | None:
    """Older backups have each task and setting, but not the file's comments and layout."""
    tasks = [one.definition.raw_entry for one in state.tasks.values() if not one.is_removed]
    top = _settings_of(state.meta.options) | {"tasks": tasks}
    return json.dumps(top, indent=2, ensure_ascii=False) + "\n" if state.meta.options else None


class Restore:
    def __init__(
        self, settings: Settings, store: Store, file: IO[bytes], *, with_tasks: bool
    ) -> None:
        self._settings, self._store, self._backup = settings, store, read_backup(file)
        if live_state(store).meta.restore:
            with suppress(StoreError):  # If it can't be finished, this restore replaces it.
                finish_restore(store)
        self._file = TasksFile(settings.tasks)
        text = self._backup.tasks_file or _rebuilt_tasks_file(self._backup.state)
        self._new_file = text.encode() if text and with_tasks else None

    def changes(self) -> list[str]:
        """What `apply` will do, for a person."""
        backup, live, present = self._backup, live_state(self._store), self._file.parse()
        attempts, runs = plural(backup.counts["history"], "attempt"), backup.counts["queue"]
        when = format_time(backup.made_at, backup.state.options.timezone)
        lines = [
            f"The backup has {plural(len(backup.state.tasks), 'task')}"
            + f", as of {when}" * (backup.made_at > 1)
            + "."
        ]
        lines.append(self._file_change(live, present, self._parsed()))
        lines.append(f"Pauses, saved state and history become the backup's, which has {attempts}.")
        if is_same_site(live, backup.state, backup.made_at):
            lines.append("It is of this same site, so no slot that has run runs again.")
        else:
            lines.append(
                "Each task goes on from where it stood in the backup. Slots that have run "
                "elsewhere since then can run again here, so stop the old site's monitor first."
            )
        queued = self._store.open_queue().size() if self._store.has_queue() else 0
        lines.append(f"The live queue stays, with {plural(queued, 'run')}.")
        if backup.restore_at:
            lines.append("Waiting runs that a restore has added since then are cancelled.")
        elif merges_queue(self._store, live, backup):
            lines.append(
                f"It gets the backup's {plural(runs, 'run')}, except those that it knows already. "
                "Runs that the backup shows as ended don't run here."
            )
        return lines

    def missing(self) -> dict[str, str]:
        """What the restored site will lack, by the section of Settings that supplies it."""
        options, known = self._parsed().options or Options(), self._settings.read_variables()
        notes = {}
        if unset := [f"${{{name}}}" for name in options.variables if name not in known]:
            names = shorten(", ".join(unset), 1000)
            notes["secrets"] = f"Not set here: {names}. What uses them will fail."
        if not options.notify and not urls_from_variable(self._settings):
            notes["alerts"] = "This site has nowhere to send alerts."
        return notes

    def _parsed(self) -> ParsedFile:
        return parse_file(self._new_file, self._file.name) if self._new_file else self._file.parse()

    def _file_change(self, live: State, present: ParsedFile, new: ParsedFile) -> str:
        name, old, entries = self._file.name, present.raw_entries, new.raw_entries
        if self._new_file is None:
            name_now = {one.id: n for n, one in live.tasks.items()}
            records = self._backup.state.tasks.items()
            saved = {name_now.get(one.id, n) for n, one in records if not one.is_removed}
            if missing := saved - {*old, *present.renamed_from.values()}:
                return (
                    f"{name} stays, and lacks {plural(len(missing), 'task')} of the backup. They "
                    "count as deleted: --with-tasks restores the file too."
                )
        if self._new_file in (None, self._file.raw):
            return f"{name} stays as it is."
        if new.options is None:
            return f"{name} is replaced by one that has a mistake. {new.problems[0].message}"
        changed = sum(entry != old.get(key, entry) for key, entry in entries.items())
        before, after = _settings_of(present.options), _settings_of(new.options)
        keys = [quoted(key) for key in TOP_KEYS if before.get(key) != after.get(key)]
        return (
            f"{name} is replaced: {plural(len(entries.keys() - old.keys()), 'task')} added, "
            f"{changed} changed, {len(old.keys() - entries.keys())} removed."
            + f" These settings change: {', '.join(keys)}." * bool(keys)
            + f" The present file is kept as {name}.bak." * bool(self._file.raw)
        )

    def apply(self, lock_timeout: float) -> list[str]:
        """Returns the copies of what was replaced."""
        store, file, new = self._store, TasksFile(self._file.path), self._new_file
        replacement = (file, new) if new and new != file.raw else None
        try:
            return restore_backup(
                store, self._backup, lock_timeout, _text_of(file, store), replacement
            )
        finally:
            store.close()
            announce_change(self._settings)
