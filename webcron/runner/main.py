"""The runner's entry point: get a lock, sync, and run a pass for each lane that has work."""

import math
import os
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

import msgspec

from webcron.attempt.supervisor import Supervisor
from webcron.attempt.watchdog import fork_watchdog
from webcron.core.chains import has_follower_from_other_lane
from webcron.core.due import next_queued_start
from webcron.core.duetimes import DueTimes, due_times
from webcron.core.models import MAIN_LANE, UPKEEP_LANE, State
from webcron.core.upkeep import run_upkeep
from webcron.delivery.notifycheck import is_checked
from webcron.delivery.sender import Sender
from webcron.runner.loop import Pass
from webcron.runner.protocol import PROTOCOL, Progress, RunnerArgs
from webcron.store import Lock, Store, StoreError, open_store
from webcron.store.requeststate import end_launch, read_request_state, record_hit
from webcron.store.state import StateStore
from webcron.tasksfile import TasksFile

RESTART_NEEDED = "webcron was upgraded while this server was running: restart the server."


def main(argument: str) -> None:
    # Web servers block and ignore signals, and a child inherits both.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with open_store(os.environ["WEBCRON_STORE"]) as store:
        fields = msgspec.json.decode(argument)
        if fields.get("protocol") == PROTOCOL:
            Runner(msgspec.convert(fields, RunnerArgs), store).run()
        else:
            store.adopt(Lock(MAIN_LANE, fields["lock"]))
            store.close()
            Progress(ended=True, error=RESTART_NEEDED).send()
    sys.stderr.flush()
    os._exit(0)  # Skips the interpreter's slow shutdown, because a hit may be waiting.


class Runner:
    def __init__(self, args: RunnerArgs, store: Store) -> None:
        self._args, self._store = args, store
        self._lock = args.lock and store.adopt(args.lock)
        self._found_busy_lane = False
        self._started_at = time.time()

    def run(self) -> None:
        try:
            self._state_store = StateStore(self._store)
            if lock := self._lock or self._lock_due_lane():
                self._sync()
                due = self._args.due
                if due is None or due.revision != self._state_store.revision:
                    due = self._due_times(with_launches=False)
                self._lock = lock = self._fork_other_lanes(lock, due)
                self._run_pass(lock, due)
            else:
                self._report_end("", self._publish_due_times(has_runner=True))
        except (StoreError, OSError) as error:
            is_system = isinstance(error, OSError)
            message = f"The runner can't work: {error}." if is_system else str(error)
            if self._lock:
                with suppress(StoreError):
                    end_launch(self._store, self._lock.lane, message)
            self._store.close()
            Progress(ended=True, error=message).send()

    def _lock_due_lane(self) -> Lock | None:
        """The worker's part of a hit, for a runner that was started with no lock."""
        if self._args.request:
            record_hit(self._store, self._args.request, time.time())
        if lock := next(self._lock_each(self._wanted_lanes(self._due_times())), None):
            self._lock = self._store.adopt(lock)
            self._state_store.refresh()
        return lock

    def _wanted_lanes(self, due: DueTimes) -> list[str]:
        lanes = due.due_lanes(time.time())
        if self._args.lanes is None:
            return lanes
        wanted = {UPKEEP_LANE, *self._args.lanes, *self._lanes_with_queued_runs()}
        records = self._state_store.state.tasks.values()
        wanted.update(record.task.lane for record in records if record.position.triggers)
        return [lane for lane in lanes if lane in wanted]

    def _lanes_with_queued_runs(self) -> set[str]:
        state, now = self._state_store.state, time.time()
        records = state.tasks.values()
        return {
            one.task.lane for one in records if (next_queued_start(state, one) or math.inf) <= now
        }

    def _lock_each(self, lanes: Iterable[str]) -> Iterator[Lock]:
        """Only hits, the timer and queued runs may ask a busy lane's runner for another pass.

        Otherwise two lanes that always have work could keep asking each other.
        """
        args, store = self._args, self._store
        is_hit_or_timer = args.lanes is None
        queued = set() if is_hit_or_timer else self._lanes_with_queued_runs()
        for lane in lanes:
            if is_hit_or_timer or lane in queued:
                lock = store.lock_for_hit(lane, background=args.background)
            else:
                lock = store.try_lock(lane)
            if lock:
                yield lock
            else:
                self._found_busy_lane = True

    def _sync(self) -> None:
        args, file = self._args, TasksFile(self._args.tasks)

        def edit(state: State) -> list[str]:
            expired = run_upkeep(state, time.time())
            file.sync(state, args.hit_at)
            if args.host_problems is not None:
                state.meta.host_problems = args.host_problems
            return expired

        was_synced = file.is_synced(self._state_store.state)
        for task_id in self._state_store.update(edit):
            from webcron.store.userstate import delete_task_data

            delete_task_data(self._store, self._state_store.state.meta.store_id, task_id)
        if not was_synced:
            file.keep_if_good(self._store, self._state_store.state)

    def _fork_other_lanes(self, own: Lock, due: DueTimes) -> Lock:
        """Returns in this process and in each fork, with the one lock that it is to use."""
        store, locks = self._store, [own]
        lanes = [lane for lane in self._wanted_lanes(due) if lane != UPKEEP_LANE]
        others = self._lock_each(lane for lane in lanes if lane != own.lane)
        if not self._args.one_task:
            locks += [] if self._args.manual else others
        elif own.lane not in lanes:
            locks += islice(others, 1)
        if len(locks) > 1 and (own.lane == UPKEEP_LANE or self._args.one_task):
            end_launch(store, own.lane)
            store.unlock(locks.pop(0))
        if due.stay_awake:
            self._publish_due_times(has_runner=True)
        while len(locks) > 1:
            lock = locks.pop()
            Progress(more_runners=1).send()
            if os.fork() == 0:
                store.disconnect(after_fork=True)
                for other in locks:
                    store.disown(other)
                return store.adopt(lock)
            store.disown(lock)
        return store.adopt(locks[0])

    def _run_pass(self, lock: Lock, due: DueTimes) -> None:
        args, store, state_store = self._args, self._store, self._state_store
        supervisor = Supervisor(store, fork_watchdog(store))
        sender = Sender(
            state_store, args.hit_at, background=args.background, manual=bool(args.manual)
        )
        sender.has_work = UPKEEP_LANE in due.due_lanes(time.time())
        Progress(lock.lane, os.getpid(), due=due if args.request else None).send()
        state_store.refresh()  # The lane's last holder may have written since we read.
        pass_type = Pass
        if store.has_queue():
            from webcron.runner.queued import QueuePass

            pass_type = QueuePass
        this_pass = pass_type(args, lock.lane, state_store, supervisor, sender)
        this_pass.run()
        end_launch(store, lock.lane, this_pass.error)
        alerts = sender.claim()
        sender.end_gathering()
        state_store.compact()
        store.unlock(lock)
        self._lock = None
        due = self._publish_due_times(ended_lane=None if this_pass.error else lock.lane)
        if not (this_pass.error or supervisor.shutting_down):
            self._follow_up(lock.lane, due, this_pass)
        self._report_end(lock.lane, due, this_pass.error)
        sender.deliver(alerts, supervisor)
        if alerts and due.stay_awake:
            self._publish_due_times()

    def _follow_up(self, lane: str, due: DueTimes, this_pass: Pass) -> None:
        """Start another runner for a hit that was busy, the queue, or followers."""
        args, now = self._args, time.time()
        lanes = [lane] if args.background and this_pass.has_queued_runs_left else []
        if args.background and due.due_lanes(now):
            busy_at = self._store.last_busy(lane)
            # Also other lanes, because a task may have moved to one while it ran in ours.
            tasks = self._state_store.state.tasks.values()
            running = {record.running.lane for record in tasks if record.running}
            if args.hit_at <= busy_at <= time.time() and (
                found := set(due.due_lanes(busy_at)) - running
            ):
                lanes = sorted({lane, *found})
        # A follower that became due during this pass could not start, because we held the lock.
        has_new_follower = args.background and has_follower_from_other_lane(
            self._state_store.state, lane, self._started_at, now
        )
        if lanes or has_new_follower or this_pass.has_followers_left:
            from webcron.runner.followup import start_runner

            self._store.disconnect()
            start_runner(args, lanes, followers_only=not lanes)

    def _report_end(self, lane: str, due: DueTimes, error: str | None = None) -> None:
        Progress(
            lane, ended=True, busy=self._found_busy_lane, error=error or due.error, due=due
        ).send()

    def _due_times(self, *, with_launches: bool = True) -> DueTimes:
        args, state = self._args, self._state_store.state
        is_synced = TasksFile(args.tasks).is_synced(state) and is_checked(state, os.environ)
        host = state.meta.host_problems if args.host_problems is None else args.host_problems
        requests, now = read_request_state(self._store), time.time()
        if not with_launches:
            requests.launches = {lane: one for lane, one in requests.launches.items() if one.error}
        return due_times(
            state, requests, host, now, is_synced=is_synced, allows_timer=args.allows_timer
        )

    def _publish_due_times(
        self, *, has_runner: bool = False, ended_lane: str | None = None
    ) -> DueTimes:
        """The present due times. With "stay_awake", the timer is told them too."""

        def read() -> DueTimes:
            self._state_store.refresh()
            return self._due_times()

        uses_timer = self._state_store.state.options.stay_awake or self._args.source == "timer"
        if not (uses_timer and self._args.allows_timer):
            return read()
        from webcron.runner.awake import publish

        return publish(self._args, read, has_runner, ended_lane)
