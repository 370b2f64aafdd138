"""Changing one item of valid JSON text, and leaving all the rest as typed, comments included."""

import json
import re
from typing import NamedTuple

_TOKEN = re.compile(
    r'//[^\r\n]*|/\*.*?\*/|("(?:[^"\\]++|\\.)*+"|[{}\[\],:]|[^\s"/{}\[\],:]+)', re.DOTALL
)
_LINE_END = re.compile(r"\r\n|\r|\n")


class Item(NamedTuple):
    """Where an element of a list, or a member of an object, stands in the text."""

    key: str | None
    start: int
    value: int
    end: int
    comma: int | None


class Container:
    """The first list or object from `position` on."""

    def __init__(self, text: str, position: int = 0) -> None:
        self._text = text
        self.items: list[Item] = []
        tokens = (token for token in _TOKEN.finditer(text, position) if token[1])
        self._opening = next(tokens).start()
        depth = 0
        own: list[re.Match[str]] = []  # The present item's tokens, less those nested in it.
        for token in tokens:
            if depth == 0 and token[0] in ",]}":
                if own:
                    key = json.loads(own[0][0]) if text[self._opening] == "{" else None
                    value, comma = own[0 if key is None else 2], token[0] == ","
                    place = (own[0].start(), value.start(), own[-1].end())
                    self.items.append(Item(key, *place, token.start() if comma else None))
                own = []
                if token[0] != ",":
                    self._closing = token.start()
                    return
                continue
            depth -= token[0] in "]}"
            own += [token] if depth == 0 else []
            depth += token[0] in "[{"

    def member(self, key: str) -> Item | None:
        return next((item for item in reversed(self.items) if item.key == key), None)

    def extended(self, additions: list[str]) -> str:
        text, last = self._text, self.items[-1] if self.items else None
        inside = text[self._opening : self._closing]
        end = self._opening + len(inside.rstrip())  # After any comment that follows the last item.
        line_end = found[0] if (found := _LINE_END.search(text)) else "\n"
        margin, is_spread = self._indent(self._opening), bool(_LINE_END.search(inside))
        indent = self._indent(last.start) if last else margin + "  "
        gap = " " if last and not is_spread else line_end + indent
        new = ",".join(gap + addition for addition in additions)
        if last is None:
            return text[:end] + new + ("" if is_spread else line_end + margin) + text[end:]
        if last.comma:
            return f"{text[:end]}{new},{text[end:]}"
        return f"{text[: last.end]},{text[last.end : end]}{new}{text[end:]}"

    def inserted(self, index: int, addition: str) -> str:
        if index >= len(self.items):
            return self.extended([addition])
        text, start = self._text, self.items[index].start
        line_end = _LINE_END.search(text, self._opening, self._closing)
        gap = line_end[0] + self._indent(start) if line_end else " "
        return f"{text[:start]}{addition},{gap}{text[start:]}"

    def without(self, item: Item) -> str:
        text, start = self._text, item.start
        after = (
            text[item.end : item.comma] + text[item.comma + 1 :] if item.comma else text[item.end :]
        )
        if blank_rest := re.match(r"[ \t]*(?=[\r\n])", after):
            own_line = re.search(r"(\r\n|\r|\n)?[ \t]*\Z", text[max(0, start - 200) : start])
            start, after = start - len(own_line[0] if own_line else ""), after[blank_rest.end() :]
        before = text[:start]
        if not item.comma and len(self.items) > 1 and (comma := self.items[-2].comma):
            before = before[:comma] + before[comma + 1 :]
        return before + after

    def _indent(self, position: int) -> str:
        start = max(self._text.rfind(end, 0, position) for end in "\r\n") + 1
        line = self._text[start:position]
        return line[: len(line) - len(line.lstrip())]
