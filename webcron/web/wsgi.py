"""webcron inside another WSGI app, and the parts that the ASGI middleware shares."""

from collections.abc import Callable, Iterable
from inspect import signature
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from webcron.dispatch.dispatcher import Dispatcher
from webcron.settings import Settings, TasksPath
from webcron.settings.django_site import site_tasks_file
from webcron.web.request import without_token
from webcron.web.routes import Routes


class WebcronMiddleware:
    """Makes each request to `app` a page hit. With `prefix`, it serves webcron's routes there."""

    def __init__(
        self, app: WSGIApplication, prefix: str | None = None, *, tasks: TasksPath = None
    ) -> None:
        if takes_arguments(app, 3) and not takes_arguments(app, 2):
            raise TypeError("This is an ASGI app: use WebcronASGIMiddleware, not WebcronMiddleware")
        self._app, self._prefix = app, wsgi_text(checked_prefix(prefix))
        self._routes = Routes(Dispatcher(Settings(tasks or site_tasks_file())))

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        prefix, path = self._prefix, environ.get("PATH_INFO", "")
        if prefix and is_under(path, prefix):
            mount = environ.get("SCRIPT_NAME", "") + prefix
            inside = environ | {"SCRIPT_NAME": mount, "PATH_INFO": path[len(prefix) :] or "/"}
            inside["webcron.prefix"] = prefix
            # The server's access log takes the URL from these, once the reply is sent.
            for name in environ.keys() & {"QUERY_STRING", "RAW_URI", "REQUEST_URI"}:
                environ[name] = without_token(environ[name])
            return self._routes(inside, start_response)
        self._routes.page_hit("middleware", environ)
        return self._app(environ, start_response)


def checked_prefix(prefix: str | None) -> str:
    """With a slash in front and none behind, or empty for None."""
    if prefix is not None and not prefix.strip("/"):
        raise ValueError('prefix must be a path of its own, such as "/webcron"')
    return f"/{prefix.strip('/')}" if prefix else ""


def is_under(path: str, prefix: str) -> bool:
    return path.startswith(prefix) and path[len(prefix) : len(prefix) + 1] in ("", "/")


def wsgi_text(path: str) -> str:
    """WSGI gives a path's UTF-8 bytes as one character each."""
    return path.encode().decode("latin-1")


def takes_arguments(app: Callable[..., object], count: int) -> bool:
    """A WSGI app takes two, and an ASGI app three."""
    try:
        signature(app, follow_wrapped=False).bind(*range(count))
    except (TypeError, ValueError):
        return False
    return True
