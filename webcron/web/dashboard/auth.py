"""The password, the cookie, and the CSRF tokens."""

import hashlib
import hmac
import time
from datetime import timedelta

from flask import Flask, Request, g, redirect, render_template, request, session, url_for
from flask.sessions import SecureCookieSession, SecureCookieSessionInterface
from flask.typing import ResponseReturnValue
from flask_wtf import CSRFProtect

from webcron.core.text import format_duration, utf8
from webcron.scheduler import ratelimit
from webcron.settings import MIN_PASSWORD_LENGTH, Settings
from webcron.store import StoreError
from webcron.store.requeststate import update_request_state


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
        PERMANENT_SESSION_LIFETIME=timedelta(days=7),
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
    return None if session.get("in") or request.endpoint == "login" else redirect(url_for("login"))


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
            update_request_state(store, lambda r: ratelimit.clear_guesses(r, address))
    except StoreError:
        error = "The store can't be used, so nobody can log in. The reply of /tick says why."
        return render_template("login.html", error=error), 503
    session.clear()
    session["in"] = session.permanent = True
    return redirect(url_for("views.overview"))


def logout() -> ResponseReturnValue:
    session.clear()
    return redirect(url_for("login"))
