"""Page views as hits. They never raise, and an error is neither retried nor logged at each one."""

import logging
import time

from webcron.core.lanes import PAGE_BACK_OFF
from webcron.dispatch import relay
from webcron.dispatch.dispatcher import Dispatcher
from webcron.dispatch.hits import RequestInfo, new_caller
from webcron.dispatch.idle_cache import FileSignature
from webcron.dispatch.reply import Reply
from webcron.spawn import waker
from webcron.store.machine_folder import can_signal
from webcron.text import one_line

# Seconds in which page views are not hits, after one that found a lane busy.
DATABASE_BACK_OFF, FOLDER_BACK_OFF = 1, 0.25
NO_CACHE_BACK_OFF = 5  # Where no cache can be kept, each page view would ask the database.


class PageViews:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._settings = dispatcher, dispatcher.settings
        self._back_off: tuple[float, list[FileSignature]] = (0, [])  # Ends early if a file changes.
        self._logged_error: str | None = None

    def hit(self, source: str, request: RequestInfo, address: str) -> None:
        until, signatures = self._back_off
        if time.monotonic() < until and signatures == self._dispatcher.signatures():
            return
        settings = self._settings
        has_cache = not settings.in_database or can_signal(settings.store)
        try:
            if settings.in_database and has_cache and settings.may_detach and not settings.errors:
                reply = self._hit_through_waker(source, request)
            else:
                reply = self._dispatcher.hit(source, 0, request, address)
        except Exception as error:
            reply = Reply("error", error=f"Unexpected {type(error).__name__}: {error}")
        busy = DATABASE_BACK_OFF if settings.in_database else FOLDER_BACK_OFF
        seconds = PAGE_BACK_OFF if reply.error else busy if reply.status == "busy" else 0
        if seconds := max(seconds, 0 if has_cache else NO_CACHE_BACK_OFF):
            self._back_off = (time.monotonic() + seconds, self._dispatcher.signatures())
        if reply.error and reply.error != self._logged_error:
            logging.getLogger("webcron").error("webcron: %s", one_line(reply.error))
        if reply.status not in ("started", "busy"):
            self._logged_error = reply.error

    def _hit_through_waker(self, source: str, request: RequestInfo) -> Reply:
        """Leave the hit to the waker, because a visitor must not wait for a slow database."""
        dispatcher, settings = self._dispatcher, self._settings
        dispatcher.cache = cache = relay.read_cache(settings)
        if dispatcher.is_idle(source):
            return Reply("idle")
        is_recent = 0 <= time.time() - cache.created < PAGE_BACK_OFF
        if cache.forecast.error and is_recent and cache.signatures == dispatcher.signatures():
            return Reply("error", error=cache.forecast.error)
        relay.write_hit(settings, source, request)
        waker.notify(settings, new_caller(settings, source, None))
        return Reply("busy")
