"""Turning queued alerts into the messages that one destination gets."""

from collections import Counter
from typing import NamedTuple
from urllib.parse import quote

from msgspec.structs import replace

from webcron.alerts.models import Alert
from webcron.alerts.rules import OUTPUT_HEADING
from webcron.text import shorten

MAX_SEPARATE_REPORTS = 3
SUMMARY_LENGTH = 400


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
        head, heading, output = alert.body.partition(OUTPUT_HEADING)
        page = f"task?name={quote(alert.subject, safe='')}" if alert.subject else ""
        link = f"\n{self.address}/{page}" if self.address else ""
        # An alert that an earlier release queued has this prefix.
        title = alert.title.removeprefix("webcron: ")
        return replace(alert, title=title, body=head + link + heading + output)


def compose(alerts: list[Alert], max_length: int) -> list[Message]:
    """Alerts that failed before get a message of their own, so that they block no new one."""
    groups: list[list[Alert]] = []
    for has_failed_before in (True, False):
        batch = [alert for alert in alerts if bool(alert.error) == has_failed_before]
        groups.append([alert for alert in batch if not alert.is_report])
        groups += _pack([alert for alert in batch if alert.is_report], max_length)
    return [_message(group, max_length) for group in groups if group]


def _pack(reports: list[Alert], max_length: int) -> list[list[Alert]]:
    """Reports share a message only if there are many, and only where all their output fits."""
    groups: list[list[Alert]] = []
    room = 0
    for report in reports:
        size = len(report.title) + len(report.body) + 4
        if size > room or len(reports) <= MAX_SEPARATE_REPORTS:
            groups.append([])
            room = max_length
        groups[-1].append(report)
        room -= size
    return groups


def _message(alerts: list[Alert], max_length: int) -> Message:
    if len(alerts) == 1:
        [alert] = alerts
        summary = _summary(alert.body.partition(OUTPUT_HEADING)[0], max_length)
        return Message(alerts, alert.title, _fit(alert.body, max_length), summary, alert.good_news)
    # By kind too, so that a recovery doesn't hide the failure before it.
    latest = {(alert.subject, _kind(alert)): alert for alert in alerts}.values()
    # The names come first, because a service with a small limit shows little else.
    names = ", ".join(alert.title for alert in latest)
    kinds = Counter(map(_kind, latest))
    title = ", ".join(kind.format(n, "" if n == 1 else "s") for kind, n in kinds.items())
    share = max((max_length - len(names)) // len(alerts) - 2, 100)
    body = "\n\n".join([names, *(_fit(alert.body, share) for alert in alerts)])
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


def _fit(body: str, length: int) -> str:
    """Cuts the beginning of the output first, because its end says most."""
    head, heading, output = body.partition(OUTPUT_HEADING)
    room = length - len(head) - len(heading) - 3
    if len(body) <= length or room <= 0:
        return shorten(body if len(body) <= length else head, length)
    return f"{head}{heading}...{output[-room:]}"
