"""Giving an imported pipeline its job's outcome, without changing what the line does."""

import re

from webcron.tasks_file.shell import split_pipelines, syntax

NO_PIPEFAIL = "set +o pipefail; "
_ALLOW_NO_LINES = " || [ $? = 1 ]; }"  # grep's status is 1 if it prints no line.
_REDIRECTION = r"(?:\s++\d|\s*+)(?:&>>?|[<>]++&?)\s*+[^\s|;&<>]++"
# The group is a grep after a pipe, less its redirections. No && or || tests its status.
_GREP = re.compile(
    r"(?<!\|)\|&?\s*+((?:\w+=[^\s|;&]*+\s++)*+(?:[\w./-]*/)?[ef]?grep\s[^|;&<>()]*?[^\s|;&<>()])"
    rf"(?=(?:{_REDIRECTION})*+\s*+(?:$|[;)]|\|(?!\|)))"
)
_STOPS_READING = r"\s(?:-[A-Za-z]*[qmlL]|--(?:quiet|silent|max-count|files-with))"


def _filters(script: str) -> list[slice]:
    """The places of the greps that only thin out a job's output."""
    plain = re.sub(r"\$\([^()|]*\)|`[^`]*`", lambda found: "_" * len(found[0]), syntax(script))
    places = []
    for found in _GREP.finditer(plain) if "$?" not in script else ():
        before = plain[: found.start()]
        is_nested = sum(map(before.count, "({")) > sum(map(before.count, ")}"))
        # The status of a group, as in (a | grep b) && c, may be the grep's answer.
        is_tested = re.search(r"&&|\|\|", plain[found.end() :]) or re.search(r"[$<>]\(", before)
        if not (is_nested and is_tested) and not re.search(_STOPS_READING, found[1]):
            places.append(slice(*found.span(1)))
    return places


def for_pipefail(script: str) -> str | None:
    """The script, made safe to run with pipefail. None if no pipeline of it can have that."""
    filters, without_filters = _filters(script), script
    for place in filters:
        filler = "_" * len(script[place])
        without_filters = without_filters[: place.start] + filler + without_filters[place.stop :]
    lenient, strict = split_pipelines(without_filters)
    if lenient and not strict:
        return None
    # A subshell turns pipefail off for one pipeline, and not for the others.
    edits = [(place, f"({NO_PIPEFAIL}{script[place]})") for place in lenient]
    edits += [
        (place, f"{{ {script[place]}{_ALLOW_NO_LINES}")
        for place in filters
        if not any(outer.start <= place.start < outer.stop for outer in lenient)
    ]
    for place, text in sorted(edits, reverse=True):
        script = script[: place.start] + text + script[place.stop :]
    return script


def without_additions(script: str) -> str:
    """The same text for a script before and after `for_pipefail`, to tell that they are one job."""
    return re.sub(r"[()]|\{ ", "", script.replace(NO_PIPEFAIL, "").replace(_ALLOW_NO_LINES, ""))
