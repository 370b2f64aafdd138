"""Checking and testing alert URLs changes nothing in the process of the host app."""

import subprocess
import sys

import pytest

from tests.support.harness import REPO
from tests.support.webhooks import hook, titles

HOST = """
import io, logging, smtplib, sys
import apprise
from werkzeug.test import Client
from tests.support.clients import DashboardClient
from tests.support.harness import TOKEN
from webcron import WebcronMiddleware

logging.basicConfig(stream=(log := io.StringIO()), level=logging.DEBUG)
logger = logging.getLogger("apprise")

def settings():
    hooks = [*logger.handlers, *logger.filters]
    return dict(vars(smtplib.SMTP)), logger.level, logger.propagate, hooks

before = settings()
client = Client(WebcronMiddleware(lambda environ, start: [], "/cron", tasks=sys.argv[1]))
assert "entry 2" in client.get(f"/cron/health?token={TOKEN}").text
owner = DashboardClient(None, client, "/cron").log_in()
owner.post("/test-alert")
assert owner.post("/settings/alerts", url="nonsense://hidden", test="").status_code == 422
assert settings() == before
logger.warning("the host's own line")
assert log.getvalue() == "WARNING:apprise:the host's own line\\n", log.getvalue()
"""


@pytest.mark.slow
def test_smtplib_and_the_apprise_logger_stay_as_they_were(site, web):
    site.set(WEBCRON_EDIT="on")
    site.tasks(notify=[hook(web), "nonsense://hidden"])
    subprocess.run([sys.executable, "-c", HOST, site.path], cwd=REPO, check=True)
    assert titles(web) == ["example failed (a test)"]
