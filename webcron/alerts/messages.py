"""Turning queued alerts into the messages that one destination gets."""

import os
import socket
from collections import Counter
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from webcron.alerts.models import Alert
from webcron.alerts.rules import MAX_REPORT
from webcron.core.request_state import RequestState
from webcron.core.state import State
from webcron.text import one_line, shorten

MAX_SEPARATE_REPORTS = 3
SUMMARY_LENGTH = 400
OUTPUT_HEADING = "\n\nThe end of its output:\n"


class Message(NamedTuple):
    alerts: list[Alert]
    title: str
    body: str
    summary: str  # A short body with no output, for a service that refuses the whole one.
    good_news: bool


class Origin(NamedTuple):
    """Which site an alert comes from."""

    name: str
    address: str

    def with_link(self, alert: Alert) -> Alert:
        """Not for a task's own readers, who have no login."""
        if alert.task_id or not self.address:
            return alert
        page = f"task?name={quote(alert.subject, safe='')}" if alert.subject else ""
        return replace(alert, body=f"{alert.body}\n{self.address}/{page}")


def origin_of(state: State, requests: RequestState, tasks_path: str) -> Origin:
    machine = f"{socket.gethostname()} {os.path.dirname(tasks_path)}"
    return Origin(state.options.site or requests.host or one_line(machine), requests.address)


def compose(alerts: list[Alert], max_length: int) -> list[Message]:
    """Group alerts into messages. Those that failed before go apart, so they block no new one."""
    groups: list[list[Alert]] = []
    for has_failed_before in (True, False):
        batch = [alert for alert in alerts if bool(alert.error) == has_failed_before]
        others = [alert for alert in batch if not alert.is_report]
        # A service with a small limit gets one message, since several would be cut too.
        groups += _pack(others, max_length) if max_length > MAX_REPORT else [others]
        reports = [alert for alert in batch if alert.is_report]
        are_many = len(reports) > MAX_SEPARATE_REPORTS
        groups += _pack(reports, max_length) if are_many else [[one] for one in reports]
    return [_message(group, max_length) for group in groups if group]


def _pack(alerts: list[Alert], max_length: int) -> list[list[Alert]]:
    """Group alerts, in their order, so that each group fits whole into one message."""
    groups: list[list[Alert]] = []
    room = 0
    for alert in alerts:
        if _size(alert) > room:
            groups.append([])
            room = max_length
        groups[-1].append(alert)
        room -= _size(alert)
    return groups


def _size(alert: Alert) -> int:
    return len(alert.title) + len(_whole_text(alert)) + 4


def _message(alerts: list[Alert], max_length: int) -> Message:
    if len(alerts) == 1:
        [alert] = alerts
        summary = _summary(alert.body, max_length)
        return Message(alerts, alert.title, _fit(alert, max_length), summary, alert.good_news)
    # By kind too, so that a recovery doesn't hide the failure before it.
    latest = {(alert.subject, _kind(alert)): alert for alert in alerts}.values()
    # The names come first, because a service with a small limit shows little else.
    names = ", ".join(alert.title for alert in latest)
    kinds = Counter(map(_kind, latest))
    title = ", ".join(kind.format(n, "" if n == 1 else "s") for kind, n in kinds.items())
    share = max((max_length - len(names)) // len(alerts) - 2, 100)
    share = max_length if sum(map(_size, alerts)) <= max_length else share
    body = "\n\n".join([names, *(_fit(alert, share) for alert in alerts)])
    summary = _summary(names, max_length)
    is_good = all(alert.good_news for alert in latest)
    return Message(alerts, title, shorten(body, max_length), summary, is_good)


def _summary(text: str, max_length: int) -> str:
    note = "\n(The whole message was refused. The history has the rest.)"
    return shorten(text, max(min(SUMMARY_LENGTH, max_length) - len(note), 40)) + note


def _kind(alert: Alert) -> str:
    if not alert.subject:
        return "problems solved" if alert.good_news else "problems found"
    return "{} task{} " + (
        "ran" if alert.is_report else "recovered" if alert.good_news else "failed"
    )


def _whole_text(alert: Alert) -> str:
    return alert.body + OUTPUT_HEADING + alert.output if alert.output.strip() else alert.body


def _fit(alert: Alert, length: int) -> str:
    """Its text, cut to `length`. The output loses its beginning first, as its end says most."""
    if len(whole := _whole_text(alert)) <= length:
        return whole
    head = f"{alert.body}{OUTPUT_HEADING}..."
    room = length - len(head)
    return head + alert.output[-room:] if room > 0 else shorten(alert.body, length)
