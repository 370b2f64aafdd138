"""The keys "expect" and "fail_if". They see all of the output, a piece at a time."""

import re

from webcron.core.attempts import Outcome
from webcron.core.task import Task
from webcron.secrets import Masker
from webcron.text import one_line, quoted, shorten, utf8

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
        self._surroundings: dict[str, bytes] = {}  # Of each "fail_if" text that was seen.

    def feed(self, data: bytes) -> None:
        for text, around in self._surroundings.items():
            if len(around) < 3 * self._overlap:  # The line may go on in this piece.
                self._surroundings[text] += data
        if self._unseen:
            window = self._end + data
            # People copy the text from what they see, where "<b>Warning</b>:" is "Warning:".
            for form in (window, re.sub(_MARKUP, _as_shown, window)):
                self._unseen = {text for text in self._unseen if text not in form}
            for text in self._task.fail_if:
                if utf8(text) not in self._unseen:
                    self._surroundings.setdefault(text, window)
            self._end = window[-self._overlap :]

    def matching_line(self, mask: Masker, page_text: str) -> str:
        """The line with the first "fail_if" text that was seen, preferably from `page_text`."""
        for text in filter(self._surroundings.__contains__, self._task.fail_if):
            raw = self._surroundings[text]
            for form in (utf8(page_text), re.sub(_MARKUP, _as_shown, raw), raw):
                shown = mask(mask.without_partial_end(form.decode(errors="replace")))
                before, found, after = shown.partition(text)
                if found:
                    line = before.rpartition("\n")[2][-60:] + found + after.partition("\n")[0]
                    return shorten(one_line(line.strip()), 160)
        return ""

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
