"""The kinds of schedule. `after(moment)` gives the first slot after a Unix time.

Two schedules that mean the same compare equal, however they were written.
"""

import math
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import chain

from msgspec import Struct

from webcron.zones import first_instant, instants, time_zone

YEARS = range(1971, 3000)
CRON_HORIZON_YEARS = 50
MAX_COUNT = 10_000


def milliseconds(moment: float) -> int:
    """Slots are computed in whole milliseconds. With floats, rounding could repeat a slot."""
    return math.floor(moment * 1000 + 0.01)


def truncate_to_ms(moment: float) -> float:
    return milliseconds(moment) / 1000


class Once(Struct, frozen=True, tag="once"):
    at: float

    def after(self, moment: float) -> float | None:
        return self.at if self.at > moment else None


class Every(Struct, frozen=True, tag="every", omit_defaults=True):
    period: float
    start: float | None = None
    zone: str | None = None  # With "wall_clock": the slots keep their local time in this zone.

    def after(self, moment: float) -> float | None:
        assert self.start is not None, "TaskState.schedule supplies a start where the file has none"
        if self.zone and moment >= self.start:
            zone, step = time_zone(self.zone), timedelta(seconds=self.period)
            wall = datetime.fromtimestamp(self.start, zone).replace(tzinfo=None)
            wall += step * max(1, (moment - self.start) // self.period - 1)
            while (slot := round(first_instant(wall, zone), 3)) <= moment:
                wall += step
            return slot
        start, period = milliseconds(self.start), milliseconds(self.period)
        periods = max(0, (milliseconds(moment) - start) // period + 1)
        return (start + periods * period) / 1000


class Cron(Struct, frozen=True, tag="cron", omit_defaults=True):
    fields: str
    zone: str
    either_day: bool = False
    fixed_time: bool = False
    start: float | None = None
    only_times: tuple[int, ...] = ()  # Minutes of the day, for a `daily` list that cron can't say.

    def after(self, moment: float) -> float | None:
        found: list[float] = []
        moment = max(moment, self.start - 0.001) if self.start else moment
        for slots in self.slots_by_wall_time(moment):
            found += [slot for slot in slots if slot > moment]
            if slots and slots[0] > moment:
                break
        return min(found, default=None)

    def slots_by_wall_time(self, moment: float) -> Iterator[list[float]]:
        """The slots of each matching wall time, from `moment` or a little before it."""
        from cronsim import CronSim  # Here, so that a pass with no cron task doesn't wait for it.

        # Given a zone, cronsim can answer with a past time inside a repeated hour.
        # So it gets naive wall time, and the mapping to instants is done here.
        zone = time_zone(self.zone)
        here = datetime.fromtimestamp(moment, zone)
        repeated = timedelta(0, max(0.0, here.replace(fold=1).timestamp() - here.timestamp()))
        walls = CronSim(self.fields, here.replace(tzinfo=None, fold=0) - repeated)
        walls.day_and = not self.either_day
        for wall in walls:
            if self.only_times and wall.hour * 60 + wall.minute not in self.only_times:
                continue
            yield [first_instant(wall, zone)] if self.fixed_time else instants(wall, zone)
            if wall.year > here.year + CRON_HORIZON_YEARS:
                return


class OnDemand(Struct, frozen=True, tag="on_demand"):
    def after(self, moment: float) -> None:
        return None


class After(Struct, frozen=True, tag="after"):
    """It has no slots of its own: each success of `task` gives it one."""

    task: str

    def after(self, moment: float) -> None:
        return None


Schedule = Once | Every | Cron | OnDemand | After


class Edited(Struct, frozen=True):
    """A schedule just after an edit: its slots after `begins`, and some of the old one's."""

    schedule: Schedule
    begins: float
    kept: list[float]

    def after(self, moment: float) -> float | None:
        own = self.schedule.after(max(moment, self.begins))
        return min((slot for slot in (own, *self.kept) if slot and slot > moment), default=None)


Slots = Schedule | Edited


def latest_slot(schedule: Slots, slot: float, limit: float) -> float:
    """The last slot from `slot` up to `limit`. A binary search, so missed years stay cheap."""
    while (following := schedule.after(slot)) is not None and following <= limit:
        middle = (following + limit) / 2
        found = schedule.after(middle)
        if found is not None and found <= limit:
            slot = found
        else:
            slot, limit = following, middle
    return slot


def next_slots(schedule: Slots, moment: float, count: int) -> list[float]:
    slots: list[float] = []
    while len(slots) < count and (slot := schedule.after(moment)) is not None:
        slots.append(moment := slot)
    return slots


def slots_between(schedule: Slots, first: float, end: float, limit: int = MAX_COUNT) -> list[float]:
    """Return the slots from `first` up to, but not including, `end`. At most the first `limit`."""
    if isinstance(schedule, Edited):
        own = slots_between(schedule.schedule, max(first, schedule.begins + 0.001), end, limit)
        return sorted({*own, *(slot for slot in schedule.kept if first <= slot < end)})[:limit]
    found: set[float] = set()
    slot = schedule.after(first - 0.001) if first < end else None
    if slot and slot < end and isinstance(schedule, Cron):  # One walk is far quicker than `after`.
        for slots in chain([[slot]], schedule.slots_by_wall_time(slot)):
            found.update(one for one in slots if slot <= one < end)
            if len(found) >= limit or (slots and slots[0] >= end):
                return sorted(found)[:limit]
    while slot and slot < end and len(found) < limit:
        found.add(slot)
        slot = schedule.after(slot)
    return sorted(found)


def oldest_of_last(schedule: Slots, first: float, last: float, count: int) -> float:
    """The oldest of the last `count` slots from `first` to `last`."""
    low, high = first, last
    if len(slots_between(schedule, first, last, count)) < count:
        return first
    while high - low > 0.25:  # Slots are a second or more apart.
        middle = (low + high) / 2
        fits = len(slots_between(schedule, middle, last, count)) < count
        low, high = (low, middle) if fits else (middle, high)
    return schedule.after(high - 0.001) or last


def is_at_most_daily(schedule: Schedule) -> bool:
    if isinstance(schedule, Cron):
        return all(part.isdecimal() for part in schedule.fields.split()[:2])
    return isinstance(schedule, Once) or (isinstance(schedule, Every) and schedule.period >= 86400)
