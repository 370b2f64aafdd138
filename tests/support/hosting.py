"""A shared host's account, with the system's Python and Apache."""

import os
import re
import shutil
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import pytest

from tests.support.harness import (
    REPO,
    program,
    snippet,
    task,
)
from tests.support.servers import unprivileged

MODULES = Path("/usr/lib/apache2/modules")
SYSTEM_PYTHON = "/usr/bin/python3"
# The second one also shows that a process which the command starts can import the same.
OWN_COMMANDS = (
    task("python", command=["python", "-c", "import flask, sys; print(sys.version_info[:2])"]),
    task(
        "python3",
        command="python3 -c 'import os, sys; os.execl(sys.executable, *sys.argv[1:])' "
        "/usr/bin/python3 -c 'import webcron.api'",
    ),
    task("webcron", command="webcron --version"),
)


def recipe(site, label, port=8000):
    fence = re.compile(rf"^```\w+ {re.escape(label)}$", re.M)
    # These two come first, because another page may use the same label for its own example.
    pages = ["shared-hosting.md", "deployment.md", *(p.name for p in REPO.glob("docs/*.md"))]
    page = next(name for name in pages if fence.search((REPO / "docs" / name).read_text()))
    text = snippet(page, label).replace("/home/you", str(site.folder.parent))
    return text.replace(":8000", f":{port}").replace("PAGE_KEY", site.settings.page_key)


def need_same_system_python():
    version = subprocess.run([program(SYSTEM_PYTHON), "-V"], capture_output=True, text=True).stdout
    if version.split()[1].split(".")[:2] != [str(part) for part in sys.version_info[:2]]:
        pytest.skip("the system's Python is another version than the tests'")


def upload(site, libraries):
    """Copies stand in for `pip install`, which would need the network."""
    need_same_system_python()
    shutil.copytree(REPO / "webcron", libraries / "webcron")
    shutil.copy(REPO / "wsgi.py", site.folder)
    for name in re.findall(r"^[\w-]+", (REPO / "requirements.txt").read_text(), re.M):
        for file in distribution(name).files:
            if ".." not in file.parts and not name.startswith("psycopg") and file.locate().exists():
                (libraries / file).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file.locate(), libraries / file)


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
    modules = [
        "mpm_prefork",
        "authz_core",
        "mime",
        "include",
        "filter",
        "alias",
        "setenvif",
        "dir",
        module,
    ]
    loads = "".join(f"LoadModule {name}_module {MODULES}/mod_{name}.so\n" for name in modules)
    if not (htaccess := account / "public_html/.htaccess").exists():
        htaccess.write_text(recipe(site, ".htaccess"))
    (account / "public_html/empty.html").touch()
    (account / "httpd.conf").write_text(
        f"{loads}ServerName localhost\nListen 127.0.0.1:{site.port}\nDefaultRuntimeDir {account}\n"
        f"PidFile pid\nErrorLog error.log\nDocumentRoot {account}/public_html\n"
        "TypesConfig /dev/null\nAddType text/html .shtml .html\n"
        f"<Directory {account}/public_html>\nAllowOverride All\n</Directory>\n{extra}"
    )
    return start(site, executable, "-d", account, "-f", "httpd.conf", "-DFOREGROUND")


def check_own_commands(site, server, base):
    site.tasks(*OWN_COMMANDS)
    server.get(f"{base}/tick?token={site.settings.token}")
    site.wait_for_runners()
    runs = [site.history(one["name"])[0] for one in OWN_COMMANDS]
    assert [run.outcome for run in runs] == ["ok"] * 3, runs
    assert runs[0].output == f"{sys.version_info[:2]}\n" and runs[2].output.startswith("webcron")


def run_cgi(*command, path="/tick", **variables):
    request = {"GATEWAY_INTERFACE": "CGI/1.1", "REQUEST_METHOD": "GET", "PATH_INFO": path}
    request |= {"PATH": os.defpath, "SERVER_PROTOCOL": "HTTP/1.1", **variables}
    return subprocess.run(command, env=request, input="", capture_output=True, text=True)
