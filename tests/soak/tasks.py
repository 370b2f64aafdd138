"""The tasks of the site under test."""

from tests.support.harness import task

TOP = {"stay_awake": 2}
OF_OLD_RELEASE = ("quick", "counts")
DAILY = ("daily-0", "daily-1", "daily-2")


def note(label):
    """With a fixed label, so that a rename can't hide a second start."""
    return f'echo {label} $WEBCRON_SLOT "$WEBCRON_ARGS" $WEBCRON_ATTEMPT >> ran'


def in_lane(name, lane, command="true", **keys):
    """Its processes hold a file lock of the lane, so the next task can tell if any is left."""
    # A status of its own, because flock itself may be the process that a fault kills.
    alone = f"exec 9> {lane}.lock; flock -n -E 75 9; [ $? = 75 ] && echo {name} >> overlaps"
    return task(
        name, lane=lane, command=f"{alone}; {note(name)}; {command}", **{"every": "1s"} | keys
    )


TASKS = [
    in_lane("quick", "main"),
    in_lane("slow", "b", "sleep 0.2 & sleep 0.1", timeout=1),
    in_lane("hangs", "c", "exec sleep 99", every="5s", timeout=0.3),
    in_lane("fails", "b", "false", every="2s", retries=2, retry_delay=0),
    in_lane("backlog", "c", catch_up=3),
    task("counts", every="1s", call="jobs:count", timeout=2),
    in_lane("follows", "b", every=None, after="backlog"),
    in_lane("follows-too", "main", every=None, after="follows"),
    task("reused", on_demand=True, call="jobs:queued", reuse_process=True, lane="b"),
    in_lane(
        "queued", "c", 'echo "$WEBCRON_ARGS $WEBCRON_ATTEMPT" >> queued', every=None, on_demand=True
    ),
    *(in_lane(name, "main", every="1d") for name in DAILY),
    *(in_lane(f"more-{n}", lane, "sleep 0.03") for n, lane in enumerate(["main", "b", "c"] * 2)),
]
JOBS = f"""
    import os

    def count(run):
        os.system({note("counts")!r})
        run.state["n"] = run.state.get("n", 0) + 1
        run.save()

    def queued(run, key):
        for name, line in (("ran", f"reused {{key}}"), ("queued", f'["{{key}}"]')):
            with open(name, "a") as file:
                file.write(f"{{line}} {{run.attempt}}\\n")
"""
