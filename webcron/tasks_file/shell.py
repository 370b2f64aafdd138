"""Reading a shell line just far enough to see its pipes and quotes."""

import re

_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|(?<!\S)(#.*)""")
# Stages that fail when they find nothing or a difference, or that stop reading early.
_MAY_FAIL = r"[efzp]?grep|rg|head(?!\s+-[nc]\s*-)|diff|cmp|test|\[|read|yes|pidof"
_MAY_FAIL += r"|sed\b[^|]*q|awk\b[^|]*exit"
# What stands before a program's name: an operator, a keyword or a wrapper, variables, a folder.
_COMMAND_START = (
    r"(?:^|[|;&(`{!\n]|\b(?:if|then|else|do|while|until|sudo|xargs|nice|env)\s)"
    r"\s*+(?:\w+=[^\s|;&(]*+\s+)*+(?:[\w./-]*/)?"
)
_PIPELINE = re.compile(r"(?:[^;&|\n]|(?<!\|)\|(?!\|)|(?<=[<>|])&|&>)+")
_COMPOUND = re.compile(r"[(`]|(?<!\S)(?:\{|if|while|until|for|case)\s|<<")
_TESTS_STATUS = r"\|\||(?:^|[\s;(])(?:if|elif|while|until|!)\s"
_BASH_ONLY = r"(?:^|[\s;&(])(?:source|\[\[|shopt|declare|pushd)\s|<\(|<<<|\$RANDOM|\(RANDOM"


def has_pipe(script: str) -> bool:
    # Double quotes can hold a pipeline too, as in "$(a | b)".
    return bool(
        re.search(
            r"(?<![|>])\|(?!\|)", syntax(script.replace('"$(', '"" $(').replace(')"', ') ""'))
        )
    )


def split_pipelines(script: str) -> tuple[list[slice], list[slice]]:
    """The places of the script's lenient pipelines, and those of its strict ones.

    In a lenient one a stage can fail though all is well, as in `ps ax | grep -q x`.
    A line with a compound command counts as one pipeline.
    """
    plain = re.sub(r"\$\([^()|]*\)", lambda found: "_" * len(found[0]), syntax(script))
    whole = [(0, len(script))]
    spans = whole if _COMPOUND.search(plain) else [one.span() for one in _PIPELINE.finditer(plain)]
    lenient: list[slice] = []
    strict: list[slice] = []
    for start, end in spans:
        if has_pipe(text := script[start:end]):
            has_such_stage = re.search(rf"{_COMMAND_START}(?:{_MAY_FAIL})(?![\w./-])", text)
            with_operator = plain[start : end + len("||")]
            may_fail = has_such_stage or re.search(_TESTS_STATUS, with_operator)
            place = slice(end - len(text.lstrip()), start + len(plain[start:end].rstrip()))
            (lenient if may_fail else strict).append(place)
    return lenient, strict


def has_echo_escape(script: str) -> bool:
    """dash's echo turns \\n into a line break, and bash's doesn't."""
    return bool(re.search(r"\becho\s+(?!-n?e)[^|;&]*\\[ntc0]", script[:10_000]))


def needs_bash(script: str) -> bool:
    return bool(re.search(_BASH_ONLY, script))


def syntax(script: str) -> str:
    """The script at the same length, with quoted text as _ and comments as spaces."""
    return _QUOTED_OR_COMMENT.sub(lambda found: (" " if found[1] else "_") * len(found[0]), script)
