"""A secret that is changed in .env counts with no restart."""

import os

import pytest

from tests.support.clients import DashboardClient
from tests.support.harness import PASSWORD, TOKEN, wait_until

NEW = "a-new-secret-of-enough-length"


@pytest.mark.parametrize("is_copied", [False, True])
def test_the_old_token_and_page_key_stop_working(site, is_copied):
    """The `flask` command copies .env into the environment."""
    site.tasks()
    old_key = site.settings.page_key
    server = site.gunicorn(env=os.environ | ({"WEBCRON_TOKEN": TOKEN} if is_copied else {}))
    assert server.tick().status_code == 200
    site.set(WEBCRON_TOKEN=NEW)
    wait_until(lambda: server.tick().status_code == 401)
    assert server.tick(token=NEW).status_code == 200
    for key, is_wrong in ((old_key, True), (site.settings.page_key, False)):
        assert ("X-Webcron" in server.get(f"/tick/image?key={key}").headers) == is_wrong


def test_a_new_password_ends_the_old_ones_logins(site):
    site.tasks()
    (client := DashboardClient(site)).log_in()
    assert client.get("/").status_code == 200
    site.set(WEBCRON_PASSWORD=NEW)
    wait_until(lambda: client.get("/").status_code == 302)
    assert [client.post("/login", password=one).status_code for one in (PASSWORD, NEW)] == [
        401,
        302,
    ]
