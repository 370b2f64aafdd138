"""A test alert, which looks like that of a real failure."""

import os
import socket

import msgspec
from msgspec.structs import replace

from webcron.alerts import rules as alert_rules
from webcron.alerts.messages import Origin, origin_of
from webcron.alerts.models import Alert
from webcron.core.state import Definition, Position, TaskState
from webcron.core.task import Options, Task
from webcron.manage.status import Status
from webcron.secrets import literal
from webcron.settings import Settings
from webcron.spawn.python import spawn
from webcron.store import StoreError
from webcron.tasks_file import TasksFile

TIMEOUT = 20
_EXAMPLE = Task("example", description="This is a test from webcron. Nothing has failed.")


def send_test_alert(settings: Settings, url: str | None = None) -> list[tuple[str, str]]:
    """Send to `url`, or else to the site's destinations. Returns each label and error, if any."""
    status = Status(settings)
    state, now = status.state, status.now
    if not url and (parsed := TasksFile(settings.tasks).parse()).options is None:
        raise StoreError(
            "No test was sent. The tasks file has a mistake, so alerts still go where its last "
            f"good version says. {parsed.problems[0].message}"
        )
    if not (url or state.has_destinations):
        raise StoreError('No alerts are set up: add a URL to WEBCRON_NOTIFY, or to "notify".')
    task = replace(_EXAMPLE, timezone=state.options.timezone)
    record = TaskState(Definition(task, {}), Position(now))
    body = alert_rules.failure_body(state, record, 1, "exit status 1: this is only a test", now)
    output = "The last lines that the task printed are here."
    alert = Alert("", "example failed (a test)", body, now, now, output=output)
    origin = origin_of(state, status.requests, str(settings.tasks))
    test = (url, state.options, alert, origin, TIMEOUT)
    # Sending changes smtplib and a logger, so it can't happen in the host app's process.
    own_end, child_end = socket.socketpair()
    try:
        with own_end, child_end:
            spawn(settings, __name__, str(child_end.fileno()), [child_end.fileno()]).close()
            child_end.close()
            own_end.sendall(msgspec.json.encode(test) + b"\n")
            return msgspec.json.decode(
                own_end.makefile("rb").readline(), type=list[tuple[str, str]]
            )
    except (OSError, msgspec.DecodeError):
        raise StoreError(
            "The process that sends the test gave no answer. Check WEBCRON_PYTHON, and the host's "
            "limits on processes and memory."
        ) from None


def main(descriptor: str) -> None:
    """In the new process: read the test from the socket, send it, and write back the results."""
    from webcron.alerts.delivery import destinations, send_test
    from webcron.alerts.routes import site_destinations

    with socket.socket(fileno=int(descriptor)) as parent:
        url, options, alert, origin, timeout = msgspec.json.decode(
            parent.makefile("rb").readline(), type=tuple[str | None, Options, Alert, Origin, float]
        )
        targets = (
            destinations([literal(url)], {}) if url else site_destinations(options, os.environ)
        )
        results = send_test(targets, alert, origin, timeout)
        parent.sendall(msgspec.json.encode(results) + b"\n")
