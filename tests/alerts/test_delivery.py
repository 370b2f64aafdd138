import json
from email import message_from_bytes, policy
from types import SimpleNamespace

import pytest
from aiosmtpd.controller import Controller
from apprise.conversion import convert_between

from tests.support.harness import free_port, task, wait_until
from tests.support.webhooks import bodies, hook, titles
from webcron.alerts.delivery import _fitting_length, _max_body_length, destinations
from webcron.alerts.messages import compose
from webcron.alerts.models import Alert


@pytest.fixture
def mailbox():
    mails = []

    async def handle_DATA(server, session, envelope):
        mails.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"

    server = Controller(
        SimpleNamespace(handle_DATA=handle_DATA), "127.0.0.1", free_port(), ready_timeout=30
    )
    server.start()
    addresses = "from=cron@example.org&to=ops@example.org"
    yield SimpleNamespace(url=f"mailto://127.0.0.1:{server.port}?{addresses}", mails=mails)
    server.stop()


def test_retries_then_one_mail_then_one_recovery(any_site, mailbox):
    site = any_site
    site.set(ALERT_URL=mailbox.url)
    command = "echo '<b>try' $WEBCRON_ATTEMPT; test -e fine"
    site.tasks(task("sync é", command=command, retries=2, retry_delay=0), notify="${ALERT_URL}")
    for mails in (0, 0, 1):
        assert site.outcomes() == [("sync é", "failed")] and len(mailbox.mails) == mails
    assert site.tick().status == "idle"
    site.write("fine", "")
    for _ in range(2):
        site.make_due("sync é")
        site.tick()
    failed, recovered = mailbox.mails
    assert failed["Subject"].endswith("site: sync é failed")
    assert recovered["Subject"].endswith("site: sync é recovered")
    text = " ".join(failed.get_body(["plain"]).get_content().split())
    assert "exit status 1" in text and "<b>try 3" in text
    assert failed.get_content_type() == "text/plain"
    assert [entry.attempt for entry in site.history()] == [1, 1, 3, 2, 1]


def test_a_broken_file_alerts_once_and_so_does_its_repair(site, web):
    site.tasks(notify=hook(web))
    site.tick()
    site.path.write_text("{,")
    site.tick()
    site.tick()
    site.tasks(notify=hook(web))
    site.tick()
    assert titles(web) == ["1 problem", "recovered"]
    assert "line 1, column 2" in json.loads(web.requests[0].body)["message"]


def test_a_dead_service_loses_no_alert_and_a_live_one_gets_no_copy(site, web, mailbox):
    web.refuse = True
    site.tasks(task("job", command="false"), notify=[hook(web), mailbox.url])
    site.tick()
    assert site.tick().status == "idle" and len(web.requests) == 1
    assert "1 alert not delivered" in site.status().warnings()[0]
    web.refuse = False
    site.make_alerts_due()
    site.tick()
    assert titles(web) == ["job failed"] and len(mailbox.mails) == 1
    assert site.status().state.alerts == []


def test_a_hanging_service_holds_up_no_task(site, web):
    tasks = [task("job", command="false"), task("next")]
    site.tasks(*tasks, notify=hook(web, "/hang?rto=600"))
    assert site.tick(wait=25).status == "ran"
    wait_until(lambda: web.requests)
    site.make_due("next")
    assert site.outcomes() == [("next", "ok")] and len(web.requests) == 1
    web.closing.set()
    wait_until(lambda: not site.status().state.alerts)


@pytest.mark.slow
def test_notify_test_and_check_never_show_the_url(site, web):
    site.tasks()
    assert '"notify"' in site.cli("notify-test", code=1).stderr
    site.tasks(notify=hook(web))
    site.cli("notify-test")
    assert titles(web) == ["example failed (a test)"]
    site.tasks(notify=["nonsense://hidden", f"json://me:hidden@127.0.0.1:{free_port()}"])
    for command in ("check", "notify-test"):
        done = site.cli(command, code=1)
        assert "entry 1: Apprise can't read" in done.stdout
        assert "hidden" not in done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("value", ["", "nonsense", "json:/typo json://127.0.0.1:1"])
def test_a_notify_url_that_cannot_work_is_a_problem_before_any_failure(site, web, value):
    site.set(ALERT_URL=value)
    site.tasks(task("job"), notify=["${ALERT_URL}", hook(web)])
    site.tick()
    [problem] = site.status().problems()
    assert '"notify" entry 1' in problem and bodies(web) == [problem]
    site.set(ALERT_URL=hook(web, "/fixed"))
    site.tick()
    assert site.status().problems() == [] and titles(web)[-1] == "recovered"


@pytest.mark.slow
def test_twenty_failures_are_one_message_and_so_are_their_recoveries(site, web):
    names = [f"job{number}" for number in range(20)]
    site.tasks(*(task(name, command="test -e fine") for name in names), notify=hook(web))
    site.tick()
    site.write("fine", "")
    site.make_due(*names)
    site.tick()
    assert titles(web) == ["20 tasks failed", "20 tasks recovered"]
    assert all(name in body for name in names for body in bodies(web))


def test_each_service_gets_a_message_that_it_accepts(site, web):
    teams = f"workflow://127.0.0.1:{web.server_port}/id/signature"
    [target] = destinations([teams], {})
    site.tasks(task("job", command="seq 9000; false"), notify=hook(web, "/small"))
    site.tick()
    assert titles(web) == ["job failed"] and site.status().state.alerts == []
    assert 900 < _max_body_length(target.service) <= 1000


@pytest.mark.slow
def test_a_slow_webhook_and_the_live_url_of_an_entry_get_one_copy(site, web):
    dead = f"json://127.0.0.1:{free_port()}"
    site.tasks(task("job", command="false"), notify=f"{dead}, {hook(web, '/slow')}")
    site.tick()
    site.make_alerts_due()
    site.tick()
    assert len(web.requests) == 1 and "entry 1, URL 1" in site.status().warnings()[0]


def test_a_failure_and_its_recovery_arrive_in_order_once_the_receiver_is_back(site, web):
    web.refuse = True
    site.tasks(task("job", command="test -e fine"), notify=hook(web))
    site.tick()
    web.refuse = False
    site.write("fine", "")
    site.make_due("job")
    site.tick()
    assert titles(web) == ["job failed", "job recovered"]


def test_notify_on_output_sends_each_runs_masked_output(site, web):
    site.set(KEY="a-long-secret")
    job = task("job", command="echo sent $K", env={"K": "${KEY}"}, notify_on="output")
    site.tasks(job, task("quiet", notify_on="output"), notify=hook(web))
    site.tick()
    site.make_due("job")
    site.tick()
    assert [body.split()[-2:] for body in bodies(web)] == [["sent", "***"]] * 2


def test_a_redirect_is_no_delivery(site, web):
    site.tasks(task("job", command="false"), notify=hook(web, "/folder"))
    site.tick()
    assert "HTTP 302" in site.status().warnings()[0]


@pytest.mark.slow
def test_slow_urls_hold_up_no_other(site, web):
    slow = [hook(web, "/hang")] * 33  # Python's default pool has 32 threads at most.
    site.tasks(task("job", command="false"), notify=[", ".join([*slow, hook(web, "/live")])])
    site.tick(wait=0)
    wait_until(lambda: "/live" in [request.path for request in web.requests], 15)


def test_a_refusal_counts_whatever_the_url_says_and_several_recipients_are_named(site, web):
    web.refuse = True
    topics = f"ntfy://127.0.0.1:{web.server_port}/one/two?mode=private&optional=yes&image=no"
    site.tasks(task("job", command="false"), notify=topics)
    site.tick()
    assert "give each its own URL" in site.status().warnings()[0]


def test_the_end_of_the_output_survives_a_services_escaping():
    [telegram] = destinations(["tgram://123456789:abcdefg_hijklmnop/12345"], {})
    output = '    File "job.py", in <module>\n' * 200 + "END"
    due = [Alert("job", "job ran", "job ran", 0, 0, output=output)]
    [message] = compose(due, _fitting_length(telegram.service, due))
    sent = convert_between("text", "html", message.body)
    assert sent.endswith("END") and 2000 < len(sent) <= telegram.service.body_maxlen


def test_an_alert_that_was_stored_with_its_output_in_its_body_arrives_whole():
    body = "job failed\n\nThe end of its output:\nwhy"
    old = Alert("job", "job failed", body, 0, 0)
    new = Alert("job", "job failed", "job failed", 0, 0, output="why")
    assert [compose([alert], 1000)[0].body for alert in (old, new)] == [body, body]
