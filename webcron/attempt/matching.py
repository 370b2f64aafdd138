"""The keys "expect" and "fail_if". They see all of the output, a piece at a time."""

import codecs
import re

from webcron.core.attempts import Outcome
from webcron.core.task import Task
from webcron.secrets import Masker
from webcron.text import one_line, quoted, shorten

_MARKUP = (
    r"""</?(?P<tag>[A-Za-z]\w*+)(?:=\s*+"[^"]{0,4000}+"|=\s*+'[^']{0,4000}+'|[^<>=]++|=){0,99}+>"""
    r"|<!--(?:(?!<!--|-->)[\s\S]){0,4000}+-->|<![^<>]{0,999}+>|(?P<entity>&#?\w{1,10};)"
    r"|\x1b\[[\d;]{0,99}+[A-Za-z]"  # A terminal's colour code.
)
_BLOCK_TAGS = r"br|hr|p|div|li|d[dt]|tr|h[1-6]|pre|title|body|section|header|footer|main"
_ROOM_FOR_MARKUP = 4096  # Markup and white space inside a text make it this much longer, at most.


def _without_markup(text: str) -> str:
    """People copy a text from what they see, where "<b>Warning</b>:" is "Warning:"."""
    return re.sub(_MARKUP, _as_shown, text).replace("\xad", "")  # A soft hyphen.


def _as_shown(markup: re.Match[str]) -> str:
    if markup["entity"]:
        from html import unescape

        return unescape(markup["entity"])
    tag = (markup["tag"] or "").lower()
    return " " if tag in ("td", "th") else "\n" if re.fullmatch(_BLOCK_TAGS, tag) else ""


def _pattern(text: str) -> re.Pattern[str]:
    """A space stands for any white space, since a browser shows each run of it as one space."""
    first, *rest = map(re.escape, re.split("[ \xa0]+", text))
    # A pattern that began with \s+ would take quadratic time on blank output.
    return re.compile(r"\s+".join([first, *rest]) if first else r"\s" + r"\s+".join(rest))


class OutputCheck:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._unseen = {text: _pattern(text) for text in (*task.expect, *task.fail_if)}
        self._overlap = max(map(len, self._unseen), default=0) + _ROOM_FOR_MARKUP
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._end = ""  # A text can lie across two pieces.
        self._seen: dict[str, str] = {}  # Each text that was seen, and the output around it.

    def feed(self, data: bytes) -> None:
        unfinished = [text for text, near in self._seen.items() if len(near) < 3 * self._overlap]
        if not (self._unseen or unfinished):
            return
        piece = self._decoder.decode(data)
        for text in unfinished:  # Its line may go on in this piece.
            self._seen[text] += piece
        window = self._end + piece
        shown = _without_markup(window)
        for text, pattern in list(self._unseen.items()):
            if pattern.search(window) or pattern.search(shown):
                self._seen[text] = window
                del self._unseen[text]
        self._end = window[-self._overlap :]

    def matching_line(self, mask: Masker, page_text: str) -> str:
        """The line with the first "fail_if" text that was seen, preferably from `page_text`."""
        for text in filter(self._seen.__contains__, self._task.fail_if):
            source = mask(self._seen[text])  # First, because a secret can look like markup.
            for form in (page_text, _without_markup(source), source):
                shown = mask(mask.without_partial_end(form))
                if found := _pattern(text).search(shown):
                    before = shown[: found.start()].rpartition("\n")[2][-60:]
                    line = before + found[0] + shown[found.end() :].partition("\n")[0]
                    return shorten(one_line(mask(" ".join(line.split()))), 160)
        return ""

    def fault(self, outcome: Outcome) -> str | None:
        """Why the output fails the run. "expect" is not applied to a run that was rescheduled."""
        subject = "the reply" if self._task.url else "its output"
        for text in self._task.fail_if if outcome in ("ok", "rescheduled") else ():
            if text in self._seen:
                return f'{subject} has {quoted(text)}, which is in its "fail_if"'
        for text in self._task.expect if outcome == "ok" else ():
            if text not in self._seen:
                return f'{subject} lacks {quoted(text)}, which is in its "expect"'
        return None
