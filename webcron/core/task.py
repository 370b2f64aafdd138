"""A task, and the top level of the tasks file. Both are stored, so a new field needs a default."""

from typing import Any, Literal

from msgspec import Struct, field

from webcron.core.schedules import Once, Schedule

MAIN_LANE = "main"
UPKEEP_LANE = ""  # It has no tasks. Its lock lets a sync or an alert go ahead while lanes are busy.


class Task(Struct, frozen=True, omit_defaults=True):
    """A validated task of the tasks file, with durations in seconds."""

    name: str
    schedule: Schedule = Once(0)  # The default is a placeholder for a task that was never valid.
    schedule_text: str = ""
    until: float | None = None  # No later slot runs.
    description: str = ""
    timezone: str = "UTC"
    enabled: bool = True
    command: str | list[str] | None = None
    shell: Literal["bash", "sh"] = "bash"
    expect: list[str] = field(default_factory=list)
    fail_if: list[str] = field(default_factory=list)
    url: str | None = None
    method: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: Any = None
    call: str | None = None
    args: dict[str, Any] = field(default_factory=dict)
    reuse_process: bool = False
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = "."
    timeout: float = 15
    retries: int = 0
    retry_delay: float = 300
    retry_backoff: float = 1
    max_late: float | None = None
    min_gap: float | None = None
    lane: str = MAIN_LANE
    catch_up: int = 1
    notify_on: Literal["failure", "output", "always", "never"] = "failure"
    notify: list[str] = field(default_factory=list)  # Mail addresses and URLs.


class Options(Struct, frozen=True, omit_defaults=True):
    """The top level of the tasks file."""

    site: str = ""
    timezone: str = "UTC"
    budget: float = 20
    notify: list[str] = field(default_factory=list)
    late_after: float | None = None
    stay_awake: float = 0
    app: str | None = None
    variables: list[str] = field(default_factory=list)  # Each ${NAME} that the file uses.
    shell_variables: list[str] = field(default_factory=list)  # Each $NAME in a command.
