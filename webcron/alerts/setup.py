"""Adding and removing the places that alerts go to."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple
from urllib.parse import quote

from webcron.alerts import urls as alert_urls
from webcron.core.state import State
from webcron.manage.file_sync import sync_tasks_file
from webcron.manage.secrets import used_secrets
from webcron.secrets import UnsetVariable, expand, literal, notify_urls, variables
from webcron.settings import Settings, env_file
from webcron.settings.environment import inherited_variables
from webcron.store.state import update_state
from webcron.tasks_file.writer import EditRefused, TasksFileEditor
from webcron.text import utf8

_VARIABLE = "WEBCRON_NOTIFY"
_ADDRESS = r"[^@\s<>,;]+@[^@\s<>,;]+"


class Entry(NamedTuple):
    """One of the site's destinations, as it is written. The text may be a secret."""

    place: Literal["the tasks file", "the host's environment", ".env"]
    text: str


def url_from_mail_fields(fields: Mapping[str, str]) -> str:
    from webcron.alerts.delivery import misread_recipients

    server, port, login, sender, to = (
        fields.get(name, "").strip() for name in ("server", "port", "login", "from", "to")
    )
    password, encryption = fields.get("password", ""), fields.get("encryption", "starttls")
    recipients = [one.strip() for one in re.split("[,;]", to) if one.strip()] or [""]
    sender = sender or (login if "@" in login else recipients[0])
    for is_wrong, message in (
        (
            not re.fullmatch(r"[\w.-]+", server),
            "Server: write only its name, as in smtp.example.org.",
        ),
        (
            port and not (re.fullmatch("[0-9]{1,5}", port) and 0 < int(port) < 2**16),
            "Port: write a number, such as 587.",
        ),
        (encryption not in alert_urls.ENCRYPTIONS, "Encryption: choose one."),
        (bool(login) != bool(password), "Give both the login and the password, or neither."),
        (
            not all(re.search(_ADDRESS, one) for one in recipients),
            "To: write addresses such as you@example.org, with commas between.",
        ),
        (not re.search(_ADDRESS, sender), "From: write an address, or leave it empty."),
        (
            not sender.rpartition("@")[2].isascii(),
            "From: write its domain in the form that begins with xn--.",
        ),
    ):
        if is_wrong:
            raise EditRefused(message)
    url = alert_urls.mail_url(server, port, encryption, login, password, sender, to)
    if unread := misread_recipients(url, re.findall(_ADDRESS, to)):
        raise EditRefused(f"To: mail can't be sent to {unread[0]}. Check it, or use another.")
    return readable(url)


def readable(url: str) -> str:
    """Check that Apprise reads `url`, and escape the characters that .env would change."""
    from webcron.alerts.delivery import destinations

    if re.search(r"\s\w+://", url.strip()):
        raise EditRefused("Add one URL at a time.")
    url = re.sub(r"""[\s'"\\\x00-\x1f]|\$(?={)""", lambda c: quote(utf8(c[0])), url.strip())
    if any(one.error for one in destinations([literal(url)], {})) or not url:
        advice = alert_urls.advice(url, is_secret=False)
        raise EditRefused(f"{advice[0].upper()}{advice[1:]}.")
    return url


def site_entries(settings: Settings, editor: TasksFileEditor) -> list[Entry]:
    saved = env_file.written_values(settings.env_file).get(_VARIABLE, "")
    return [
        *(Entry("the tasks file", text) for text in editor.options.notify),
        *(Entry("the host's environment", url) for url in notify_urls(inherited_variables())),
        *(Entry(".env", text) for text in saved.split()),
    ]


def describe(entry: Entry, environment: Mapping[str, str]) -> str:
    """Its service, a mail's recipients and its place, which give no secret away."""
    from webcron.alerts.delivery import destinations

    try:
        expand(entry.text, environment)
    except UnsetVariable as unset:
        return str(unset)
    names = []
    for service in (one.service for one in destinations([entry.text], environment)):
        if service is None:
            names.append("A URL that can't be read")
        elif service.protocol == "mailto":
            recipients = (address for _, address in getattr(service, "targets", ()))
            names.append(f"Mail to {', '.join(recipients)}")
        else:
            names.append(str(service.service_name))
    return f"{'; '.join(names)} (in {entry.place})"


def add_destination(settings: Settings, url: str) -> None:
    """Add `url` to WEBCRON_NOTIFY in .env, where no deploy of the tasks file can remove it."""
    env_file.update_variable(
        settings.env_file, _VARIABLE, lambda old: " ".join(dict.fromkeys([*old.split(), url]))
    )
    sync_tasks_file(settings)


def remove_destination(settings: Settings, editor: TasksFileEditor, entry: Entry) -> None:
    if entry.place == "the host's environment":
        raise EditRefused(f"The host's environment sets that one, in {_VARIABLE}: remove it there.")
    if entry.place == ".env":
        env_file.update_variable(
            settings.env_file,
            _VARIABLE,
            lambda old: " ".join(one for one in old.split() if one != entry.text) or None,
        )
    else:
        kept = [one for one in editor.options.notify if one != entry.text]
        editor.set_option("notify", kept or None)
        editor.save()
    sync_tasks_file(settings)
    # Settings used to save under these names. Any other may belong to the site's own app too.
    if own := re.fullmatch(r"\$\{(ALERT_URL(?:_\d+)?)\}", entry.text):
        _remove_if_unused(settings, own[1])


def _remove_if_unused(settings: Settings, name: str) -> None:
    def drop_last_message(state: State) -> None:
        state.alerts = [alert for alert in state.alerts if name not in variables(alert.last_for)]

    written = env_file.written_values(settings.env_file)
    in_tasks_file = name in used_secrets(settings, TasksFileEditor(settings.tasks))
    if name in written and not in_tasks_file and name not in variables([*written.values()]):
        with settings.open_store() as store:
            update_state(store, drop_last_message)  # Without its URL, it could only fail.
        env_file.set_variable(settings.env_file, name, None)
