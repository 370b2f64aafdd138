"""What to paste into a monitor or a page."""

import os
from html import escape
from urllib.parse import quote, urlsplit

from webcron.settings import Settings


def public_urls(settings: Settings, base: str) -> dict[str, str | None]:
    def url(path: str, name: str, secret: str | None) -> str | None:
        return secret and f"{base.rstrip('/')}{path}?{name}={quote(os.fsencode(secret), safe='')}"

    return {
        "tick": url("/tick", "token", settings.token),
        "health": url("/health", "token", settings.token),
        "image": url("/tick/image", "key", settings.page_key),
        "include": url("/tick/include", "key", settings.page_key),
    }


def image_tag(url: str) -> str:
    return f'<img src="{escape(url)}" alt="" width="1" height="1" loading="eager">'


def include_line(url: str) -> str:
    # A server-side include takes a path on the same server, never a whole URL.
    return f'<!--#include virtual="{urlsplit(url)._replace(scheme="", netloc="").geturl()}" -->'
