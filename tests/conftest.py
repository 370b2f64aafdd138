import gc
import hashlib
import os
import tarfile
import threading
from functools import cache
from http.server import ThreadingHTTPServer

import flask
import jinja2
import pytest
from hypothesis import HealthCheck, settings

from tests.support import harness
from tests.support.clients import DashboardClient, Owner
from tests.support.harness import DATA, Site, program
from tests.support.servers import Handler, Postgres

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 100)),
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# The developer's own settings must not reach the sites under test.
for name in [name for name in os.environ if name.startswith("WEBCRON_")]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["WEBCRON_TESTING"] = "off"  # These tests are about the real store.
os.environ["no_proxy"] = "127.0.0.1,localhost"


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keeps the garbage collector from scanning the imported modules again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _share_work_between_apps(tmp_path_factory):
    """Each test's app would compile the same templates and derive the same session key."""
    templates = jinja2.FileSystemBytecodeCache(tmp_path_factory.mktemp("templates"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(flask.Flask.jinja_options, "bytecode_cache", templates)
        patch.setattr(hashlib, "pbkdf2_hmac", cache(hashlib.pbkdf2_hmac))
        yield


# A test is slow if it has one of these as a fixture, as a parameter, or as a name in its body.
SLOW_FIXTURES = {"browser", "bundle", "home", "own_postgres", "postgres", "release"}
SLOW_PARAMETERS = {"database", "postgres"}
SLOW_NAMES = {"MailServer", "Postgres", "program", "upload"}


def pytest_itemcollected(item):
    parameters = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if (
        SLOW_FIXTURES.intersection(item.fixturenames)
        or SLOW_PARAMETERS.intersection(one for one in parameters if isinstance(one, str))
        or SLOW_NAMES.intersection(item.function.__code__.co_names)
    ):
        item.add_marker("slow")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    harness.may_need_programs = bool(item.get_closest_marker("slow"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("NO_SKIPS"):
        report.outcome = "failed"
    return report


@pytest.fixture
def site(tmp_path):
    with Site(tmp_path / "site") as site:
        yield site


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["folder", "postgres"])
def any_site(request, site):
    if request.param == "postgres":
        site.set(WEBCRON_STORE=request.getfixturevalue("postgres").new_database())
    return site


@pytest.fixture
def web():
    """An HTTP server for `url` tasks and webhooks."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.requests, server.refuse, server.closing = [], False, threading.Event()
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright  # Only `make test-all` installs it.

    chromium = program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])
        yield browser
        browser.close()


@pytest.fixture
def release(tmp_path):
    """Gives the environment in which `webcron` is an earlier release."""

    def unpack(version):
        with tarfile.open(DATA / f"release-{version}.tar.gz") as archive:
            archive.extraction_filter = lambda member, _: member
            archive.extractall(tmp_path / version)
        return os.environ | {"PYTHONPATH": str(tmp_path / version)}

    return unpack


@pytest.fixture
def waiting_site(any_site):
    """With background off, a queued run waits for a hit."""
    any_site.set(WEBCRON_BACKGROUND="off")
    return any_site


@pytest.fixture
def admin(site):
    site.set(WEBCRON_EDIT="on")
    return DashboardClient(site).log_in()


BEHIND_A_PROXY = """
    import webcron

    site = webcron.WebcronMiddleware(lambda environ, start: start("404 No", []) or [], "/cron")

    def app(environ, start_response):
        return site(environ | {"HTTP_X_FORWARDED_PROTO": "https"}, start_response)
"""


@pytest.fixture
def owner(request, site, browser):
    """With "hosted": on PostgreSQL, with several workers, under a prefix, behind an https proxy."""
    kind = getattr(request, "param", "plain")
    site.set(WEBCRON_EDIT="on")
    site.tasks()
    if kind == "hosted":
        site.set(
            WEBCRON_STORE=request.getfixturevalue("postgres").new_database(), WEBCRON_PROXIES=1
        )
        site.write("hosted.py", BEHIND_A_PROXY)
        # Chromium takes a Secure cookie from localhost without TLS.
        url = (
            site.gunicorn(app="hosted:app", workers=3).url.replace("127.0.0.1", "localhost")
            + "/cron"
        )
    else:
        url = site.gunicorn().url
    context = browser.new_context(java_script_enabled=kind != "no script")
    yield (owner := Owner(context, url))
    context.close()
    assert owner.errors == []
