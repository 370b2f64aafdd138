"""JSON as people write it: with comments, trailing commas and any byte-order mark."""

import math
from collections import Counter
from typing import Any

import jsonyx
from jsonyx.allow import COMMENTS, TRAILING_COMMA

MAX_DEPTH = 32
_HINTS = {
    "(unicode error)": "this is not UTF-8: save the file as UTF-8",
    "Invalid backslash": "a backslash in text must be doubled (\\\\)",
    "Missing commas": "a comma is missing",
    "Expecting key": 'a key in plain double quotes (") should come here; comments begin with //',
    "Expecting value": 'a value should come here; text goes in plain double quotes (")',
    "Unquoted keys": 'a key goes in plain double quotes (")',
}


class _Object(dict[str, Any]):
    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__(pairs)
        uses = Counter(key for key, _ in pairs) if len(self) < len(pairs) else {}
        self.repeated = [key for key, count in uses.items() if count > 1]


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError
    return number


def encoding_of(raw: bytes) -> str:
    return jsonyx.detect_encoding(raw)


def parse(raw: bytes | str) -> Any:
    too_deep = f"it is nested more than {MAX_DEPTH} levels deep"
    try:
        hooks: dict[str, Any] = {"object": _Object, "float": _finite}
        value = jsonyx.loads(raw, allow=COMMENTS | TRAILING_COMMA, hooks=hooks)
    except jsonyx.TruncatedSyntaxError as error:
        hint = next((text for start, text in _HINTS.items() if error.msg.startswith(start)), None)
        cause = (hint or error.msg.lower()) if raw.strip() else "the file is empty"
        raise ValueError(f"line {error.lineno}, column {error.colno}: {cause}") from None
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError:
        raise ValueError("a number in it is too large: put it in quotes") from None
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        level = [child for parent in level for child in _children(parent)]
    if level:
        raise ValueError(too_deep)
    return value


def repeated_keys(value: Any, *, deep: bool) -> list[str]:
    inner = _children(value) if deep else []
    below = [key for child in inner for key in repeated_keys(child, deep=True)]
    return [*getattr(value, "repeated", ()), *below]


def _children(value: Any) -> list[Any]:
    return list(value.values()) if isinstance(value, dict) else value if type(value) is list else []
