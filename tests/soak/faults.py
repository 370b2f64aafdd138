"""What goes wrong on a host: killed processes, a damaged tasks file and a failing store."""

import json
import resource
import signal
import time
from contextlib import suppress

from tests.soak.tasks import TOP
from tests.support.harness import children_of, send


class Faults:
    def __init__(self, site, owner, postgres, rng):
        self.site, self.owner, self.postgres, self.random = site, owner, postgres, rng
        self.kills = 0
        of_database = {self.restart_database: 3, self.refuse_writes: 3}
        self.of_store = of_database if postgres else {self.fail_writes: 4}
        self.weights = {self.kill_some: 60, self.kill_worker: 4, self.kill_all: 25}
        self.weights |= {self.rewrite_file: 6} | self.of_store

    def kill(self, pids):
        send(signal.SIGKILL, *pids)
        self.kills += len(pids)

    def kill_some(self):
        pids = self.site.processes()
        self.kill(self.random.sample(pids, min(self.random.choice([1, 1, 2, 4]), len(pids))))

    def kill_worker(self):
        self.kill(children_of(self.owner.server.process.pid)[:1])

    def kill_all(self):
        self.kill(self.site.processes())

    def rewrite_file(self):
        tasks = self.owner.entries()
        text = json.dumps(TOP | {"tasks": self.random.sample(tasks, len(tasks) - 1)})
        self.site.path.write_text(text[: self.random.choice([0, 40, len(text)])])
        time.sleep(self.random.uniform(0, 0.2))
        self.site.tasks(*tasks, **TOP)

    def fail_writes(self):
        def limit(size, pids):
            for pid in pids:
                with suppress(ProcessLookupError):
                    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, highest))

        workers = children_of(self.owner.server.process.pid)
        highest = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        limit(self.random.choice([0, 2000]), workers + self.site.processes())
        time.sleep(self.random.uniform(0, 0.5))
        limit(highest, workers + self.site.processes())

    def refuse_writes(self):
        for read_only in ("on", "off"):
            change = f"ALTER DATABASE site1 SET default_transaction_read_only = {read_only}"
            self.postgres.query(self.postgres.url("postgres"), change)
            time.sleep(self.random.uniform(0, 0.5))

    def restart_database(self):
        self.postgres.stop()
        self.postgres.start()

    def expire_dead_lease(self):
        """A dead holder's lease has up to 20 seconds left, in which nothing would be tested."""
        if self.postgres:
            url = self.site.settings.store
            held = self.postgres.query(url, "SELECT holder FROM webcron_lease")
            if held and set(self.site.processes()) <= set(self.site.wakers()):
                holders = ", ".join(f"'{holder}'" for (holder,) in held)
                self.postgres.query(url, f"DELETE FROM webcron_lease WHERE holder IN ({holders})")
