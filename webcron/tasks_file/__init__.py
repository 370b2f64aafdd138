"""The tasks file: loading it, and keeping the state in sync with it."""

import os
import re
import zlib
from typing import TYPE_CHECKING

import webcron
from webcron.core.state import State
from webcron.store import Store
from webcron.store.files import AnyPath

if TYPE_CHECKING:
    from webcron.core.reconcile import ParsedFile

MAX_FILE_SIZE = 1024 * 1024
LAST_GOOD_FILE = "last-good-tasks.json"


class TasksFile:
    """The file's bytes at one moment. The parser is imported only if the state needs them."""

    def __init__(self, path: AnyPath) -> None:
        self.path, self.name = os.fspath(path), os.path.basename(path)
        self.raw, self.error, self.missing = b"", "", False
        try:
            with open(path, "rb") as file:
                self.raw = file.read(MAX_FILE_SIZE + 1)
        except FileNotFoundError:
            self.missing = True
            self.error = f"{path} is missing: run `webcron init`, or set WEBCRON_TASKS."
        except OSError as error:
            self.error = f"{path} can't be read: {error.strerror}."
        if len(self.raw) > MAX_FILE_SIZE:
            self.error = f"{self.name} is over the limit of 1 MB: move long text into files."
        salt = f"{self.missing} {bool(self.error)}".encode()
        # It only has to show an edit, and loading hashlib would delay each pass's first task.
        self.digest = f"{len(self.raw)}-{zlib.crc32(salt + self.raw):08x}"

    def parse(self) -> "ParsedFile":
        from webcron.tasks_file.parse import parse_file, unusable_file

        if self.error:
            return unusable_file(self.error, missing=self.missing)
        return parse_file(self.raw, self.name)

    def is_synced(self, state: State) -> bool:
        """Whether this version of webcron, or a newer one, has read these bytes into the state."""
        is_current = _version(state.meta.read_by) >= _version(webcron.__version__)
        return is_current and state.meta.file_digest == self.digest

    def sync(self, state: State, now: float) -> None:
        """Apply the file to the state, and list each queued run under its task."""
        if not self.is_synced(state) or state.tasks_with_lost_zone():
            from webcron.core.reconcile import apply_file, note_file_read

            apply_file(state, self.parse(), now)
            note_file_read(state.meta, self.path, self.digest, now)
            state.meta.read_by = webcron.__version__
        state.queue = state.queue.with_owners({k: v.id for k, v in state.unadopted_runs().items()})

    def keep_if_good(self, store: Store, synced: State) -> None:
        """Store a copy if it has no problem. The dashboard offers that when the file is broken."""
        if not any(problem.level == "problem" for problem in synced.meta.file_problems):
            store.update(LAST_GOOD_FILE, lambda _: self.raw, durable=False)


def _version(text: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", text)]
