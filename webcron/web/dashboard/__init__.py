"""The dashboard: pages for people, behind the password."""

from collections.abc import Iterable
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from flask import Flask, Request, Response, g, render_template
from werkzeug.exceptions import HTTPException, RequestEntityTooLarge
from werkzeug.middleware.proxy_fix import ProxyFix

import webcron
from webcron import text
from webcron.core.slots import format_missed
from webcron.manage.control import NoSuchTask
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.tasks_file import MAX_FILE_SIZE
from webcron.tasks_file.writer import EditRefused
from webcron.web.dashboard import (
    auth,
    buttons,
    charts,
    file_text,
    importing,
    queue,
    task_form,
    tools,
    views,
)
from webcron.web.dashboard import settings as settings_page

_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}
_ERROR_CODES = {NoSuchTask: 404, EditRefused: 409, StoreError: 503}
_FILTERS = (
    text.format_time,
    text.format_relative,
    text.format_duration,
    format_missed,
    charts.chart_bars,
)
_TOO_LARGE = (
    f"The limit is {tools.MAX_BACKUP_SIZE // 2**20} MB for a backup, and 1 MB for other files. "
    "Nothing was changed. `webcron restore` takes a backup of any size."
)


class _Request(Request):
    @property  # type: ignore[misc]
    def max_content_length(self) -> int:  # type: ignore[override]
        # A form encodes a character in up to three times its size.
        return tools.MAX_BACKUP_SIZE if self.endpoint == "tools.restore" else 4 * MAX_FILE_SIZE

    max_form_memory_size = None


def dashboard_app(settings: Settings) -> Flask:
    app = Flask(__name__)
    app.request_class = _Request
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    for function in (*_FILTERS, text.iso, text.plural, text.plain_output):
        app.add_template_filter(function)
    app.add_template_filter(charts.chart_bars)
    app.add_template_filter(charts.rounded_duration)
    app.jinja_env.globals["webcron_version"] = webcron.__version__
    if settings.proxies:
        # Proxies append to X-Forwarded-For, but commonly replace the others.
        inner = _keep_own_prefix(app.wsgi_app)
        fixed = ProxyFix(inner, x_for=settings.proxies, x_proto=1, x_host=1, x_prefix=1)
        app.wsgi_app = fixed  # type: ignore[method-assign]

    @app.before_request
    def provide_settings() -> None:
        g.settings = settings

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    for kind in (HTTPException, *_ERROR_CODES):
        app.register_error_handler(kind, _show_error)
    auth.install(app, settings)
    for module in (views, buttons, task_form, file_text, queue, importing, tools, settings_page):
        app.register_blueprint(module.blueprint)
    return app


def _show_error(error: Exception) -> tuple[str, int]:
    if isinstance(error, HTTPException):
        message = _TOO_LARGE if isinstance(error, RequestEntityTooLarge) else error.description
        return render_template("notice.html", title=error.name, text=message), error.code or 500
    code = next(code for kind, code in _ERROR_CODES.items() if isinstance(error, kind))
    page = render_template(
        "notice.html", title="That did not work", text=error, of_file=code == 409
    )
    return page, code


def _keep_own_prefix(app: WSGIApplication) -> WSGIApplication:
    """Put the middleware's `prefix` back after ProxyFix, which replaces the whole mount point."""

    def with_prefix(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        prefix = environ.get("webcron.prefix", "")
        mount = environ.get("SCRIPT_NAME", "").rstrip("/")
        environ["SCRIPT_NAME"] = mount.removesuffix(prefix) + prefix
        return app(environ, start_response)

    return with_prefix
