"""A problem or warning. Some are stored, so a new field needs a default."""

from typing import Literal

from msgspec import Struct

Level = Literal["problem", "warning"]


class Problem(Struct, frozen=True, omit_defaults=True):
    """Something that is wrong. The level "problem" makes the site unhealthy; a warning doesn't."""

    cause: str  # A short fixed word for the kind of problem, such as "file" or "overdue".
    message: str
    task: str | None = None
    key: str | None = None
    level: Level = "problem"
    since: float = 0  # When it begins to apply. It can be in the future.
    entry: int | None = None  # Its place in the file's list of tasks, from 1.
    line: int | None = None  # Where the tasks file stops being JSON.
    in_settings: bool = False  # A top-level key of the tasks file causes or cures it.
    monitor_stopped: bool = False  # It is there only because no hit comes.
    in_queue: bool = False  # It is about the task's queued runs.
    # A labelled line of the failure's output. Like all output, it stays out of a monitor's replies.
    excerpt: str = ""

    @property
    def text(self) -> str:
        return f"{self.message} ({self.excerpt})" if self.excerpt else self.message
