"""Adding and removing the places that alerts go to."""

import re
from collections.abc import Mapping
from itertools import count
from urllib.parse import quote

from webcron.alerts import urls as alert_urls
from webcron.secrets import UnsetVariable, expand, literal, variables
from webcron.settings import Settings
from webcron.store.files import append_lines
from webcron.tasks_file.writer import EditRefused, TasksFileEditor
from webcron.text import utf8

_ADDRESS = r"[^@\s<>,;]+@[^@\s<>,;]+"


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
    url = re.sub(r"""[\s'\\\x00-\x1f]|\$(?={)""", lambda c: quote(utf8(c[0])), url.strip())
    if any(one.error for one in destinations([literal(url)], {})) or not url:
        advice = alert_urls.advice(url, is_secret=False)
        raise EditRefused(f"{advice[0].upper()}{advice[1:]}.")
    return url


def describe(entry: str, environment: Mapping[str, str]) -> str:
    """Its kind of service and its variable, which give no secret away."""
    try:
        scheme = re.match(r"\s*(\w{1,20})://", expand(entry, environment))
    except UnsetVariable as unset:
        return str(unset)
    kind = "Mail" if scheme and scheme[1].startswith("mailto") else scheme[0] if scheme else "A URL"
    names = ", ".join(f"${{{name}}}" for name in variables(entry))
    return f"{kind}, from {names}" if names else f"{kind}, written in the tasks file"


def add_destination(settings: Settings, url: str) -> str:
    """Save `url` in .env, and add it to "notify". Returns the name of its variable."""
    editor, environment = TasksFileEditor(settings.tasks), settings.read_variables()
    options = editor.options
    names = (f"ALERT_URL_{n}".removesuffix("_1") for n in count(1))
    name = next(
        one
        for one in names
        if environment.get(one) == url or (one not in environment and one not in options.variables)
    )
    if name not in environment:
        try:
            append_lines(settings.env_file, [f"{name}='{url}'"])
            settings.env_file.chmod(0o600)
        except OSError as error:
            raise EditRefused(f".env can't be written: {error.strerror}.") from None
    editor.set_option("notify", list(dict.fromkeys([*options.notify, f"${{{name}}}"])))
    editor.save()
    return name
