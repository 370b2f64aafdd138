"""Changing the text of a tasks file. What isn't changed stays as it was typed."""

import json
import stat
from contextlib import suppress
from pathlib import Path
from typing import Any

from webcron.core.problems import Problem
from webcron.store import files
from webcron.tasks_file import MAX_FILE_SIZE, TasksFile, jsonc
from webcron.tasks_file.json_edit import Container
from webcron.tasks_file.parse import name_of, parse_file

NO_TASKS = '{\n  "tasks": []\n}\n'


class EditRefused(Exception):
    pass


class FileChanged(EditRefused):
    def __init__(self) -> None:
        super().__init__("Someone else has changed the tasks file meanwhile, so nothing was saved.")


def to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def decode(raw: bytes) -> tuple[str, str]:
    """The text, and the encoding to save it in. A file in an old Windows encoding becomes UTF-8."""
    with suppress(UnicodeError):
        return raw.decode(encoding := json.detect_encoding(raw)), encoding
    return raw.decode("cp1252", errors="replace"), "utf-8"


def previous_path(path: Path) -> Path:
    return path.resolve().with_name(f"{path.resolve().name}.bak")


def save_file(file: TasksFile, raw: bytes) -> None:
    """Replace the file with `raw`, unless someone has changed it since `file` was read."""
    path = Path(file.path).resolve()
    if len(raw) > MAX_FILE_SIZE:
        raise EditRefused("The tasks file was not saved, because it would be over 1 MB.")
    try:
        mode = 0o644 if file.missing else stat.S_IMODE(path.stat().st_mode)
        # Lock the folder: a lock on the file would be lost when the file is replaced.
        with files.locked(path.parent):
            if TasksFile(file.path).digest != file.digest:
                raise FileChanged
            if file.raw and raw != file.raw:
                files.write_atomically(previous_path(path), [path.read_bytes()], mode=mode)
            files.write_atomically(path, [raw], mode=mode)
    except OSError as error:
        raise EditRefused(f"{path} can't be written: {error.strerror or error}.") from None


def line_of(problem: Problem, text: str) -> int | None:
    """The line of `text` that a problem of that text is about."""
    if problem.line:
        return problem.line
    with suppress(ValueError, LookupError, StopIteration):
        jsonc.parse(text)
        position, container = 0, Container(text)
        if problem.entry and (tasks := container.member("tasks")):
            position = Container(text, tasks.value).items[problem.entry - 1].start
            container = Container(text, position) if text[position] == "{" else container
        item = container.member(problem.key or "")
        return text.count("\n", 0, item.start if item else position) + 1
    return None


class TasksFileEditor:
    def __init__(self, path: Path) -> None:
        self._file = file = TasksFile(path)
        self.parsed = parse_file(NO_TASKS.encode(), path.name) if file.missing else file.parse()
        if self.parsed.options is None:
            raise EditRefused(f"Fix the tasks file first. {self.parsed.problems[0].message}")
        self.options = self.parsed.options
        self.zone = self.options.timezone
        self._text, self._encoding = decode(file.raw or NO_TASKS.encode())

    @property
    def top(self) -> dict[str, Any]:
        return dict(jsonc.parse(self._text))

    @property
    def entries(self) -> list[Any]:
        return list(jsonc.parse(self._text)["tasks"])

    def index_of(self, name: str | None) -> int | None:
        found = (index for index, entry in enumerate(self.entries) if name_of(entry) == name)
        return None if name is None else next(found, None)

    def add(self, entries: list[dict[str, Any]]) -> None:
        self._text = self._tasks().extended([*map(to_json, entries)])

    def set_option(self, key: str, value: Any) -> None:
        """Set a key of the top level. None removes it."""
        top = Container(self._text)
        if (member := top.member(key)) is None and value is not None:
            self._text = top.inserted(0, f"{to_json(key)}: {to_json(value)}")
        elif member and value is None:
            self._text = top.without(member)
        elif member:
            self._change_value(member.value, member.end, jsonc.parse(self._text)[key], value)

    def remove(self, index: int) -> str:
        """Remove an entry, and return its text."""
        tasks = self._tasks()
        item, old_text = tasks.items[index], self._text
        self._text = tasks.without(item)
        return old_text[item.start : item.end]

    def put_back(self, index: int, text: str) -> None:
        """Insert a removed entry. With no other change since, the file is restored exactly."""
        with suppress(OSError, ValueError, LookupError, TypeError):
            previous = decode(previous_path(Path(self._file.path)).read_bytes())[0]
            if jsonc.parse(previous)["tasks"][index] == jsonc.parse(text):
                tasks = _task_list(previous)
                if tasks.without(tasks.items[index]) == self._text:
                    self._text = previous
                    return
        self._text = self._tasks().inserted(index, text)

    def change(self, index: int, entry: dict[str, Any]) -> None:
        item = self._tasks().items[index]
        self._change_value(item.value, item.end, self.entries[index], entry)

    def _change_value(self, start: int, end: int, old: Any, new: Any) -> None:
        """Replace a value member by member, so that the comments inside it stay."""
        if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
            for index in range(len(new)):
                item = Container(self._text, start).items[index]
                self._change_value(item.value, item.end, old[index], new[index])
        elif isinstance(old, dict) and isinstance(new, dict):
            for key, value in new.items():
                container = Container(self._text, start)
                if member := container.member(key):
                    self._change_value(member.value, member.end, old[key], value)
                else:
                    self._text = container.extended([f"{to_json(key)}: {to_json(value)}"])
            self._remove_other_members(start, new)
        elif to_json(old) != to_json(new):
            self._text = self._text[:start] + to_json(new) + self._text[end:]

    def _remove_other_members(self, start: int, kept: dict[str, Any]) -> None:
        """Remove the members that are not in `kept`, and the earlier uses of a repeated key."""
        while True:
            members = Container(self._text, start)
            others = (i for i in members.items if i.key not in kept or i != members.member(i.key))
            if (item := next(others, None)) is None:
                return
            self._text = members.without(item)

    @property
    def raw(self) -> bytes:
        return self._text.encode(self._encoding)

    def save(self) -> None:
        raw = self.raw
        if (parsed := parse_file(raw, self._file.name)).options is None:
            raise EditRefused(f"The tasks file was not saved. {parsed.problems[0].message}")
        save_file(self._file, raw)

    def _tasks(self) -> Container:
        return _task_list(self._text)


def _task_list(text: str) -> Container:
    tasks = Container(text).member("tasks")
    assert tasks
    return Container(text, tasks.value)
