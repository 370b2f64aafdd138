"""JSON as people write it: with comments, trailing commas and any byte-order mark."""

import json
import math
import re
from collections import Counter
from typing import Any

MAX_DEPTH = 32
# An unclosed text or comment matches as far as it goes, so that nothing is scanned twice.
_TEXT = r'"(?:[^"\\\r\n]++|\\.)*+"?'
_COMMENT = re.compile(rf"{_TEXT}|(//[^\r\n]*|/\*.*?\*/)|/\*.*", re.DOTALL)
_TRAILING_COMMA = re.compile(rf"{_TEXT}|[\[{{,:]\s*+,|(,)(?=\s*+[\]}}])")
_TEXT_OR_CONSTANT = re.compile(rf"({_TEXT})|NaN|Infinity")
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_CURLY_CAUSE = 'this is a curly quote: JSON needs plain double quotes (")'
_CAUSES_BY_NEXT_TEXT = {
    "#": "comments begin with //, not #",
    r"/\*": "this comment is never closed: end it with */",
    f"[{_CURLY_QUOTES}]": _CURLY_CAUSE,
    "```": "this line is Markdown, not JSON: remove it",
    "['`]": 'text goes in plain double quotes (")',
    r"[^\S \t\r\n]|[\u200b\ufeff]": "this is an invisible or unusual space: type it again",
    r"(True|False|None|TRUE|FALSE|NULL)\b": "write true, false or null, in lower case",
    r"\Z": "the file ends too early: a closing } or ] is missing",
}
_CAUSES_BY_ERROR = {
    "Invalid \\": "a backslash in text must be doubled (\\\\)",
    "Invalid control": 'a closing quote (") is missing, or a tab or line break needs \\t or \\n',
    "Unterminated": 'a closing quote (") is missing',
    "Expecting ','": "a comma is missing, or a closing } or ]",
    "Expecting ':'": "a colon should come here",
    "Expecting property": 'a key in plain double quotes (") should come here',
    "Expecting value": 'a value should come here; text goes in plain double quotes (")',
    "Extra data": "the file should end here: check the brackets before it",
}


class SyntaxMistake(ValueError):
    def __init__(self, text: str, position: int, cause: str) -> None:
        lines = re.split(r"\r\n?|\n", text[:position])
        self.line = len(lines)
        super().__init__(f"line {self.line}, column {len(lines[-1]) + 1}: {cause}")


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        uses = Counter(key for key, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = [key for key, count in uses.items() if count > 1]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def parse(raw: bytes | str) -> Any:
    too_deep = f"it is nested more than {MAX_DEPTH} levels deep"
    text = raw if isinstance(raw, str) else _decode(raw)
    plain = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
    try:
        value = json.loads(plain, object_pairs_hook=_Object, parse_float=_finite)
    except json.JSONDecodeError as error:
        raise SyntaxMistake(text, *_cause(error)) from None
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError:
        raise ValueError("a number in it is too large: put it in quotes") from None
    # The json module lets these through, but they can't be stored.
    for token in _TEXT_OR_CONSTANT.finditer(plain):
        if not token[1]:
            raise SyntaxMistake(
                text, token.start(), f"{token[0]} is not a number: put it in quotes"
            )
        if re.search(r"[\ud800-\udfff]", json.loads(token[1]) if "\\u" in token[1] else token[1]):
            raise SyntaxMistake(
                text, token.start(), "this text has half a character: type it again"
            )
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [child for parent in level for child in _children(parent)]
    if level:
        raise ValueError(too_deep)
    return value


def _decode(raw: bytes) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        before = error.object[: error.start].decode(error.encoding, "replace")
        raise SyntaxMistake(
            before, len(before), "this is not UTF-8: save the file as UTF-8"
        ) from None


def _blank(match: re.Match[str]) -> str:
    """Spaces of the same length, so that an error's position holds for the original text."""
    return " " * len(match[1]) if match[1] else match[0]


def _cause(error: json.JSONDecodeError) -> tuple[int, str]:
    text, position = error.doc, error.pos
    if not text.strip():
        return 0, "the file is empty"
    # A curly quote that should close a text shows as an error further on in its line.
    closing = re.compile(rf"[{_CURLY_QUOTES}] *+(?:[,:}}\]]|$)")
    is_in_text = error.msg.startswith(("Invalid control", "Unterminated"))
    if is_in_text or text[position - 1 : position] == '"':
        end = len(text) if error.msg.startswith("Unterminated") else position
        if curly := closing.search(text, text.rfind('"', 0, max(end - 1, 0)) + 1, end):
            return curly.start(), _CURLY_CAUSE
    for pattern, cause in _CAUSES_BY_NEXT_TEXT.items():
        if not is_in_text and re.match(pattern, text[position:]):
            return position, cause
    if error.msg.startswith("Expecting ','"):
        position = len(text[:position].rstrip())
    causes = (cause for start, cause in _CAUSES_BY_ERROR.items() if error.msg.startswith(start))
    return position, next(causes, error.msg.lower())


def repeated_keys(value: Any, *, deep: bool) -> list[str]:
    inner = _children(value) if deep else []
    below = [key for child in inner for key in repeated_keys(child, deep=True)]
    return [*getattr(value, "repeated", ()), *below]


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if type(value) is list else []
