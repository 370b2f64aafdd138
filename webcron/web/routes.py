"""/tick, /health and the page triggers. Bare WSGI: Flask's routing costs more than an idle hit."""

import time
from collections.abc import Iterable
from hmac import compare_digest
from http import HTTPStatus
from typing import Any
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

Response = tuple[int, list[tuple[str, str]], bytes]

_JSON = [("Content-Type", "application/json")]
_IDLE: Response = (200, _JSON, msgspec.json.encode(Reply("idle").as_dict()) + b"\n")
_GIF = bytes.fromhex(
    "474946383961 0100010080 0000 000000ffffff 21f9040100000000 2c000000000100010000 0202440100 3b"
)
_EMBEDS = {
    "/tick/image": ([("Content-Type", "image/gif")], _GIF),
    "/tick/include": ([("Content-Type", "text/html")], b""),
}
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}" for status in HTTPStatus}
_WRONG_TOKEN = (
    "The token is missing or wrong. Send it as ?token=, X-Webcron-Token or Authorization: Bearer "
    "(which Apache hides without CGIPassAuth On or WSGIPassAuthorization On)."
)


class Routes:
    """Serves its own paths, and leaves all others to `rest`."""

    def __init__(self, trigger: Trigger, rest: WSGIApplication) -> None:
        self._trigger, self._settings, self._rest = trigger, trigger.settings, rest
        self._pages = PageViews(self._trigger)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        path = "/" + environ.get("PATH_INFO", "").strip("/")
        if path == "/tick" or path == "/health":
            code, headers, body = self._for_monitor(path, environ)
        elif path in _EMBEDS:
            code, headers, body = self._for_page(path, environ)
        else:
            return self._rest(environ, start_response)
        always = [("Cache-Control", "no-store"), ("Content-Length", str(len(body)))]
        start_response(_STATUS_LINES[code], headers + always)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def page_hit(self, source: str, environ: WSGIEnvironment) -> None:
        origin = _origin(environ)
        if not self._trigger.is_idle(origin):
            address = visitor_address(environ, self._settings.proxies)
            self._pages.hit(source, Origin(*origin), address)

    def _for_page(self, path: str, environ: WSGIEnvironment) -> Response:
        """Always 200 and the same body, because a server pastes whatever it gets into the page."""
        headers, body = _EMBEDS[path]
        headers = [*headers, ("Cross-Origin-Resource-Policy", "cross-origin")]
        if _matches(self._settings.page_key, _parameter(environ, "key")):
            self.page_hit(path.removeprefix("/tick/"), environ)
        else:
            headers.append(("X-Webcron", "wrong key"))
        return 200, headers, body

    def _for_monitor(self, path: str, environ: WSGIEnvironment) -> Response:
        settings = self._settings
        if environ["REQUEST_METHOD"] not in ("GET", "HEAD", "POST"):
            return _refusal(path, 405, "Use GET, HEAD or POST.", ("Allow", "GET, HEAD, POST"))
        if settings.token is None:
            return _refusal(path, 503, settings.lacking("TOKEN", SHORTEST_TOKEN))
        if not _matches(settings.token, _tokens(environ)):
            return _refusal(path, 401, _WRONG_TOKEN, ("WWW-Authenticate", "Bearer"))
        if path == "/health":
            problems = View(settings).problems()
            return _json(503 if problems else 200, {"healthy": not problems, "problems": problems})
        return self._tick(environ)

    def _tick(self, environ: WSGIEnvironment) -> Response:
        try:
            wait = float(next(iter(_parameter(environ, "wait")), "") or USUAL_WAIT)
        except ValueError:
            wait = -1
        if not 0 <= wait <= LONGEST_WAIT:
            return _refusal("/tick", 400, f"wait must be from 0 to {LONGEST_WAIT} seconds.")
        strict = any(FLAG_WORDS.get(word.lower(), True) for word in _parameter(environ, "strict"))
        origin = _origin(environ)
        if self._trigger.is_idle(origin):
            unhealthy = strict and time.time() > self._trigger.glance.unhealthy_from
            return (503, *_IDLE[1:]) if unhealthy else _IDLE
        reply = self._trigger.hit("tick", wait, Origin(*origin))
        failed = reply.error or (strict and View(self._settings).problems())
        return _json(503 if failed else 200, reply.as_dict())


def visitor_address(environ: WSGIEnvironment, proxies: int) -> str:
    """A client can forge all of X-Forwarded-For but what the trusted proxies have appended."""
    hops = environ.get("HTTP_X_FORWARDED_FOR", "").split(",")
    forwarded = hops[-proxies].strip() if 0 < proxies <= len(hops) else ""
    return str(forwarded or environ.get("REMOTE_ADDR", ""))


def _origin(environ: WSGIEnvironment) -> tuple[str, bool]:
    # The host app may have put the visitor's address in place already, with ProxyFix.
    forwarded = environ.get("HTTP_X_FORWARDED_FOR")
    is_proxied = bool(forwarded and (environ.get("REMOTE_ADDR") or "?") not in forwarded)
    return environ.get("DOCUMENT_ROOT", ""), is_proxied


def _parameter(environ: WSGIEnvironment, name: str) -> list[str]:
    """Unlike parse_qs, this leaves a + alone: people paste base64 tokens into URLs unescaped."""
    query, start = environ.get("QUERY_STRING", ""), f"{name}="
    pairs = query.split("&") if start in query else ()
    return [unquote(pair[len(start) :], "latin-1") for pair in pairs if pair.startswith(start)]


def _tokens(environ: WSGIEnvironment) -> Iterable[str]:
    for token in _parameter(environ, "token"):
        yield from (token, token.replace("+", " "))
    yield environ.get("HTTP_X_WEBCRON_TOKEN", "")
    scheme, _, credentials = environ.get("HTTP_AUTHORIZATION", "").partition(" ")
    yield credentials if scheme.lower() == "bearer" else ""


def _matches(secret: str | None, offers: Iterable[str]) -> bool:
    if secret:
        wanted = utf8(secret)
        for offer in offers:
            if compare_digest(offer.encode("latin-1", "replace").strip(), wanted):
                return True
    return False


def _json(code: int, body: dict[str, Any]) -> Response:
    return code, _JSON, msgspec.json.encode(body) + b"\n"


def _refusal(path: str, code: int, why: str, *headers: tuple[str, str]) -> Response:
    body = Reply("error", error=why).as_dict()
    if path == "/health":
        body = {"healthy": False, "problems": [why]}
    return code, [*_JSON, *headers], _json(code, body)[2]
