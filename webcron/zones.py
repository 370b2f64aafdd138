"""Time zones, and the instants at which their clocks show a wall time."""

from datetime import UTC, datetime, timedelta, tzinfo


def find_zone(name: str) -> tzinfo | None:
    if name == "UTC":
        return UTC
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    try:
        return ZoneInfo(name)
    except ZoneInfoNotFoundError:
        return None


def time_zone(name: str) -> tzinfo:
    """The zone, or UTC if the host lacks it, so that a task's history can still be shown."""
    return find_zone(name) or UTC


def instants(wall: datetime, zone: tzinfo) -> list[float]:
    """When the zone's clocks show `wall`: never in a skipped hour, twice in a repeated one."""
    first, second = (wall.replace(tzinfo=zone, fold=fold).timestamp() for fold in (0, 1))
    return [] if first > second else sorted({first, second})


def first_instant(wall: datetime, zone: tzinfo) -> float:
    """When the zone's clocks first show `wall`, or jump over it."""
    while not (found := instants(wall, zone)):
        wall = wall.replace(second=0, microsecond=0) + timedelta(minutes=1)
    return found[0]
