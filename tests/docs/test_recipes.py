"""The manual's recipes: each works, and each fails and alerts when it is broken."""

import gzip
import json
import subprocess

import pytest

from tests.support.harness import free_port, program, snippet

PHP_ERROR = "<?php die('<h1>Error establishing a database connection</h1>');"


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


def test_a_dump_is_pruned_only_after_a_good_one(site, recipe, postgres):
    url, dumps = postgres.new_database(), site.folder / "dumps"
    postgres.query(url, "CREATE TABLE orders (id int)")
    site.set(DATABASE_URL=url)
    for day in range(1, 10):
        site.write(f"dumps/2020-01-0{day}.sql.gz", "")
    tool = {"pg_dump": postgres.programs / "pg_dump"}
    assert recipe("dump", **tool) is None
    kept = sorted(dumps.glob("*.sql.gz"))
    assert len(kept) == 7 and b"orders" in gzip.decompress(kept[-1].read_bytes())
    site.set(DATABASE_URL=url + "_renamed")
    assert "does not exist" in recipe("dump", **tool)
    assert sorted(dumps.glob("*.sql.gz")) == kept


@pytest.mark.parametrize("label", ["php-url", "php-command"])
def test_a_php_app_that_prints_an_error_fails(site, recipe, label):
    script, port = site.write("public_html/cron.php", "<?php echo 'ran';"), free_port()
    php = [program("php"), "-dopcache.enable=0"]  # It would serve the old script for 2 seconds.
    server = site.start([*php, "-S", f"127.0.0.1:{port}", "-t", script.parent], port)
    places = {"https://example.org": server.url, "~": site.folder}
    assert recipe(label, **places) is None
    script.write_text(PHP_ERROR)
    assert "Error establishing" in recipe(label, **places)


def test_a_page_without_its_text_fails(recipe, web):
    assert recipe("page", **{"https://example.org/": f"{web.url}/?html=Add+to+basket"}) is None
    assert "Add to basket" in recipe("page", **{"https://example.org/": f"{web.url}/?html=Oops"})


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
