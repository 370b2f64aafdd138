"""One attempt, from both sides of the fork: what the task is given, and what its end means."""

import os
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from webcron.core import secrets
from webcron.core.models import AttemptResult, Options, RunningAttempt, State
from webcron.core.secrets import Masker, UnsetVariable, expand
from webcron.core.text import format_duration, iso, shorten
from webcron.runner import call
from webcron.runner.processgroup import TAIL_SIZE, ProcessGroup
from webcron.runner.supervisor import Supervisor
from webcron.runner.verdict import ChildMessage, Failure
from webcron.store import StoreError

OUTPUT_KEPT = 8 * 1024
MAX_MESSAGE = 500
ATEXIT_TIMEOUT = 1  # Seconds that a function's atexit handlers get.
_STOPPED = {
    "lock": "stopped, because the lock in the database could not be renewed",
    "signal": "stopped, because webcron's runner was told to shut down",
}


class RunEnvironment:
    """What the attempts of a pass have in common."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.options = folder, options
        self.variables = dict(os.environ)
        hidden = [self.variables.get(name, "") for name in options.variables]
        hidden += [self.variables.get(name, "") for name in ("WEBCRON_TOKEN", "WEBCRON_PASSWORD")]
        self.mask = Masker([*hidden, *secrets.passwords_in(self.variables["WEBCRON_STORE"])])


class Attempt:
    def __init__(
        self, state: State, name: str, claim: RunningAttempt, surroundings: RunEnvironment
    ) -> None:
        self._record, self._claim, self._surroundings = state.records[name], claim, surroundings
        self._task, self._shared = self._record.task, state.meta.shared
        self._timeout = round(claim.deadline - claim.started, 3)
        self._kept: tuple[str, str] | None = None
        self._ending: AttemptResult | None = None

    def run(self, supervisor: Supervisor, checkpoint: Callable[[], None]) -> AttemptResult:
        def on_message(group: ProcessGroup, line: bytes) -> bytes:
            try:
                verdict = msgspec.json.decode(line, type=ChildMessage)
                self._kept = verdict.kept or self._kept
                if verdict.ending is None:
                    checkpoint()
                elif not group.stopped or (group.stopped != "timeout" and self._task.call):
                    self._ending = verdict.ending
                    group.deadline = min(group.deadline, time.monotonic() + ATEXIT_TIMEOUT)
            except (ValueError, StoreError) as error:
                return " ".join(str(error).split()).encode(errors="replace")
            return b""

        mask, began = self._surroundings.mask, time.monotonic()
        try:
            group = supervisor.run(self._work, self._timeout, on_message, TAIL_SIZE + mask.reach)
        except OSError as error:
            return AttemptResult("failed", f"its process could not start: {error.strerror}")
        ending = self._ending or self._ending_of(group, supervisor.stopping)
        output = group.tail.decode(errors="replace")
        output = mask(output, keep_from=max(0, len(output) - OUTPUT_KEPT))
        return replace(
            ending,
            message=shorten(mask(ending.message), MAX_MESSAGE),
            output=output.encode()[-OUTPUT_KEPT:].decode(errors="ignore"),
            seconds=round(time.monotonic() - began, 3),
        )

    def keep(self, state: State) -> None:
        """Put `run.state` and `run.shared`, as last handed in, into the state."""
        if self._kept and (record := state.records.get(self._task.name)):
            state.records[self._task.name] = replace(record, kept=self._kept[0])
            state.meta.shared = self._kept[1]

    def _ending_of(self, group: ProcessGroup, shutting_down: bool) -> AttemptResult:
        code = group.exit_code or 0
        # The watchdog kills an attempt whose runner is stuck; the runner then finds it ended.
        overran = code == -signal.SIGKILL and time.monotonic() > group.deadline
        if group.stopped == "timeout" or overran:
            return AttemptResult(
                "timeout", f'stopped at its "timeout" of {format_duration(self._timeout)}'
            )
        if group.stopped or (shutting_down and code):
            return AttemptResult("interrupted", _STOPPED[group.stopped or "signal"])
        if code < 0:
            return AttemptResult("failed", f"killed by signal {-code} ({signal.strsignal(-code)})")
        if self._task.command is None:
            return AttemptResult(
                "failed", f"its process ended with exit status {code} before returning"
            )
        return AttemptResult("failed", f"exit status {code}") if code else AttemptResult("ok")

    def _work(self) -> None:
        """In the forked process."""
        task, variables = self._task, self._surroundings.variables
        try:
            self._enter()
            if task.command is not None:
                _execute(task.command)
            elif task.url is not None:
                from webcron.runner.url import fetch

                fetch(task, variables)
                ChildMessage(AttemptResult("ok")).send()
            else:
                sys.path[:0] = dict.fromkeys([os.getcwd(), str(self._surroundings.folder)])
                arguments, app = expand(task.args, variables), self._surroundings.options.app
                call.call(self._record, self._claim, self._shared, arguments, app)
        except (Failure, UnsetVariable, OSError, ValueError) as error:
            ChildMessage.of_failure(str(error)).send()

    def _enter(self) -> None:
        task, claim = self._task, self._claim
        for name in secrets.OWN_SECRETS:
            os.environ.pop(name, None)
        path = [os.path.dirname(sys.executable), os.environ.get("PATH") or os.defpath]
        os.environ.update(
            PATH=os.pathsep.join(path),
            WEBCRON_TASK=task.name,
            WEBCRON_SLOT=iso(claim.slot, task.timezone),
            WEBCRON_ATTEMPT=str(claim.attempt),
            WEBCRON_DEADLINE=iso(claim.deadline, task.timezone),
        )
        os.environ.update(expand(task.env, self._surroundings.variables))
        folder = os.path.normpath(self._surroundings.folder / os.path.expanduser(task.cwd))
        try:
            os.chdir(folder)
        except OSError as error:
            raise Failure(f"its cwd, {folder}, can't be entered: {error.strerror}") from None
        os.environ["PWD"] = folder


def _execute(command: str | list[str]) -> None:
    arguments = ["/bin/sh", "-c", command] if isinstance(command, str) else command
    # Python ignores these two, and a program would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvp(arguments[0], arguments)
    except OSError as error:
        raise Failure(f"{arguments[0]} can't be run: {error.strerror}") from None
