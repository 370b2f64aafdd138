"""Page views as hits. They never raise, and an error is neither retried nor logged at each one."""

import logging
import threading
import time

from webcron.dispatch.dispatcher import PAGE_BACK_OFF, Dispatcher
from webcron.dispatch.idle_cache import FileSignature, new_cache
from webcron.dispatch.reply import Reply, RunnerProcess, runner_args
from webcron.runner.protocol import Hit
from webcron.store.machine_folder import can_signal
from webcron.store.request_state import RequestInfo
from webcron.text import one_line

DATABASE_BACK_OFF, FOLDER_BACK_OFF = 5, 0.05  # After finding a lane busy, which takes a write.


class PageViews:
    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher, self._settings = dispatcher, dispatcher.settings
        self._back_off: tuple[float, list[FileSignature]] = (0, [])  # Ends early if a file changes.
        self._logged_error: str | None = None
        self._runner: RunnerProcess | None = None
        self._launched: tuple[list[FileSignature], float] = ([], 0)
        self._mutex = threading.Lock()

    def hit(self, source: str, request: RequestInfo, address: str) -> None:
        until, signatures = self._back_off
        if time.monotonic() < until and signatures == self._dispatcher.signatures():
            return
        settings = self._settings
        try:
            if settings.in_database and settings.background and not settings.errors:
                self._hit_through_runner(source, request)
            else:
                self._handle_reply(self._dispatcher.hit(source, 0, request, address))
        except Exception as error:
            self._handle_reply(Reply("error", error=f"Unexpected {type(error).__name__}: {error}"))

    def _handle_reply(self, reply: Reply) -> None:
        busy = DATABASE_BACK_OFF if self._settings.in_database else FOLDER_BACK_OFF
        seconds = PAGE_BACK_OFF if reply.error else busy if reply.status == "busy" else 0
        if self._settings.in_database and not can_signal(self._settings.store):
            seconds = max(seconds, DATABASE_BACK_OFF)  # Or each page view would ask the database.
        if seconds:
            self._back_off = (time.monotonic() + seconds, self._dispatcher.signatures())
        if reply.error and reply.error != self._logged_error:
            logging.getLogger("webcron").error("webcron: %s", one_line(reply.error))
        if reply.status not in ("started", "busy"):
            self._logged_error = reply.error

    def _hit_through_runner(self, source: str, request: RequestInfo) -> None:
        """A database can be slow or down, so the runner asks it, and the visitor doesn't wait."""
        if not self._mutex.acquire(blocking=False):
            return
        try:
            if self._collect_last_runner() and not self._dispatcher.is_idle():
                self._launched = self._dispatcher.signatures(), time.time()
                problems = self._settings.host_problems(request.document_root)
                args = runner_args(self._settings, source)
                args.hit, args.wanted_at = Hit(problems, request=request), args.event_at
                self._runner = RunnerProcess(self._settings, args)
        finally:
            self._mutex.release()

    def _collect_last_runner(self) -> bool:
        """Returns whether another runner may be started."""
        if not (runner := self._runner):
            return True
        runner.wait(0)
        if runner.reply.status == "started" and not self._has_work_beside(runner):
            return False
        runner.close()
        self._runner = None
        if runner.due:
            self._dispatcher.cache = new_cache(self._settings, runner.due, *self._launched)
        self._handle_reply(runner.reply)
        return runner.reply.status not in ("error", "busy")

    def _has_work_beside(self, runner: RunnerProcess) -> bool:
        """Whether a lane other than the runner's own, or an edit, needs a runner now."""
        signatures, launched_at = self._launched
        if runner.due is None or time.time() < launched_at + DATABASE_BACK_OFF:
            return False
        lanes = set(runner.due.due_lanes(time.time())) - runner.pids.keys()
        return bool(lanes) or signatures != self._dispatcher.signatures()
