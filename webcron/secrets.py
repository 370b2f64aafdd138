"""Expanding ${NAME}, and masking its value in whatever is stored or shown."""

import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from webcron.text import utf8

MIN_MASKED_LENGTH = 8
MASK = "***"
# The names that a process got from .env, so that a runner which it starts reads them afresh.
FROM_ENV_FILE = "WEBCRON_FROM_ENV_FILE"
# WEBCRON_NOTIFY as .env sets it. It has a name of its own, since the environment's counts too.
SAVED_NOTIFY = "WEBCRON_SAVED_NOTIFY"
OWN_SECRETS = ("WEBCRON_TOKEN", "WEBCRON_PASSWORD", "WEBCRON_STORE", "WEBCRON_NOTIFY", SAVED_NOTIFY)

_SHORT_ESCAPES = {" ": r"\+|&nbsp;", "\n": r"\\{1,2}n|\r\n", "\r": r"\\{1,2}r", "\t": r"\\{1,2}t"}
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


def notify_urls(environment: Mapping[str, str]) -> list[str]:
    """The URLs of WEBCRON_NOTIFY: first the environment's, and then those of .env."""
    both = " ".join(environment.get(name, "") for name in ("WEBCRON_NOTIFY", SAVED_NOTIFY))
    # Quotes come along when a shell's line is pasted into a host's form.
    return list(dict.fromkeys(filter(None, (url.strip("'\"") for url in both.split()))))


def checksum(secret: str) -> str:
    """Enough to notice a change, and too short to help anyone guess a password in it."""
    return f"{zlib.crc32(utf8(secret)) % 2**24:x}"


def passwords_in(url: str) -> list[str]:
    if "@" not in url and "password=" not in url:
        return []  # Most values end here, which spares a pass the slow import below.
    from urllib.parse import unquote

    found = re.findall(r"://[^:/@]*:(.+)@|[?&]password=([^&]+)", url)
    return [form for pair in found for text in pair if text for form in (text, unquote(text))]


def public_url(url: str) -> str:
    """Without its login and query, and without the parts of its path that look like a key."""
    # In user:pa#ss@host, the split below would keep user:pa, as if it were a host and a port.
    user = r"(?:[^/?#]*@)?[^/?#@:\[]*"
    url = re.sub(rf"^(\w+://){user}:(?!\d+[/?])[^/?#@]*[/?#].*@", r"\1", url)
    # a:12/b@c is either a port and a path, or a password and a host. Neither reading may leak.
    url = re.sub(rf"^(\w+://{user}):\d+[/?].*@.*", rf"\1:{MASK}", url)
    # In a:b@c#d@e, a "host" with no dot is more likely a part of the password.
    url = re.sub(r"^(\w+://)[^/?#]*:[^/?#]*@[^/?#.@:\[]*[/?#].*@.*", rf"\1{MASK}", url)
    scheme, separator, rest = re.split(r"[?#]", url)[0].partition("://")
    host, *parts = re.sub(r"^[^/]*@", "", rest).split("/")
    is_key = re.compile(r"(?=.*\d).{12,}|\w{20,}").fullmatch
    return scheme + separator + "/".join([host, *(MASK if is_key(one) else one for one in parts)])


def secrets_of_shell_variable(name: str, value: str) -> list[str]:
    """What to mask of a command's $NAME. The name decides, since $HOME is no secret."""
    if re.search(r"(?i)key|token|secret|pass|credential|_pwd|auth|webhook|dsn", name):
        return [value, *secret_parts(value)]
    return passwords_in(value)


def secret_parts(value: str) -> list[str]:
    """What a server may echo alone: a URL's password, path or key, or the token after "Bearer"."""
    if "://" not in value:
        return re.findall(r"(?i)^(?:bearer|basic|token|bot)\s+(\S+)", value)
    rest = re.sub(r"^.*?://[^/?#]*", "", value.strip())
    pieces = [rest, *re.split(r"[/?&=#]", rest)]
    return [
        *passwords_in(value),
        *(one for one in pieces if len(one) >= 16 or re.search(r"\d", one)),
    ]


class Masker:
    def __init__(self, secrets: Iterable[str]) -> None:
        forms = (form for secret in secrets for form in _as_printed(secret))
        self._secrets = {s.strip() or s for s in forms if len(s) >= MIN_MASKED_LENGTH}
        self._compiled: re.Pattern[str] | None = None
        # The longest text that can match: escaping can turn each byte into a dozen.
        self.max_length = 12 * max((len(utf8(secret)) for secret in self._secrets), default=0)

    def __call__(self, text: str, keep_from: int = 0) -> str:
        """Mask `text[keep_from:]`, also the rest of a secret that begins before it."""
        pieces = []
        for found in self._pattern().finditer(text) if text and self._secrets else ():
            if found.end() > keep_from:
                pieces += [text[keep_from : found.start()], MASK]
                keep_from = found.end()
        return "".join([*pieces, text[keep_from:]])

    def in_json(self, text: str) -> str:
        """Mask value by value, so that the result is still JSON."""
        import json

        def mask_value(found: re.Match[str]) -> str:
            value = found[0].removeprefix('"').removesuffix('"')
            masked = self(json.loads(found[0]) if value != found[0] else value)
            return json.dumps(masked, ensure_ascii=False) if MASK in masked else found[0]

        return re.sub(r'"(?:[^"\\]|\\.)*+"|-?\d[\d.eE+-]*', mask_value, text)

    def without_partial_end(self, text: str) -> str:
        """Cut off the first part of a secret, if `text` ends with one."""
        if not any(map(text.endswith, self._secrets)):
            for secret in self._secrets:
                for length in range(len(secret) - 1, 3, -1):
                    if text.endswith(secret[:length]):
                        return text[:-length]
        return text

    def _pattern(self) -> re.Pattern[str]:
        if self._compiled is None:
            forms = {form for secret in self._secrets for form in _encodings(secret)}
            longest_first = sorted(forms, key=len, reverse=True)
            patterns = ("".join(map(_character_pattern, form)) for form in longest_first)
            self._compiled = re.compile("|".join(patterns))
        return self._compiled


def _as_printed(secret: str) -> list[str]:
    """A shell joins an unquoted variable's words with spaces, and a filter passes single lines."""
    lines = [line for line in secret.splitlines() if len(line.strip()) >= 2 * MIN_MASKED_LENGTH]
    return [secret, " ".join(secret.split()), *lines]


def _encodings(secret: str) -> list[str]:
    """The secret as text, as UTF-8 misread in a Western charset, and as part of base64."""
    from base64 import b64encode, urlsafe_b64encode

    raw = utf8(secret)
    forms = [raw.decode(charset, "replace") for charset in ("utf-8", "latin-1", "cp1252")]
    for offset in range(3):  # Base64 depends on the position. Only whole groups are certain.
        groups = raw[offset:][: (len(raw) - offset) // 3 * 3]
        encoded = (b64encode(groups).decode(), urlsafe_b64encode(groups).decode())
        forms += [form for form in encoded if len(form) >= MIN_MASKED_LENGTH]
    return [*forms, b64encode(raw).decode()]


@cache
def _character_pattern(character: str) -> str:
    """A pattern for the character, plain or escaped as in a URL, JSON, HTML or a shell."""
    if character.isascii() and character.isalnum():
        return character
    code, raw = ord(character), character.encode()
    units = re.findall("....", character.encode("utf-16-be").hex())
    escapes = [
        "".join(f"%(?:25)?{byte:02x}" for byte in raw),
        "".join(rf"\\x{byte:02x}" for byte in raw),
        "".join(rf"\\{{1,2}}u{unit}" for unit in units),
        f"&#0*{code};|&#x0*{code:x};",
        _SHORT_ESCAPES.get(character, "&[a-z]{2,6};"),
    ]
    backslashes = r"\\{0,3}" if character != "\\" else r"\\?"
    return f"(?:(?i:{'|'.join(escapes)})|{backslashes}{re.escape(character)})"
