"""Page views as hits. They never raise, and trouble is neither retried nor logged at each one."""

import logging
import threading
import time

import msgspec
from msgspec.structs import replace

from webcron.core.models import RequestState
from webcron.core.text import one_line
from webcron.runner.spawn import Pipe, spawn
from webcron.scheduler.dispatch import PAGE_BACK_OFF, Dispatcher
from webcron.scheduler.duecache import DueCache, FileSignature, RequestInfo
from webcron.scheduler.launch import Reply, runner_failure_message
from webcron.settings import Settings

DATABASE_BUSY_REST = 5
_Errand = tuple[str, str, RequestInfo]
_Findings = tuple[Reply, DueCache]


class PageViews:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._settings = dispatcher, dispatcher.settings
        self._rest: tuple[float, list[FileSignature]] = (0, [])
        self._logged: str | None = None
        self._scout: Pipe | None = None
        self._scout_origin, self._scout_says = RequestInfo(), b""
        self._turn = threading.Lock()

    def hit(self, source: str, origin: RequestInfo, address: str) -> None:
        until, stamps = self._rest
        if time.monotonic() < until and stamps == self._dispatcher.stamps():
            return
        settings = self._settings
        try:
            if settings.in_database and settings.background and not settings.errors:
                self._through_scout(source, origin)
            else:
                self._heed(self._dispatcher.hit(source, 0, origin, address))
        except Exception as error:
            self._heed(Reply("error", error=f"Unexpected {type(error).__name__}: {error}"))

    def _heed(self, reply: Reply) -> None:
        if reply.error:
            self._rest = (time.monotonic() + PAGE_BACK_OFF, self._dispatcher.stamps())
            if reply.error != self._logged:
                logging.getLogger("webcron").error("webcron: %s", one_line(reply.error))
        elif reply.status == "busy" and self._settings.in_database:
            self._rest = (time.monotonic() + DATABASE_BUSY_REST, self._dispatcher.stamps())
        if reply.status not in ("started", "busy"):
            self._logged = reply.error

    def _through_scout(self, source: str, origin: RequestInfo) -> None:
        """A database can be slow or down, so a process of its own makes the hit for the visitor."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            if self._scout and not self._hear_scout(self._scout):
                return
            if not self._dispatcher.is_idle(origin):
                errand = msgspec.json.encode((str(self._settings.tasks), source, origin))
                self._scout = spawn(self._settings, __name__, errand.decode())
                self._scout_origin, self._scout_says = origin, b""
        finally:
            self._turn.release()

    def _hear_scout(self, scout: Pipe) -> bool:
        """Returns whether another may go out."""
        while data := scout.read(0):
            self._scout_says += data
        if data is None:
            return False
        scout.close()
        self._scout = None
        try:
            last_line = bytes.fromhex(self._scout_says.split()[-1].decode())
            reply, self._dispatcher.cache = msgspec.msgpack.decode(last_line, type=_Findings)
        except (ValueError, IndexError):
            reply = Reply("error", error=runner_failure_message())
        self._dispatcher.remember(self._scout_origin)
        self._heed(reply)
        return reply.status not in ("error", "busy")


def main(argument: str) -> None:
    """The scout."""
    tasks, source, origin = msgspec.json.decode(argument, type=_Errand)
    dispatcher = Dispatcher(Settings(tasks))
    # Long enough for any pass, yet not for its alerts.
    reply = dispatcher.hit(source, 86400, origin, visitor="")
    result = (
        Reply(reply.status, error=reply.error),
        replace(dispatcher.cache, notes=RequestState()),
    )
    print(f"\n{msgspec.msgpack.encode(result).hex()}")
