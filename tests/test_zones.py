"""Time zones that come and go with the host's database."""

import zoneinfo
from importlib.resources import files

import pytest

from tests.support.harness import task


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule, where",
    [
        ({"daily": "03:00"}, "task"),
        ({"cron": "0 3 * * *"}, "file"),
        ({"every": "1h"}, "task, in a file that is then cut short"),
    ],
)
def test_a_time_zone_that_the_host_has_dropped_breaks_only_its_tasks(
    site, schedule, where, request
):
    def write(zone):
        job = task("job", **schedule) | ({} if where == "file" else {"timezone": zone})
        site.tasks(job, task("next", timezone="UTC"), timezone=zone if where == "file" else "UTC")

    zone = site.write("zones/Old/Name", "")
    zone.write_bytes(files("tzdata.zoneinfo").joinpath("UTC").read_bytes())
    site.set(PYTHONTZPATH=str(site.folder / "zones"))
    zoneinfo.reset_tzpath([site.folder / "zones"])  # This process is the worker.
    request.addfinalizer(zoneinfo.reset_tzpath)
    request.addfinalizer(zoneinfo.ZoneInfo.clear_cache)
    write("Old/Name")
    site.tick()
    site.make_due("job", "next")
    site.tick()
    site.make_due("job", "next")
    zone.unlink()
    if "cut short" in where:
        site.path.write_text('{"tasks": [')
    assert site.outcomes() == [("next", "ok")]
    zoneinfo.ZoneInfo.clear_cache()
    status = site.cli("status", code=1).stdout
    assert "broken" in status and ("cut short" in where or '"Old/Name" is not a time' in status)
    write("Europe/Madrid")
    site.tick()
    site.cli("status")
    site.make_due("job")
    assert site.outcomes() == [("job", "ok")]
