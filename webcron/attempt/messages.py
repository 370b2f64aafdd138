"""The messages between a task's process and the runner. Each is a line of JSON."""

from collections.abc import Callable
from typing import ClassVar

import msgspec
from msgspec import Struct, field

from webcron.core.attempts import AttemptResult, RunningAttempt

CHANNEL = 3  # The descriptor on which a task's process talks to the runner.
MAX_VALUE_SIZE = 1024 * 1024  # Of what a function returns, as JSON.
MAX_SENT_MESSAGE = 100_000  # Far more than is stored, so that a secret is masked before the cut.


class TaskError(Exception):
    """The attempt has failed. The message explains it, and no traceback is needed."""


class Stopped(KeyboardInterrupt):
    """Raised in a function that has to end. asyncio lets a KeyboardInterrupt through."""

    raised: ClassVar["Stopped | None"] = None  # In this process, even if the function caught it.

    def __init__(self, *, is_timeout: bool) -> None:
        super().__init__("it reached its timeout" if is_timeout else "it was told to stop")
        self.is_timeout = is_timeout


class Job(Struct, frozen=True):
    """What differs between the attempts of one task."""

    claim: RunningAttempt
    last_success: float | None
    queued_args: str | None  # JSON.
    variables: dict[str, str]
    django_settings: str = ""  # The module that it was queued under.
    monotonic_deadline: float = 0  # The claim's deadline is by a clock that can be set.


class Answer(Struct, omit_defaults=True):
    """From the runner to a task's process."""

    error: str = ""
    user_state: str = "{}"  # This and `shared` are JSON, and are sent only on request.
    shared: str = "{}"
    job: Job | None = None


class ChildMessage(Struct, omit_defaults=True):
    """From a task's process to the runner."""

    result: AttemptResult | None = None  # None for `run.save()`.
    user_state: str | None = None  # `run.state` as JSON, if it has changed.
    shared_changed: str | None = None  # A JSON object of the keys of `run.shared` that changed.
    shared_removed: list[str] = field(default_factory=list)
    wants_saved: bool = False  # A request for `run.state` and `run.shared`.
    wants_job: bool = False  # With a result. The answer then comes when its task next runs.

    def send(self, meanwhile: Callable[[], None] = lambda: None) -> Answer:
        """`meanwhile` is work that can go on while the runner does its own."""
        answer = msgspec.json.decode(ask_runner(msgspec.json.encode(self), meanwhile), type=Answer)
        if answer.error:
            raise TaskError(answer.error)
        return answer


def failed(message: str, *, gave_up: bool = False, error_type: str = "") -> AttemptResult:
    text = message[:MAX_SENT_MESSAGE].encode(errors="replace").decode()
    return AttemptResult("failed", text, gave_up=gave_up, error_type=error_type)


def class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def never_began(cause: str) -> AttemptResult:
    return AttemptResult("failed", cause, never_began=True)


def ask_runner(message: bytes, meanwhile: Callable[[], None] = lambda: None) -> bytes:
    """In a supervised process: send the runner one line, and wait for its answer."""
    with open(CHANNEL, "wb", closefd=False) as writer:
        writer.write(message + b"\n")
    meanwhile()
    with open(CHANNEL, "rb", closefd=False) as reader:
        if not (answer := reader.readline()):
            raise ConnectionError("webcron's runner is gone")
    return answer[:-1]
