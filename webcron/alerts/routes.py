"""Which destinations an alert goes to: the site's, or those of its task's own "notify"."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from hashlib import sha256

from apprise import NotifyBase
from apprise.plugins.email import NotifyEmail

from webcron.alerts.delivery import Destination, destinations
from webcron.alerts.models import Alert
from webcron.core.state import State
from webcron.core.task import Options, Task
from webcron.secrets import UnsetVariable, checksum, expand, notify_urls
from webcron.text import is_mail_address, quoted, utf8

_NO_MAIL = (
    "an address needs a mail URL among the site's own destinations: add mail in the dashboard's "
    "Settings, or to WEBCRON_NOTIFY"
)
_NOT_SET_HERE = "the process that tried to send it lacks one of its URLs, which the server has"


def site_destinations(options: Options, variables: Mapping[str, str]) -> list[Destination]:
    """Those of the file's "notify", and then those of WEBCRON_NOTIFY that it doesn't have."""
    found = destinations(options.notify, variables)
    in_file = " ".join(_expanded(entry, variables) for entry in options.notify).split()
    for number, url in enumerate(notify_urls(variables), 1):
        if url not in in_file:
            label = f"WEBCRON_NOTIFY, URL {number}"
            found += _destinations("${URL}", {"URL": url}, label, checksum(url))
    return found


def task_destinations(
    task: Task, site: list[Destination], variables: Mapping[str, str]
) -> Iterator[Destination]:
    mail = next((one for one in site if isinstance(one.service, NotifyEmail)), None)
    for number, entry in enumerate(task.notify, 1):
        label = f'Task {quoted(task.name)}, "notify" entry {number}'
        text, own_id = _expanded(entry, variables), sha256(utf8(f"task {entry}")).hexdigest()[:12]
        if not is_mail_address(text):
            yield from _destinations(entry, variables, label, own_id)
        elif mail and isinstance(mail.service, NotifyEmail):
            service = copy(mail.service)
            service.targets, service.cc, service.bcc = [(False, text)], set(), set()
            yield Destination(own_id, label, service, via=mail.id)
        else:
            yield Destination(own_id, label, None, _NO_MAIL)


def route(state: State, due: list[Alert], variables: Mapping[str, str]) -> list[Destination]:
    """The destinations of the `due` alerts, each with the places of its own in that list."""
    site = site_destinations(state.options, variables)
    # Or a shell's pass would count an alert as delivered that the server has yet to send.
    if not set(state.meta.notify_checksums) <= set(map(checksum, notify_urls(variables))):
        site.append(Destination("unset", "WEBCRON_NOTIFY", None, _NOT_SET_HERE))
    routes = {one.id: one for one in site}
    of_task: dict[str, list[Destination]] = {}
    for place, alert in enumerate(due):
        targets = destinations(alert.last_for, variables) if alert.last_for else site
        if alert.task_id:
            if alert.task_id not in of_task:
                record = state.by_id(alert.task_id)
                own = record and task_destinations(record.task, site, variables)
                of_task[alert.task_id] = list(own or ())
            # The site has a copy of all but reports, and nobody should get both.
            targets = [t for t in of_task[alert.task_id] if alert.is_report or not _is_in(t, site)]
        for target in targets:
            known = routes.get(target.id, target)
            routes[target.id] = known._replace(places=(*known.places, place))
    return [one for one in routes.values() if one.places]


def _is_in(target: Destination, site: list[Destination]) -> bool:
    reached = {name for one in site if one.service for name in _recipients(one.service)}
    return target.service is not None and _recipients(target.service) <= reached


def _recipients(service: NotifyBase) -> set[str]:
    if isinstance(service, NotifyEmail):
        addresses = [*(address for _, address in service.targets), *service.cc, *service.bcc]
        return {address.lower() for address in addresses}
    return {service.url()}  # type: ignore[no-untyped-call]


def _expanded(entry: str, variables: Mapping[str, str]) -> str:
    with suppress(UnsetVariable):  # `destinations` reports it.
        return str(expand(entry, variables)).strip()
    return ""


def _destinations(
    entry: str, variables: Mapping[str, str], label: str, own_id: str
) -> list[Destination]:
    found = enumerate(destinations([entry], variables))
    return [one._replace(id=f"{own_id}/{index}", label=label) for index, one in found]
