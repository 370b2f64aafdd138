"""The snippets of docs/deployment.md on real web servers."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.harness import REPO, TOKEN, Site, blocking_task, free_port, program, snippet, wait_until
from tests.servers import unprivileged

MODULES = Path("/usr/lib/apache2/modules")
SYSTEM_PYTHON = "/usr/bin/python3"


@pytest.fixture
def home():
    """A hosting account. It is outside pytest's folder, which only its owner may enter."""
    with tempfile.TemporaryDirectory() as folder, Site(Path(folder, "webcron")) as site:
        Path(folder, "public_html").mkdir()
        site.port = free_port()
        site.tasks(blocking_task("job"))
        yield site


def recipe(site, label, port=8000):
    text = snippet("deployment.md", label).replace("/home/you", str(site.folder.parent))
    return text.replace(":8000", f":{port}").replace("PAGE_KEY", site.settings.page_key)


def upload(site, libraries):
    """Copies stand in for `pip install`, which would need the network."""
    version = subprocess.run([program(SYSTEM_PYTHON), "-V"], capture_output=True, text=True).stdout
    if version.split()[1].split(".")[:2] != [str(part) for part in sys.version_info[:2]]:
        pytest.skip("the system's Python is another version than the tests'")
    shutil.copytree(REPO / "webcron", libraries / "webcron")
    shutil.copy(REPO / "wsgi.py", site.folder)
    for name in re.findall(r"^[\w-]+", (REPO / "requirements.txt").read_text(), re.M):
        for file in distribution(name).files:
            if ".." not in file.parts and not name.startswith("psycopg") and file.locate().exists():
                (libraries / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file.locate(), libraries / file)


def virtualenv(site):
    venv = site.folder / ".venv"
    subprocess.run([program(SYSTEM_PYTHON), "-m", "venv", "--without-pip", venv], check=True)
    upload(site, next(venv.glob("lib/*/site-packages")))


def start(site, *command):
    account = site.folder.parent
    user = unprivileged(account)
    for path in account.rglob("*") if user else ():
        os.chown(path, user["user"], user["group"], follow_symlinks=False)
    return site.start(command, site.port, env={"PATH": os.defpath}, **user)


def apache(site, module, extra=""):
    executable, account = program("apache2"), site.folder.parent
    if not (MODULES / f"mod_{module}.so").exists():
        pytest.skip(f"mod_{module} is not installed")
    modules = ["mpm_prefork", "authz_core", "mime", "include", "filter", "alias", module]
    loads = "".join(f"LoadModule {name}_module {MODULES}/mod_{name}.so\n" for name in modules)
    (account / "public_html/.htaccess").write_text(recipe(site, ".htaccess"))
    (account / "public_html/empty.html").touch()
    (account / "httpd.conf").write_text(
        f"{loads}ServerName localhost\nListen 127.0.0.1:{site.port}\nDefaultRuntimeDir {account}\n"
        f"PidFile pid\nErrorLog error.log\nDocumentRoot {account}/public_html\n"
        "TypesConfig /dev/null\nAddType text/html .shtml .html\n"
        f"<Directory {account}/public_html>\nAllowOverride All\n</Directory>\n{extra}"
    )
    return start(site, executable, "-d", account, "-f", "httpd.conf", "-DFOREGROUND")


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
