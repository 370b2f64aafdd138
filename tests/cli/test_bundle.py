"""`webcron bundle`, and the unpacked bundle under Apache."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.support.clients import Owner
from tests.support.harness import REPO, Site, free_port, program, snippet, task, wait_until
from tests.support.hosting import (
    SYSTEM_PYTHON,
    apache,
    check_own_commands,
    need_same_system_python,
    run_cgi,
)
from tests.support.servers import MailServer
from webcron.tasks_file import jsonc

VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
BASE = "/webcron/webcron.cgi"
OWN_HTACCESS = "# The site's own.\n"


def make_wheels(name, folder):
    """Of all that an installed distribution needs."""
    for need in map(Requirement, distribution(name).requires or ()):
        if need.marker and not need.marker.evaluate({"extra": ""}):
            continue
        found = distribution(need.name)
        wheel = folder / f"{re.sub(r'[-.]', '_', found.name)}-{found.version}-py3-none-any.whl"
        if not wheel.exists():
            with zipfile.ZipFile(wheel, "w") as archive:
                for file in found.files:
                    if ".." not in file.parts and file.suffix != ".pyc":
                        archive.write(file.locate(), file)
            make_wheels(need.name, folder)


def offline(wheels):
    pip = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(wheels), "PIP_CONFIG_FILE": os.devnull}
    return os.environ | pip


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    make_wheels("webcron", wheels := tmp_path_factory.mktemp("wheels"))
    with Site(tmp_path_factory.mktemp("bundle")) as site:
        site.tasks(*jsonc.parse((REPO / "tasks.json").read_bytes())["tasks"], task("bundled"))
        command = snippet("tutorial.md", "bundle").replace("3.11", VERSION).split()
        site.cli(*command[1:], env=offline(wheels))
        assert not [
            n for n in zipfile.ZipFile(site.folder / "site.zip").namelist() if n.endswith(".env")
        ]
    return site.folder / "site.zip"


@pytest.fixture
def account():
    with new_account() as site:
        yield site


@contextmanager
def new_account():
    need_same_system_python()
    with (
        tempfile.TemporaryDirectory() as folder,
        Site(Path(folder, "webcron-private")) as site,
    ):
        site.settings.env_file.unlink()
        site.port = free_port()
        site.write("../public_html/.htaccess", OWN_HTACCESS)
        yield site


def unpack(bundle, folder, only=""):
    """As `unzip -o` does, for the owner of the folder."""
    owner = folder.stat()
    with zipfile.ZipFile(bundle) as archive:
        for entry in archive.infolist():
            if entry.filename.endswith(only):
                path = archive.extract(entry, folder)
                os.chmod(path, entry.external_attr >> 16 & 0o777)
                os.chown(path, owner.st_uid, owner.st_gid)


def serve(site, extra=""):
    # SITE marks the runners as this test's.
    module = "LoadModule env_module /usr/lib/apache2/modules/mod_env.so"
    return apache(site, "cgi", f"{module}\nSetEnv SITE {site.folder}\n{extra}")


def test_a_bundle_runs_and_a_second_one_destroys_nothing(bundle, account):
    home = account.folder.parent
    unpack(bundle, home)
    server = serve(account)
    assert 'name="password"' in server.get("/webcron/").text
    env_file, token = account.settings.env_file, account.settings.token
    shipped = env_file.read_text()
    assert env_file.stat().st_mode & 0o777 == bundle.stat().st_mode & 0o777 == 0o600
    assert server.get(f"{BASE}/tick", headers={"Authorization": f"Bearer {token}"}).ok
    account.wait_for_runners()
    assert account.lines() == ["bundled"] and account.status().problems() == []
    check_own_commands(account, server, BASE)

    edited = account.path.read_text()
    unpack(bundle, home)
    assert server.get(f"{BASE}/tick?token={token}").ok
    account.wait_for_runners()
    assert env_file.read_text() == shipped and account.path.read_text() == edited
    account.write("new/tasks.json", changed := json.dumps({"tasks": [task("changed")]}))
    assert "tasks.json.from-bundle" in server.get(f"/webcron/health?token={token}").text
    assert account.path.read_text() == edited
    (account.folder / "tasks.json.from-bundle").rename(account.path)
    account.write("new/tasks.json", changed := changed.replace("changed", "again"))
    assert server.get(f"/webcron/tick?token={token}").ok
    account.wait_for_runners()
    assert account.path.read_text() == changed and account.status().problems() == []
    assert (home / "public_html/.htaccess").read_text() == OWN_HTACCESS

    code = (
        f"import runpy; app = runpy.run_path('{account.folder}/passenger_wsgi.py')['application']"
    )
    code += f"; print(app.test_client().get('/health?token={token}').json)"
    assert "'healthy'" in run_cgi(SYSTEM_PYTHON, "-Sc", code).stdout


def test_no_secret_is_served_from_the_wrong_place(bundle, account):
    root = account.folder.parent / "public_html"
    unpack(bundle, root)
    server = serve(account)
    assert server.get("/webcron-private/new/tasks.json").status_code == 403
    assert 'name="password"' in server.get(f"/public_html{BASE}").text
    for name in (".env", "tasks.json"):
        assert server.get(f"/webcron-private/{name}").status_code == 403
    assert (root / ".htaccess").read_text() == OWN_HTACCESS


def test_the_script_says_what_is_missing(bundle, tmp_path):
    unpack(bundle, tmp_path, only="webcron.cgi")
    script = tmp_path / f"public_html{BASE}"
    assert "webcron-private is missing" in run_cgi(sys.executable, script).stdout
    unpack(bundle, tmp_path, only="webcron_start.py")
    for python in (sys.executable, *Path.home().glob(".pyenv/versions/3.[69].*/bin/python")):
        reply = run_cgi(python, script, PATH=os.path.dirname(sys.executable)).stdout
        assert "unpack the bundle again" in reply  # An old Python has found the right one.
    start = tmp_path / "webcron-private/webcron_start.py"
    start.write_text(start.read_text().replace(f'"{VERSION}"', '"3.99"'))
    shutil.rmtree(start.with_name("__pycache__"))
    reply = run_cgi(sys.executable, script).stdout
    assert reply.startswith("Status: 503") and "needs Python 3.99" in reply


@pytest.mark.slow
def test_bad_input(site, tmp_path):
    def refused(*arguments, code=1):
        done = site.cli("bundle", *arguments, code=code, env=offline(tmp_path))
        return done.stdout + done.stderr

    site.tasks(notify="mailtos://me:hunter2@example.org")
    assert "has a password" in refused("site.zip")
    site.write("tasks.json", "{")
    assert "fix the tasks file" in refused("site.zip")
    site.tasks(task("one"))
    for version in ("3.9", "python3"):
        assert "3.11 or later" in refused("site.zip", "--python", version, code=2)
    assert "name a .zip" in refused("tasks.json", code=2)
    assert "Check the network" in refused("site.zip")
    code = "import sys, webcron.cli; sys.modules['pip'] = None; webcron.cli.main()"
    command = [sys.executable, "-c", code, "bundle", site.folder / "site.zip", "--tasks", site.path]
    assert "needs pip" in subprocess.run(command, cwd=REPO, capture_output=True, text=True).stderr
    assert not (site.folder / "site.zip").exists()


@pytest.mark.filterwarnings("ignore:.*login_data")
def test_an_owner_with_a_phone_sets_up_mail_and_moves_the_site(bundle, account, browser, tmp_path):
    def open_site(site):
        unpack(bundle, site.folder.parent)
        shutil.copy(mail.certificate, site.folder)
        site.write(".env", "WEBCRON_EDIT=on\n")
        site.write("job.php", "<?php file_put_contents('ran', \"$argv[1]\\n\", FILE_APPEND);")
        server = serve(site, f"SetEnv SSL_CERT_FILE {site.folder}/mail.pem\n")
        owner = Owner(browser.new_context(viewport={"width": 375, "height": 700}), server.url)
        owner.page.goto(f"{server.url}/webcron/")
        owner.page.keyboard.type(site.settings.password)
        press(owner, "Log in")
        return owner, partial(server.get, f"/webcron/tick?wait=25&token={site.settings.token}")

    def press(owner, name):
        page = owner.page
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        target = page.get_by_role("button", name=name, exact=True)
        with page.expect_navigation():
            target.or_(page.get_by_role("link", name=name, exact=True)).first.press("Enter")

    def fill(**fields):
        for label, value in fields.items():
            owner.page.get_by_role("textbox", name=label.replace("_", " "), exact=True).fill(value)

    def add_mail():
        fill(Server="127.0.0.1", Port=str(mail.port), Login="me@example.org", To="me@example.org")
        for password, answer in (("wrong", "wrong login"), ("p@ss wörd", "was delivered")):
            owner.page.get_by_label("Password").fill(password)
            owner.page.get_by_role("button", name="Send a test").first.press("Enter")
            owner.sees(answer)
        press(owner, "Save mail")

    program("php")
    failing_job = "<?php file_put_contents('key', $argv[1]); echo 'No database'; exit(1);"
    with MailServer(tmp_path, "me@example.org", "p@ss wörd") as mail, ExitStack() as stack:
        owner, tick = open_site(account)
        press(owner, "Settings")
        owner.page.get_by_role("combobox", name="Time zone").fill("Europe/Madrid")
        press(owner, "Save")
        add_mail()
        press(owner, "webcron")
        press(owner, "Add a task")
        owner.page.get_by_role("radio", name="Every").press("Space")
        fill(Name="invoices", Every="1 day", Command='php job.php "${API_KEY}"')
        press(owner, "Save")
        press(owner, "Settings")
        owner.set_secret("API_KEY", "the first key")
        assert tick().ok and account.lines() == ["bundled", "the first key"]
        account.wait_for_runners()
        owner.set_secret("API_KEY", key := "'the' ${second}\nkey \\")
        account.write("job.php", failing_job)
        press(owner, "webcron")
        press(owner, "invoices")
        press(owner, "Edit")
        owner.page.get_by_role("radio", name="Once").press("Space")
        fill(Once="2020-01-01")
        press(owner, "Save")
        tick()
        body = wait_until(lambda: mail.mails[1:])[0].get_content()
        owner.page.goto(re.search(r"http\S+", body)[0])
        owner.sees("No database")
        assert (account.folder / "key").read_text() == key
        with owner.page.expect_download() as download:
            owner.page.get_by_role("link", name="Backup").press("Enter")

        second = stack.enter_context(new_account())
        owner, tick = open_site(second)
        press(owner, "Tools")
        owner.page.get_by_label("A backup").set_input_files(download.value.path())
        press(owner, "Restore…")
        press(owner, "Restore")
        owner.sees("invoices")
        assert tick().json()["runs"] == [] and second.path.read_text() == account.path.read_text()
        press(owner, "Set up alerts")
        add_mail()
        owner.set_secret("API_KEY", "the third key")
        second.write("job.php", failing_job)
        mail.mails.clear()
        press(owner, "webcron")
        press(owner, "Add a task")
        owner.page.get_by_role("radio", name="Every").press("Space")
        fill(Name="reminders", Every="1 day", Command='php job.php "${API_KEY}"')
        press(owner, "Save")
        tick()
        wait_until(lambda: [one for one in mail.mails if "reminders failed" in one["Subject"]])
        assert (second.folder / "key").read_text() == "the third key"
