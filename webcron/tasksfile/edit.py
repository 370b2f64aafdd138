"""Adding, changing and removing tasks in the text of a tasks file."""

import json
import stat
from pathlib import Path
from typing import Any

import jsonyx

from webcron.core.text import quoted
from webcron.store import files
from webcron.tasksfile import MAX_FILE_SIZE, TasksFile, jsonc
from webcron.tasksfile.jsonedit import Container, Item
from webcron.tasksfile.parse import name_of, parse_file

_NO_TASKS = b'{\n  "tasks": []\n}\n'


class EditRefused(Exception):
    pass


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class TasksFileEditor:
    def __init__(self, path: Path) -> None:
        self._file = file = TasksFile(path)
        self.version = file.digest
        self.parsed = parse_file(_NO_TASKS, path.name) if file.missing else file.parse()
        if self.parsed.options is None:
            raise EditRefused(f"Mend the tasks file first. {self.parsed.problems[0].message}")
        self.zone = self.parsed.options.timezone
        self._encoding = jsonyx.detect_encoding(file.raw)
        self._text = (file.raw or _NO_TASKS).decode(self._encoding)

    def add(self, entries: list[dict[str, Any]]) -> None:
        self._text = self._tasks().extended([*map(_json, entries)])

    def remove(self, name: str) -> None:
        self._text = self._tasks().without(self._find(name))

    def change(self, name: str, entry: dict[str, Any]) -> None:
        """Key by key, so that comments inside the task stay too."""
        start, old = self._find(name).start, self.parsed.raw_entries[name]
        for key, value in entry.items():
            if key not in old or _json(old[key]) != _json(value):
                task = Container(self._text, start)
                if item := task.member(key):
                    self._text = task.replaced(item, _json(value))
                else:
                    self._text = task.extended([f"{_json(key)}: {_json(value)}"])
        while True:
            task = Container(self._text, start)
            unwanted = (i for i in task.items if i.key not in entry or i != task.member(i.key))
            if (item := next(unwanted, None)) is None:
                return
            self._text = task.without(item)

    def save(self, version: str) -> None:
        """Refused unless the file is still the `version` that the person has seen."""
        path, raw = self._file.path.resolve(), self._text.encode(self._encoding)
        parsed = parse_file(raw, path.name)
        if len(raw) > MAX_FILE_SIZE or parsed.options is None:
            cause = (
                parsed.problems[0].message if parsed.options is None else "It would be over 1 MB."
            )
            raise EditRefused(f"The tasks file was not saved. {cause}")
        try:
            mode = 0o644 if self._file.missing else stat.S_IMODE(path.stat().st_mode)
            with files.locked(path):
                if version != self.version or path.read_bytes() != self._file.raw:
                    raise EditRefused(
                        "Someone else has changed the tasks file meanwhile, so nothing was saved."
                    )
                if self._file.raw:
                    files.write_atomically(
                        path.with_name(f"{path.name}.bak"), [self._file.raw], mode=mode
                    )
                files.write_atomically(path, [raw], mode=mode)
        except OSError as error:
            raise EditRefused(f"{path} can't be written: {error.strerror or error}.") from None

    def _tasks(self) -> Container:
        tasks = Container(self._text).member("tasks")
        assert tasks
        return Container(self._text, tasks.value)

    def _find(self, name: str) -> Item:
        for item, entry in zip(self._tasks().items, jsonc.parse(self._text)["tasks"], strict=True):
            if name_of(entry) == name:
                return item
        raise EditRefused(f"The tasks file has no task {quoted(name)} any more.")
