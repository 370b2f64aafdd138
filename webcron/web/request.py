"""Reading a WSGI request: its query, its token and the visitor's address."""

import re
from hmac import compare_digest
from urllib.parse import quote, unquote
from wsgiref.types import WSGIEnvironment

from webcron.dispatch.hits import RequestInfo
from webcron.secrets import MASK
from webcron.text import utf8


def visitor_address(environ: WSGIEnvironment, proxies: int) -> str:
    """The address that the trusted proxies saw. A client can forge the rest of X-Forwarded-For."""
    hops = environ.get("HTTP_X_FORWARDED_FOR", "").split(",")
    forwarded = hops[-proxies].strip() if 0 < proxies <= len(hops) else ""
    return str(forwarded or environ.get("REMOTE_ADDR", ""))


def own_address(environ: WSGIEnvironment, proxies: int) -> str:
    """The URL at which webcron is mounted, with no last slash. Empty if the host is malformed."""

    def forwarded(name: str) -> str:
        return str(environ.get(f"HTTP_X_FORWARDED_{name}", "")).rpartition(",")[2].strip()

    host = (proxies and forwarded("HOST")) or environ.get("HTTP_HOST", "")
    if not re.fullmatch(r"([A-Za-z0-9_.-]{1,253}|\[[0-9a-fA-F:.]+\])(:\d{1,5})?", host):
        return ""
    is_secure = "https" in (environ.get("wsgi.url_scheme"), forwarded("PROTO"))
    path = environ.get("SCRIPT_NAME", "")
    if proxies and (prefix := forwarded("PREFIX").strip("/")):
        path = f"/{prefix}{environ.get('webcron.prefix', '')}"
    return f"http{'s' * is_secure}://{host}{quote(path[:200].rstrip('/'), encoding='latin-1')}"


def request_info(environ: WSGIEnvironment, address: str = "") -> RequestInfo:
    # The host app may have put the visitor's address in place already, with ProxyFix.
    forwarded = environ.get("HTTP_X_FORWARDED_FOR")
    is_proxied = bool(forwarded and (environ.get("REMOTE_ADDR") or "?") not in forwarded)
    return RequestInfo(environ.get("DOCUMENT_ROOT", ""), is_proxied, address)


def parse_query(environ: WSGIEnvironment) -> dict[str, str]:
    """Unlike parse_qs, this leaves a + alone: people paste base64 tokens into URLs unescaped."""
    query = {}
    for pair in environ.get("QUERY_STRING", "").split("&"):
        name, _, value = pair.partition("=")
        query[name] = unquote(value, "latin-1") if "%" in value else value
    return query


def has_token(token: bytes, from_query: str, environ: WSGIEnvironment) -> bool:
    if matches(token, from_query) or matches(token, from_query.replace("+", " ")):
        return True
    scheme, _, credentials = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    is_bearer = scheme.lower() == "bearer" and matches(token, credentials)
    return is_bearer or matches(token, environ.get("HTTP_X_WEBCRON_TOKEN", ""))


def matches(secret: bytes, offer: str) -> bool:
    return compare_digest(offer.encode("latin-1", "replace").strip(), secret)


def query_pair(name: str, value: str) -> str:
    return f"{name}={quote(utf8(value), safe='')}"


def without_token(url: str) -> str:
    return re.sub(r"(?<![^?&])token=[^&]*", f"token={MASK}", url)
