"""Getting each run into the host's log."""

import os
import stat
import sys
from contextlib import suppress
from functools import cache

from webcron.core.attempts import PAGE_SOURCES
from webcron.core.request_state import Caller

_SERVERS = {"uvicorn", "hypercorn", "daphne", "granian", "waitress", "uwsgi", "mod_wsgi"}
_SERVERS |= {"gunicorn.arbiter"}
_SERVER_VARIABLES = {"IN_PASSENGER", "WERKZEUG_SERVER_FD"}
_HTTP_SOURCES = ("tick", *PAGE_SOURCES)


def _is_lasting_server() -> bool:
    is_loaded = any(name in sys.modules for name in _SERVERS)
    # Other commands of Django's load its server's module too, so that says nothing.
    return is_loaded or "runserver" in sys.argv[:2] or any(map(os.getenv, _SERVER_VARIABLES))


def is_in_server(source: str) -> bool:
    is_host_server = _is_lasting_server() or "GATEWAY_INTERFACE" in os.environ
    return source in _HTTP_SOURCES or (source != "cli" and is_host_server)


def _is_wanted(source: str) -> bool:
    """Whether runs go into the log. A command or a script reports its runs itself."""
    return source in _HTTP_SOURCES or (source != "cli" and _is_lasting_server())


def descriptor(source: str) -> int | None:
    """The log that a runner may keep open. With None, the worker logs the runs that it sees."""
    with suppress(OSError):
        found = os.fstat(log := _gunicorn_log() or 2)
        # Under CGI, the reply would wait until every copy of the pipe is closed.
        if _is_wanted(source) and (_is_lasting_server() or stat.S_ISREG(found.st_mode)):
            return _duplicate(log, found.st_ino)
    return None


def write(caller: Caller, text: str) -> None:
    if caller.server_log or _is_wanted(caller.source):
        with suppress(OSError):
            os.write(caller.server_log or 2, text.encode())


def _gunicorn_log() -> int | None:
    logging = sys.modules.get("logging")  # Not imported for this, because CGI pays for each import.
    for handler in logging.getLogger("gunicorn.error").handlers if logging else ():
        with suppress(AttributeError, OSError, ValueError):
            return int(handler.stream.fileno())
    return None


@cache
def _duplicate(log: int, _inode: int) -> int:
    """Give the log another number, because the runner's own standard streams go to a pipe."""
    return os.dup(log)
