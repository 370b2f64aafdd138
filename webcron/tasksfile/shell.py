"""Reading a shell line just far enough to see its pipes and quotes."""

import re

_QUOTED_OR_COMMENT = re.compile(r"""\\.|'[^']*'|"(?:[^"\\]|\\.)*+"|(?<!\S)(#.*)""")
# Stages that fail when they find nothing or a difference, or that stop reading early.
_MAY_FAIL = r"[efzp]?grep|rg|head|diff|cmp|test|\[|read|yes|pidof|sed\b[^|]*q|awk\b[^|]*exit"
_TESTS_STATUS = r"\|\||(?:^|[\s;(])(?:if|elif|while|until|!)\s"
_BASH_ONLY = r"(?:^|[\s;&(])(?:source|\[\[|shopt|declare|pushd)\s|<\(|<<<|\$RANDOM|\(RANDOM"


def has_pipe(script: str) -> bool:
    # Double quotes can hold a pipeline too, as in "$(a | b)".
    return bool(
        re.search(
            r"(?<![|>])\|(?!\|)", syntax(script.replace('"$(', '"" $(').replace(')"', ') ""'))
        )
    )


def may_have_failing_stage(script: str) -> bool:
    """Whether a stage of a pipeline can fail though all is well, as in `ps ax | grep -q x`."""
    if not has_pipe(script):
        return False
    has_such_stage = re.search(rf"(?<![\w.-])(?:{_MAY_FAIL})(?![\w./-])", script[:10_000])
    return bool(has_such_stage or re.search(_TESTS_STATUS, syntax(script)))


def has_echo_escape(script: str) -> bool:
    """dash's echo turns \\n into a line break, and bash's doesn't."""
    return bool(re.search(r"\becho\s+(?!-n?e)[^|;&]*\\[ntc0]", script[:10_000]))


def needs_bash(script: str) -> bool:
    return bool(re.search(_BASH_ONLY, script))


def syntax(script: str) -> str:
    """The script at the same length, with quoted text as _ and comments as spaces."""
    return _QUOTED_OR_COMMENT.sub(lambda found: (" " if found[1] else "_") * len(found[0]), script)
