"""A running attempt's output so far, and a request to stop it. Each lane has one of each.

Both begin with the attempt's start time, so neither can be taken for a later attempt's.
"""

from webcron.core.attempts import RunningAttempt
from webcron.store.base import Store, file_name_for


def _name(kind: str, attempt: RunningAttempt) -> str:
    return f"running/{file_name_for(attempt.lane)}.{kind}"


def _first_line(attempt: RunningAttempt) -> bytes:
    return f"{attempt.started}\n".encode()


def write_output(store: Store, attempt: RunningAttempt, output: str) -> None:
    store.write(_name("output", attempt), [_first_line(attempt) + output.encode()], durable=False)


def read_output(store: Store, attempt: RunningAttempt) -> str:
    raw, first_line = store.read(_name("output", attempt)) or b"", _first_line(attempt)
    return raw[len(first_line) :].decode(errors="replace") if raw.startswith(first_line) else ""


def request_stop(store: Store, attempt: RunningAttempt) -> None:
    store.update(_name("stop", attempt), lambda _: _first_line(attempt), durable=False)


def is_stop_requested(store: Store, attempt: RunningAttempt) -> bool:
    return store.read(_name("stop", attempt)) == _first_line(attempt)
