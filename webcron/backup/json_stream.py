"""Reading a JSON object that is too large for memory, one list item at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

READ_SIZE = 256 * 1024
MAX_ITEM_SIZE = 200 * 1024 * 1024
_NOT_SPACE = re.compile(r"\S")


def read_members(file: IO[bytes]) -> Iterator[tuple[str, Any]]:
    """Yields each key with its value, and a list's key with each item. Raises ValueError."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    text = io.TextIOWrapper(file, encoding)
    try:
        reader = _Reader(text)
        for _ in reader.items("{", "}"):
            key = reader.value()
            reader.expect(":")
            if reader.peek() == "[":
                yield from ((key, reader.value()) for _ in reader.items("[", "]"))
            else:
                yield key, reader.value()
        reader.expect("")
    finally:
        text.detach()


class _Reader:
    def __init__(self, file: IO[str]) -> None:
        self._file, self._buffer, self._position = file, "", 0
        self._decoder = json.JSONDecoder()

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        if len(rest) > MAX_ITEM_SIZE:
            raise ValueError("a value is too large")
        # The buffer doubles, so a large value is parsed only a few times.
        more = self._file.read(max(READ_SIZE, len(rest)))
        self._buffer, self._position = rest + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found[0]

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise ValueError(f"expected {character!r}")
        self._position += 1

    def items(self, opening: str, closing: str) -> Iterator[None]:
        """Yields when the reader stands at an item, which the caller then reads."""
        self.expect(opening)
        while self.peek() != closing:
            yield
            if self.peek() != closing:
                self.expect(",")
        self.expect(closing)

    def value(self) -> Any:
        self.peek()
        if len(self._buffer) - self._position < 100:  # Or a number could be cut in two.
            self._read_more()
        while True:
            try:
                value, self._position = self._decoder.raw_decode(self._buffer, self._position)
                return value
            except ValueError:
                if not self._read_more():
                    raise
