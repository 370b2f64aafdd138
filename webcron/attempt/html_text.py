"""What a person would see of an HTML page."""

from contextlib import suppress
from html.parser import HTMLParser

_HIDDEN = ("script", "style", "template", "svg")
_INLINE = ("a", "b", "i", "u", "em", "strong", "span", "code", "small", "td", "th")


class _TextParser(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self._hidden_by: str | None = None

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._hidden_by = self._hidden_by or (tag if tag in _HIDDEN else None)
        self.pieces.append(" " if tag in ("td", "th") else "" if tag in _INLINE else "\0")

    def handle_endtag(self, tag: str) -> None:
        self._hidden_by = None if tag == self._hidden_by else self._hidden_by
        self.pieces.append("" if tag in _INLINE else "\0")

    def handle_data(self, data: str) -> None:
        self.pieces.append("" if self._hidden_by else data)


def visible_text(html: str) -> str:
    parser = _TextParser()
    with suppress(AssertionError):  # Its way of refusing some broken declarations.
        parser.feed(html)
    lines = (" ".join(block.split()) for block in "".join(parser.pieces).split("\0"))
    return "".join(f"{line}\n" for line in lines if line)
