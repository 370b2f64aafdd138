"""The sums of a soak: the slots that were due by the clock, against what the site has recorded."""

import io
import math
import time
from collections import Counter, defaultdict
from datetime import datetime

from tests.soak.tasks import DAILY, OF_OLD_RELEASE, TASKS
from webcron.backup.file import read_backup
from webcron.backup.restore import COPY_PREFIX
from webcron.manage import history
from webcron.store.state import StateStore

PERIODS = {one["name"]: int(one["every"][:-1]) for one in TASKS if one.get("every")}
LEADERS = {"follows": "backlog", "follows-too": "backlog"}


def slot_in(line):
    return datetime.fromisoformat(line.split()[1]).timestamp()


class Ledger:
    def __init__(self, site):
        self.site, self.ids, self.entries, self.copies = site, {}, defaultdict(dict), set()
        # The odd seconds in which "slow" may have had the old machine's schedule, which lacks them.
        self.old_machine_since, self.maybe_not_due = None, set()

    def note_old_machine(self):
        self.old_machine_since = self.old_machine_since or time.time()

    def read(self):
        """Call it often: the history keeps 50 entries of a task, and a restore replaces them."""
        with self.site.store() as store:
            state, found = StateStore(store).state, list(store.history(None, None))
            for name in set(store.list_documents(COPY_PREFIX)) - self.copies:
                found += read_backup(io.BytesIO(store.read(name))).items("history")
                self.copies.add(name)
        self.ids = self.ids or {name: one.id for name, one in state.tasks.items()}
        for entry in found:
            self.entries[entry.task][entry.started, entry.slot, entry.outcome == "skipped"] = entry
        if self.old_machine_since:
            seconds = range(math.floor(self.old_machine_since), math.ceil(time.time()))
            self.maybe_not_due |= set(seconds)
            if state.tasks["slow"].task.schedule.period == 1:
                self.old_machine_since = None

    def of(self, label):
        return sorted(self.entries[self.ids[label]].values(), key=lambda entry: entry.started)

    def started_twice(self):
        """An extra run prints the second of its start, as the slot of that second does."""

        def extras(line):
            label = line.split()[0]
            own = [one.slot for one in self.of(LEADERS.get(label, label)) if one.is_extra]
            return sum(int(slot) == int(slot_in(line)) for slot in own)

        lines = Counter(self.site.lines())
        return [line for line, count in lines.items() if count > 1 and count > 1 + extras(line)]

    def wrong_sums(self, start):
        """Describe each task whose slots don't add up, by its history or by its day totals."""
        status, wrong = self.site.status(), []
        for label, period in PERIODS.items():
            entries, record = self.of(label), status.state.by_id(self.ids[label])
            run = {one.slot for one in entries if one.outcome != "skipped" and not one.is_extra}
            first, spare = start, 0
            if label in OF_OLD_RELEASE:  # With no "start", they count from their first hit.
                first = entries[0].slot - entries[0].missed * period
            if label == "slow":
                spare = sum((second - start) % 2 for second in self.maybe_not_due)
            due = 1 if label in DAILY else round((max(run) - first) / period) + 1
            sources = {"history": entries, "totals": history.days(status, record)}
            for source, rows in sources.items():
                missed, skipped = sum(one.missed for one in rows), sum(one.skipped for one in rows)
                if not due - spare <= len(run) + missed + skipped <= due:
                    sums = f"{due} due, {len(run)} run, {missed} missed, {skipped} skipped"
                    wrong.append(f"{label}, by its {source}: {sums}")
            if wrong and wrong[-1].startswith(f"{label},"):
                print(label, *(in_short(one, first) for one in entries), sep="\n  ")
        return wrong


def in_short(entry, first):
    times = f"slot {entry.slot - first:.3f}, at {entry.started - first:.3f}"
    return f"{times}: {entry.outcome}, {entry.missed} missed, {entry.source}. {entry.message}"
