"""The keys "expect" and "fail_if". They see all of the output, a piece at a time."""

from webcron.core.models import Outcome, Task
from webcron.core.text import quoted, utf8


class OutputCheck:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._unseen = {utf8(text) for text in (*task.expect, *task.fail_if)}
        self._overlap = max(map(len, self._unseen), default=0)
        self._end = b""  # A text can lie across two pieces.

    def feed(self, data: bytes) -> None:
        if self._unseen:
            window = self._end + data
            self._unseen = {text for text in self._unseen if text not in window}
            self._end = window[-self._overlap :]

    def fault(self, outcome: Outcome) -> str | None:
        """A run that has rescheduled itself is not finished, so nothing is expected of it yet."""
        subject = "the reply" if self._task.url else "its output"
        for text in self._task.fail_if if outcome in ("ok", "rescheduled") else ():
            if utf8(text) not in self._unseen:
                return f'{subject} has {quoted(text)}, which is in its "fail_if"'
        for text in self._task.expect if outcome == "ok" else ():
            if utf8(text) in self._unseen:
                return f'{subject} lacks {quoted(text)}, which is in its "expect"'
        return None
