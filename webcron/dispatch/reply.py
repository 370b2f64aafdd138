"""The reply to a hit."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from webcron.core.attempts import HistoryEntry
from webcron.core.forecast import MAX_MESSAGE_BYTES
from webcron.text import shorten_bytes

MAX_REPLY_SIZE = 2000


class Reply(Struct):
    status: Literal["idle", "ran", "started", "busy", "error"]
    runs: list[HistoryEntry] = field(default_factory=list)
    pending: int = 0
    error: str | None = None
    problems: list[str] = field(default_factory=list)  # For strict=1.

    def as_dict(self) -> dict[str, Any]:
        """Return it cut to MAX_REPLY_SIZE, because some monitors give up on a long reply."""
        reply: dict[str, Any] = {"status": self.status, "runs": [], "pending": self.pending}
        if self.error:
            reply["error"] = shorten_bytes(self.error, MAX_MESSAGE_BYTES)
        if self.problems:
            reply["problems"] = [shorten_bytes(p, MAX_MESSAGE_BYTES) for p in self.problems[:4]]
            while len(msgspec.json.encode(reply)) > MAX_REPLY_SIZE - 100:
                reply["problems"].pop()
        room = MAX_REPLY_SIZE - len(msgspec.json.encode(reply | {"more": len(self.runs)}))
        for entry in self.runs:
            run = {"task": entry.task, "outcome": entry.outcome, "seconds": entry.seconds}
            if (room := room - len(msgspec.json.encode(run)) - 1) < 0:
                return reply | {"more": len(self.runs) - len(reply["runs"])}
            reply["runs"].append(run)
        return reply
