"""Uniform Server's cron.ini. Not with configparser, which knows no line numbers."""

import re
from pathlib import PurePosixPath
from typing import Any

from webcron.importers.result import ImportResult
from webcron.secrets import literal
from webcron.tasks_file.keys import NAMED_PERIODS
from webcron.text import quoted

_KEYS = ("start", "period", "path", "ref")


def read_ini(text: str, result: ImportResult) -> None:
    blocks: list[tuple[int, str, str, dict[str, str]]] = []
    comment = ""
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        if header := re.fullmatch(r"\[([^\]]*)\]\s*([;#].*)?", line):
            blocks.append((number, header[1].strip(), comment, {}))
        elif line and line[0] not in ";#":
            key, has_value, value = (part.strip() for part in line.partition("="))
            if not (has_value and blocks):
                result.leave_out(number, "it is neither a [name] nor a key = value under one")
            elif key.lower() not in _KEYS:
                result.note(number, f"the key {quoted(key)} is unknown, and ignored")
            else:
                if key.lower() in blocks[-1][3]:
                    result.note(number, f"{key} is repeated: this last one counts")
                in_quotes = re.match(r"""(["'])(.*?)\1""", value)
                plain = re.split(r"(?:^|\s)[;#]", value)[0].strip()
                blocks[-1][3][key.lower()] = in_quotes[2] if in_quotes else plain
        comment = line.lstrip(";# ") if re.match(r"[;#][^=\[]*$", line) else ""
    for block in blocks:
        _add(result, *block)


def _add(result: ImportResult, number: int, name: str, comment: str, keys: dict[str, str]) -> None:
    if missing := [key for key in ("path", "period") if not keys.get(key)]:
        result.leave_out(number, f"{quoted(name)} has no {missing[0]}")
        return
    period, path = keys["period"].lower(), keys["path"]
    if period == "monthly":
        period = "28 days"
        result.note(number, 'monthly is 28 days there, and so here; "cron": "@monthly" is not')
    action: dict[str, Any] = {"url": literal(path)}
    if not re.match(r"(?i)https?://", path):
        # In Uniform Server, a leading \ stands for the server's folder.
        path = result.with_slashes(number, path.removeprefix("\\"))
        is_php = PurePosixPath(path).suffix.lower() == ".php"
        action = {"command": ["php", path] if is_php else [path]}
    result.add(
        number,
        name=name,
        description=comment,
        every=period,
        start=keys.get("start"),
        # Uniform Server waits a full period after each run.
        min_gap=NAMED_PERIODS.get(period, period),
        **action,
        timeout="1h",
    )
