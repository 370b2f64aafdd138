"""The keys "expect" and "fail_if". They see all of the output, a piece at a time."""

import re

from webcron.core.attempts import Outcome
from webcron.core.task import Task
from webcron.text import quoted, utf8

# An HTML tag, a terminal's colour code, or (in the group) an entity such as &amp;.
_MARKUP = rb"</?[A-Za-z][^<>]{0,999}+>|\x1b\[[\d;]{0,99}+[A-Za-z]|(&#?\w{1,10};)"
_ROOM_FOR_MARKUP = 4096  # Markup inside a text makes it this much longer, at most.


def _as_shown(markup: re.Match[bytes]) -> bytes:
    from html import unescape

    return unescape(markup[1].decode()).replace("\xa0", " ").encode() if markup[1] else b""


class OutputCheck:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._unseen = {utf8(text) for text in (*task.expect, *task.fail_if)}
        self._overlap = max(map(len, self._unseen), default=0) + _ROOM_FOR_MARKUP
        self._end = b""  # A text can lie across two pieces.

    def feed(self, data: bytes) -> None:
        if self._unseen:
            window = self._end + data
            # People copy the text from what they see, where "<b>Warning</b>:" is "Warning:".
            for form in (window, re.sub(_MARKUP, _as_shown, window)):
                self._unseen = {text for text in self._unseen if text not in form}
            self._end = window[-self._overlap :]

    def fault(self, outcome: Outcome) -> str | None:
        """Why the output fails the run. "expect" is not applied to a run that was rescheduled."""
        subject = "the reply" if self._task.url else "its output"
        for text in self._task.fail_if if outcome in ("ok", "rescheduled") else ():
            if utf8(text) not in self._unseen:
                return f'{subject} has {quoted(text)}, which is in its "fail_if"'
        for text in self._task.expect if outcome == "ok" else ():
            if utf8(text) in self._unseen:
                return f'{subject} lacks {quoted(text)}, which is in its "expect"'
        return None
