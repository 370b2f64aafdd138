"""The dashboard: pages for people, behind the password."""

from flask import Flask, Response, g, render_template
from werkzeug.exceptions import HTTPException
from werkzeug.middleware.proxy_fix import ProxyFix

from webcron.core import text
from webcron.scheduler.control import NoSuchTask
from webcron.settings import Settings
from webcron.store import StoreError
from webcron.tasksfile import MAX_FILE_SIZE
from webcron.tasksfile.edit import EditRefused
from webcron.web.dashboard import auth, editor, views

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


def dashboard_app(settings: Settings) -> Flask:
    app = Flask(__name__)
    app.config["MAX_CONTENT_LENGTH"] = MAX_FILE_SIZE
    app.jinja_env.trim_blocks = app.jinja_env.lstrip_blocks = True
    app.jinja_env.filters.update(
        {
            f.__name__: f
            for f in (
                text.format_time,
                text.format_relative,
                text.iso,
                text.plural,
                text.format_missed,
                text.format_duration,
            )
        }
    )
    if settings.proxies:
        # Proxies append to X-Forwarded-For, but commonly replace the others.
        fixed = ProxyFix(app.wsgi_app, x_for=settings.proxies, x_proto=1, x_host=1, x_prefix=1)
        app.wsgi_app = fixed  # type: ignore[method-assign]

    @app.before_request
    def provide_settings() -> None:
        g.settings = settings

    @app.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    def show_error(error: Exception) -> tuple[str, int]:
        if isinstance(error, HTTPException):
            return render_template(
                "notice.html", title=error.name, text=error.description
            ), error.code or 500
        page = render_template("notice.html", title="That did not work", text=error)
        return page, _ERROR_CODES[type(error)]

    for kind in (HTTPException, *_ERROR_CODES):
        app.register_error_handler(kind, show_error)
    auth.install(app, settings)
    app.register_blueprint(views.blueprint)
    app.register_blueprint(editor.blueprint)
    return app
