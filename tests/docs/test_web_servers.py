"""The snippets of the manual on real web servers."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.harness import (
    REPO,
    TOKEN,
    Site,
    blocking_task,
    free_port,
    program,
    wait_until,
)
from tests.support.hosting import (
    SYSTEM_PYTHON,
    apache,
    check_own_commands,
    recipe,
    run_cgi,
    start,
    upload,
)

OLDER_SCRIPT = """#!/usr/bin/python3
import sys
from wsgiref.handlers import CGIHandler

sys.path.insert(0, "{folder}/lib")
from webcron import create_app

CGIHandler().run(create_app(tasks="{folder}/tasks.json"))
"""


@pytest.fixture
def home():
    """A hosting account. It is outside pytest's folder, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder, "webcron")) as site:
        Path(folder, "public_html").mkdir()
        site.port = free_port()
        site.tasks(blocking_task("job"))
        yield site


def virtualenv(site):
    venv = site.folder / ".venv"
    subprocess.run([program(SYSTEM_PYTHON), "-m", "venv", "--without-pip", venv], check=True)
    upload(site, next(venv.glob("lib/*/site-packages")))


def publish(site, include):
    (site.folder.parent / "public_html/page.shtml").write_text(f"before{include.strip()}after")


def check_page_and_task(site, server):
    # The task can't end before the file `go` exists, so these pages have not waited for it.
    for _ in range(3):
        assert server.get("/page.shtml").text == "beforeafter"
    site.task_pid()
    site.write("go", "")
    assert wait_until(site.history)[0].outcome == "ok"
    site.wait_for_runners()
    assert server.get("/page.shtml").text == "beforeafter"
    assert len(site.lines("pid")) == 1 and site.status().problems() == []


def test_a_cgi_hit_loads_no_flask(site):
    site.tasks()
    code = f"import sys, webcron; webcron.cgi({str(site.path)!r}); print('flask' in sys.modules)"
    done = run_cgi(sys.executable, "-c", code, QUERY_STRING=f"token={TOKEN}", PYTHONPATH=str(REPO))
    assert done.stdout.startswith("Status: 200") and done.stdout.endswith("\nFalse\n")


def test_a_virtualenv_leads_the_path_alone(site):
    folder = os.path.dirname(sys.executable)
    assert site.run_one(command="echo $PATH").output == f"{folder}:{os.environ['PATH']}\n"


def test_an_old_python_is_told_which_one_is_needed(site):
    (site.folder / "lib").symlink_to(REPO)
    # Debian 12 has no old Python, so this one pretends. A real one is tried too, if there is one.
    pretend = "import sys; sys.version_info = (3, 9, 0)\n"
    real = Path.home().glob(".pyenv/versions/3.[69].*/bin/python")
    scripts = [recipe(site, "webcron.cgi").replace("/webcron/", "/site/")]
    scripts.append(OLDER_SCRIPT.format(folder=site.folder))
    needed = "webcron needs Python 3.11 or later"
    for python, first in [(sys.executable, pretend), *((path, "") for path in real)]:
        for script in scripts:
            reply = run_cgi(python, "-Bc", first + script).stdout
            assert reply.startswith("Status: 503") and needed in reply
        assert run_cgi(python, "-Bc", first + script, path="/tick/include").stdout.endswith("\n\n")
        command = [python, "-Bc", first + "import webcron"]
        assert needed in subprocess.run(command, cwd=REPO, capture_output=True, text=True).stderr


def test_nginx_with_ssi(home):
    nginx, account, app = program("nginx"), home.folder.parent, home.gunicorn()
    publish(home, recipe(home, "nginx-page"))
    kinds = ("client_body", "fastcgi", "proxy", "scgi", "uwsgi")
    (account / "nginx.conf").write_text(
        "daemon off; pid nginx.pid; events {} http { access_log off; default_type text/html;"
        + "".join(f"{kind}_temp_path temp;" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{home.port}; root public_html;"
        + recipe(home, "nginx", app.port)
        + "}}"
    )
    server = start(home, nginx, "-p", account, "-c", "nginx.conf", "-e", "error.log")
    check_page_and_task(home, server)
    app.stop()
    assert server.get("/page.shtml").text == "beforeafter"


def test_apache_with_cgi_from_an_uploaded_folder(home):
    upload(home, home.folder / "lib")
    home.write(".env", recipe(home, ".env").replace("change-me", TOKEN) + f"SITE={home.folder}")
    home.tasks(blocking_task("job") | {"command": "env > env; " + blocking_task("job")["command"]})
    script = home.folder.parent / "public_html/webcron.cgi"
    script.write_text(recipe(home, "webcron.cgi"))
    script.chmod(0o755)
    publish(home, recipe(home, "apache-page"))
    server = apache(home, "cgi")
    check_page_and_task(home, server)
    assert not [line for line in home.lines("env") if line.startswith(("HTTP_", "QUERY_"))]
    bearer = {"Authorization": f"Bearer {home.settings.token}"}
    assert server.get("/webcron.cgi/tick", headers=bearer).json()["status"] == "idle"
    assert 'name="password"' in server.get("/webcron.cgi").text
    check_own_commands(home, server, "/webcron.cgi")
    script.write_text(OLDER_SCRIPT.format(folder=home.folder))
    assert server.get("/webcron.cgi/tick", headers=bearer).json()["status"] == "idle"
    assert 'name="password"' in server.get("/webcron.cgi").text
    script.write_text("#!/bin/false")
    assert server.get("/page.shtml").text == "beforeafter"


def test_apache_with_mod_wsgi(home):
    virtualenv(home)
    publish(home, recipe(home, "apache-page").replace("/webcron.cgi", "/webcron"))
    sockets = f"WSGISocketPrefix {home.folder.parent}/wsgi\n"
    server = apache(home, "wsgi", sockets + recipe(home, "mod_wsgi"))
    check_page_and_task(home, server)
    assert server.get("/webcron/health", headers={"Authorization": f"Bearer {TOKEN}"}).ok


def test_uwsgi_with_one_worker_and_no_threads(home):
    uwsgi = program("uwsgi")
    virtualenv(home)
    app = "import flask\napp = application = flask.Flask('x')\n"
    app += "app.route('/page.shtml')(lambda: 'beforeafter')\n"
    home.write("wsgi.py", app + recipe(home, "flask"))
    ini = home.write("uwsgi.ini", recipe(home, "uwsgi", home.port))
    server = start(home, uwsgi, "--ini", ini, "--die-on-term")
    check_page_and_task(home, server)
    assert server.get(f"/webcron/tick?token={TOKEN}").ok and TOKEN not in server.log.read_text()
