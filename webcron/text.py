"""Times and durations as text, and users' text made safe to display."""

import re
from datetime import datetime

from webcron.zones import time_zone

FLAG_WORDS = {"true": True, "yes": True, "on": True, "1": True}
FLAG_WORDS |= {"false": False, "no": False, "off": False, "0": False}

_UNITS = (("day", 86400), ("hour", 3600), ("minute", 60), ("second", 1))
_TYPED_UNITS = {
    "w|wks?|weeks?": 604800,
    "d|dys?|days?": 86400,
    "h|hrs?|hours?": 3600,
    "m|mins?|minutes?": 60,
    "s|secs?|seconds?": 1,
    "ms|msecs?|millis|milliseconds?": 0.001,
}
_DURATION = r"\+? ?" + "".join(rf"(?:(\d*\.?\d+) ?(?:{names}) ?[,/]? ?)?" for names in _TYPED_UNITS)
MAX_DURATION = 3660 * 86400
_CONTROLS = r"[\x00-\x08\x0a-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]"


def local_time(moment: float, zone: str) -> datetime:
    return datetime.fromtimestamp(round(moment, 3), time_zone(zone))


def iso(moment: float, zone: str = "UTC") -> str:
    local = local_time(moment, zone)
    return local.isoformat(timespec="milliseconds" if local.microsecond else "seconds")


def format_time(moment: float, zone: str = "UTC") -> str:
    return local_time(moment, zone).strftime("%Y-%m-%d %H:%M:%S %Z")


def plural(count: float, noun: str) -> str:
    return f"{count:,.10g} {noun}{'' if count == 1 else 's'}"


def collapse_spaces(value: object) -> str:
    """Collapse all kinds of space. The length is capped, so that no pattern can be slow."""
    return " ".join(str(value).split())[:100]


def parse_duration(value: float | str) -> float:
    """In seconds. A ValueError says what to write instead."""
    text = collapse_spaces(value)
    if ":" in text:
        raise ValueError(f'{quoted(text)} is ambiguous: write the units, as in "1h30m" or "1m30s"')
    if re.search(r"\d ?M(?![a-zA-Z])", text):
        raise ValueError(f'{quoted(text)} is ambiguous: write "min" for minutes, or "30 days"')
    if re.search(r"\d ?(mo|mth|y)|month|year|annual", text.lower()):
        raise ValueError(
            'months and years differ in length: write days ("30 days"), or use "cron": "@monthly"'
        )
    seconds = _seconds(text.lower())
    if seconds is None or not 0 <= seconds <= MAX_DURATION:
        raise ValueError(
            f'{quoted(text)} is not a duration of up to ten years: write "90s", "10 min" or "1h30m"'
        )
    return round(float(seconds), 3)


def _seconds(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        found = re.fullmatch(_DURATION, text)
    if not found or not any(found.groups()):
        return None
    return sum(
        float(n or 0) * size for n, size in zip(found.groups(), _TYPED_UNITS.values(), strict=True)
    )


def format_duration(seconds: float, units: int = 4) -> str:
    """A duration in words, cut to its largest `units`."""
    words = []
    for unit, size in _UNITS:
        count, seconds = divmod(seconds, size) if size > 1 else (round(seconds, 3), 0)
        if count:
            words.append(plural(count, unit))
    return " ".join(words[:units]) or "0 seconds"


def format_relative(moment: float, now: float) -> str:
    seconds = round(abs(moment - now))
    if not seconds:
        return "now"
    words = format_duration(round(seconds / 60) * 60 if seconds >= 60 else seconds, units=2)
    return f"in {words}" if moment > now else f"{words} ago"


def one_line(text: str) -> str:
    """Escape control characters, which could forge a log line or control a terminal."""
    return text if text.isprintable() else re.sub(_CONTROLS, lambda c: ascii(c[0])[1:-1], text)


def without_colours(text: str) -> str:
    return re.sub(r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\a\x1b]*(\a|\x1b\\)|[()][0-B]|[=>78M])", "", text)


def plain_output(text: str) -> str:
    """A task's output as a terminal would leave it: no colour codes, and no overwritten lines."""
    text = without_colours(text)
    return "\n".join(one_line(line.rstrip("\r").rpartition("\r")[2]) for line in text.split("\n"))


def last_line(output: str, message: str) -> str:
    """The last line of a failure's output, unless `message` says the same."""
    line = plain_output(output[-2000:]).strip().rpartition("\n")[2].strip()
    # A traceback's last line is the message, with the exception's module in front.
    return "" if line in message or line.endswith(f".{message}") else shorten(line, 160)


def labelled_last_line(line: str) -> str:
    return line and f"last line: {line}"


def with_excerpt(message: str, output: str, excerpt: str = "") -> str:
    """A failure in one line. Without an `excerpt`, the output's last line stands in."""
    excerpt = excerpt or labelled_last_line(last_line(output, message))
    return f"{message} ({excerpt})" if excerpt else message


def utf8(text: str) -> bytes:
    """Encode text from the environment. Under mod_wsgi, os.fsencode often knows only ASCII."""
    return text.encode(errors="surrogateescape")


def shorten(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."


def shorten_bytes(text: str, size: int) -> str:
    """Cut to `size` bytes of UTF-8, with control characters escaped."""
    raw = one_line(text).encode()
    return raw.decode() if len(raw) <= size else raw[: size - 3].decode(errors="ignore") + "..."


def quoted(value: object) -> str:
    return f'"{one_line(shorten(str(value), 100))}"'


def is_mail_address(text: str) -> bool:
    return bool(re.fullmatch(r'[^@\s<>()\[\],;:"\\]+@[\w.-]+', text))
