"""Runners that a runner starts, for work that should not wait for the next hit."""

from contextlib import suppress

from msgspec.structs import replace

from webcron.core.models import MANUAL
from webcron.runner.protocol import Progress, RunnerArgs
from webcron.runner.spawn import spawn_runner, without_hit
from webcron.settings import Settings
from webcron.store import StoreError


def start_runner(args: RunnerArgs, lanes: list[str], *, followers_only: bool = False) -> None:
    """The new runner takes its own locks. If it can't be started, the next hit does the work."""
    new = without_hit(args, "tick" if args.source == MANUAL else args.source)
    new.lanes = lanes
    if followers_only:  # They are part of this hit: it waits for them, within the same budget.
        new = replace(new, followers_only=True, background=args.background, hit_at=args.hit_at)
    reports = followers_only and args.request is None
    with suppress(OSError, StoreError):
        spawn_runner(Settings(args.tasks), new, shares_stdout=reports).close()
        if reports:
            Progress(more_runners=1).send()
