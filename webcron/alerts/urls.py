"""The URLs that Apprise reads: finding the site's, and writing new ones."""

import re
from contextlib import suppress
from urllib.parse import quote, urlencode

from webcron.secrets import UnsetVariable, expand, notify_urls, public_url
from webcron.settings import Settings
from webcron.settings.environment import read_environment
from webcron.tasks_file import TasksFile

ENCRYPTIONS = {"starttls": "STARTTLS", "ssl": "SSL", "insecure": "None"}
_SCHEMES = {"https": "jsons", "http": "json", "smtp": "mailtos", "smtps": "mailtos"}
ESCAPE_ADVICE = "In a login or password, write @ as %40, / as %2F, # as %23 and ? as %3F"


def urls_from_variable(settings: Settings) -> list[str]:
    """The URLs of WEBCRON_NOTIFY, in the environment and in .env as it is now."""
    return notify_urls(settings.read_variables())


def has_mail(settings: Settings) -> bool:
    """Whether a mail URL is among the site's destinations."""
    options, variables = (
        TasksFile(settings.tasks).parse().options,
        read_environment(settings.env_file).variables,
    )
    urls = notify_urls(variables)
    for entry in options.notify if options else ():
        with suppress(UnsetVariable):
            urls.append(expand(entry, variables))
    return any(re.search(r"(?i)(^|[\s,])mailtos?://", url) for url in urls)


def mail_url(
    server: str, port: str, encryption: str, login: str, password: str, sender: str, to: str
) -> str:
    """Build a mail URL. Its "smtp" key stops Apprise from applying a known provider's defaults."""
    account = f"{quote(login, safe='')}:{quote(password, safe='')}@" if login else ""
    # Apprise decodes "from" twice.
    query = {"smtp": server, "mode": encryption, "from": sender.replace("%", "%25"), "to": to}
    scheme = "mailto" if encryption == "insecure" else "mailtos"
    address = f"{server}:{port}" if port else server
    return f"{scheme}://{account}{address}?{urlencode(query, quote_via=quote)}"


def needs_escaping(url: str) -> bool:
    login = url.partition("://")[2].partition("?")[0].rpartition("@")[0]
    return ":" in login and bool(re.search("[@/#]", login))


def advice(url: str, *, is_secret: bool) -> str:
    """How to correct a URL that Apprise can't read."""
    scheme, _, rest = url.strip().partition("://")
    if not (right := _SCHEMES.get(scheme.lower())):
        example = "Write it like mailtos://login:password@smtp.example.org?to=you@example.org"
        return f"Apprise can't read this URL. {ESCAPE_ADVICE if needs_escaping(url) else example}"
    may_show_password = is_secret or re.search("[/?#].*@", rest)
    whole = "" if may_show_password else f", as in {public_url(f'{right}://{rest}')}"
    if right == "mailtos":
        mode = "&mode=ssl" * (scheme == "smtps" or ":465" in rest)
        whole += f", and end it with ?from=ADDRESS&to=ADDRESS{mode}"
    return f"begin it with {right}:// in place of {scheme}://{whole}"
