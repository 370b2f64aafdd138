"""Which entries a task's history keeps, and the totals that outlast them.

A run only appends its entry. Once in a batch of entries, those that are new are added to the task's
document of totals, and only then are old ones deleted. The document names the entries that it has
counted, and a reader adds the others. So a crash at any point loses none and counts none twice.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from webcron.core.attempts import FAILURES, HistoryEntry
from webcron.core.totals import Totals, identity, with_history
from webcron.store.base import HISTORY_LENGTH, Store, decode_entries, file_name_for

PREFIX = "totals/"
BATCH = 25


def kept(entries: Iterable[HistoryEntry]) -> Iterator[HistoryEntry]:
    """Of one task's entries, newest first: the last 50, and the last 50 failed attempts."""
    failures = 0
    for place, entry in enumerate(entries):
        has_failed = entry.outcome in FAILURES
        if place < HISTORY_LENGTH or (has_failed and failures < HISTORY_LENGTH):
            yield entry
        failures += has_failed


def saved_totals(store: Store) -> Iterator[Totals]:
    """All readable documents of totals, for when the store's id and tasks are unknown."""
    for name in store.list_documents(PREFIX):
        with suppress(ValueError):
            yield msgspec.json.decode(store.read(name) or b"", type=Totals)


class History:
    def __init__(self, store: Store, store_id: str) -> None:
        # With the store's id in each name, a restore switches all documents at once.
        self._store, self._prefix = store, f"{PREFIX}{store_id}-"

    def _name(self, task: str) -> str:
        return f"{self._prefix}{file_name_for(task)}.json"

    def add(self, entry: HistoryEntry, zone: str, *, durable: bool = True) -> None:
        """Only the holder of the task's lane may call it."""
        count = self._store.add_history(entry, durable=durable)
        if count >= HISTORY_LENGTH and count % BATCH == 0:
            saved = self._read(entry.task)
            if count >= saved.kept + BATCH:
                self._trim(saved, zone)

    def _trim(self, saved: Totals, zone: str) -> None:
        bodies = self._store.numbered_history(saved.task)
        entries = {n: entry for n, body in bodies.items() for entry in decode_entries([body])}
        # PostgreSQL may have an entry twice, if its insert was repeated after a timeout.
        unique = {identity(entry): entry for entry in entries.values()}
        staying = {id(entry) for entry in kept(unique.values())}
        self.write(replace(with_history(saved, unique.values(), zone), kept=len(staying)))
        self._store.delete_entries(
            saved.task, [number for number in bodies if id(entries.get(number)) not in staying]
        )

    def totals(self, task: str, zone: str) -> Totals:
        """With all of the task's entries counted."""
        entries = list(self._store.history([task], None))  # First, in case it is trimmed meanwhile.
        return with_history(self._read(task), entries, zone)

    def _read(self, task: str) -> Totals:
        with suppress(ValueError):  # Damaged totals start again from the entries.
            return msgspec.json.decode(self._store.read(self._name(task)) or b"", type=Totals)
        return Totals(task)

    def write(self, totals: Totals) -> None:
        # The hook is for freezegun's subclass of `date`.
        self._store.write(self._name(totals.task), [msgspec.json.encode(totals, enc_hook=str)])

    def delete(self, task: str) -> None:
        self._store.delete_history(task)
        self._store.delete(self._name(task))

    def delete_stale(self) -> None:
        """Delete the totals of earlier store ids."""
        for name in self._store.list_documents(PREFIX):
            if not name.startswith(self._prefix):
                self._store.delete(name)
