"""The password, the cookie, and the CSRF tokens."""

import hashlib
import hmac
import os
import time
from contextlib import suppress

from flask import Flask, Request, g, redirect, render_template, request, session, url_for
from flask.sessions import SecureCookieSession, SecureCookieSessionInterface
from flask.typing import ResponseReturnValue
from flask_wtf import CSRFProtect
from flask_wtf.csrf import CSRFError

from webcron.core.request_state import RequestState
from webcron.dispatch import rate_limit
from webcron.dispatch.site_address import note_login
from webcron.settings import MIN_PASSWORD_LENGTH, Settings
from webcron.store import StoreError
from webcron.store.request_state import read_request_state, update_request_state
from webcron.text import format_duration, utf8
from webcron.web.request import own_address

SESSION_SECONDS, RENEW_SESSION_AFTER = 7 * 86400, 3600
MAX_SESSIONS = 100
_STORE_DOWN = "The store can't be used, so nobody can log in. The reply of /health says why."


class _SessionInterface(SecureCookieSessionInterface):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._key_source: tuple[bytes, bytes] | None = None

    def open_session(self, app: Flask, request: Request) -> SecureCookieSession | None:
        password, salt = (utf8(self._settings.get(n)) for n in ("PASSWORD", "TOKEN"))
        if self._key_source != (password, salt):
            # Derived from the password, so that changing it ends all sessions. The hash is slow
            # and salted, because anyone can get a cookie and test passwords against its signature.
            app.secret_key = hashlib.pbkdf2_hmac("sha256", password, b"webcron" + salt, 200_000)
            self._key_source = password, salt
        return super().open_session(app, request)

    def get_cookie_path(self, app: Flask) -> str:
        return url_for("views.overview").rstrip("/") or "/"

    def get_cookie_secure(self, app: Flask) -> bool:
        # Believing an untrusted header is safe here: it can only make the cookie stricter.
        return request.is_secure or request.headers.get("X-Forwarded-Proto") == "https"


def install(app: Flask, settings: Settings) -> None:
    app.session_interface = _SessionInterface(settings)
    app.config.update(
        SESSION_COOKIE_NAME="webcron_session",
        SESSION_COOKIE_SAMESITE="Lax",
        PERMANENT_SESSION_LIFETIME=SESSION_SECONDS,
        SESSION_REFRESH_EACH_REQUEST=False,  # Or a page that polls would overwrite newer cookies.
        WTF_CSRF_TIME_LIMIT=None,
        WTF_CSRF_SSL_STRICT=False,  # It compares host names, which proxies rewrite.
    )
    app.before_request(_require_login)
    app.add_template_global(is_refresh)
    CSRFProtect(app).exempt(login)  # The password is proof enough, and an older tab must work.
    app.register_error_handler(CSRFError, _show_stale_form)
    app.add_url_rule("/login", view_func=login, methods=["GET", "POST"])
    app.add_url_rule("/logout", view_func=logout, methods=["POST"])


def _require_login() -> ResponseReturnValue | None:
    if request.blueprint is None and request.endpoint != "login":
        return None
    if not g.settings.password:
        how = g.settings.missing_secret_message("PASSWORD", MIN_PASSWORD_LENGTH)
        return render_template("notice.html", title="The dashboard is off", text=how)
    if request.endpoint == "login":
        return None
    try:
        g.logged_in = _is_logged_in()
    except StoreError:
        return _show_typed_form(_STORE_DOWN, 503) or (
            render_template("notice.html", title="No login is possible", text=_STORE_DOWN),
            503,
        )
    if g.logged_in:
        return None
    if _has_typed_text() and "password" in request.form:
        refusal = _log_in()
        return refusal and _show_typed_form(*refusal)
    if request.method == "GET" and request.endpoint != "tools.backup" and not is_refresh():
        session["next"] = request.full_path.removesuffix("?")[:1500]
    return _show_typed_form("Your login has ended.", 401) or redirect(url_for("login"))


def is_refresh() -> bool:
    """Whether the page's script is asking, and not the person."""
    return "X-Webcron-Refresh" in request.headers


def _has_typed_text() -> bool:
    # Another site must not be able to put a filled form in front of the owner.
    is_own = request.headers.get("Sec-Fetch-Site", "same-origin") == "same-origin"
    is_form = request.endpoint in ("task_form.edit", "file_text.edit", "importing.import_jobs")
    return is_own and is_form and ("base" in request.form or "text" in request.form)


def _show_typed_form(message: str, code: int) -> tuple[str, int] | None:
    """Show the posted text again. That needs no login, as it all comes from the request."""
    return (render_template("typed.html", message=message), code) if _has_typed_text() else None


def _show_stale_form(_: CSRFError) -> tuple[str, int]:
    message = "That page was opened before your last login, so nothing was done."
    return _show_typed_form(message, 400) or (
        render_template(
            "notice.html", title="Reload the page", text=f"{message} Reload it, and try again."
        ),
        400,
    )


def _session_key() -> str:
    """The session's id, hashed so that reading the store doesn't give a session away."""
    return hashlib.sha256(str(session.get("id")).encode()).hexdigest()[:32]


def _is_logged_in() -> bool:
    """Whether the store lists this session. So logging out also ends a copy of the cookie."""
    if "id" not in session:
        return False
    key, now = _session_key(), time.time()

    def renew(requests: RequestState) -> None:
        if key in requests.sessions:
            requests.sessions[key] = now

    with g.settings.open_store() as store:
        idle = now - read_request_state(store).sessions.get(key, 0)
        if RENEW_SESSION_AFTER < idle < SESSION_SECONDS:
            session.modified = True
            with suppress(StoreError):
                update_request_state(store, renew)
    return idle < SESSION_SECONDS


def _start_session(requests: RequestState, address: str, old_key: str) -> None:
    requests.sessions.pop(old_key, None)
    rate_limit.clear_guesses(requests, address)
    note_login(requests, own_address(request.environ, g.settings.proxies))
    newest = sorted(requests.sessions.items(), key=lambda pair: pair[1])[1 - MAX_SESSIONS :]
    requests.sessions = dict(newest) | {_session_key(): time.time()}


def _log_in() -> tuple[str, int] | None:
    """Start a session if the password is right. Otherwise return the reason and status code."""
    address, offer = request.remote_addr or "", request.form.get("password", "").strip()
    try:
        with g.settings.open_store() as store:
            if not update_request_state(
                store, lambda r: rate_limit.may_guess(r, address, time.time())
            ):
                return f"Too many tries. Wait {format_duration(rate_limit.GUESS_WINDOW)}.", 429
            if not hmac.compare_digest(utf8(offer), utf8(g.settings.password)):
                return "That is not the password.", 401
            old_key = _session_key()
            session["id"], session.permanent = os.urandom(16).hex(), True
            update_request_state(store, lambda requests: _start_session(requests, address, old_key))
    except StoreError:
        return _STORE_DOWN, 503
    g.logged_in = True
    return None


def login() -> ResponseReturnValue:
    if request.method != "POST":
        return render_template("login.html")
    if refusal := _log_in():
        return render_template("login.html", error=refusal[0]), refusal[1]
    return redirect(url_for("views.overview") + session.pop("next", "").lstrip("/\\"))


def logout() -> ResponseReturnValue:
    if "id" in session:
        with g.settings.open_store() as store:
            update_request_state(
                store, lambda requests: requests.sessions.pop(_session_key(), None)
            )
    session.clear()
    return redirect(url_for("login"))
