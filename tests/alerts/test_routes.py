import json
import os
import sys
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller

from tests.support.harness import free_port, task, wait_until
from tests.support.servers import MailServer
from tests.support.webhooks import bodies, hook, titles
from webcron.alerts.send_test import send_test_alert
from webcron.alerts.urls import mail_url, urls_from_variable
from webcron.tasks_file.parse import parse_task
from webcron.web.dashboard import form_fields

pytestmark = pytest.mark.slow


@pytest.fixture
def mail():
    """A mail server that refuses full@. `got` has each mail's recipients, subject and text."""
    server, got = SimpleNamespace(mails=[]), []

    async def handle_RCPT(_, session, envelope, address, options):
        if address.startswith("full@"):
            return "552 Mailbox full"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(_, session, envelope):
        await MailServer.handle_DATA(server, _, session, envelope)
        sent = server.mails[-1]
        subject = sent["Subject"].partition(": ")[2]
        got.extend((to, subject, sent.get_content()) for to in envelope.rcpt_tos)
        return "250 OK"

    handler = SimpleNamespace(handle_RCPT=handle_RCPT, handle_DATA=handle_DATA)
    controller = Controller(handler, "127.0.0.1", free_port(), ready_timeout=30)
    controller.start()
    query = "from=cron@example.org&to=owner@example.org&bcc=partner@example.org"
    yield SimpleNamespace(url=f"mailto://127.0.0.1:{controller.port}?{query}", got=got)
    controller.stop()


def received(mail, name):
    return [(subject, text) for to, subject, text in mail.got if to.startswith(f"{name}@")]


def subjects(mail, name):
    return [subject for subject, _ in received(mail, name)]


def test_two_clients_and_the_owner_each_get_their_own_mail(any_site, mail):
    site = any_site
    site.set(WEBCRON_NOTIFY=mail.url)
    site.tasks(
        task("mine", command="echo private", notify_on="output"),
        task("report", command="echo sales", notify="ann@example.org", notify_on="output"),
        task("sync", command="test -e fine", notify=["o'neil@example.org", "owner@example.org"]),
        task("mistake", every="never"),
    )
    site.tick()
    site.write("fine", "")
    site.make_due("sync")
    site.tick()
    assert subjects(mail, "ann") == ["report ran: ok"]
    assert subjects(mail, "o'neil") == ["sync failed", "sync recovered"]
    assert received(mail, "owner") == received(mail, "partner")
    assert subjects(mail, "owner") == [
        "1 task failed, problems found",
        "mine ran: ok",
        "sync recovered",
    ]
    for name, others in {"ann": ("mine", "mistake", "sync"), "owner": ("sales",)}.items():
        assert not any(word in text for word in others for _, text in received(mail, name))
    assert not site.status().state.alerts


def test_a_clients_full_mailbox_is_a_warning_and_holds_up_nobody(site, mail):
    def write(address):
        job = task("job", command="false", notify=[address, "ann@example.org"])
        site.tasks(job, notify=mail.url)

    write("full@example.org")
    site.tick()
    status = site.status()
    assert [(p.level, p.task) for p in status.current if p.cause == "alerts"] == [
        ("warning", "job")
    ]
    write("bob@example.org")
    site.make_alerts_due()
    site.tick()
    assert [subjects(mail, name) for name in ("owner", "ann", "bob")] == [["job failed"]] * 3


def test_a_wrong_password_is_tried_once_for_all_clients(site, tmp_path):
    with MailServer(tmp_path, "me", "right", tls=None) as server:
        logins, check = [], server._server.SMTP_kwargs["authenticator"]
        server._server.SMTP_kwargs["authenticator"] = lambda *a: logins.append(1) or check(*a)
        where = ("127.0.0.1", str(server.port), "insecure")
        site.set(WEBCRON_NOTIFY=mail_url(*where, "me", "wrong", "a@example.org", "b@example.org"))
        site.tasks(task("job", command="false", notify="c@example.org, d@example.org"))
        site.tick()
    assert len(logins) == 1 and all("login" in one.error for one in site.status().state.alerts)


def test_a_tasks_url_needs_no_site_destination_but_an_address_does(site, web):
    site.tasks(task("a", command="false", notify=hook(web)), task("b", notify="ann@example.org"))
    site.tick()
    assert titles(web) == ["a failed"] and site.lines() == ["b"]
    [problem] = site.status().problems(setup_only=True)
    assert 'Task "b"' in problem and "needs a mail URL" in problem


def test_notify_on_warns_only_if_nobody_would_get_it(site, web):
    site.tasks(task("job", notify_on="Output"))
    assert "it changes nothing" in site.status().warnings()[0]
    site.set(WEBCRON_NOTIFY=hook(web))
    assert not site.status().warnings() and "no alerts" not in site.cli("check").stdout


@pytest.mark.parametrize(("size", "is_whole"), [(14_000, True), (65_000, True), (70_000, False)])
def test_a_report_is_whole_up_to_64_kb(site, mail, size, is_whole):
    site.write("report", report := f"first\n{'line' * (size // 4)}\nlast")
    site.tasks(task("job", command="cat report", notify_on="output"), notify=mail.url)
    site.tick()
    [(_, text)] = received(mail, "owner")
    assert (report in text.replace("\r", "")) == is_whole != ("was cut" in text)
    assert len(site.history()[0].output) <= 8 * 1024


def test_all_three_lists_count_and_the_urls_stay_secret(site, web, monkeypatch):
    host, saved = hook(web, "/host-secret-1"), hook(web, "/saved-secret-2")
    monkeypatch.setenv("WEBCRON_NOTIFY", host)
    site.set(WEBCRON_NOTIFY=f"{saved} {host} {hook(web)}")
    site.tasks(task("job", command="cat .env; env | grep NOTIFY; false"), notify=hook(web))
    site.tick()
    assert urls_from_variable(site.settings) == [host, saved, hook(web)]
    assert titles(web) == ["job failed"] * 3 and "secret-" not in "".join(bodies(web))
    files = [path for path in (site.folder / ".webcron").rglob("*") if path.is_file()]
    assert files and not any(b"secret-" in path.read_bytes() for path in files)
    assert [error for _, error in send_test_alert(site.settings)] == [""] * 3


def test_the_servers_variable_holds_for_a_pass_that_a_task_starts(site, web, monkeypatch):
    monkeypatch.setenv("WEBCRON_NOTIFY", hook(web))
    code = (
        "from webcron.alerts.urls import *; print(urls_from_variable(Settings()), file=open("
        "'seen', 'w')); print(urls_from_variable(Settings('other/tasks.json')), file=open("
        "'seen', 'a')); import webcron; webcron.enqueue('q')"
    )
    queued = task("q", on_demand=True, command="false", lane="other")
    site.tasks(task("job", command=[sys.executable, "-c", code]), queued)
    site.tick()
    assert wait_until(lambda: titles(web)) == ["q failed"]
    assert site.lines("seen") == [repr([hook(web)]), "[]"]


def test_the_form_saves_several_recipients_and_refuses_a_mere_name():
    both = ["ann@example.org", "json://127.0.0.1/a,b"]
    entry = task("job", notify=both)
    fields = form_fields.fields_of(entry)
    assert fields["notify"] == "\n".join(both)
    assert form_fields.entry_of(fields, {}, [])[0]["notify"] == both
    assert "mail address" in parse_task(entry | {"notify": "ann"}, "UTC")[1].problems["notify"]


def test_a_shell_without_the_servers_variable_loses_no_alert(site, web):
    site.tasks(task("job", command="test ! -e broken"))
    server = site.gunicorn(env={**os.environ, "WEBCRON_NOTIFY": hook(web)})
    server.tick()
    wait_until(lambda: site.history())
    site.write("broken", "")
    site.make_due("job")
    site.cli("run", "job", code=1)
    wait_until(lambda: any(alert.error for alert in site.status().state.alerts) or titles(web))
    site.make_alerts_due()
    server.tick()
    assert wait_until(lambda: titles(web)) == ["job failed"]


@pytest.mark.parametrize("has_moved", [False, True])
def test_the_last_destination_is_told_once_that_it_was_removed(site, web, has_moved):
    site.tasks(task("job"), notify=hook(web))
    site.tick()
    site.tasks(task("job"))
    site.set(WEBCRON_NOTIFY=hook(web) * has_moved)
    site.tick()
    site.tick()
    assert titles(web) == ["alerts are off"] * (not has_moved) and not site.status().state.alerts


@pytest.mark.parametrize("has_mail", [False, True])
def test_mailto_is_imported_if_the_site_has_mail(site, has_mail):
    site.tasks()
    site.set(WEBCRON_NOTIFY="mailto://127.0.0.1?to=a@example.org" * has_mail)
    lines = 'MAILTO=a@example.org,root,b@example.org\n@daily ./a\nMAILTO=""\n@daily ./b'
    done = site.cli("import", site.write("crontab", lines))
    both = ["a@example.org", "b@example.org"]
    assert [job.get("notify") for job in json.loads(done.stdout)["tasks"]] == [
        both if has_mail else None,
        None,
    ]
    assert ('"root" is dropped' if has_mail else "set up mail") in done.stderr


def test_an_alert_goes_to_the_destinations_of_the_moment_that_it_is_sent(site, mail):
    site.set(WEBCRON_NOTIFY=mail.url)
    site.tasks(task("job", command="echo $$ > pid; until [ -e go ]; do sleep 0.05; done; false"))
    site.tick(wait=0)
    site.task_pid()
    site.set(WEBCRON_NOTIFY=mail.url.replace("owner@", "new@"))
    site.write("go", "")
    site.wait_for_runners()
    assert (subjects(mail, "owner"), subjects(mail, "new")) == ([], ["job failed"])


def test_a_destination_that_the_app_has_copied_from_the_env_file_follows_it(
    site, mail, monkeypatch
):
    site.set(WEBCRON_NOTIFY=mail.url)
    monkeypatch.setenv("WEBCRON_NOTIFY", mail.url)
    site.tasks(task("job", command="false"))
    site.status()
    site.set(WEBCRON_NOTIFY=mail.url.replace("owner@", "new@"))
    site.tick()
    assert (subjects(mail, "owner"), subjects(mail, "new")) == ([], ["job failed"])


def test_the_outputs_of_tasks_that_fail_together_are_whole(site, mail):
    site.set(WEBCRON_NOTIFY=mail.url)
    sizes = {"a": 56_000, "b": 1, "c": 38_000}
    line = "echo begin-$WEBCRON_TASK; yes | head -c {}; false"
    site.tasks(*(task(n, command=line.format(s), notify_on="output") for n, s in sizes.items()))
    site.tick()
    text = "".join(body for _, body in received(mail, "owner"))
    assert all(f"begin-{name}" in text for name in sizes)


def test_an_address_in_the_urls_path_keeps_its_apostrophe(site, mail):
    site.tasks(notify=mail.url.replace("?", "/o'neil@example.org?"))
    site.cli("notify-test")
    assert len(received(mail, "o'neil")) == 1


def test_the_answer_to_a_recipient_is_shown(site, mail):
    site.tasks(notify=mail.url.partition("&")[0] + "&to=full@example.org")
    assert "552 Mailbox full" in site.cli("notify-test", code=1).stdout
