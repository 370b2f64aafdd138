"""One attempt, on both sides of the fork: what the task is given, and what its end means."""

import os
import signal
import sys
import time
from contextlib import suppress
from importlib import import_module

import msgspec
from msgspec.structs import replace

from webcron.alerts.rules import MAX_OUTPUT_SHOWN, MAX_REPORT
from webcron.attempt.command import command_arguments, execute_command
from webcron.attempt.environment import RunEnvironment, task_variables
from webcron.attempt.matching import OutputCheck
from webcron.attempt.messages import Answer, ChildMessage, Job, TaskError, failed, never_began
from webcron.attempt.process_group import TAIL_SIZE, ProcessGroup
from webcron.attempt.reuse import ATEXIT_TIMEOUT
from webcron.attempt.supervisor import Supervisor
from webcron.core.attempts import AttemptResult
from webcron.core.outcomes import STOPPED
from webcron.core.state import TaskState
from webcron.core.task import Task
from webcron.secrets import Masker, UnsetVariable, expand
from webcron.store import Store, StoreError, running_attempt
from webcron.text import format_duration, one_line, shorten, without_colours

MAX_OUTPUT = 8 * 1024
MAX_MESSAGE = 500
_SELF_REQUEST_HINT = (
    ". If the URL is on this same site, its only worker may be busy waiting for this task, "
    'because background is off: use "call", or add a worker'
)
_FREEZE_ADVICE = "If this host freezes work after a reply, set WEBCRON_BACKGROUND=off"
_LIMIT_SIGNALS = (signal.SIGKILL, signal.SIGALRM)
_INTERRUPTIONS = {
    "lease": "stopped, because the lock in the database could not be renewed",
    "signal": "stopped, because webcron's runner was told to shut down",
}


class Attempt:
    def __init__(
        self, record: TaskState, environment: RunEnvironment, store: Store, store_id: str, job: Job
    ) -> None:
        self._record, self._task, self._job, self._running = record, record.task, job, job.claim
        self._environment, self._store, self._store_id = environment, store, store_id
        self._timeout = round(self._running.deadline - self._running.started, 3)
        self._result: AttemptResult | None = None
        self._published_size = 0
        self.group: ProcessGroup | None = None  # Set it to an idle one, to reuse that.

    def run(self, supervisor: Supervisor) -> AttemptResult:
        mask, group, began = self._environment.mask, self.group, time.monotonic()
        self._job = replace(self._job, monotonic_deadline=began + self._timeout)
        try:  # Before the fork, so that later tasks don't load the zone or the module again.
            self._job = replace(self._job, variables=task_variables(self._task, self._job))
            self._arguments = command_arguments(self._task) if self._task.command else []
            if self._task.call:
                import_module("webcron.attempt.call")
        except Exception as error:
            return _load_failure(error)
        check = OutputCheck(self._task)
        supervisor.on_output = check.feed
        try:
            if group:
                answer = msgspec.json.encode(Answer(job=self._job))
                supervisor.resume(group, answer, self._timeout, self._on_message)
            else:
                tail_size = TAIL_SIZE + mask.max_length
                group = supervisor.run(self._run_child, self._timeout, self._on_message, tail_size)
        except OSError as error:
            return never_began(f"the host refused a new process ({error.strerror})")
        output = masked_output(group, mask)
        result = self._result or self._result_from_exit(group, supervisor.shutting_down, output)
        excerpt = report = ""
        if fault := check.fault(result.outcome):
            result = replace(failed(fault), output=result.output)
            excerpt = (
                line := check.matching_line(mask, result.output)
            ) and f"matching line: {line}"
        if result.output and result.outcome == "failed":  # A page's text. Its beginning says most.
            output = shorten(mask(result.output), MAX_OUTPUT_SHOWN)
            title = shorten(one_line(output.partition("\n")[0]), 160)
            excerpt = excerpt or f"page title: {title}"
        elif self._task.notify_on in ("output", "always"):
            report = masked_output(group, mask, MAX_REPORT)
        self.group = group
        message = result.message
        if group.leftovers and result.outcome == "ok":
            names = ", ".join(sorted(set(group.leftovers)))
            message = f"it left processes running in the background, which were ended: {names}"
        return replace(
            result,
            message=shorten(mask(without_colours(message)), MAX_MESSAGE),
            output=output,
            excerpt=excerpt,
            report=report,
            seconds=round(time.monotonic() - began, 3),
        )

    def exchange_with_store(self, group: ProcessGroup, store: Store) -> None:
        """While it runs: publish its output so far, and see whether it is to be stopped."""
        with suppress(StoreError):
            if group.output_size != self._published_size:
                self._published_size = group.output_size
                running_attempt.write_output(
                    store, self._running, masked_output(group, self._environment.mask)
                )
            if running_attempt.is_stop_requested(store, self._running):
                group.stop_reason = group.stop_reason or "request"

    def _on_message(self, group: ProcessGroup, line: bytes) -> bytes:
        try:
            message = msgspec.json.decode(line, type=ChildMessage)
            answer = self._load_or_save(message) if self._task.call else Answer()
        except (ValueError, StoreError) as error:
            return msgspec.json.encode(Answer(one_line(str(error))))
        # A function that handles a shutdown's SIGTERM may still report how it ended.
        may_report = not group.stop_reason or (
            group.stop_reason in _INTERRUPTIONS and self._task.call
        )
        if message.result and may_report:
            self._result = message.result
            group.deadline = min(group.deadline, time.monotonic() + ATEXIT_TIMEOUT)
            group.is_idle = message.wants_job and not group.stop_reason
        return msgspec.json.encode(answer)

    def _load_or_save(self, message: ChildMessage) -> Answer:
        from webcron.store.user_state import UserState

        saved, task_id = UserState(self._store, self._store_id), self._record.id
        if message.wants_saved:
            return Answer(user_state=saved.read(task_id), shared=saved.read(None))
        if message.shared_changed is not None:
            saved.merge_shared(message.shared_changed, message.shared_removed)
        if message.user_state is not None:
            saved.write(task_id, message.user_state)
        return Answer()

    def _result_from_exit(
        self, group: ProcessGroup, shutting_down: bool, output: str
    ) -> AttemptResult:
        code, is_overdue = group.exit_code or 0, time.monotonic() > group.deadline
        # SIGKILL comes from the watchdog, and SIGALRM from the task's own last guard.
        is_timeout = group.stop_reason == "timeout" or (is_overdue and -code in _LIMIT_SIGNALS)
        if group.frozen_for and (is_timeout or group.stop_reason == "lease"):
            frozen = f"the host froze it for {format_duration(round(group.frozen_for), 2)}"
            return AttemptResult("interrupted", f"{frozen}, past its limit. {_FREEZE_ADVICE}")
        if is_timeout:
            return AttemptResult(
                "timeout", self._timeout_message(), error_type="builtins.TimeoutError"
            )
        if group.stop_reason == "request":
            return STOPPED
        if group.stop_reason or (shutting_down and code):
            return AttemptResult("interrupted", _INTERRUPTIONS[group.stop_reason or "signal"])
        if code < 0:
            return failed(f"killed by signal {-code} ({signal.strsignal(-code)})")
        if self._task.command is None:
            return failed(f"its process ended with exit status {code} before returning")
        if not code:
            return AttemptResult("ok")
        cause = None
        with suppress(ImportError):  # During an upgrade, the outcome is recorded without a cause.
            from webcron.attempt.diagnosis import explain_exit

            cause = explain_exit(self._task, code, output, self._environment.folder)
        return failed(": ".join(filter(None, [f"exit status {code}", cause])))

    def _timeout_message(self) -> str:
        task, limit = self._task, format_duration(self._timeout)
        if self._timeout < task.timeout:
            message = (
                f'stopped after {limit}: with background off, its "timeout" is cut to the "budget"'
            )
        elif self._record.definition.raw_entry.get("timeout") is None:
            message = (
                f'stopped at its "timeout" of {limit}, the default. For more, add "timeout": "5m"'
            )
        else:
            message = f'stopped at its "timeout" of {limit}'
        if task.url:
            message += ". The page may have gone on with its work"
        return message + _SELF_REQUEST_HINT * bool(task.url and not self._environment.background)

    def _execute_command(self) -> None:
        try:
            execute_command(self._arguments)
        except OSError as error:
            from webcron.attempt.diagnosis import script_fault

            fault = script_fault(self._arguments[0], ".", os.environ["PATH"])
            raise TaskError(
                fault or f"{self._arguments[0]} can't be run: {error.strerror}"
            ) from None

    def _run_child(self) -> None:
        task, environment = self._task, self._environment
        try:
            self._prepare_process(self._job)
            environment.remove_other_projects_names(task, self._job)
            if task.command is not None:
                self._execute_command()
            elif task.url is not None:
                ChildMessage(_request(task, environment.variables)).send()
            else:
                from webcron.attempt.call import serve_jobs

                sys.path[:0] = dict.fromkeys([os.getcwd(), *environment.import_path])
                args = expand(task.args, environment.variables)
                serve_jobs(task, self._job, args, environment.options.app, self._prepare_process)
        except (TaskError, UnsetVariable, OSError, ValueError) as error:
            is_in_place = os.path.isdir(environment.folder)  # A deploy may just have deleted it.
            ChildMessage((failed if is_in_place else never_began)(str(error))).send()

    def _prepare_process(self, job: Job) -> None:
        task, environment = self._task, self._environment
        for name in environment.removed:
            os.environ.pop(name, None)
        own = job.variables | expand(task.env, environment.variables)
        for name, value in (environment.added | own).items():
            if os.environ.get(name) != value:
                os.environ[name] = value
        # After the variables, because ~ follows the task's own HOME.
        folder = os.path.normpath(os.path.join(environment.folder, os.path.expanduser(task.cwd)))
        os.environ["PWD"] = folder
        try:
            os.chdir(folder)
        except OSError as error:
            raise TaskError(f"its cwd, {folder}, can't be entered: {error.strerror}") from None


def masked_output(group: ProcessGroup, mask: Masker, limit: int = MAX_OUTPUT) -> str:
    """At most `limit` bytes. If the beginning is missing, the first line says so."""
    text = group.tail.decode(errors="replace")
    if group.exit_code != 0 and not group.is_idle:  # It may be in the middle of printing a secret.
        text = mask.without_partial_end(text)
    raw = mask(text, keep_from=max(0, len(text) - limit)).encode()
    if max(len(raw), group.output_size) <= limit:
        return raw.decode()
    note = f"[The output was cut: this is the end of {group.output_size:,} bytes.]\n"
    return note + raw[len(note) - limit :].decode(errors="ignore")


def _request(task: Task, variables: dict[str, str]) -> AttemptResult:
    try:
        from webcron.attempt.url import request_url
    except Exception as error:
        return _load_failure(error)
    return request_url(task, variables)


def _load_failure(error: Exception) -> AttemptResult:
    """The result when packages or time zones are missing, as they can be during an upgrade."""
    return never_began(f"webcron can't load what it needs ({type(error).__name__}: {error})")
