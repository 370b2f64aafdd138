"""Changing one variable in .env. The other lines stay as they were typed."""

import io
import json
import re
from collections.abc import Callable
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from webcron.store import StoreError, files
from webcron.text import utf8

# Each value goes into the environment of every runner, and Linux starts none with one of 128 KB.
MAX_VALUE_SIZE = 16 * 1024
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})


def set_variable(path: Path, name: str, value: str | None) -> None:
    """Make `name` have exactly `value`. None removes it."""
    # python-dotenv expands ${X} in any quotes, and has no escape. ${:-$} is a default, and gives $.
    update_variable(path, name, lambda _: value and value.replace("${", "${:-$}{"))


def written_values(path: Path) -> dict[str, str]:
    """The values as the file has them, with each ${NAME} unexpanded."""
    return _values(_parse(_read(path)[0]))


def update_variable(path: Path, name: str, change: Callable[[str], str | None]) -> None:
    """Replace the unexpanded value of `name` with `change(value)`. None removes it."""
    path = path.resolve()
    try:
        # Lock the folder: a lock on the file would be lost when the file is replaced.
        with files.locked(path.parent):
            text, encoding = _read(path)
            text = _with_value(text, name, change(_values(_parse(text)).get(name, "")))
            files.write_atomically(path, [text.encode(encoding, "surrogateescape")])
    except OSError as error:
        raise StoreError(f".env can't be written: {error.strerror or error}.") from None


def _read(path: Path) -> tuple[str, str]:
    """The text and its encoding."""
    try:
        raw = path.read_bytes() if path.is_file() else b""
        return raw.decode(encoding := json.detect_encoding(raw), "surrogateescape"), encoding
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not text")
        raise StoreError(f".env can't be read: {cause}.") from None


def _parse(text: str) -> list[Binding]:
    return list(parse_stream(io.StringIO(text, newline="")))


def _values(lines: list[Binding]) -> dict[str, str]:
    return {line.key: line.value for line in lines if line.key and line.value is not None}


def _with_value(text: str, name: str, value: str | None) -> str:
    lines, pieces = _parse(text), []
    new = "" if value is None else f"{name}={_quoted(value)}\n"
    expected = _values(lines) | _values(_parse(new))
    if value is None:
        expected.pop(name, None)
    for line in lines:
        old = line.original.string  # It begins with the blank lines above it.
        if line.key == name:  # It keeps its place, because later lines may refer to it.
            old, new = re.split(r"(?:export[ \t]+)?'?" + name, old, maxsplit=1)[0] + new, ""
        pieces.append(old)
    text = "".join(pieces)
    text += "\n" + new if new and text and not text.endswith("\n") else new
    if _values(_parse(text)) != expected:
        raise StoreError("Nothing was saved: a line of .env has an unclosed quote. Fix that first.")
    return text


def _quoted(value: str) -> str:
    if "\0" in value:
        raise StoreError("Nothing was saved: no variable can hold a NUL character.")
    if len(utf8(value)) > MAX_VALUE_SIZE:
        raise StoreError(f"Nothing was saved: the limit is {MAX_VALUE_SIZE // 1024} KB.")
    if not re.search(r"['\\\r\n]", value):
        return f"'{value}'"  # Shells and other languages' libraries read this in the same way.
    # Older releases of python-dotenv take a last backslash for an escaped quote. ${:-} is empty.
    return '"' + value.translate(_ESCAPES) + "${:-}" * value.endswith("\\") + '"'
