"""The runner's entry point: get a lock, sync, and run a pass for each lane that has work."""

import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from webcron.alerts.sender import Sender
from webcron.alerts.url_check import is_checked
from webcron.attempt.supervisor import Supervisor
from webcron.attempt.watchdog import fork_watchdog
from webcron.core.attempts import MANUAL, TIMER
from webcron.core.forecast import DueTimes, due_times
from webcron.core.state import State
from webcron.core.task import UPKEEP_LANE
from webcron.core.upkeep import run_upkeep
from webcron.dispatch.process_limit import room_for_lanes
from webcron.runner.lane_pass import Pass
from webcron.runner.protocol import PROTOCOL, Progress, RunnerArgs
from webcron.runner.recorder import Recorder
from webcron.runner.wakeup import (
    defer_lane,
    lock_or_ask,
    must_stand_down,
    occupy_lane,
    wait_for_lane,
)
from webcron.store import Lock, Store, StoreError, is_database, open_store
from webcron.store.base import LaneBusy
from webcron.store.machine_folder import signal_change
from webcron.store.request_state import end_launch, read_request_state, record_hit
from webcron.store.snapshot import FORMAT
from webcron.store.state import StateStore
from webcron.tasks_file import TasksFile
from webcron.text import iso, one_line

MAX_LOGGED_PROBLEMS = 10
RESTART_NEEDED = "webcron was upgraded while this server was running: restart the server."


def main(argument: str) -> None:
    # Web servers block and ignore signals, and a child inherits both.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    fields = msgspec.json.decode(argument)
    with open_store(os.environ["WEBCRON_STORE"]) as store:
        if fields.get("protocol") == PROTOCOL:
            Runner(msgspec.convert(fields, RunnerArgs), store).run()
        else:
            with suppress(ValueError):  # A lease that can't be read expires by itself.
                store.adopt(msgspec.convert(fields.get("lock"), Lock))
            store.close()
            Progress(over=True, error=RESTART_NEEDED).send()
    sys.stderr.flush()
    os._exit(0)  # Skips the interpreter's slow shutdown, because a hit may be waiting.


class Runner:
    def __init__(self, args: RunnerArgs, store: Store) -> None:
        self._args, self._store = args, store
        if args.lock:
            args.lock = store.adopt(args.lock)
        self._found_busy_lane = False

    def run(self) -> None:
        try:
            self._state_store = StateStore(self._store)
            if due := self._prepare():
                self._run_pass(due)
            else:
                self._stay_awake(due := self._due_times())
                self._report_end("", due)
        except (StoreError, OSError) as error:
            is_system = isinstance(error, OSError)
            message = f"The runner can't work: {error}." if is_system else str(error)
            self._give_up_lock(message)
            self._store.close()
            Progress(over=True, error=message).send()

    def _prepare(self) -> DueTimes | None:
        """None if there is no pass to run. Otherwise it returns in a process for each lane."""
        args, store = self._args, self._store
        if args.hit and args.hit.request:  # The worker's part of a hit, where it can't wait for it.
            record_hit(store, args.hit.request, args.release, args.event_at)
        if args.waits_for is not None:
            self._take(wait_for_lane(store, args.waits_for, args))
        elif args.lock is None:
            self._take(next(self._lock_each(self._due_times().due_lanes(time.time())), None))
        if not (lock := self._args.lock):
            return None
        if must_stand_down(self._args, read_request_state(store), lock.lane) or not self._migrate():
            self._give_up_lock()
            self._found_busy_lane = True
            return None
        self._sync()
        due = args.hit.due if args.hit else None
        if due is None or due.revision != self._state_store.revision:
            due = self._due_times(with_launches=False)
        passes = self._within_process_limit(
            self._lock_other_lanes(lock, due) if args.hit else [self._args]
        )
        if not passes:
            self._found_busy_lane = True
            return None
        if args.hit:
            self._stay_awake(due)
        self._fork(passes)
        return due

    def _take(self, lock: Lock | None) -> None:
        if lock:
            self._args = occupy_lane(self._store, self._store.adopt(lock), self._args)
            self._state_store.refresh()

    def _give_up_lock(self, error: str | None = None) -> None:
        lock, self._args.lock = self._args.lock, None
        if lock:
            with suppress(StoreError):
                end_launch(self._store, lock.lane, error)
                self._store.unlock(lock)

    def _migrate(self) -> bool:
        """False while a pass of the old release is under way."""
        with suppress(LaneBusy):
            if self._state_store.format < FORMAT:
                self._state_store.migrate()
            return True
        return False

    def _lock_each(self, lanes: Iterable[str]) -> Iterator[Lock]:
        for lane in lanes:
            if lock := lock_or_ask(self._store, lane, self._args):
                yield lock
            else:
                self._found_busy_lane = True

    def _sync(self) -> None:
        args, file = self._args, TasksFile(self._args.tasks)

        def edit(state: State) -> list[str]:
            expired = run_upkeep(state, time.time())
            if args.hit:
                state.meta.host_problems = args.hit.host_problems
            # A follow-up's own file may have been replaced by that of a newer release.
            if not args.is_follow_up:
                file.sync(state, args.event_at)
            return expired

        was_synced = args.is_follow_up or file.is_synced(self._state_store.state)
        for task_id in self._state_store.update(edit):
            from webcron.store.user_state import delete_task_data

            delete_task_data(self._store, self._state_store.state.meta.store_id, task_id)
        self._state_store.adopt_runs()
        if not was_synced:
            state = self._state_store.state
            file.keep_if_good(self._store, state)
            problems = [one.message for one in state.meta.file_problems if one.level == "problem"]
            for message in problems[:MAX_LOGGED_PROBLEMS]:
                line = f"[{iso(time.time() // 1)}] Problem: {one_line(message)}"
                Recorder(self._store, args, "").log(line)

    def _lock_other_lanes(self, own: Lock, due: DueTimes) -> list[RunnerArgs]:
        """Returns the arguments for each lane's pass."""
        args, store = self._args, self._store
        lanes = [lane for lane in due.due_lanes(time.time()) if lane != UPKEEP_LANE]
        others: Iterator[Lock] = self._lock_each(lane for lane in lanes if lane != own.lane)
        if args.has_waiting_visitor:
            others = islice(others, own.lane not in lanes)
        passes = [occupy_lane(store, lock, args) for lock in others]
        if passes and (own.lane == UPKEEP_LANE or args.has_waiting_visitor):
            self._give_up_lock()
        else:
            passes.insert(0, args)
        return passes

    def _within_process_limit(self, passes: list[RunnerArgs]) -> list[RunnerArgs]:
        room = room_for_lanes(self._state_store.state, [lock.lane for lock in self._store.locks])
        while len(passes) > room and not (len(passes) == 1 and passes[0].source == MANUAL):
            self._args = args = passes.pop()
            assert args.lock
            defer_lane(self._store, args.lock.lane, args)
            self._give_up_lock()
        return passes

    def _fork(self, passes: list[RunnerArgs]) -> None:
        """Returns in this process and in each fork, with the one lock that it is to use."""
        store, self._args = self._store, passes.pop(0)
        for other in passes:
            Progress(more_runners=1).send()
            if os.fork() == 0:
                self._args = other
                store.disconnect(after_fork=True)
                break
        for lock in [lock for lock in store.locks if lock != self._args.lock]:
            store.disown(lock)
        store.adopt(store.locks[0])

    def _run_pass(self, due: DueTimes) -> None:
        args, store, state_store = self._args, self._store, self._state_store
        lock = args.lock
        assert lock
        supervisor = Supervisor(store, fork_watchdog(store))
        sender = Sender(
            state_store, args.event_at, background=args.background, is_hit=bool(args.wanted_at)
        )
        sender.has_work = UPKEEP_LANE in due.due_lanes(time.time())
        Progress(lock.lane, os.getpid(), due=due if args.hit and args.hit.request else None).send()
        state_store.refresh()  # The lane's last holder may have written since we read.
        this_pass = Pass(args, lock.lane, state_store, supervisor, sender)
        this_pass.run()
        end_launch(store, lock.lane, this_pass.error)
        alerts = sender.claim()
        sender.end_gathering()
        state_store.compact()
        store.unlock(lock)
        args.lock = None
        location = os.environ["WEBCRON_STORE"]
        if store.has_queue() and not is_database(location):
            signal_change(location)  # Queued runs leave state.json as it was.
        state_store.refresh()
        goes_on = not (this_pass.error or supervisor.shutting_down)
        if goes_on:
            this_pass.waker.after_pass(read_request_state(store))
        due = self._due_times()
        if not args.wanted_at:
            self._stay_awake(due)
        self._report_end(lock.lane, due, this_pass.error)
        sender.deliver(alerts, supervisor)
        if args.hit:
            with suppress(StoreError):
                store.restrict_access()
        if goes_on and not supervisor.shutting_down:
            this_pass.waker.wait_out_gaps()

    def _report_end(self, lane: str, due: DueTimes, error: str | None = None) -> None:
        Progress(
            lane, over=True, busy=self._found_busy_lane, error=error or due.error, due=due
        ).send()

    def _due_times(self, *, with_launches: bool = True) -> DueTimes:
        args, state = self._args, self._state_store.state
        is_synced = TasksFile(args.tasks).is_synced(state) and is_checked(state, os.environ)
        host = args.hit.host_problems if args.hit else state.meta.host_problems
        requests, now = read_request_state(self._store), time.time()
        if not with_launches:
            requests.launches = {lane: one for lane, one in requests.launches.items() if one.error}
        return due_times(
            state, requests, host, now, is_synced=is_synced, may_detach=args.may_detach
        )

    def _stay_awake(self, due: DueTimes) -> None:
        args = self._args
        if due.stay_awake and args.source != TIMER:
            from webcron.settings import Settings
            from webcron.spawn import waker

            (waker.extend if args.hit else waker.resume)(Settings(args.tasks), args, due)
