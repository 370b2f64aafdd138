"""A test alert, which looks like that of a real failure."""

from msgspec.structs import replace

from webcron.alerts import rules as alert_rules
from webcron.alerts.models import Alert
from webcron.core.state import Definition, Position, TaskState
from webcron.core.task import Task
from webcron.manage.status import Status
from webcron.secrets import literal
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.tasks_file import TasksFile

_EXAMPLE = Task("example", description="This is a test from webcron. Nothing has failed.")


def send_test_alert(settings: Settings, url: str | None = None) -> list[tuple[str, str]]:
    """To `url`, or else to each of "notify". Returns each one's label and error, if any."""
    from webcron.alerts.delivery import destinations, origin_of, send_test

    status = Status(settings)
    state, now = status.state, status.now
    if not url and (parsed := TasksFile(settings.tasks).parse()).options is None:
        raise StoreError(
            "No test was sent. The tasks file has a mistake, so alerts still go where its last "
            f"good version says. {parsed.problems[0].message}"
        )
    if not (entries := [literal(url)] if url else state.options.notify):
        raise StoreError('The tasks file has no "notify" URL: add one.')
    task = replace(_EXAMPLE, timezone=state.options.timezone)
    record = TaskState(Definition(task, {}), Position(now))
    body = alert_rules.failure_body(state, record, 1, "exit status 1: this is only a test", now)
    body += alert_rules.output_section("The last lines that the task printed are here.")
    return send_test(
        destinations(entries, settings.read_variables()),
        Alert("", "example failed (a test)", body, now, now),
        origin_of(state, status.requests, str(settings.tasks)),
    )
