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
from apprise.conversion import convert_between
from msgspec.structs import replace

from webcron.attempt.messages import ask_runner
from webcron.attempt.processgroup import ProcessGroup
from webcron.attempt.supervisor import Supervisor
from webcron.core import alerts
from webcron.core.digest import compose
from webcron.core.models import Alert
from webcron.core.secrets import UnsetVariable, expand
from webcron.store.state import StateStore

# Apprise's log lines quote the URLs, which are secrets.
logging.getLogger("apprise").propagate = False
TRIAL_TIMEOUT = 20
# A redirect would turn the POST into an empty GET, and its 200 would count as a delivery.
# With a time limit of its own, Apprise sends from a small pool, where slow URLs hold up others.
_ASSET = apprise.AppriseAsset(http_redirects=False, service_timeout=0)
_GOOD, _BAD = apprise.NotifyType.SUCCESS, apprise.NotifyType.FAILURE
_TEXT = apprise.NotifyFormat.TEXT
SEVERAL_RECIPIENTS = (
    ". It has several recipients, and those that work get a copy at each try: give each its own URL"
)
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

    def explain(self, cause: str) -> str:
        """Why an alert didn't arrive. Apprise gives one result for all recipients of a URL."""
        # A service's length is its recipients times its tries.
        has_several = self.service and len(self.service) > 1 + self.service.retry
        return f"{self.label}: {self.error or cause}{SEVERAL_RECIPIENTS if has_several else ''}"


def destinations(entries: list[str], variables: Mapping[str, str]) -> list[Destination]:
    found = []
    for number, entry in enumerate(entries, 1):
        digest, label = hashlib.sha256(entry.encode()).hexdigest()[:12], f'"notify" entry {number}'
        services, error = apprise.Apprise(asset=_ASSET), ""
        try:
            urls = expand(entry, variables)
            # Apprise skips whatever stands before the first URL that it recognises.
            if not (services.add(urls) and re.match(r"\s*\w+://", urls)):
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


def _prepare(service: apprise.NotifyBase, timeout: float) -> apprise.Apprise:
    # With Apprise's own 4 seconds, a slow webhook would count as failed, and get the alert again.
    service.socket_read_timeout = max(service.socket_read_timeout, timeout)
    # Mail uses this one for the whole conversation.
    service.socket_connect_timeout = max(service.socket_connect_timeout, timeout)
    service.optional = False  # Or a refusal would count as a delivery.
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    return apprise.Apprise(service, asset=_ASSET)


def send_trial(target: Destination) -> tuple[str, bool, str]:
    if target.service is None:
        return target.label, False, target.error
    result = _prepare(target.service, TRIAL_TIMEOUT).notify(
        "Alerts from webcron reach you here.", "webcron: test", _GOOD, _TEXT, timeout=TRIAL_TIMEOUT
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


def _fitting_length(service: apprise.NotifyBase, due: list[Alert]) -> int:
    """Apprise escapes text for services such as Telegram, and would then cut off its end."""
    limit = length = _max_body_length(service)
    form = service.resolve_format(_TEXT)
    while length > 100 and any(
        len(convert_between(_TEXT, form, one.body)) > limit for one in compose(due, length)
    ):
        length = length * 4 // 5
    return length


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
        errors = (one.explain(cause) for one in targets if not one.has(alert))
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
    missing = [alert for alert in due if not target.has(alert)]
    sender, length = _prepare(service, timeout), _fitting_length(service, missing)
    refused = set[str]()
    for message in compose(missing, length):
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
            kind = _GOOD if one.good_news else _BAD
            is_sent = any(sender.notify(body, one.title, kind, _TEXT) for body in bodies)
            slowest = max(slowest, time.monotonic() - began)
            if is_sent:
                confirm(target, one.alerts)
            else:
                refused |= {alert.subject for alert in one.alerts if not alert.is_report}
