"""The manual's recipes: each works, and each fails and alerts when it is broken."""

import gzip
import json
import subprocess
import sys

import pytest

from tests.support.harness import TOKEN, Site, free_port, program, snippet, task
from tests.support.servers import DATABASE_PASSWORD, MariaDB, Postgres

PHP_ERRORS = [
    "Error establishing a database connection",
    "There has been a critical error on this website.",
]


@pytest.fixture
def recipe(site, web):
    """Runs one. Returns the alert's text, or None if the run was `ok` and sent none."""

    def run(label, **replacements):
        text = snippet("recipes.md", label)
        for old, new in replacements.items():
            text = text.replace(old, str(new))
        entry = json.loads(text)
        site.tasks(entry, notify=f"json://127.0.0.1:{web.server_port}/hook")
        site.cli("pause", entry["name"])
        site.cli("resume", entry["name"])
        for _ in range(1 + entry.get("retries", 0)):
            site.make_due(entry["name"])
            [(_, outcome)] = site.outcomes()
        alerts = [json.loads(one.body)["message"] for one in web.requests if one.path == "/hook"]
        assert (outcome, len(alerts)) in [("ok", 0), ("failed", 1)]
        return alerts[0] if alerts else None

    return run


@pytest.fixture(params=["dump", "mysql-dump"])
def dump(request, site):
    """A recipe's label, and the host of its database `shop`, which has the table `orders`."""
    program("pg_dump" if request.param == "dump" else "mysqldump")
    site.set(DB_PASSWORD=DATABASE_PASSWORD)
    if request.param == "mysql-dump":
        with MariaDB() as server:
            yield request.param, f"127.0.0.1 -P {server.port}"
        return
    with Postgres() as server:
        server.query(server.url("postgres"), f"CREATE USER shop PASSWORD '{DATABASE_PASSWORD}'")
        server.query(server.url("postgres"), "CREATE DATABASE shop OWNER shop")
        server.query(server.url("shop"), "SET ROLE shop; CREATE TABLE orders (id int)")
        yield request.param, f"127.0.0.1 -p {server.port}"


@pytest.mark.slow
def test_a_dump_is_pruned_only_after_a_good_one(site, recipe, dump):
    label, host = dump
    dumps = site.folder / f"{label}s"
    for day in range(1, 10):
        site.write(f"{dumps.name}/2020-01-0{day}.sql.gz", "")
    assert recipe(label, localhost=host) is None
    kept = sorted(dumps.glob("*.sql.gz"))
    assert len(kept) == 7 and b"orders" in gzip.decompress(kept[-1].read_bytes())
    assert "renamed" in recipe(label, localhost=host, **{"shop shop": "shop renamed"})
    assert sorted(dumps.glob("*.sql.gz")) == kept


@pytest.mark.slow
def test_a_dump_has_its_password_in_no_command_line(site, dump):
    label, host = dump
    site.tasks(json.loads(snippet("recipes.md", label).replace("localhost", host)))
    strace = [program("strace"), "-fo", "calls", "-s", "9999", "-e", "trace=execve"]
    run = [sys.executable, "-m", "webcron", "run", label]
    subprocess.run([*strace, *run], cwd=site.folder, check=True)
    commands = (site.folder / "calls").read_text()
    assert site.history()[0].outcome == "ok"
    assert '"shop", "shop"]' in commands and DATABASE_PASSWORD not in commands


@pytest.mark.parametrize("label", ["php-url", "php-command"])
@pytest.mark.parametrize("error", PHP_ERRORS)
def test_a_php_app_that_prints_an_error_fails(site, recipe, label, error):
    script, port = site.write("public_html/cron.php", "<?php echo 'ran';"), free_port()
    php = [program("php"), "-dopcache.enable=0"]  # It would serve the old script for 2 seconds.
    server = site.start([*php, "-S", f"127.0.0.1:{port}", "-t", script.parent], port)
    places = {"https://example.org": server.url, "~": site.folder}
    assert recipe(label, **places) is None
    script.write_text(f"<?php die('<p>{error}</p>');")
    assert error in recipe(label, **places)


@pytest.mark.slow
def test_a_page_without_its_text_fails(recipe, web):
    assert recipe("page", **{"https://example.org/": f"{web.url}/?html=Add+to+basket"}) is None
    assert "Add to basket" in recipe("page", **{"https://example.org/": f"{web.url}/?html=Oops"})


@pytest.mark.slow
def test_a_flaky_job_alerts_only_at_its_fourth_failure_in_a_row(site, recipe, web):
    assert recipe("flaky", **{"https://example.org": web.url}) is None
    down = {"https://example.org": f"http://127.0.0.1:{free_port()}"}
    assert "after 4 attempts" in recipe("flaky", **down)


@pytest.mark.slow
def test_a_watched_site_with_a_problem_fails(site, recipe, tmp_path):
    site.set(CLIENT_TOKEN=TOKEN)
    with Site(tmp_path / "client") as client:
        client.tasks(task("invoices", every="1h", command="test ! -e broken"))
        client.outcomes()
        places = {"https://example.org/webcron": client.gunicorn().url}
        assert recipe("watch", **places) is None
        client.write("broken", "")
        client.make_due("invoices")
        assert client.outcomes() == [("invoices", "failed")]
        assert "invoices" in recipe("watch", **places)


@pytest.mark.slow
def test_a_certificate_that_expires_soon_fails(site, recipe):
    def check(days):
        openssl, port = program("openssl"), free_port()
        make = f"req -x509 -newkey ed25519 -nodes -subj /CN=a -keyout k -out c -days {days}"
        subprocess.run([openssl, *make.split()], cwd=site.folder, check=True, capture_output=True)
        serve = f"s_server -www -key k -cert c -accept 127.0.0.1:{port}"
        site.start([openssl, *serve.split()], port)
        return recipe("certificate", **{"example.org:443": f"127.0.0.1:{port}"})

    assert check(90) is None
    assert "will expire" in check(5)
