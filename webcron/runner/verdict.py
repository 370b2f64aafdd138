"""What a task's process tells the runner."""

import msgspec
from msgspec import Struct

from webcron.core.models import AttemptResult
from webcron.runner.supervisor import ask

MAX_SENT = 100_000  # Far more than is kept, so that a secret is masked before it is cut.


class Failure(Exception):
    """The attempt has failed, and the message says all there is to say."""


class ChildMessage(Struct):
    ending: AttemptResult | None  # None for a checkpoint.
    kept: tuple[str, str] | None = None  # `run.state` and `run.shared`, as JSON.

    @classmethod
    def of_failure(cls, message: str, *, final: bool = False) -> "ChildMessage":
        text = message[:MAX_SENT].encode(errors="replace").decode()
        return cls(AttemptResult("failed", text, final=final))

    def send(self) -> None:
        if refusal := ask(msgspec.json.encode(self)):
            raise Failure(refusal.decode())
