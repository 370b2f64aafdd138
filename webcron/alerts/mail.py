"""What Apprise and smtplib do wrong with mail: several logins for one try, and some addresses."""

import base64
import hashlib
import re
import smtplib
import threading
from collections import defaultdict
from typing import Any

from webcron.secrets import MASK
from webcron.text import utf8

_APOSTROPHE = "-webcron-apostrophe-"
_FIELDS_WITH_ADDRESSES = ("user", "password", "from_addr", "targets", "cc", "bcc", "reply_to")
_smtplib_login, _smtplib_ehlo = smtplib.SMTP.login, smtplib.SMTP.ehlo
_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
_refusals: dict[str, smtplib.SMTPAuthenticationError] = {}  # By `login_id`, in this process.


class Utf8(str):
    """smtplib encodes a login and password as ASCII. Servers expect UTF-8 (RFC 4616)."""

    def encode(self, *_: object, **__: object) -> bytes:
        return super().encode()


def _login_id(host: object, user: object, password: object) -> str:
    """It is stored, so it is too short to test a guess of the password against."""
    return hashlib.sha256(ascii((host, str(user), str(password))).encode()).hexdigest()[:4]


def login_id(service: Any) -> str:
    """Empty unless it is mail."""
    host = getattr(service, "smtp_host", "")
    return host and _login_id(host, service.user, service.password)


def stored_login_id(service: Any) -> str:
    """Return `login_id` with the port and encryption, so that a change of either is tried."""
    key = login_id(service)
    return key and f"{key} {service.port} {service.secure_mode}"


def was_refused(service: Any) -> bool:
    return login_id(service) in _refusals


def change_smtplib() -> None:
    """Call it only in a process that exists to send."""
    smtplib.SMTP.auth_plain = _auth_plain  # type: ignore[method-assign]
    smtplib.SMTP.login = _log_in_once  # type: ignore[method-assign]
    smtplib.SMTP.ehlo = _ehlo  # type: ignore[method-assign]


def _ehlo(self: smtplib.SMTP, name: str = "") -> tuple[int, bytes]:
    """Raise a 421 answer. smtplib would go on, and report only the hang-up that follows it."""
    code, answer = _smtplib_ehlo(self, name)
    if code == 421:
        raise smtplib.SMTPHeloError(code, answer)
    return code, answer


def _auth_plain(self: smtplib.SMTP, challenge: object = None) -> str:
    return Utf8(f"\0{self.user}\0{self.password}")


def _log_in_once(self: smtplib.SMTP, user: str, password: str, **_: bool) -> tuple[int, bytes]:
    """Try one mechanism, and a refused login never again. Hosts block after a few failures."""
    self.ehlo_or_helo_if_needed()
    offered = self.esmtp_features.get("auth", "").upper().split()
    # Many servers offer CRAM-MD5 and can't check it, but it hides the password without TLS.
    has_tls = hasattr(self.sock, "cipher")
    order = ("PLAIN", "LOGIN", "CRAM-MD5") if has_tls else ("CRAM-MD5", "PLAIN", "LOGIN")
    if mechanism := next(filter(offered.__contains__, order), None):
        self.esmtp_features["auth"] = mechanism
    with _locks[key := _login_id(getattr(self, "_host", ""), user, password)]:
        if key not in _refusals:
            try:
                return _smtplib_login(self, user, password)
            except smtplib.SMTPServerDisconnected as error:
                if "timed out" in str(error):
                    raise
                _refusals[key] = smtplib.SMTPAuthenticationError(0, b"")  # No answer came.
            except smtplib.SMTPAuthenticationError as error:
                answer = error.smtp_error if isinstance(error.smtp_error, bytes) else b""
                sent = map(base64.b64encode, (utf8(password), utf8(f"\0{user}\0{password}")))
                for secret in (*sent, utf8(password)):
                    answer = answer.replace(secret, MASK.encode())
                _refusals[key] = smtplib.SMTPAuthenticationError(error.smtp_code, answer)
    raise _refusals[key]


def hide_apostrophes(urls: str) -> str:
    """Apprise reads o'neil@ as neil@. `restore_apostrophes` undoes this, once it has read them."""
    in_address = re.compile(r"(?<=\w)(?:'|%27)(?=[\w.+-]*(?:@|%40))")
    return re.sub(r"mailtos?://\S+", lambda url: in_address.sub(_APOSTROPHE, url[0]), urls)


def restore_apostrophes(service: Any) -> None:
    def restored(value: Any) -> Any:
        if isinstance(value, list | tuple | set):
            return type(value)(map(restored, value))
        return value.replace(_APOSTROPHE, "'") if isinstance(value, str) else value

    for name in _FIELDS_WITH_ADDRESSES if login_id(service) else ():
        setattr(service, name, restored(getattr(service, name)))
