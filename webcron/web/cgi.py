"""One CGI request. Each starts a new interpreter, so what is imported is most of its cost."""

import gc
from typing import TYPE_CHECKING
from wsgiref.handlers import CGIHandler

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
    CGIHandler().run(Routes(Dispatcher(Settings(tasks))))
