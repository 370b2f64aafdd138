"""Delivering alerts through Apprise: to all destinations at once, under a time limit."""

import hashlib
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import NamedTuple

import apprise
import msgspec
from apprise.conversion import convert_between
from apprise.plugins.custom_json import NotifyJSON
from apprise.plugins.email import NotifyEmail
from msgspec.structs import replace

from webcron.alerts import delivery_errors, mail
from webcron.alerts import rules as alert_rules
from webcron.alerts import urls as alert_urls
from webcron.alerts.messages import Origin, compose, origin_of
from webcron.alerts.models import Alert
from webcron.attempt.messages import ask_runner
from webcron.attempt.process_group import ProcessGroup
from webcron.attempt.supervisor import Supervisor
from webcron.core.request_state import RequestState
from webcron.secrets import UnsetVariable, expand
from webcron.store import StoreError
from webcron.store.request_state import read_request_state, update_request_state
from webcron.store.state import StateStore

# A redirect would turn the POST into an empty GET, and its 200 would count as a delivery.
# With a time limit of its own, Apprise sends from a small pool, where slow URLs hold up others.
_ASSET = apprise.AppriseAsset(app_id="webcron", http_redirects=False, service_timeout=0)
_GOOD, _BAD = apprise.NotifyType.SUCCESS, apprise.NotifyType.FAILURE
_TEXT = apprise.NotifyFormat.TEXT
LOGIN_RETRY_DELAY = 1800  # Hosts' firewalls block an address after five failed logins in an hour.
MAX_BODY_LENGTH = alert_rules.MAX_REPORT + 8192  # With room for the lines before the output.
SEVERAL_RECIPIENTS = (
    ". It has several recipients, and those that work get a copy at each try: give each its own URL"
)


@contextmanager
def _without_log_lines() -> Iterator[None]:
    """Drop this thread's Apprise log lines, which can quote a URL. The host app keeps its own."""
    logger, own_thread = logging.getLogger("apprise"), threading.get_ident()

    def is_from_other_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != own_thread

    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)


class Destination(NamedTuple):
    """One URL. An entry of "notify" may hold several."""

    id: str
    label: str  # For messages, which must never show the URL.
    service: apprise.NotifyBase | None
    error: str = ""
    hint: str = ""  # Added to the cause of a failed delivery.
    via: str = ""  # For a plain address: the id of the mail URL that it is sent through.
    places: tuple[int, ...] = ()  # Which of the alerts being delivered are for it.

    def explain(self, cause: str) -> str:
        """Why an alert didn't arrive. Apprise gives one result for all recipients of a URL."""
        # A service's length is its recipients times its tries.
        has_several = self.service and len(self.service) > 1 + self.service.retry
        advice = SEVERAL_RECIPIENTS if has_several else self.hint
        return f"{self.label}: {self.error or cause}{advice}"


# Called after each message. The text says why it was refused, and is empty if it arrived.
Report = Callable[[Destination, list[Alert], str], None]


@_without_log_lines()
def destinations(entries: list[str], variables: Mapping[str, str]) -> list[Destination]:
    found = []
    for number, entry in enumerate(entries, 1):
        digest, label = hashlib.sha256(entry.encode()).hexdigest()[:12], f'"notify" entry {number}'
        services, error, urls = apprise.Apprise(asset=_ASSET), "", ""
        try:
            urls = expand(entry, variables)
            # Apprise skips whatever stands before the first URL that it recognises.
            if not (services.add(mail.hide_apostrophes(urls)) and re.match(r"\s*\w+://", urls)):
                error = alert_urls.advice(urls, is_secret=urls != entry)
        except UnsetVariable as unset:
            error = str(unset)
        hint = f". {alert_urls.ESCAPE_ADVICE}" * (
            len(services) == 1 and alert_urls.needs_escaping(urls)
        )
        for index, service in enumerate(services):
            mail.restore_apostrophes(service)
            own_label = f"{label}, URL {index + 1}" if len(services) > 1 else label
            if getattr(service, "invalid_targets", None) and not getattr(service, "targets", True):
                error = "Apprise can't read the address that it goes to: use another"
            else:
                found.append(Destination(f"{digest}/{index}", own_label, service, "", hint))
        if error:
            found.append(Destination(f"{digest}/unreadable", label, None, error))
    return found


@_without_log_lines()
def misread_recipients(mail_url: str, addresses: list[str]) -> list[str]:
    """The addresses that Apprise drops or cuts."""
    service = apprise.Apprise.instantiate(mail.hide_apostrophes(mail_url), suppress_exceptions=True)
    mail.restore_apostrophes(service)
    read = {address.lower() for _, address in getattr(service, "targets", ())}
    return [one for one in addresses if service is not None and one.lower() not in read]


def _prepare(service: apprise.NotifyBase, timeout: float) -> apprise.Apprise:
    # With Apprise's own 4 seconds, a slow webhook would count as failed, and get the alert again.
    service.socket_read_timeout = max(service.socket_read_timeout, timeout)
    # Mail uses this one for the whole conversation.
    service.socket_connect_timeout = max(service.socket_connect_timeout, timeout)
    if service.user and service.password:
        service.user, service.password = mail.Utf8(service.user), mail.Utf8(service.password)
    if isinstance(service, NotifyEmail | NotifyJSON):  # Their limit is only Apprise's default.
        service.body_maxlen = MAX_BODY_LENGTH
    service.optional = False  # Or a refusal would count as a delivery.
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
    return apprise.Apprise(service, asset=_ASSET)


def send_test(
    targets: list[Destination], alert: Alert, origin: Origin, timeout: float
) -> list[tuple[str, str]]:
    """Send `alert`. Returns each target's label and error, which is empty if it arrived."""
    targets = [one._replace(places=(0,)) for one in targets]
    errors = {one.id: one.error or delivery_errors.TIMED_OUT for one in targets}

    def report(target: Destination, _: list[Alert], cause: str) -> None:
        errors[target.id] = cause and cause + target.hint

    # Wait a little longer than the sockets do, because their own errors say more.
    deadline = time.monotonic() + timeout + 2
    for thread in _start_sending(targets, [origin.with_link(alert)], origin.name, timeout, report):
        thread.join(max(0, deadline - time.monotonic()))
    return [(one.label, errors[one.id]) for one in targets]


def _start_sending(
    targets: list[Destination], due: list[Alert], site: str, timeout: float, report: Report
) -> list[threading.Thread]:
    """Start a thread for each URL.

    This changes smtplib and Apprise's logger, so call it only in a process that exists to send.
    """
    mail.change_smtplib()
    delivery_errors.listen()
    by_url: dict[str, list[Destination]] = {}
    for target in targets:
        by_url.setdefault(target.via or target.id, []).append(target)
    threads = [
        threading.Thread(target=_send_in_turn, args=(one, due, site, timeout, report), daemon=True)
        for one in by_url.values()
    ]
    for thread in threads:
        thread.start()
    return threads


def _max_body_length(service: apprise.NotifyBase) -> int:
    if service.overflow_mode == apprise.OverflowMode.SPLIT:
        return alert_rules.MAX_QUEUE_SIZE
    title_counts = service.overflow_amalgamate_title or not service.title_maxlen
    return max(int(service.body_maxlen) - (60 if title_counts else 0), 60)


def _fitting_length(service: apprise.NotifyBase, due: list[Alert]) -> int:
    """The longest body that still fits once Apprise has escaped it, as it does for Telegram."""
    limit = length = _max_body_length(service)
    form = service.resolve_format(_TEXT)
    while length > 100 and any(
        len(convert_between(_TEXT, form, one.body)) > limit for one in compose(due, length)
    ):
        length = length * 4 // 5
    return length


def deliver(
    due: list[Alert],
    targets: list[Destination],
    state_store: StateStore,
    supervisor: Supervisor,
    deadline: float,
) -> None:
    state, requests = state_store.state, RequestState()
    with suppress(StoreError):
        requests = read_request_state(state_store.store)
    state_store.store.disconnect()
    origin = origin_of(state, requests, state.meta.file_path)
    shown = [*map(origin.with_link, due)]
    place = {id(alert): index for index, alert in enumerate(shown)}
    due_now, timeout = list(due), max(deadline - time.time(), 0.1)
    refused_logins = {
        key: (at, cause)
        for key, (at, cause) in requests.refused_logins.items()
        if 0 <= time.time() - at < LOGIN_RETRY_DELAY
    }
    logins = {one.id: mail.stored_login_id(one.service) for one in targets}
    refusals = {one: refused_logins[key][1] for one, key in logins.items() if key in refused_logins}
    to_try = [one for one in targets if one.id not in refusals]

    def send_to_all() -> None:
        mutex = threading.Lock()

        def report(target: Destination, sent: list[Alert], cause: str) -> None:
            with mutex:
                indexes, is_login = [place[id(a)] for a in sent], mail.was_refused(target.service)
                ask_runner(msgspec.json.encode((target.id, indexes, cause, is_login)))

        for thread in _start_sending(to_try, shown, origin.name, timeout, report):
            thread.join()

    def on_report(_: ProcessGroup, line: bytes) -> bytes:
        target_id, indexes, cause, is_login = msgspec.json.decode(
            line, type=tuple[str, list[int], str, bool]
        )
        if is_login:
            refused_logins[logins[target_id]] = time.time(), cause
        if cause:
            refusals[target_id] = cause
        for index in () if cause else indexes:
            due_now[index] = replace(due_now[index], sent_to=[*due_now[index].sent_to, target_id])
        return b""

    try:
        supervisor.run(send_to_all, timeout, on_report)
        cause = delivery_errors.NO_ANSWER
    except OSError as error:
        cause = f"no process could be started to send it: {error.strerror}"
    if refused_logins != requests.refused_logins:
        with suppress(StoreError):
            update_request_state(
                state_store.store, lambda r: setattr(r, "refused_logins", refused_logins)
            )
    tried = []
    for index, alert in enumerate(due_now):
        missed = (one for one in targets if index in one.places and one.id not in alert.sent_to)
        errors = (one.explain(refusals.get(one.id, cause)) for one in missed)
        tried.append(replace(alert, error=next(errors, "")))
    state_store.update(lambda state: alert_rules.record_delivery(state, tried, time.time()))


def _send_in_turn(
    targets: list[Destination], due: list[Alert], site: str, timeout: float, report: Report
) -> None:
    """Send to targets that share a mail server, which may allow only a few connections."""
    deadline = time.monotonic() + timeout
    for target in targets:
        _send_all(target, due, site, deadline - time.monotonic(), report)


def _send_all(
    target: Destination, due: list[Alert], site: str, timeout: float, report: Report
) -> None:
    if (service := target.service) is None:
        return
    deadline, slowest = time.monotonic() + timeout, 0.0
    missing = [due[place] for place in target.places if target.id not in due[place].sent_to]
    sender, length = _prepare(service, timeout), _fitting_length(service, missing)
    refused = set[str]()
    length = max(length - len(site), 60)  # Some services put the title into the body.
    for message in compose(missing, length):
        # A recovery must not arrive before its failure.
        ready = [a for a in message.alerts if a.is_report or a.subject not in refused]
        for one in compose(ready, length):
            began = time.monotonic()
            if began + slowest > deadline:  # Cut off in mid-send, it might arrive twice.
                return
            # The summary has no output, so a report falls back to it only on a later try.
            may_shorten = any(alert.error or not alert.is_report for alert in one.alerts)
            has_fallback = may_shorten and len(one.summary) < len(one.body)
            bodies = [one.body, one.summary] if has_fallback else [one.body]
            kind = _GOOD if one.good_news else _BAD
            delivery_errors.take_cause()
            title = f"{site}: {one.title}"
            in_time = (body for body in bodies if time.monotonic() < deadline)
            is_sent = any(sender.notify(body, title, kind, _TEXT) for body in in_time)
            slowest = max(slowest, time.monotonic() - began)
            report(target, one.alerts, "" if is_sent else delivery_errors.take_cause())
            if not is_sent:
                refused |= {alert.subject for alert in one.alerts if not alert.is_report}
