"""Expanding ${NAME}, and masking its value in whatever is stored or shown."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from webcron.core.text import utf8

MIN_MASKED_LENGTH = 8
MASK = "***"
OWN_SECRETS = ("WEBCRON_TOKEN", "WEBCRON_PASSWORD", "WEBCRON_STORE")

_REFERENCE = re.compile(r"\$\$\{|\$\{(\w+)\}", re.ASCII)


class UnsetVariable(Exception):
    def __init__(self, name: str) -> None:
        super().__init__(f"${{{name}}} is not set: add {name} to the environment or to .env")


def _substitute(value: Any, lookup: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return _REFERENCE.sub(lambda found: lookup(found[1]) if found[1] else "${", value)
    if isinstance(value, list):
        return [_substitute(item, lookup) for item in value]
    if isinstance(value, dict):
        return {key: _substitute(item, lookup) for key, item in value.items()}
    return value


def expand(value: Any, environment: Mapping[str, str]) -> Any:
    try:
        return _substitute(value, environment.__getitem__)
    except KeyError as error:
        raise UnsetVariable(error.args[0]) from None


def variables(value: Any) -> list[str]:
    names: dict[str, str] = {}
    _substitute(value, lambda name: names.setdefault(name, ""))
    return list(names)


def literal(text: str) -> str:
    """Escape text, so that `expand` leaves it unchanged."""
    return text.replace("${", "$${")


def passwords_in(url: str) -> list[str]:
    found = re.findall(r"://[^:/@]*:(.+)@|[?&]password=([^&]+)", url)
    return [form for pair in found for text in pair if text for form in (text, unquote(text))]


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        self._secrets = {secret for secret in secrets if len(secret) >= MIN_MASKED_LENGTH}
        self._compiled: re.Pattern[str] | None = None
        # The longest text that can match: escaping can turn each byte into six.
        self.max_length = 6 * max((len(utf8(secret)) for secret in self._secrets), default=0)

    def __call__(self, text: str, keep_from: int = 0) -> str:
        """Mask `text[keep_from:]`, also the rest of a secret that begins before it."""
        pieces = []
        for found in self._pattern().finditer(text) if text and self._secrets else ():
            if found.end() > keep_from:
                pieces += [text[keep_from : found.start()], MASK]
                keep_from = found.end()
        return "".join([*pieces, text[keep_from:]])

    def _pattern(self) -> re.Pattern[str]:
        if self._compiled is None:
            forms = {form for secret in self._secrets for form in _spellings(secret)}
            longest_first = sorted(forms, key=len, reverse=True)
            self._compiled = re.compile("|".join(map(re.escape, longest_first)))
        return self._compiled


def _spellings(secret: str) -> list[str]:
    """The forms in which a server or a function is likely to echo it."""
    raw = utf8(secret)
    as_requests_sends_it = quote(raw, safe="!#$%&'()*+,/:;=?@[]~")
    encoded = [quote(raw), quote(raw, safe=""), quote_plus(raw), as_requests_sends_it]
    lower = [re.sub("%..", lambda found: found[0].lower(), form) for form in encoded]
    texts = [raw.decode(errors="replace"), raw.decode("latin-1")]
    escapes = (repr, json.dumps, partial(json.dumps, ensure_ascii=False))
    return [*texts, *encoded, *lower, *(escape(text)[1:-1] for escape in escapes for text in texts)]
