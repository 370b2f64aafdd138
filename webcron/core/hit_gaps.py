"""The gaps between hits, which tell a slow monitor from one that has stopped."""

from webcron.core.request_state import RequestState

DAY = 86400
DAYS_KEPT = 14
MAX_STAY_AWAKE = 3600
LATE_AFTER = 3600
STOPPED_AFTER = 2 * DAY


def add_hit(requests: RequestState, now: float) -> None:
    today, gap = int(now // DAY), now - (requests.last_hit or now)
    if gap > LATE_AFTER + usual_gap(requests):
        requests.resumed_at = now
    gaps = {day: two for day, two in requests.gaps.items() if day <= today}
    if gap > 0:
        gaps[today] = sorted([*gaps.get(today, []), round(gap)])[-2:]
    requests.gaps, requests.last_hit = dict(sorted(gaps.items())[-DAYS_KEPT:]), now


def usual_gap(requests: RequestState) -> float:
    """The longest gap of an ordinary day, such as a quiet night. One outage doesn't change it."""
    if not requests.gaps:
        return 0
    daily = sorted(max(two) for two in requests.gaps.values())
    second_longest = sorted(gap for two in requests.gaps.values() for gap in two)[-2:][0]
    return min(daily[(len(daily) - 1) // 2], second_longest)


def stopped_after(requests: RequestState) -> float:
    """How long a silence means that the monitor has stopped."""
    return max([STOPPED_AFTER, *(3 * max(two) for two in requests.gaps.values())])
