"""Delivering alerts through Apprise: after the pass, without the lock, under a time limit."""

import hashlib
import logging
import os
import time
from collections.abc import Mapping

import apprise
from msgspec.structs import replace

from webcron.core import alerts
from webcron.core.models import Alert
from webcron.core.secrets import UnsetVariable, expand
from webcron.runner.processgroup import ProcessGroup
from webcron.runner.protocol import ask_runner
from webcron.runner.supervisor import Supervisor
from webcron.store.state import StateStore

# Apprise's log lines quote the URLs, which are secrets.
logging.getLogger("apprise").disabled = True


class Undeliverable(Exception):
    """The message names the entry of `notify` by its number, and never shows it."""


def load_service(number: int, entry: str, variables: Mapping[str, str]) -> apprise.Apprise:
    found = apprise.Apprise()
    try:
        if found.add(expand(entry, variables)):
            return found
        cause = "Apprise can't read this URL; write it like mailtos://user:password@example.org"
    except UnsetVariable as error:
        cause = str(error)
    raise Undeliverable(f'"notify" entry {number}: {cause}')


def send(number: int, to: apprise.Apprise, alert: Alert, seconds: float) -> None:
    kind = apprise.NotifyType.SUCCESS if alert.good_news else apprise.NotifyType.FAILURE
    plain = apprise.NotifyFormat.TEXT
    if not to.notify(alert.body, alert.title, kind, body_format=plain, timeout=seconds):
        raise Undeliverable(_refusal_message(number))


def _refusal_message(number: int) -> str:
    return f'"notify" entry {number}: the service refused the alert, or did not answer'


def deliver(
    due: list[Alert], state_store: StateStore, supervisor: Supervisor, seconds: float
) -> None:
    entries = state_store.state.options.notify
    digests = [hashlib.sha256(entry.encode()).hexdigest()[:12] for entry in entries]
    ours = set(map(alerts.identity, due))
    postponed = [alert for alert in state_store.state.alerts if alerts.identity(alert) not in ours]
    for number, (entry, digest) in enumerate(zip(entries, digests, strict=True), 1):
        unsent = alerts.unsent(due, postponed, digest)
        sent, error = _send_all(number, entry, unsent, supervisor, seconds) if unsent else ([], "")
        for index, alert in enumerate(due):
            if alert in sent:
                due[index] = replace(alert, sent_to=[*alert.sent_to, digest])
            elif alert in unsent:
                due[index] = replace(alert, error=error)
    state_store.update(lambda state: alerts.record_delivery(state, due, set(digests), time.time()))


def _send_all(
    number: int, entry: str, unsent: list[Alert], supervisor: Supervisor, seconds: float
) -> tuple[list[Alert], str]:
    """Send in order, until one fails. Returns those that arrived, and why no more did."""
    results: list[bytes] = []

    def work() -> None:
        try:
            to = load_service(number, entry, os.environ)
            for alert in unsent:
                send(number, to, alert, seconds)
                ask_runner(b"")
        except Undeliverable as error:
            ask_runner(str(error).encode())

    def on_message(_: ProcessGroup, result: bytes) -> bytes:
        results.append(result)
        return b""

    supervisor.run(work, seconds, on_message)
    return unsent[: results.count(b"")], b"".join(results).decode() or _refusal_message(number)
