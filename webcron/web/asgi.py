"""webcron inside an ASGI app. All that touches a file, a process or the store runs in a thread."""

import asyncio
import string
import time
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, cast
from urllib.parse import quote
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from webcron.dispatch.dispatcher import Dispatcher
from webcron.settings import Settings, TasksPath
from webcron.settings.django_site import site_tasks_file
from webcron.web import wsgi
from webcron.web.request import without_token
from webcron.web.routes import OWN_PATHS, Routes

# Handing a request to a thread costs more than a small app's reply, so requests share a check.
CHECK_EVERY = 0.05
BODY_TIMEOUT = 30  # For each piece of a request's body, because a thread waits for it.

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
ASGIApplication = Callable[..., Awaitable[None]]  # Each framework types the arguments differently.


class WebcronASGIMiddleware:
    """Makes each request to `app` a page hit. With `prefix`, it serves webcron's routes there."""

    def __init__(
        self, app: ASGIApplication, prefix: str | None = None, *, tasks: TasksPath = None
    ) -> None:
        if wsgi.takes_arguments(app, 2) and not wsgi.takes_arguments(app, 3):
            raise TypeError("This is a WSGI app: use WebcronMiddleware, not WebcronASGIMiddleware")
        self._app, self._prefix = app, wsgi.checked_prefix(prefix)
        self._dispatcher = Dispatcher(Settings(tasks or site_tasks_file()))
        self._routes = Routes(self._dispatcher)
        if self._prefix:
            # Each has its own threads, so that slow requests to the dashboard hold up no hit.
            self._routes_adapter = _wsgi_adapter(self._call_routes)
            self._dashboard_adapter = _wsgi_adapter(self._call_routes)
        self._background = self._dispatcher.settings.background
        # Not the loop's own threads, which the host app may be using up.
        self._threads = ThreadPoolExecutor(1 if self._background else 16, "webcron")
        self._is_check_queued, self._next_check = False, 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            if self._prefix and wsgi.is_under(path := _path_in_app(scope), self._prefix):
                return await self._serve(scope, path, receive, send)
            if self._background:
                if not self._is_check_queued:
                    self._is_check_queued = True
                    self._threads.submit(self._hit_and_pause, _page_environ(scope))
            elif self._needs_check():
                await asyncio.get_running_loop().run_in_executor(
                    self._threads, self._routes.page_hit, "middleware", _page_environ(scope)
                )
        return await self._app(scope, receive, send)

    def _hit_and_pause(self, environ: WSGIEnvironment) -> None:
        self._is_check_queued = False  # First, so that a request that comes now gets a later check.
        self._routes.page_hit("middleware", environ)
        time.sleep(CHECK_EVERY)

    def _needs_check(self) -> bool:
        """A task that falls due is seen at once. Only a changed file waits for the next check."""
        now = time.monotonic()
        if now < self._next_check and time.time() < self._dispatcher.cache.idle_until:
            return False
        self._next_check = now + CHECK_EVERY
        return True

    async def _serve(self, scope: Scope, path: str, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "").rstrip("/")
        inside = {
            **scope,
            "root_path": root + self._prefix,
            "path": root + path,
            # The adapter takes only ASCII here.
            "query_string": quote(scope["query_string"], string.punctuation).encode(),
            # WSGI can't tell X_Forwarded_For from X-Forwarded-For, so gunicorn drops these too.
            "headers": [(name, value) for name, value in scope["headers"] if b"_" not in name],
        }
        # The server's access log takes the query from its own scope.
        scope["query_string"] = without_token(scope["query_string"].decode("latin-1")).encode(
            "latin-1"
        )
        errors: list[Exception] = []

        async def send_or_drop(message: Message) -> None:
            try:
                if not errors:
                    await send(message)
            except Exception as error:
                errors.append(error)

        async def receive_in_time() -> Message:
            return await asyncio.wait_for(receive(), BODY_TIMEOUT)

        is_own = path.removeprefix(self._prefix).strip("/") in OWN_PATHS
        adapter = self._routes_adapter if is_own else self._dashboard_adapter
        # If the adapter is cancelled or fails to send, its thread waits for ever to write the rest.
        await asyncio.shield(adapter(inside, receive_in_time, send_or_drop))
        if errors:
            raise errors[0]

    def _call_routes(self, environ: WSGIEnvironment, respond: StartResponse) -> Iterable[bytes]:
        # The adapter would prefer a SCRIPT_NAME from the process's environment.
        environ["SCRIPT_NAME"] = wsgi.wsgi_text(environ["asgi.scope"]["root_path"])
        environ["PATH_INFO"] = environ["PATH_INFO"] or "/"
        environ["webcron.prefix"] = wsgi.wsgi_text(self._prefix)
        if "CONTENT_LENGTH" not in environ:  # With a length, Flask notices a body that is cut off.
            environ["wsgi.input_terminated"] = True
        return self._routes(environ, respond)


def _wsgi_adapter(app: WSGIApplication) -> ASGIApplication:
    try:
        from a2wsgi import WSGIMiddleware
    except ImportError as error:
        raise ImportError(
            "WebcronASGIMiddleware needs a2wsgi to serve a prefix: install webcron with the "
            "`asgi` extra, or run `pip install a2wsgi`."
        ) from error
    return WSGIMiddleware(cast(Any, app))


def _path_in_app(scope: Scope) -> str:
    """uvicorn puts `root_path` in front of `path`, but FastAPI's own `root_path` is not there."""
    path: str = scope["path"]
    root = scope.get("root_path")
    return path[len(root) :] if root and wsgi.is_under(path, root) else path


def _page_environ(scope: Scope) -> WSGIEnvironment:
    """The part of a WSGI request that a page hit reads."""
    hops = b",".join(value for name, value in scope["headers"] if name == b"x-forwarded-for")
    address = client[0] if (client := scope.get("client")) else ""
    return {"REMOTE_ADDR": address, "HTTP_X_FORWARDED_FOR": hops.decode("latin-1")}
