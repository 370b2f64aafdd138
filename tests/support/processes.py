"""Simulated processes on a simulated clock. Each is a thread, and only one runs at a time."""

import heapq
import threading
from itertools import count

import pytest


class Killed(BaseException):
    pass


class Machine:
    def __init__(self, now, monkeypatch):
        self.now, self.alive = now, set()
        self._events, self._numbers, self._errors = [], count(), []
        self._has_yielded = threading.Semaphore(0)
        self._doomed = set()
        monkeypatch.setattr("time.time", lambda: self.now)
        monkeypatch.setattr("time.monotonic", lambda: self.now)
        monkeypatch.setattr("time.time_ns", lambda: int(self.now * 1e9) + next(self._numbers) * 999)
        monkeypatch.setattr("time.sleep", self.sleep)

    def later(self, seconds, action):
        heapq.heappush(self._events, (round(self.now + seconds, 3), next(self._numbers), action))

    def run_until(self, end):
        for _ in range(5000):
            if not self._events or self._events[0][0] > end:
                return
            self.now, _, action = heapq.heappop(self._events)
            action()
            if self._errors:
                raise self._errors[0]
        pytest.fail("The site does not come to rest.")

    def start(self, name, work):
        def run():
            try:
                work()
            except Killed:
                pass
            except BaseException as error:
                self._errors.append(error)
            self.alive.remove(thread)
            self._has_yielded.release()

        self.alive.add(thread := threading.Thread(target=run, name=name, daemon=True))
        self.later(0.05, lambda: (thread.start(), self._has_yielded.acquire()))

    def kill(self, name):
        """They die when they next wake."""
        self._doomed |= {thread for thread in self.alive if thread.name == name}

    def sleep(self, seconds):
        may_go_on = threading.Semaphore(0)
        self.later(max(seconds, 0.001), lambda: (may_go_on.release(), self._has_yielded.acquire()))
        self._has_yielded.release()
        may_go_on.acquire()
        if threading.current_thread() in self._doomed:
            raise Killed
