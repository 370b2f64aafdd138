"""What an owner does to a site that is running. An action returns False if it found no task."""

import io
import json
import shutil
import time
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

import webcron
from tests.soak.tasks import DAILY, OF_OLD_RELEASE, TASKS, TOP
from webcron.backup.file import read_backup
from webcron.backup.site import Restore, back_up_site
from webcron.manage import control, manual
from webcron.manage.file_sync import sync_tasks_file
from webcron.store import StoreError
from webcron.store.state import update_state
from webcron.tasks_file import TasksFile

HOUR = 3600
FREQUENT = ("quick", "counts", "fails", "hangs", "backlog", "more-0", "more-1", "more-2")


def local(moment, zone):
    return datetime.fromtimestamp(moment, ZoneInfo(zone)).replace(tzinfo=None)


def zones_with_one_date(now):
    """Zones that share a date, and where it is hours from midnight."""
    zones = [f"Etc/GMT{offset:+}" for offset in range(-12, 13)]
    zones = [zone for zone in zones if 4 <= local(now, zone).hour < 20]
    dates = [local(now, zone).date() for zone in zones]
    return [zone for zone in zones if local(now, zone).date() == max(dates, key=dates.count)]


class Owner:
    def __init__(self, site, server, ledger, rng, seconds):
        self.site, self.server, self.ledger, self.random = site, server, ledger, rng
        self.tasks = {one["name"]: one | {"cwd": str(site.folder)} for one in TASKS}
        self.deleted, self.queued, self.backup = set(), set(), b""
        now = time.time()
        self.zones, self.start = zones_with_one_date(now), int(now) + 2
        for label, one in self.tasks.items():
            if label in DAILY:
                self.set_start(label, self.start + 3 + DAILY.index(label) * seconds // 3)
            elif one.get("every") and label not in OF_OLD_RELEASE:
                self.set_start(label, self.start)
        site.tasks(*self.entries(), **TOP)
        site.update_state(lambda state: TasksFile(site.path).sync(state, now))
        self.weights = {self.run_now: 10, self.pause: 5, self.resume: 5, self.stop: 4}
        self.weights |= {self.move_frequent: 6, self.move_daily: 6, self.rename: 4}
        self.weights |= {self.delete: 3, self.undelete: 4, self.back_up: 2, self.restore: 3}
        self.weights |= {self.deploy: 4, self.deploy_into_new_folder: 2, self.enqueue: 25}

    def entries(self):
        return [one for label, one in self.tasks.items() if label not in self.deleted]

    def save(self):
        """Leave the sync to the next hit, as an editor does, or do it as the dashboard does."""
        self.site.tasks(*self.entries(), **TOP)
        if self.random.random() < 0.5:
            sync_tasks_file(self.site.settings)

    def choose(self, labels):
        return self.random.choice([label for label in labels if label not in self.deleted])

    def run_now(self):
        name = self.choose(FREQUENT + DAILY)
        manual.request_run(self.site.settings, name, manual.Request(), wait=0)

    def pause(self):
        until = self.random.choice(["", "3s"])
        control.pause(self.site.settings, [self.choose(FREQUENT)], until)

    def resume(self):
        """If nothing is paused, pause a task for the next try."""
        if not (resumed := control.resume(self.site.settings, None)):
            self.pause()
        return bool(resumed)

    def stop(self):
        control.stop(self.site.settings, "hangs", 0)

    def set_start(self, label, moment):
        zone = self.random.choice(self.zones)
        self.tasks[label] |= {"timezone": zone, "start": local(moment, zone).isoformat()}

    def move_frequent(self):
        """By whole hours, so the same seconds are due whenever the edit takes effect."""
        label = self.choose(one for one in FREQUENT if one not in OF_OLD_RELEASE)
        self.set_start(label, self.start - self.random.randint(1, 3) * HOUR)
        self.save()

    def move_daily(self, label=None, seconds=None):
        """Within its day. Only `every` can name a second, so `daily` gets the other hours."""
        label = label or self.choose(DAILY)
        seconds = seconds or self.random.choice([-2 * HOUR, -1, 1, 3, HOUR])
        self.set_start(label, int(time.time()) + seconds)
        one = self.tasks[label]
        del one["every" if "every" in one else "daily"]
        one |= {"daily": one.pop("start")[11:16]} if abs(seconds) >= HOUR else {"every": "1d"}
        self.save()

    def rename(self):
        one = self.tasks[label := TASKS[-1]["name"]]
        one |= {"name": "renamed" if one["name"] == label else label, "renamed_from": one["name"]}
        self.save()

    def delete(self):
        self.deleted.add(self.random.choice(["quick", "fails", "more-0", "more-1", DAILY[1]]))
        self.save()

    def undelete(self):
        had_any, self.deleted = bool(self.deleted), set()
        self.save()
        return had_any

    def enqueue(self):
        for _ in range(self.random.randint(1, 3)):
            key, after = str(self.random.random()), self.random.choice([None, None, 0.5])
            name, args = self.random.choice([("queued", [key]), ("reused", {"key": key})])
            self.queued.add(webcron.enqueue(name, args, key=key, after=after, tasks=self.site.path))

    def back_up(self):
        with self.site.store() as store:
            self.backup = b"".join(back_up_site(self.site.settings, store))

    def check_backup(self):
        try:
            read_backup(io.BytesIO(self.backup))
        except StoreError as error:  # The soak would take it for a fault of the database.
            pytest.fail(str(error))

    def restore(self):
        if not self.backup:
            self.back_up()
        self.check_backup()
        with self.site.store() as store:
            restore = Restore(self.site.settings, store, io.BytesIO(self.backup), with_tasks=False)
            restore.apply(10)

    def deploy_into_new_folder(self):
        site, old_server, old_folder = self.site, self.server, self.site.path.parent
        (folder := site.folder / f"release-{len(site.servers)}").mkdir()
        for name in (".env", "tasks.json"):
            shutil.copy(old_folder / name, folder)
        site.path, self.server = folder / "tasks.json", site.gunicorn(workers=2, cwd=folder)
        old_server.stop()
        if old_folder != site.folder:
            shutil.rmtree(old_folder, ignore_errors=True)

    def deploy(self):
        """An old machine gets a last hit. Its file lacks a task, and has another schedule."""
        old = [one | {"every": "2s"} if one["name"] == "slow" else one for one in self.entries()]
        path = self.site.write("old/tasks.json", json.dumps(TOP | {"tasks": old[1:]}))
        self.ledger.note_old_machine()
        with self.site.settings.open_store() as store:
            update_state(store, lambda state: TasksFile(path).sync(state, time.time()))
