"""What a task's process tells the runner."""

import msgspec
from msgspec import Struct

from webcron.core.records import Ending
from webcron.runner.process import ask

LONGEST_SENT = 100_000  # Far more than is kept, so that a secret is masked before it is cut.


class Failure(Exception):
    """The attempt has failed, and the message says all there is to say."""


class Verdict(Struct):
    ending: Ending | None  # None for a checkpoint.
    kept: tuple[str, str] | None = None  # `run.state` and `run.shared`, as JSON.

    @classmethod
    def of_failure(cls, message: str, *, final: bool = False) -> "Verdict":
        text = message[:LONGEST_SENT].encode(errors="replace").decode()
        return cls(Ending("failed", text, final=final))

    def hand_in(self) -> None:
        if refusal := ask(msgspec.json.encode(self)):
            raise Failure(refusal.decode())
