"""What to paste into a monitor or a page."""

from html import escape
from urllib.parse import urlsplit

from webcron.settings import Settings
from webcron.web.request import query_pair


def public_urls(settings: Settings, base: str) -> dict[str, str | None]:
    def url(path: str, name: str, secret: str | None) -> str | None:
        return secret and f"{base.rstrip('/')}{path}?{query_pair(name, secret)}"

    return {
        "tick": url("/tick", "token", settings.token),
        "health": url("/health", "token", settings.token),
        "image": url("/tick/image", "key", settings.page_key),
        "include": url("/tick/include", "key", settings.page_key),
    }


def labelled(urls: dict[str, str | None]) -> dict[str, str]:
    image, include = urls["image"], urls["include"]
    # A server-side include takes a path on the same server, never a whole URL.
    path = include and urlsplit(include)._replace(scheme="", netloc="").geturl()
    found = {
        "For an uptime monitor": urls["tick"],
        "To watch webcron's health": urls["health"],
        "In a page": image and f'<img src="{escape(image)}" alt="" width="1" height="1">',
        "As a server-side include": path and f'<!--#include virtual="{path}" -->',
    }
    return {label: text or "Set WEBCRON_TOKEN first." for label, text in found.items()}
