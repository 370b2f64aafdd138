"""With PostgreSQL, a worker of release 0.1.0 runs this module for a page hit."""

import msgspec

from webcron.runner.main import RESTART_NEEDED


def main(_: str) -> None:
    reply = {"status": "error", "error": RESTART_NEEDED}
    print(msgspec.msgpack.encode((reply, {})).hex())
