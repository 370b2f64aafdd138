"""The tasks file on disk, and keeping the state in step with it."""

import hashlib
from pathlib import Path

import webcron
from webcron.core import reconcile
from webcron.core.models import State
from webcron.core.reconcile import ParsedFile

MAX_FILE_SIZE = 1024 * 1024


class TasksFile:
    """One look at the file. It is parsed only if the state hasn't seen these bytes yet."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.raw, self.problem, self.missing = b"", "", False
        try:
            with path.open("rb") as file:
                self.raw = file.read(MAX_FILE_SIZE + 1)
        except FileNotFoundError:
            self.missing = True
            self.problem = f"{path} is missing: run `webcron init`, or set WEBCRON_TASKS."
        except OSError as error:
            self.problem = f"{path} can't be read: {error.strerror}."
        if len(self.raw) > MAX_FILE_SIZE:
            self.problem = f"{path.name} is over the limit of 1 MB: move long text into files."
        salt = f"{self.missing} {bool(self.problem)}".encode()
        self.digest = hashlib.sha256(salt + self.raw).hexdigest()[:32]

    def read(self) -> ParsedFile:
        if self.problem:
            return ParsedFile(problems=[self.problem], missing=self.missing)
        from webcron.tasksfile.parse import parse_file

        return parse_file(self.raw, self.path.name)

    def apply_to(self, state: State, now: float) -> None:
        # Another release may read the same bytes differently.
        if (state.meta.file_digest, state.meta.read_by) != (self.digest, webcron.__version__):
            reconcile.apply(state, self.read(), now)
            state.meta.file_digest, state.meta.read_by = self.digest, webcron.__version__
