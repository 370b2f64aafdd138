"""webcron inside another WSGI app."""

from collections.abc import Iterable
from functools import cached_property
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from webcron.scheduler.dispatch import Dispatcher
from webcron.settings import Settings, TasksPath
from webcron.web.routes import Routes


class WebcronMiddleware:
    """Makes each request to `app` a page hit. With `prefix`, it serves webcron's routes there."""

    def __init__(
        self, app: WSGIApplication, prefix: str | None = None, *, tasks: TasksPath = None
    ) -> None:
        self._app, self._dispatcher = app, Dispatcher(Settings(tasks))
        self._routes = Routes(self._dispatcher, lambda *request: self._dashboard(*request))
        if prefix is not None and not prefix.strip("/"):
            raise ValueError('prefix must be a path of its own, such as "/webcron"')
        self._prefix = prefix and f"/{prefix.strip('/')}"

    @cached_property
    def _dashboard(self) -> WSGIApplication:
        # At the first visit, so that a Django site doesn't load Flask for nothing.
        from webcron.web.dashboard import dashboard_app

        return dashboard_app(self._dispatcher.settings)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        prefix, path = self._prefix, environ.get("PATH_INFO", "")
        if prefix and path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/"):
            mount = environ.get("SCRIPT_NAME", "") + prefix
            inside = environ | {"SCRIPT_NAME": mount, "PATH_INFO": path[len(prefix) :] or "/"}
            inside["webcron.prefix"] = prefix
            return self._routes(inside, start_response)
        self._routes.page_hit("middleware", environ)
        return self._app(environ, start_response)
