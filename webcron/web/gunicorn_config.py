"""gunicorn's settings, for the Procfile and `webcron serve`. They keep the token out of logs."""

import logging
import re
import signal
import socket
import struct
from typing import Any

# Threads, so that a hit that waits for its pass holds up neither other hits nor a `url` task.
# They are started only when all others are busy. A client that stalls in mid-request takes one.
threads = 64
_READ_TIMEOUT = 10
# The default format has the query and the Referer. Some hosts turn the access log on.
access_log_format = '%(h)s %(t)s "%(m)s %(U)s" %(s)s %(b)s %(M)sms'
# The control socket would go into the home folder, which may be read-only or shared.
control_socket_disable = True


def post_worker_init(worker: Any) -> None:
    # gunicorn's threads wait for ever for the rest of a request. Each connection inherits this.
    for listener in worker.sockets:
        listener.setsockopt(
            socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", _READ_TIMEOUT, 0)
        )
    # Ctrl-C reaches a worker twice, from the terminal and from gunicorn, which can deadlock it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _hide_tokens(record: logging.LogRecord) -> bool:
    """gunicorn's errors quote the URL or header of a request that is malformed or fails."""
    message = re.sub(r"(Invalid HTTP [\w ]+: ).*", r"\1***", record.getMessage())
    record.msg, record.args = re.sub(r"(\?|token=)[^\s\"']+", r"\1***", message), ()
    return not (record.exc_info and isinstance(record.exc_info[1], BlockingIOError))  # A stall.


for _name in ("gunicorn.error", "gunicorn.access"):
    logging.getLogger(_name).addFilter(_hide_tokens)
