"""The path of a hit: is anything due, take the lock, start the runner."""

import os
import time
from functools import lru_cache, partial
from typing import Any

from webcron.core import addresses
from webcron.core.records import Notes
from webcron.runner.messages import Job
from webcron.settings import Settings, TasksPath
from webcron.store import Store, StoreError, open_store
from webcron.store.notes import change_notes
from webcron.trigger.glance import Glance, Origin, Stamp, stamp, take_glance, watched_files
from webcron.trigger.launch import Reply, launch, runner_trouble

USUAL_WAIT, LONGEST_WAIT = 2, 25
NO_ORIGIN = Origin()
MOST_ORIGINS = 100
# After a pass that achieved nothing. Page views are many, and nobody reads their replies.
BACK_OFF, PAGE_BACK_OFF = 2, 30


class Trigger:
    """One for each worker. It opens nothing until a hit needs it, so a server may preload it."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.glance = Glance()
        self.origins: set[tuple[str, bool]] = set()  # Those that the store has been told about.
        self._files = watched_files(settings)

    def stamps(self) -> list[Stamp]:
        return [*map(stamp, self._files)]

    def is_idle(self, origin: tuple[str, bool] = NO_ORIGIN) -> bool:
        glance, now = self.glance, time.time()
        return (
            glance.is_recent(now)
            and now < glance.work_from
            and not glance.error
            and origin in self.origins
            and glance.stamps == self.stamps()
        )

    def hit(
        self,
        source: str,
        wait: float | None,
        origin: Origin = NO_ORIGIN,
        visitor: str | None = None,
    ) -> Reply:
        """`visitor` is the address behind a page view."""
        if self.is_idle(origin):
            return Reply("idle")
        if self.settings.errors:
            return Reply("error", error=" ".join(self.settings.errors))
        try:
            with open_store(self.settings.store) as store:
                if not self._has_work(store, origin, fresh=False) or self._is_exempt(visitor):
                    return self._nothing_to_do()
                if not store.lock():
                    return Reply("busy")
                # A pass may have ended between that look and the lock.
                if not self._has_work(store, origin, fresh=True) or self._is_exempt(visitor):
                    return self._nothing_to_do()
                return self._start_pass(store, source, wait, visitor)
        except StoreError as error:
            self.glance = Glance()
            return Reply("error", error=str(error))

    def _has_work(self, store: Store, origin: Origin, *, fresh: bool) -> bool:
        glance, now = self.glance, time.time()
        is_recent = glance.is_recent(now) and origin in self.origins
        # A running pass keeps changing the state. The lock tells "busy" without reading it.
        if fresh or not is_recent or (now < glance.work_from and glance.stamps != self.stamps()):
            glance = self.glance = take_glance(self.settings, store, glance, origin)
            self.remember(origin)
        return time.time() >= glance.work_from

    def remember(self, origin: Origin) -> None:
        self.origins = {origin, *self.origins} if len(self.origins) < MOST_ORIGINS else {origin}

    def _nothing_to_do(self) -> Reply:
        error = self.glance.error
        return Reply("error" if error else "idle", error=error)

    def _is_exempt(self, visitor: str | None) -> bool:
        if visitor is None or self.settings.background:
            return False
        return addresses.is_exempt(self.glance.notes, visitor, time.time())

    def _start_pass(
        self, store: Store, source: str, wait: float | None, visitor: str | None
    ) -> Reply:
        settings, now = self.settings, time.time()
        checksum, _, host_problems = self.glance.basis
        back_off = 0 if source == "cli" else BACK_OFF if visitor is None else PAGE_BACK_OFF
        if trouble := change_notes(store, partial(_note_launch, checksum, now, back_off)):
            return Reply("error", error=trouble)
        job = Job(tasks=str(settings.tasks), source=source, hit_at=now, host_problems=host_problems)
        if not settings.background:
            job.background, job.one_task, wait = False, visitor is not None, None
        reply = launch(settings, store, job, wait)
        if reply.error:
            change_notes(store, lambda notes: setattr(notes, "launch_error", reply.error))
        if visitor is not None and job.one_task and any(r.outcome != "skipped" for r in reply.runs):
            change_notes(store, lambda notes: addresses.exempt(notes, visitor, now))
        if reply.status in ("ran", "idle"):
            # Now, while a database is awake anyway, and not at the next hit.
            self._has_work(store, NO_ORIGIN, fresh=True)
        return reply


def _note_launch(checksum: int, now: float, back_off: float, notes: Notes) -> str | None:
    """Returns why not to launch yet. It is kept in the store, as CGI forgets all between hits."""
    last_one_failed = notes.launched_on == checksum
    notes.launch_error = (notes.launch_error or runner_trouble()) if last_one_failed else ""
    if last_one_failed and 0 <= now - notes.launched < back_off:
        return notes.launch_error
    notes.last_hit, notes.launched, notes.launched_on = now, now, checksum
    return None


@lru_cache(maxsize=16)
def _trigger_for(tasks: str, *_surroundings: object) -> Trigger:
    return Trigger(Settings(tasks))


def tick(wait: float = USUAL_WAIT, *, tasks: TasksPath = None) -> dict[str, Any]:
    """One hit, from any Python code. Returns what /tick would reply."""
    if not 0 <= wait <= LONGEST_WAIT:
        raise ValueError(f"wait must be from 0 to {LONGEST_WAIT} seconds")
    names = ("WEBCRON_TASKS", "WEBCRON_STORE", "WEBCRON_BACKGROUND", "WEBCRON_PYTHON")
    trigger = _trigger_for(os.fspath(tasks or ""), os.getcwd(), *map(os.environ.get, names))
    return trigger.hit("python", wait).as_dict()
