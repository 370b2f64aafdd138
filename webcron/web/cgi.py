"""One CGI request. Each starts a new interpreter, so what is imported is most of its cost."""

import gc
from collections.abc import Iterable
from typing import TYPE_CHECKING
from wsgiref.handlers import CGIHandler
from wsgiref.types import StartResponse, WSGIEnvironment

if TYPE_CHECKING:
    from webcron.settings import TasksPath


def cgi(tasks: "TasksPath" = None) -> None:
    """Serve the request that this process was started for."""
    # Imports make no garbage. Frozen, their objects are not searched when Python exits either.
    gc.disable()
    from webcron.dispatch.dispatcher import Dispatcher
    from webcron.settings import Settings
    from webcron.web.routes import Routes

    gc.freeze()
    gc.enable()
    settings = Settings(tasks)

    def dashboard(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        from webcron.web.dashboard import dashboard_app

        return dashboard_app(settings)(environ, start_response)

    CGIHandler().run(Routes(Dispatcher(settings), dashboard))
