"""/tick, /health and the page triggers. Bare WSGI: Flask's routing costs more than an idle hit."""

import time
from collections.abc import Iterable
from http import HTTPStatus
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

import msgspec

from webcron.dispatch.dispatcher import DEFAULT_WAIT, MAX_WAIT, Dispatcher
from webcron.dispatch.idle_cache import IdleCache
from webcron.dispatch.page_views import PageViews
from webcron.dispatch.reply import Reply
from webcron.dispatch.site_address import public_host
from webcron.manage.status import Status
from webcron.settings import MIN_TOKEN_LENGTH
from webcron.settings.reloading import CHECK_EVERY, SecretsReloader
from webcron.text import FLAG_WORDS, utf8
from webcron.web import request

# Longer for page views: they are many, and nobody waits for their answer.
SHARED_CHECK_SECONDS, SHARED_PAGE_CHECK_SECONDS = 0.002, 0.02
OVERLAP_MEMORY_SECONDS = 0.1  # Checks are shared for this long after two were seen to overlap.

Header = tuple[str, str]
Response = tuple[str, list[Header], bytes]


def _response(code: int, kind: str, body: bytes, *headers: Header) -> Response:
    usual = {"Content-Type": kind, "Content-Length": str(len(body)), "Cache-Control": "no-store"}
    return f"{code} {HTTPStatus(code).phrase}", [*usual.items(), *headers], body


def _json(code: int, body: object, *headers: Header) -> Response:
    return _response(code, "application/json", msgspec.json.encode(body) + b"\n", *headers)


_METHODS = ("GET", "HEAD", "POST")
_IDLE = _json(200, Reply("idle").as_dict())
_GIF = bytes.fromhex(
    "474946383961 0100010080 0000 000000ffffff 21f9040100000000 2c000000000100010000 0202440100 3b"
)
_ANY_ORIGIN = ("Cross-Origin-Resource-Policy", "cross-origin")
_EMBEDS = {
    "tick/image": _response(200, "image/gif", _GIF, _ANY_ORIGIN),
    "tick/include": _response(200, "text/html", b"", _ANY_ORIGIN),
}
OWN_PATHS = ("tick", "health", *_EMBEDS)
_WRONG_TOKEN = (
    "The token is missing or wrong. Send it as ?token=, X-Webcron-Token or Authorization: Bearer "
    "(which Apache hides without CGIPassAuth On or WSGIPassAuthorization On)."
)


class Routes:
    """Serves its own paths, and leaves all others to the dashboard."""

    def __init__(self, dispatcher: Dispatcher, dashboard: WSGIApplication | None = None) -> None:
        self._dispatcher, self._settings = dispatcher, dispatcher.settings
        self._dashboard = dashboard
        self._page_views = PageViews(dispatcher)
        self._reloader = SecretsReloader(self._settings)
        self._use_secrets()
        self._awaits_address = True
        self._loopback_hosts: object = None
        self._is_checking = False
        self._overlapped_at = 0.0
        self._shared_check = 0.0, 0.0  # When it was made, and until when nothing is due.

    def _use_secrets(self) -> None:
        self._token = utf8(token := self._settings.token or "")
        self._page_key = utf8(self._settings.page_key or "")
        self._usual_query = request.query_pair("token", token).encode()
        self._reload_at = time.monotonic() + CHECK_EVERY

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        if time.monotonic() >= self._reload_at:
            self._reloader.reload()
            self._use_secrets()
        path = environ.get("PATH_INFO", "").strip("/")
        if self._awaits_address and self._token and path == "tick":
            self._look_for_address(environ)
        if path == "tick" and self._is_usual_hit(environ) and self._is_idle():
            status, headers, body = _IDLE
        elif path in ("tick", "health"):
            status, headers, body = self._serve_tick_or_health(path, environ)
        elif path in _EMBEDS:
            status, headers, body = self._serve_embed(path, environ)
        else:
            return self._loaded_dashboard()(environ, start_response)
        start_response(status, headers.copy())  # A server may add to the list.
        return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]

    def _loaded_dashboard(self) -> WSGIApplication:
        from webcron.web.dashboard import (
            dashboard_app,
        )  # A Django site or a CGI hit needs no Flask.

        self._dashboard = self._dashboard or dashboard_app(self._settings)
        return self._dashboard

    def page_hit(self, source: str, environ: WSGIEnvironment) -> None:
        if self._is_idle(SHARED_PAGE_CHECK_SECONDS):
            return
        if source != "middleware" or not self._settings.is_testing():
            address = request.visitor_address(environ, self._settings.proxies)
            self._page_views.hit(source, request.request_info(environ), address)

    def _look_for_address(self, environ: WSGIEnvironment) -> None:
        """An idle hit records nothing, so the first that names the site must not count as idle."""
        hosts = environ.get("HTTP_HOST"), environ.get("HTTP_X_FORWARDED_HOST")
        if hosts == self._loopback_hosts:
            return
        if not public_host(request.own_address(environ, self._settings.proxies)):
            self._loopback_hosts = hosts
        elif request.has_token(self._token, request.parse_query(environ).get("token", ""), environ):
            self._awaits_address, self._shared_check = False, (0.0, 0.0)
            self._dispatcher.cache = IdleCache()

    def _is_usual_hit(self, environ: WSGIEnvironment) -> bool:
        """The URL that webcron gives for a monitor. It needs no parsing."""
        if not self._token or environ["REQUEST_METHOD"] not in _METHODS:
            return False
        return request.matches(self._usual_query, environ.get("QUERY_STRING", ""))

    def _is_idle(self, max_age: float = SHARED_CHECK_SECONDS) -> bool:
        # Each stat call releases the GIL, and the thread switches slow a busy worker down. So while
        # hits overlap, one look at the files covers the next few milliseconds.
        now = time.time()
        checked_at, idle_until = self._shared_check
        if checked_at <= now < idle_until and now - checked_at < max_age:
            return True
        if self._is_checking:
            self._overlapped_at = now
        self._is_checking = True
        is_idle = self._dispatcher.is_idle()
        self._is_checking = False
        may_share = is_idle and 0 <= now - self._overlapped_at < OVERLAP_MEMORY_SECONDS
        self._shared_check = now, self._dispatcher.cache.idle_until if may_share else 0
        return is_idle

    def _serve_embed(self, path: str, environ: WSGIEnvironment) -> Response:
        """Always 200 and the same body, because a server pastes whatever it gets into the page."""
        status, headers, body = _EMBEDS[path]
        if not (
            self._page_key
            and request.matches(self._page_key, request.parse_query(environ).get("key", ""))
        ):
            return status, [*headers, ("X-Webcron", "wrong key")], body
        self.page_hit(path.removeprefix("tick/"), environ)
        return status, headers, body

    def _serve_tick_or_health(self, path: str, environ: WSGIEnvironment) -> Response:
        if environ["REQUEST_METHOD"] not in _METHODS:
            return _error_response(
                path, 405, "Use GET, HEAD or POST.", ("Allow", ", ".join(_METHODS))
            )
        if not self._token:
            return _error_response(
                path, 503, self._settings.missing_secret_message("TOKEN", MIN_TOKEN_LENGTH)
            )
        query = request.parse_query(environ)
        if not request.has_token(self._token, query.get("token", ""), environ):
            return _error_response(path, 401, _WRONG_TOKEN, ("WWW-Authenticate", "Bearer"))
        if path == "tick":
            return self._tick(query, environ)
        problems = Status(self._settings).problems(with_output=False)
        return _json(503 if problems else 200, {"healthy": not problems, "problems": problems})

    def _tick(self, query: dict[str, str], environ: WSGIEnvironment) -> Response:
        try:
            wait = float(query.get("wait") or DEFAULT_WAIT)
        except ValueError:
            wait = -1
        if not 0 <= wait <= MAX_WAIT:
            return _error_response("tick", 400, f"wait must be from 0 to {MAX_WAIT} seconds.")
        strict = "strict" in query and FLAG_WORDS.get(query["strict"].lower(), True)
        if self._is_idle():
            cached = self._dispatcher.cache.forecast.problems if strict else ()
            problems = [message for since, message in cached if since <= time.time()]
            return _json(503, Reply("idle", problems=problems).as_dict()) if problems else _IDLE
        address = request.own_address(environ, self._settings.proxies)
        reply = self._dispatcher.hit("tick", wait, request.request_info(environ, address))
        if strict and not reply.error:
            reply.problems = Status(self._settings).problems(with_output=False)
        return _json(503 if reply.error or reply.problems else 200, reply.as_dict())


def _error_response(path: str, code: int, why: str, *headers: Header) -> Response:
    if path == "health":
        return _json(code, {"healthy": False, "problems": [why]}, *headers)
    return _json(code, Reply("error", error=why).as_dict(), *headers)
