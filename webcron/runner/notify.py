"""Delivering alerts through Apprise: to all destinations at once, under a time limit."""

import hashlib
import logging
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import apprise
import msgspec
from msgspec.structs import replace

from webcron.core import alerts
from webcron.core.digest import compose
from webcron.core.models import Alert
from webcron.core.secrets import UnsetVariable, expand
from webcron.runner.processgroup import ProcessGroup
from webcron.runner.protocol import ask_runner
from webcron.runner.supervisor import Supervisor
from webcron.store.state import StateStore

# Apprise's log lines quote the URLs, which are secrets.
logging.getLogger("apprise").propagate = False
TRIAL_TIMEOUT = 20
# A redirect would turn the POST into an empty GET, and its 200 would count as a delivery.
_NO_REDIRECTS = apprise.AppriseAsset(http_redirects=False)
NO_ANSWER = "the service refused or redirected the alert, or did not answer"


class Destination(NamedTuple):
    """One URL. An entry of "notify" may hold several."""

    id: str
    label: str  # For messages, which must never show the URL.
    service: apprise.NotifyBase | None
    error: str = ""

    def has(self, alert: Alert) -> bool:
        # Format 1 noted a delivery for the whole entry.
        return self.id in alert.sent_to or self.id.partition("/")[0] in alert.sent_to


def destinations(entries: list[str], variables: Mapping[str, str]) -> list[Destination]:
    found = []
    for number, entry in enumerate(entries, 1):
        digest, label = hashlib.sha256(entry.encode()).hexdigest()[:12], f'"notify" entry {number}'
        services, error = apprise.Apprise(asset=_NO_REDIRECTS), ""
        try:
            if not services.add(expand(entry, variables)):
                error = (
                    "Apprise can't read this URL; write it like mailtos://user:password@example.org"
                )
        except UnsetVariable as unset:
            error = str(unset)
        for index, service in enumerate(services):
            own_label = f"{label}, URL {index + 1}" if len(services) > 1 else label
            found.append(Destination(f"{digest}/{index}", own_label, service))
        if error:
            found.append(Destination(f"{digest}/unreadable", label, None, error))
    return found


def send(
    service: apprise.NotifyBase, title: str, body: str, good: bool, timeout: float
) -> apprise.AppriseResult:
    # With Apprise's own 4 seconds, a slow webhook would count as failed, and get the alert again.
    service.socket_read_timeout = max(service.socket_read_timeout, timeout)
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    kind = apprise.NotifyType.SUCCESS if good else apprise.NotifyType.FAILURE
    return apprise.Apprise(service).notify(
        body, title, kind, apprise.NotifyFormat.TEXT, timeout=timeout
    )


def send_trial(target: Destination) -> tuple[str, bool, str]:
    if target.service is None:
        return target.label, False, target.error
    result = send(
        target.service, "webcron: test", "Alerts from webcron reach you here.", True, TRIAL_TIMEOUT
    )
    # Only the status code is taken from Apprise's log lines, as they can quote the URL.
    status = re.search(r"error=(\d{3})\b", " ".join(entry.message for entry in result.logs()))
    refusal = f"the service answered HTTP {status[1]}" if status else NO_ANSWER
    return target.label, bool(result), "delivered" if result else refusal


def _max_body_length(service: apprise.NotifyBase) -> int:
    if service.overflow_mode == apprise.OverflowMode.SPLIT:
        return alerts.MAX_QUEUE_SIZE
    title_counts = service.overflow_amalgamate_title or not service.title_maxlen
    return max(int(service.body_maxlen) - (60 if title_counts else 0), 60)


def deliver(
    due: list[Alert], state_store: StateStore, supervisor: Supervisor, deadline: float
) -> None:
    targets = destinations(state_store.state.options.notify, os.environ)
    place = {id(alert): index for index, alert in enumerate(due)}
    due_now, timeout = list(due), max(deadline - time.time(), 0.1)

    def send_to_all() -> None:
        mutex = threading.Lock()

        def confirm(target: Destination, sent: list[Alert]) -> None:
            with mutex:
                ask_runner(msgspec.json.encode((target.id, [place[id(alert)] for alert in sent])))

        threads = [
            threading.Thread(target=_send_all, args=(target, due, timeout, confirm))
            for target in targets
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    def on_confirmation(_: ProcessGroup, line: bytes) -> bytes:
        target_id, indexes = msgspec.json.decode(line, type=tuple[str, list[int]])
        for index in indexes:
            due_now[index] = replace(due_now[index], sent_to=[*due_now[index].sent_to, target_id])
        return b""

    try:
        supervisor.run(send_to_all, timeout, on_confirmation)
        cause = NO_ANSWER
    except OSError as error:
        cause = f"no process could be started to send it: {error.strerror}"
    tried = []
    for alert in due_now:
        errors = (f"{one.label}: {one.error or cause}" for one in targets if not one.has(alert))
        tried.append(replace(alert, error=next(errors, "")))
    state_store.update(lambda state: alerts.record_delivery(state, tried, time.time()))


def _send_all(
    target: Destination,
    due: list[Alert],
    timeout: float,
    confirm: Callable[[Destination, list[Alert]], None],
) -> None:
    if (service := target.service) is None:
        return
    deadline, slowest = time.monotonic() + timeout, 0.0
    length, refused = _max_body_length(service), set[str]()
    for message in compose([alert for alert in due if not target.has(alert)], length):
        # A recovery must not arrive before its failure.
        ready = [a for a in message.alerts if a.is_report or a.subject not in refused]
        for one in compose(ready, length):
            began = time.monotonic()
            if began + slowest > deadline:  # Cut off in mid-send, it might arrive twice.
                return
            # A report is little without its output, so its first refusal may be a passing one.
            may_shorten = any(alert.error or not alert.is_report for alert in one.alerts)
            bodies = [one.body, one.summary][
                : 1 + (may_shorten and len(one.summary) < len(one.body))
            ]
            is_sent = any(send(service, one.title, body, one.good_news, timeout) for body in bodies)
            slowest = max(slowest, time.monotonic() - began)
            if is_sent:
                confirm(target, one.alerts)
            else:
                refused |= {alert.subject for alert in one.alerts if not alert.is_report}
