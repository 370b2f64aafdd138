"""The loop as a caller runs it: for its own hit or run, and for the chains that this begins."""

import math
import os
import select
import signal
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from io import FileIO

import msgspec
from msgspec.structs import replace

from webcron.core import chains, lanes
from webcron.core.attempts import QUEUE
from webcron.core.health import RUNNER_DIED
from webcron.core.request_state import Caller
from webcron.core.state import TaskState
from webcron.dispatch import server_log
from webcron.dispatch.loop import POLL_EVERY, Loop, Work
from webcron.dispatch.reply import Reply
from webcron.runner.protocol import Progress
from webcron.settings import Settings
from webcron.spawn import waker
from webcron.store import Store, StoreError
from webcron.store.request_state import record_launch_error


class _Runner:
    """What a runner has reported so far."""

    def __init__(self, lane: str, pipe: FileIO, launched_at: float, is_first: bool) -> None:
        self.lane, self.pipe, self.launched_at, self.is_first = lane, pipe, launched_at, is_first
        self.pid: int | None = None
        self.has_run = self.is_over = False
        self.pending = 0
        self._unread = self._last_stray_line = b""

    def read(self) -> Iterable[Progress]:
        if not (data := self.pipe.read(65536)):
            self.pipe.close()
            cause = f"{RUNNER_DIED} {self._last_stray_line.decode(errors='replace')}".strip()
            yield from [] if self.is_over else [Progress(over=True, error=cause)]
        *lines, self._unread = (self._unread + data).split(b"\n")
        for line in lines:
            try:
                yield msgspec.json.decode(line, type=Progress)
            except ValueError:
                self._last_stray_line = line  # An error of the shell or the interpreter.


class WaitingLoop(Loop):
    """With no `wait`, it also waits for its runners' alerts, and for steps that others run."""

    def __init__(
        self, settings: Settings, store: Store, caller: Caller, wait: float | None
    ) -> None:
        super().__init__(settings, store, caller)
        self.runners: list[_Runner] = []
        self.found_busy_lane = False
        self._reply, self._queued = Reply("idle"), 0
        is_limited = wait is not None and caller.background
        self._deadline = time.monotonic() + (wait or 0) if is_limited else math.inf
        self._waits_for_others = wait is None and caller.background
        self._asked: set[str] = set()  # The lanes of the call itself that have yet to start.
        self._last_slot = caller.called_at  # Later ones belong to later hits.

    def begin(self, asked: Iterable[str] | None = None) -> None:
        """Start these lanes, or all that have work."""
        all_lanes = {*self.state_store.state.lanes(), *self.requests.launches}
        self._asked = all_lanes if asked is None else set(asked)
        self.start_runners()

    def finish(self) -> Reply:
        """Wait for as long as the caller may, and leave the rest to the waker."""
        self.is_continuation = True
        try:
            self.run()
            while self._deadline == math.inf and not all(one.pipe.closed for one in self.runners):
                self._read_pipes(60)
        except KeyboardInterrupt:
            for pid in filter(None, (runner.pid for runner in self._unfinished())):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGINT)
            raise
        finally:
            for runner in self.runners:
                runner.pipe.close()  # A runner that ends after this sees to the waker itself.
        if self.runners:
            self.read()
        self._leave_to_waker()
        return self._final_reply()

    def start_runners(self) -> None:
        super().start_runners()
        if self._asked & self.busy:
            self._asked, self.found_busy_lane = self._asked - self.busy, True
            waker.notify(self.settings, self.caller)

    def own_lanes(self, work: Work) -> list[str]:
        if self.caller.has_waiting_visitor and self.runners:
            return []
        self._asked &= work.keys()
        state, members = self.state_store.state, self._chain_members()
        own = self._asked | chains.awaited_lanes(state, members, self._last_slot, time.time())
        # After a runner that found no work or no time, another would find the same.
        last = {runner.lane: runner for runner in self.runners}
        own -= {lane for lane, runner in last.items() if not (runner.is_over and runner.has_run)}
        return [lane for lane in work if lane in own]

    def follow(self, lane: str, pipe: FileIO) -> None:
        self._asked.discard(lane)
        launched_at = self.requests.launches[lane].at
        self.runners.append(_Runner(lane, pipe, launched_at, not self.is_continuation))

    def wait(self) -> bool:
        running, now = self._unfinished(), time.monotonic()
        if now >= self._deadline or not (running or (self.busy and self._waits_for_others)):
            return False
        self._leave_to_waker(besides={*self._asked, *(runner.lane for runner in running)})
        self.store.disconnect()
        is_alone = running and len(self.state_store.state.lanes()) == 1
        look_at = min(self._deadline, math.inf if is_alone else now + POLL_EVERY)
        while (seconds := look_at - time.monotonic()) > 0 and self._unfinished() == running:
            self._read_pipes(min(seconds, 60))
        return time.monotonic() < self._deadline

    def _unfinished(self) -> list[_Runner]:
        return [runner for runner in self.runners if not runner.is_over]

    def _chain_members(self) -> list[TaskState]:
        state = self.state_store.state
        names = {run.task for run in self._reply.runs if run.source != QUEUE}
        ran = [one for one in map(state.tasks.get, names) if one and chains.is_in_chain(state, one)]
        return [*{m.id: m for one in ran for m in (one, *chains.relatives(state, one))}.values()]

    def _read_pipes(self, timeout: float) -> None:
        poll = select.poll()
        runners = {one.pipe.fileno(): one for one in self.runners if not one.pipe.closed}
        for descriptor in runners:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(timeout * 1000):
            for progress in runners[descriptor].read():
                self._apply(runners[descriptor], progress)

    def _apply(self, runner: _Runner, progress: Progress) -> None:
        runner.pid, runner.is_over = progress.pid or runner.pid, runner.is_over or progress.over
        if run := progress.run:
            self._reply.runs.append(run)
            runner.has_run, self._queued = True, max(0, self._queued - (run.source == QUEUE))
            self._last_slot = max(self._last_slot, run.slot if runner.is_first else 0)
        if progress.log:
            server_log.write(self.caller, progress.log)
        if progress.pending is not None:
            runner.pending = progress.pending
        if progress.queued is not None:
            self._queued = progress.queued
        if progress.error:
            self._reply.error = self._reply.error or progress.error
            with suppress(StoreError):
                record_launch_error(self.store, runner.lane, runner.launched_at, progress.error)

    def _leave_to_waker(self, besides: Collection[str] = ()) -> None:
        state, caller = self.state_store.state, self.caller
        if lanes.needs_waker(state, self.requests, caller, time.time(), besides):
            waker.notify(self.settings, caller)

    def _final_reply(self) -> Reply:
        reply, is_busy = self._reply, self.found_busy_lane or self._asked
        if self._waits_for_others:
            self._add_runs_of_others()
        reply.pending = self._queued + sum({one.lane: one.pending for one in self.runners}.values())
        if self._unfinished():
            reply.status = "started"
        elif reply.error or reply.runs:
            reply.status = "error" if reply.error else "ran"
        elif is_busy:
            reply.status = "busy"
        return reply

    def _add_runs_of_others(self) -> None:
        """Add the steps of its chains that another pass took, because it held their lane."""
        runs, names = self._reply.runs, {one.id: one.task.name for one in self._chain_members()}
        known = {(run.task, run.started) for run in runs}
        for entry in self.store.history([*names]):
            entry = replace(entry, task=names[entry.task])
            is_own = entry.started >= self.caller.called_at and entry.slot <= self._last_slot
            if is_own and entry.source != QUEUE and (entry.task, entry.started) not in known:
                runs.insert(sum(run.started <= entry.started for run in runs), entry)
