"""/tick, /health and the page triggers. Bare WSGI: Flask's routing costs more than an idle hit."""

import time
from collections.abc import Iterable
from hmac import compare_digest
from http import HTTPStatus
from urllib.parse import unquote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec

from webcron.core.text import FLAG_WORDS, utf8
from webcron.settings import SHORTEST_TOKEN
from webcron.trigger.glance import Origin
from webcron.trigger.hit import LONGEST_WAIT, USUAL_WAIT, Trigger
from webcron.trigger.launch import Reply
from webcron.trigger.pageviews import PageViews
from webcron.trigger.view import View

ONE_LOOK_SERVES = 0.01

Header = tuple[str, str]
Response = tuple[str, list[Header], bytes]


def _response(code: int, kind: str, body: bytes, *headers: Header) -> Response:
    usual = {"Content-Type": kind, "Content-Length": str(len(body)), "Cache-Control": "no-store"}
    return f"{code} {HTTPStatus(code).phrase}", [*usual.items(), *headers], body


def _json(code: int, body: object, *headers: Header) -> Response:
    return _response(code, "application/json", msgspec.json.encode(body) + b"\n", *headers)


_IDLE, _IDLE_BUT_UNHEALTHY = (_json(code, Reply("idle").as_dict()) for code in (200, 503))
_GIF = bytes.fromhex(
    "474946383961 0100010080 0000 000000ffffff 21f9040100000000 2c000000000100010000 0202440100 3b"
)
_ANY_ORIGIN = ("Cross-Origin-Resource-Policy", "cross-origin")
_EMBEDS = {
    "tick/image": _response(200, "image/gif", _GIF, _ANY_ORIGIN),
    "tick/include": _response(200, "text/html", b"", _ANY_ORIGIN),
}
_WRONG_TOKEN = (
    "The token is missing or wrong. Send it as ?token=, X-Webcron-Token or Authorization: Bearer "
    "(which Apache hides without CGIPassAuth On or WSGIPassAuthorization On)."
)


class Routes:
    """Serves its own paths, and leaves all others to `rest`."""

    def __init__(self, trigger: Trigger, rest: WSGIApplication) -> None:
        self._trigger, self._settings, self._rest = trigger, trigger.settings, rest
        self._token = utf8(trigger.settings.token or "")
        self._page_key = utf8(trigger.settings.page_key or "")
        self._page_views = PageViews(trigger)
        self._is_looking, self._served_until = False, 0.0

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = environ.get("PATH_INFO", "").strip("/")
        if path in ("tick", "health"):
            status, headers, body = self._for_monitor(path, environ)
        elif path in _EMBEDS:
            status, headers, body = self._for_page(path, environ)
        else:
            return self._rest(environ, start_response)
        start_response(status, headers.copy())  # A server may add to the list.
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def page_hit(self, source: str, environ: WSGIEnvironment) -> None:
        # Each stat call hands the interpreter to another thread, which a busy site would feel.
        # So once page views overlap, one look serves all that come in the next moment.
        now = time.monotonic()
        if now < self._served_until:
            return
        if self._is_looking:
            self._served_until = now + ONE_LOOK_SERVES
            return
        self._is_looking = True
        try:
            is_idle = self._trigger.is_idle(origin := _origin(environ))
        finally:
            self._is_looking = False
        if not is_idle:
            address = _visitor_address(environ, self._settings.proxies)
            self._page_views.hit(source, Origin(*origin), address)

    def _for_page(self, path: str, environ: WSGIEnvironment) -> Response:
        """Always 200 and the same body, because a server pastes whatever it gets into the page."""
        status, headers, body = _EMBEDS[path]
        if not (self._page_key and _matches(self._page_key, _query(environ).get("key", ""))):
            return status, [*headers, ("X-Webcron", "wrong key")], body
        self.page_hit(path.removeprefix("tick/"), environ)
        return status, headers, body

    def _for_monitor(self, path: str, environ: WSGIEnvironment) -> Response:
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD", "POST"):
            return _refusal(path, 405, "Use GET, HEAD or POST.", ("Allow", "GET, HEAD, POST"))
        if not self._token:
            return _refusal(path, 503, self._settings.lacking("TOKEN", SHORTEST_TOKEN))
        query = _query(environ)
        if not _has_token(self._token, query.get("token", ""), environ):
            return _refusal(path, 401, _WRONG_TOKEN, ("WWW-Authenticate", "Bearer"))
        if path == "tick":
            return self._tick(query, _origin(environ))
        problems = View(self._settings).problems()
        return _json(503 if problems else 200, {"healthy": not problems, "problems": problems})

    def _tick(self, query: dict[str, str], origin: tuple[str, bool]) -> Response:
        try:
            wait = float(query.get("wait") or USUAL_WAIT)
        except ValueError:
            wait = -1
        if not 0 <= wait <= LONGEST_WAIT:
            return _refusal("tick", 400, f"wait must be from 0 to {LONGEST_WAIT} seconds.")
        strict = "strict" in query and FLAG_WORDS.get(query["strict"].lower(), True)
        if self._trigger.is_idle(origin):
            unhealthy = strict and time.time() > self._trigger.glance.unhealthy_from
            return _IDLE_BUT_UNHEALTHY if unhealthy else _IDLE
        reply = self._trigger.hit("tick", wait, Origin(*origin))
        failed = reply.error or (strict and View(self._settings).problems())
        return _json(503 if failed else 200, reply.as_dict())


def _visitor_address(environ: WSGIEnvironment, proxies: int) -> str:
    """A client can forge all of X-Forwarded-For but what the trusted proxies have appended."""
    hops = environ.get("HTTP_X_FORWARDED_FOR", "").split(",")
    forwarded = hops[-proxies].strip() if 0 < proxies <= len(hops) else ""
    return str(forwarded or environ.get("REMOTE_ADDR", ""))


def _origin(environ: WSGIEnvironment) -> tuple[str, bool]:
    # The host app may have put the visitor's address in place already, with ProxyFix.
    forwarded = environ.get("HTTP_X_FORWARDED_FOR")
    is_proxied = bool(forwarded and (environ.get("REMOTE_ADDR") or "?") not in forwarded)
    return environ.get("DOCUMENT_ROOT", ""), is_proxied


def _query(environ: WSGIEnvironment) -> dict[str, str]:
    """Unlike parse_qs, this leaves a + alone: people paste base64 tokens into URLs unescaped."""
    query = {}
    for pair in environ.get("QUERY_STRING", "").split("&"):
        name, _, value = pair.partition("=")
        query[name] = unquote(value, "latin-1") if "%" in value else value
    return query


def _has_token(token: bytes, from_query: str, environ: WSGIEnvironment) -> bool:
    if _matches(token, from_query) or _matches(token, from_query.replace("+", " ")):
        return True
    scheme, _, credentials = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    is_bearer = scheme.lower() == "bearer" and _matches(token, credentials)
    return is_bearer or _matches(token, environ.get("HTTP_X_WEBCRON_TOKEN", ""))


def _matches(secret: bytes, offer: str) -> bool:
    return compare_digest(offer.encode("latin-1", "replace").strip(), secret)


def _refusal(path: str, code: int, why: str, *headers: Header) -> Response:
    if path == "health":
        return _json(code, {"healthy": False, "problems": [why]}, *headers)
    return _json(code, Reply("error", error=why).as_dict(), *headers)
