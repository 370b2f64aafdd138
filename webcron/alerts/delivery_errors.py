"""Why a service didn't take a message.

Apprise returns only True or False, but it logs while it handles the exception. Its log lines and
the exceptions' texts can quote the URL, so only their kinds and the server's answers are used.
"""

import logging
import re
import smtplib
import socket
import ssl
import sys
import threading
from collections.abc import Iterator

from webcron.text import one_line, shorten

NO_ANSWER = "the service refused or redirected the alert, or did not answer"
TIMED_OUT = "time-out: the server did not answer. Check its name and port"
_USE_SSL = "If this port expects SSL from the start, as 465 does, choose SSL (mode=ssl)"
_seen = threading.local()


class _Listener(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        status = re.search(r"error=(\d{3})\b", record.getMessage())
        causes = [f"the service answered HTTP {status[1]}"] if status else []
        causes += filter(None, map(_explain, _chain(sys.exception())))
        if "was refused" in str(record.msg):
            causes.append("the mail server refused a recipient")
        _seen.cause = getattr(_seen, "cause", "") or next(iter(causes), "")


def listen() -> None:
    """Take over Apprise's logger for the rest of this process."""
    logger = logging.getLogger("apprise")
    logger.propagate = False
    logger.setLevel(logging.DEBUG)
    logger.addHandler(_Listener())


def take_cause() -> str:
    """Return and forget why this thread's last message was refused."""
    cause, _seen.cause = getattr(_seen, "cause", ""), ""
    return cause or NO_ANSWER


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or error.__context__


def _answer(error: smtplib.SMTPResponseException) -> str:
    code, raw = error.smtp_code, error.smtp_error
    text = " ".join((raw.decode(errors="replace") if isinstance(raw, bytes) else raw).split())
    return f'it answered "{code} {one_line(shorten(text, 300))}"' if code else "it hung up"


def _explain(error: BaseException) -> str | None:
    match error:
        case smtplib.SMTPAuthenticationError():
            hint = ", as for a wrong login or password" * (error.smtp_code == 535)
            return f"the mail server refused the login{hint}: {_answer(error)}"
        case smtplib.SMTPNotSupportedError() if "STARTTLS" in str(error):
            return "TLS mismatch: the mail server offers no STARTTLS on this port"
        case smtplib.SMTPNotSupportedError() if "AUTH" in str(error):
            return "the mail server takes no login on this connection: choose STARTTLS or SSL"
        case smtplib.SMTPServerDisconnected() if "timed out" in str(error):
            return f"time-out or TLS mismatch: the mail server said nothing. {_USE_SSL}"
        case smtplib.SMTPServerDisconnected():
            return f"TLS mismatch, probably: the mail server closed the connection. {_USE_SSL}"
        case smtplib.SMTPRecipientsRefused():
            first = smtplib.SMTPResponseException(*next(iter(error.recipients.values()), (0, b"")))
            return f"the mail server refused the recipient: {_answer(first)}"
        case smtplib.SMTPSenderRefused():
            return (
                f"the mail server refused the sender ({_answer(error)}): check the "
                "From address, the login and the encryption"
            )
        case smtplib.SMTPResponseException():
            return f"the mail server refused the message: {_answer(error)}"
        case ssl.SSLCertVerificationError():
            return (
                "the server's TLS certificate is expired, self-signed or for another name. Use "
                "the name that it is for, or end the URL with verify=no"
            )
        case ssl.SSLError():
            return "TLS mismatch: this port doesn't begin with TLS. For mail, choose STARTTLS"
        case socket.gaierror():
            return "no server has that name"
        case ConnectionRefusedError():
            return "connection refused: check the server and port, and that this host may use it"
        case TimeoutError():
            return TIMED_OUT
        case OSError(errno=int(), strerror=str()):
            return f"the connection failed: {error.strerror}"
    return None
