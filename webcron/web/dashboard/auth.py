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

from webcron.core.models import RequestState
from webcron.core.text import format_duration, utf8
from webcron.scheduler import ratelimit
from webcron.settings import MIN_PASSWORD_LENGTH, Settings
from webcron.store import StoreError
from webcron.store.requeststate import read_request_state, update_request_state

SESSION_SECONDS, RENEW_SESSION_AFTER = 7 * 86400, 3600
MAX_SESSIONS = 100
_STORE_DOWN = "The store can't be used, so nobody can log in. The reply of /health says why."


class _SessionInterface(SecureCookieSessionInterface):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def open_session(self, app: Flask, request: Request) -> SecureCookieSession | None:
        if not app.secret_key:
            # Derived from the password, so that changing it ends all sessions. The hash is slow
            # and salted, because anyone can get a cookie and test passwords against its signature.
            password, salt = (utf8(self._settings.get(n)) for n in ("PASSWORD", "TOKEN"))
            app.secret_key = hashlib.pbkdf2_hmac("sha256", password, b"webcron" + salt, 200_000)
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
        WTF_CSRF_TIME_LIMIT=None,
        WTF_CSRF_SSL_STRICT=False,  # It compares host names, which proxies rewrite.
    )
    app.before_request(_require_login)
    CSRFProtect(app)
    app.add_url_rule("/login", view_func=login, methods=["GET", "POST"])
    app.add_url_rule("/logout", view_func=logout, methods=["POST"])


def _require_login() -> ResponseReturnValue | None:
    if request.blueprint not in ("views", "editor") and request.endpoint != "login":
        return None
    if not g.settings.password:
        how = g.settings.missing_secret_message("PASSWORD", MIN_PASSWORD_LENGTH)
        return render_template("notice.html", title="The dashboard is off", text=how)
    if request.endpoint == "login":
        return None
    try:
        g.logged_in = _is_logged_in()
    except StoreError:
        return render_template("notice.html", title="No login is possible", text=_STORE_DOWN), 503
    return None if g.logged_in else redirect(url_for("login"))


def _session_key() -> str:
    """Hashed, so that reading the store doesn't give a session away."""
    return hashlib.sha256(str(session.get("id")).encode()).hexdigest()[:32]


def _is_logged_in() -> bool:
    """The store lists the sessions, so that logging out also ends a copy of the cookie."""
    if "id" not in session:
        return False
    key, now = _session_key(), time.time()

    def renew(requests: RequestState) -> None:
        if key in requests.sessions:
            requests.sessions[key] = now

    with g.settings.open_store() as store:
        idle = now - read_request_state(store).sessions.get(key, 0)
        if RENEW_SESSION_AFTER < idle < SESSION_SECONDS:
            with suppress(StoreError):
                update_request_state(store, renew)
    return idle < SESSION_SECONDS


def _start_session(requests: RequestState, address: str) -> None:
    ratelimit.clear_guesses(requests, address)
    newest = sorted(requests.sessions.items(), key=lambda pair: pair[1])[1 - MAX_SESSIONS :]
    requests.sessions = dict(newest) | {_session_key(): time.time()}


def login() -> ResponseReturnValue:
    if request.method != "POST":
        return render_template("login.html")
    address, offer = request.remote_addr or "", request.form.get("password", "").strip()
    try:
        with g.settings.open_store() as store:
            if not update_request_state(
                store, lambda n: ratelimit.may_guess(n, address, time.time())
            ):
                wait = format_duration(ratelimit.GUESS_WINDOW)
                return render_template("login.html", error=f"Too many tries. Wait {wait}."), 429
            if not hmac.compare_digest(utf8(offer), utf8(g.settings.password)):
                return render_template("login.html", error="That is not the password."), 401
            session.clear()
            session["id"], session.permanent = os.urandom(16).hex(), True
            update_request_state(store, lambda requests: _start_session(requests, address))
    except StoreError:
        return render_template("login.html", error=_STORE_DOWN), 503
    return redirect(url_for("views.overview"))


def logout() -> ResponseReturnValue:
    if "id" in session:
        with g.settings.open_store() as store:
            update_request_state(
                store, lambda requests: requests.sessions.pop(_session_key(), None)
            )
    session.clear()
    return redirect(url_for("login"))
