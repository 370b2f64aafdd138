import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

import psycopg
import pytest
from msgspec.structs import replace

import webcron
from tests.support.harness import (
    DATA,
    EXCLUSIVE_COMMAND,
    TOKEN,
    Site,
    alive,
    blocking_task,
    free_port,
    parent_of,
    send,
    task,
    wait_until,
)
from tests.support.servers import DATABASE_PASSWORD, Postgres
from webcron.store import StoreError
from webcron.store.base import STATE

WAITING_FOR_LOCKS = "SELECT count(*) FROM pg_locks WHERE NOT granted"


@pytest.fixture
def database(site, postgres):
    site.set(DATABASE_URL=(url := postgres.new_database()), WEBCRON_STORE="${DATABASE_URL}")
    return url


@pytest.fixture
def own_postgres(site):
    with Postgres() as server:
        site.set(WEBCRON_STORE=server.new_database())
        yield server


def test_three_servers_behind_a_pooler_start_each_slot_once(tmp_path, postgres):
    url = postgres.pooled(postgres.new_database())
    with ExitStack() as stack, ThreadPoolExecutor(12) as pool:
        sites = [stack.enter_context(Site(tmp_path / name)) for name in "xyz"]
        for site in sites:
            site.set(WEBCRON_STORE=url)
        servers = [site.gunicorn() for site in sites]
        for day in range(1, 5):
            keys = {
                "once": f"2020-01-{day}",
                "command": EXCLUSIVE_COMMAND,
                "cwd": str(sites[0].folder),
            }
            for site in sites:
                site.tasks(*(task(name, **keys) for name in "abc"))
            assert {r.status_code for r in pool.map(lambda s: s.tick(wait=0), servers * 8)} == {200}
            wait_until(lambda: all(s.tick().json()["status"] == "idle" for s in servers))
    slots = [f"2020-01-0{day}T00:00:00+00:00" for day in range(1, 5)]
    assert sites[0].lines() == [f"{name} {slot}" for slot in slots for name in "abc"]


def test_a_wiped_disk_loses_nothing(site, database):
    for expected in ([("job", "ok")], []):
        shutil.rmtree(site.folder)
        site.folder.mkdir()
        site.set(DYNO="web.1")
        site.tasks(task("job", command="echo kept"))
        assert site.outcomes() == expected and site.history()[0].output == "kept\n"
    assert site.status().problems() == [] and not site.state_file.parent.exists()


def test_idle_hits_leave_the_database_asleep(site, postgres, database):
    site.tasks(task("job"))
    server = site.gunicorn()
    assert server.tick().json()["status"] == "ran"
    before = postgres.connections_to(database)
    for _ in range(30):
        assert (
            server.tick(strict=1).ok and server.get(f"/tick/image?key={site.settings.page_key}").ok
        )
    assert postgres.connections_to(database) == before > 0


def test_page_views_run_tasks_and_then_leave_the_database_asleep(site, postgres, database):
    site.tasks(task("job"))
    server, image = site.gunicorn(), f"/tick/image?key={site.settings.page_key}"
    server.get(image)
    wait_until(site.lines)
    site.wait_for_runners()
    before = postgres.connections_to(database)
    assert all(server.get(image).ok for _ in range(30)) and not site.processes()
    assert postgres.connections_to(database) == before


def test_a_frozen_holder_blocks_nobody_for_long_and_overwrites_nothing(site, database):
    site.tasks(blocking_task("long"), task("next"), budget=600)
    site.tick(wait=0)
    pid, frozen = site.task_pid(), site.processes()
    send(signal.SIGSTOP, *frozen)
    wait_until(lambda: site.tick().status != "busy", 40)
    with site.store() as store:
        before = store.read(STATE), site.history()
        send(signal.SIGCONT, *frozen)
        site.wait_for_runners()
        assert (store.read(STATE), site.history()) == before and not alive(pid)
    assert {entry.task: entry.outcome for entry in before[1]} == {
        "long": "interrupted",
        "next": "ok",
    }
    assert site.lines() == ["next"]


def test_a_lapsed_holder_cannot_write_even_what_nobody_has_changed(site, postgres, database):
    with site.store() as old, site.store() as new:
        lock = old.try_lock("main")
        assert lock and old.compare_and_swap("a", None, b"1")
        postgres.query(database, "UPDATE webcron_lease SET expires = now()")
        assert new.try_lock("main")
        with pytest.raises(StoreError, match="another process"):
            old.compare_and_swap("a", b"1", b"2")
        old.unlock(lock)
        assert new.read("a") == b"1" and not old.try_lock("main")


def test_a_killed_holder_blocks_nobody_once_its_lease_is_over(site, postgres, database):
    site.tasks(blocking_task("long"))
    site.tick(wait=0)
    site.task_pid()
    send(signal.SIGKILL, *site.processes())
    assert site.tick().status == "busy"
    assert postgres.query(database, "SELECT expires < now() + '21s' FROM webcron_lease") == [
        (True,)
    ]
    postgres.query(database, "UPDATE webcron_lease SET expires = now()")
    site.tick()  # The waker that the busy hit has left may get there first.
    assert [entry.outcome for entry in wait_until(site.history)] == ["interrupted"]


def test_an_attempt_is_stopped_before_a_lease_that_cannot_be_renewed_ends(site, own_postgres):
    site.tasks(blocking_task("long"))
    site.tick(wait=0)
    runner = parent_of(pid := site.task_pid())
    send(signal.SIGSTOP, *(stopped := own_postgres.pids()))
    try:
        assert "timeout" in site.tick().error
        wait_until(lambda: not alive(pid))
        send(signal.SIGKILL, runner, parent_of(runner))
    finally:
        send(signal.SIGCONT, *stopped)
    assert site.tick().status == "busy"


def test_an_outcome_outlasts_a_restart_of_the_database(site, own_postgres):
    site.tasks(blocking_task("long"))
    site.tick(wait=0)
    pid = site.task_pid()
    own_postgres.stop()
    site.write("go", "")
    wait_until(lambda: not alive(pid))
    own_postgres.start()
    assert wait_until(site.history)[0].outcome == "ok"


def test_with_the_database_down_hits_fail_pages_do_not_and_all_resumes(site, own_postgres):
    site.tasks(task("job"))
    server = site.gunicorn()
    own_postgres.stop()
    replies = [server.tick(), server.get(f"/health?token={TOKEN}")]
    assert [reply.status_code for reply in replies] == [503, 503] and "database" in replies[0].text
    include = f"/tick/include?key={site.settings.page_key}"
    wait_until(lambda: server.get(include).text == "" and "database" in server.log.read_text())
    shown = [reply.text for reply in replies] + [site.cli("status", code=1).stdout]
    assert DATABASE_PASSWORD not in "".join(shown) + server.log.read_text()
    own_postgres.start()
    assert server.tick().json()["status"] == "ran" and site.lines() == ["job"]


def test_a_role_with_one_connection_is_enough(site, postgres, database):
    role = f"single_{database.rpartition('/')[2]}"
    postgres.query(database, f"CREATE ROLE {role} LOGIN PASSWORD 'secret' CONNECTION LIMIT 1")
    postgres.query(database, f"GRANT ALL ON SCHEMA public TO {role}")
    site.set(DATABASE_URL=database.replace(f"webcron:{DATABASE_PASSWORD}", f"{role}:secret"))
    site.tasks(task("backup", command="python -m webcron backup copy.json"), task("job"))
    assert [run["outcome"] for run in site.json("tick")["runs"]] == ["ok", "ok"]
    site.tasks(blocking_task("long"))
    server = site.gunicorn()
    server.get(f"/tick/image?key={site.settings.page_key}")
    site.task_pid()
    assert server.tick().json()["status"] == "busy" and server.get(f"/health?token={TOKEN}").ok


def test_a_frozen_database_does_not_stall_a_task_that_prints(site, own_postgres):
    prints = "for n in $(seq 30); do head -c 10000 /dev/zero; sleep 0.1; done; echo > printed"
    site.tasks(task("job", command=f"echo $$ > pid; {prints}", timeout=6))
    site.tick(wait=0)
    site.task_pid()
    send(signal.SIGSTOP, *(stopped := own_postgres.pids()))
    try:
        wait_until(lambda: site.lines("printed"), 12)
    finally:
        send(signal.SIGCONT, *stopped)
    assert wait_until(site.history)[0].outcome == "ok"


def test_the_database_grows_no_more_than_the_saved_state(site, postgres, database):
    site.write("jobs.py", "import os\ndef job(run): run.state['x'] = os.urandom(30_000).hex()")
    site.tasks(*(task(f"t{n}", call="jobs:job") for n in range(40)), budget=99)
    assert len(site.outcomes()) == 40
    [(size,)] = postgres.query(database, "SELECT pg_total_relation_size('webcron_documents')")
    assert size < 1.5 * 40 * 60_000


def test_reading_creates_no_table(site, postgres, database):
    site.tasks(task("job"))
    site.cli("check")
    assert postgres.query(database, "SELECT FROM pg_tables WHERE tablename ~ 'webcron'") in (
        None,
        [],
    )


@pytest.mark.parametrize("is_old_store", [False, True])
def test_default_grants_give_no_other_role_our_tables(site, postgres, database, is_old_store):
    role = f"anon_{database.rpartition('/')[2]}"
    postgres.query(database, f"CREATE ROLE {role} LOGIN PASSWORD 'secret'")
    postgres.query(database, f"ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO {role}, PUBLIC")
    if is_old_store:
        postgres.query(database, (DATA / "format-1/database.sql").read_text())
    site.run_one()
    stranger = database.replace(f"webcron:{DATABASE_PASSWORD}", f"{role}:secret")
    tables = postgres.query(database, "SELECT tablename FROM pg_tables WHERE tablename ~ 'webcron'")
    assert len(tables) >= 3
    for (table,) in tables:
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            postgres.query(stranger, f"TRUNCATE {table}")
        postgres.query(database, f"GRANT ALL ON {table} TO {role}")
        for change in (f"DELETE FROM {table}", f"TRUNCATE {table}"):
            with pytest.raises(psycopg.errors.InsufficientPrivilege):
                postgres.query(stranger, change)
    site.make_due("one")
    site.tick()  # A pass takes the grants back.
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        postgres.query(stranger, "SELECT * FROM webcron_documents")


def test_a_role_for_backups_gets_everything(site, postgres, database):
    role = f"reader_{database.rpartition('/')[2]}"
    postgres.query(database, f"CREATE ROLE {role} LOGIN PASSWORD 'pw' IN ROLE pg_read_all_data")
    site.run_one(command="echo in-the-backup")
    site.set(DATABASE_URL=(url := database.replace(f"webcron:{DATABASE_PASSWORD}", f"{role}:pw")))
    site.cli("backup", "copy.json")
    assert "in-the-backup" in (site.folder / "copy.json").read_text()
    dump = subprocess.run([postgres.programs / "pg_dump", url], capture_output=True, check=True)
    assert b"in-the-backup".hex().encode() in dump.stdout
    postgres.query(database, "ALTER TABLE webcron_documents ENABLE ROW LEVEL SECURITY")  # As 0.2.0.
    assert "Row-level security" in site.cli("backup", "copy.json", code=1).stderr


def test_tables_later_on_the_search_path_are_not_shared(site, postgres, database):
    site.run_one()
    postgres.query(database, "CREATE SCHEMA site2")
    site.set(DATABASE_URL=f"{database}?options=-csearch_path%3Dsite2,public")
    error = site.tick().error
    assert "put public first" in error and "site2 alone" in error
    site.set(DATABASE_URL=f"{database}?options=-csearch_path%3Dsite2")
    assert site.outcomes() == [("one", "ok")]


def test_a_wrong_password_is_not_hidden_by_another_address(site, postgres, database):
    site.tasks(task("one"))
    address = f"127.0.0.1:{postgres.port}"
    url = database.replace(DATABASE_PASSWORD, "wrong")
    site.set(DATABASE_URL=url.replace(address, f"{address},127.0.0.1:{free_port()}"))
    assert "password authentication failed" in site.tick().error
    site.set(DATABASE_URL=f"{database}?sslrootcert=system")
    assert "server does not support SSL" in site.tick().error


def test_parameters_for_other_clients_are_left_out_or_named(site, database):
    site.set(
        DATABASE_URL=f"{database}?pgbouncer=true&sslmode=disable&supa=base-pooler.x&schema=public"
    )
    assert site.run_one().outcome == "ok"
    site.set(DATABASE_URL=f"{database}?schema=shop")
    assert 'the parameter "schema"' in site.tick().error


def queue_site(site, **variables):
    site.set(WEBCRON_BACKGROUND="off", **variables)
    site.tasks(task("job", on_demand=True))
    return partial(webcron.enqueue, "job", tasks=site.path)


def set_isolation(postgres, url, level):
    name = url.rpartition("/")[2]
    postgres.query(url, f"ALTER DATABASE {name} SET default_transaction_isolation = '{level}'")


@pytest.mark.parametrize("is_pooled", [False, True])
@pytest.mark.parametrize("level", ["repeatable read", "serializable"])
def test_concurrent_writes_work_at_any_default_isolation(
    site, postgres, database, level, is_pooled
):
    set_isolation(postgres, database, level)
    enqueue = queue_site(site, DATABASE_URL=postgres.pooled(database) if is_pooled else database)
    keys = [f"key{number}" for number in range(50)]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda key: enqueue(key=key), keys * 2)) == keys * 2
    counts = "SELECT size, (SELECT count(*) FROM webcron_queue) FROM webcron_queue_size"
    assert postgres.query(database, counts) == [(50, 50)]


def test_a_full_pooler_is_waited_for_briefly(site):
    with Postgres(max_clients=1) as server, ThreadPoolExecutor() as pool:
        enqueue = queue_site(site, WEBCRON_STORE=(url := server.pooled(server.new_database())))
        with psycopg.connect(url):
            with pytest.raises(StoreError, match="max_client_conn"):
                enqueue(key="refused")
            server.log.write_text("")
            queued = pool.submit(enqueue, key="waited")
            wait_until(lambda: "max_client_conn" in server.log.read_text())
        assert queued.result() == "waited"


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_query_that_times_out_is_cancelled(site, postgres, database, monkeypatch, is_pooled):
    site.set(DATABASE_URL=postgres.pooled(database) if is_pooled else database)
    with site.store() as store, psycopg.connect(database) as other:
        store.write("a", [b"old"])
        other.execute("LOCK webcron_documents")
        with monkeypatch.context() as patch, pytest.raises(StoreError, match="timeout"):
            patch.setattr("webcron.store.postgres.connection.QUERY_TIMEOUT", 0.5)
            store.write("a", [b"new"])
        wait_until(lambda: other.execute(WAITING_FOR_LOCKS).fetchone() == (0,))
        other.commit()
        assert store.read("a") == b"old"


@pytest.mark.parametrize("level", ["read committed", "repeatable read", "serializable"])
def test_the_first_queued_runs_may_come_at_once_and_beside_a_dump(site, postgres, database, level):
    set_isolation(postgres, database, level)
    enqueue = queue_site(site)
    site.tick()
    with psycopg.connect(database) as dump, psycopg.connect(database) as gate:
        dump.execute("LOCK webcron_history IN ACCESS SHARE MODE")
        gate.execute("SELECT pg_advisory_xact_lock(hashtext('webcron'))")
        with ThreadPoolExecutor(3) as pool:
            keys = [pool.submit(enqueue, key=key) for key in "abc"]
            wait_until(lambda: gate.execute(WAITING_FOR_LOCKS).fetchone() == (3,))
            gate.commit()
            assert [key.result() for key in keys] == list("abc")
    assert site.outcomes() == [("job", "ok")] * 3


@pytest.mark.parametrize("encoding", ["UTF8", "SQL_ASCII", "LATIN1"])
def test_the_queue_works_in_any_encoding_and_under_replication(site, postgres, encoding):
    create = f"CREATE DATABASE {encoding.lower()} ENCODING {encoding} TEMPLATE template0"
    postgres.query(postgres.url("postgres"), create)
    postgres.query(url := postgres.url(encoding.lower()), "CREATE PUBLICATION copy FOR ALL TABLES")
    queue_site(site, WEBCRON_STORE=url)(key="é")
    assert [run["key"] for run in site.json("queue")] == ["é"]
    assert site.outcomes() == [("job", "ok")]
    site.tasks(task("job", on_demand=True, call="builtins:exit"))
    key = webcron.enqueue("job", {"code": "a → 😀"}, tasks=site.path)
    assert site.outcomes() == [("job", "failed")]
    result = webcron.get_result(key, tasks=site.path)
    assert (result.state, result.args) == ("failed", {"code": "a → 😀"})


def test_a_run_that_would_wait_again_gives_way_to_one_that_is_being_queued(site, database):
    queue_site(site)(key="same")
    with site.store() as store, psycopg.connect(database) as other, ThreadPoolExecutor() as pool:
        [run] = queue = store.open_queue()
        queue.claim(run, run := replace(run, token="ours"))
        same = "key, task, args, slot, due, queued_at, attempt, started, failed_at"
        other.execute(
            f"INSERT INTO webcron_queue (id, state, message, {same}) "
            f"SELECT id + 1, 'waiting', 'newer', {same} FROM webcron_queue"
        )
        finished = pool.submit(queue.finish, run)
        wait_until(lambda: other.execute(WAITING_FOR_LOCKS).fetchone() == (1,))
        other.commit()
        finished.result()
        assert [(run.message, run.state) for run in queue] == [
            ("", "cancelled"),
            ("newer", "waiting"),
        ]


def test_a_lapsed_holder_can_neither_claim_nor_finish_a_queued_run(site, postgres, database):
    queue_site(site)(key="one")
    with site.store() as store:
        [run] = queue = store.open_queue()
        store.try_lock("main")
        ours = replace(run, token="ours")
        assert queue.claim(run, ours)
        postgres.query(database, "DELETE FROM webcron_lease")
        for write in (partial(queue.claim, ours), queue.finish):
            with pytest.raises(StoreError, match="another process"):
                write(replace(ours, state="done", lane="other"))
        assert [(run.state, run.lane) for run in queue] == [("running", "main")]


@pytest.mark.parametrize("is_pooled", [False, True])
def test_a_busy_connection_prepares_statements_unless_it_is_pooled(site, postgres, is_pooled):
    url = postgres.new_database()
    site.set(WEBCRON_STORE=postgres.pooled(url) if is_pooled else url)
    with site.store() as store:
        for number in range(100):
            store.write("name", [b"%d" % number])
        assert store.read("name") == b"99"
        assert bool(store.select("SELECT 1 FROM pg_prepared_statements")) != is_pooled
