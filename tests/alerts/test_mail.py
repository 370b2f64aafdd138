"""Mail, against real servers."""

import json
import socketserver
import ssl
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest

from tests.support.harness import task
from tests.support.servers import MailServer
from webcron.alerts.urls import mail_url

LOGIN, SECRET = "cron@example.org", "a-mail-password"


def url_of(port, encryption="insecure", password=SECRET, address="me@example.org"):
    return mail_url("127.0.0.1", str(port), encryption, LOGIN, password, address, address)


@pytest.fixture
def refusing_server():
    """It gives its `answer` to each `verb`, which is a login by default, and hangs up."""

    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            self.wfile.write(b"220 hello\r\n")
            for line in self.rfile:
                if line.upper().startswith(server.verb):
                    server.logins += 1
                    self.wfile.write(f"{server.answer}\r\n".lstrip().encode())
                    break
                self.wfile.write(b"250-hello\r\n250 AUTH PLAIN LOGIN\r\n")

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.logins, server.verb, server.port = 0, b"AUTH", server.server_address[1]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.slow
def test_a_wrong_password_is_tried_once_until_it_is_changed(site, refusing_server):
    server = refusing_server
    server.answer = f"535 5.7.8 No such password as {SECRET}"
    site.set(ALERT_URL=url_of(server.port), OTHER=url_of(server.port, address="b@example.org"))
    site.tasks(task("job", command="echo why; false"), notify=["${ALERT_URL}", "${OTHER}"])
    for _ in range(2):
        site.tick()
        site.wait_for_runners()
        site.make_alerts_due()
        assert server.logins == 1
        assert "535 5.7.8 No such password as ***" in site.status().state.alerts[0].error
    site.set(ALERT_URL=url_of(server.port, password="another-password"))
    site.tick()
    site.wait_for_runners()
    assert server.logins == 2


@pytest.mark.slow
def test_a_hang_up_is_a_refused_login_and_other_encryption_gets_a_new_try(site, refusing_server):
    server = refusing_server
    server.answer = ""
    site.set(ALERT_URL=url_of(server.port))
    site.tasks(task("job", command="false", notify="ann@example.org"), notify="${ALERT_URL}")
    for encryption, cause in [("insecure", "hung up")] * 2 + [("starttls", "no STARTTLS")]:
        site.set(ALERT_URL=url_of(server.port, encryption))
        site.tick()
        site.wait_for_runners()
        site.make_alerts_due()
        assert server.logins == 1 and cause in site.status().state.alerts[0].error


@pytest.mark.slow
def test_a_refused_greeting_is_shown(site, refusing_server):
    refusing_server.verb, refusing_server.answer = b"EHLO", "421 Too many connections"
    site.tasks(notify=url_of(refusing_server.port))
    assert refusing_server.answer in site.cli("notify-test", code=1).stdout


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["534 Use an app password", "454 Try later", "421 Too busy"])
def test_the_servers_own_answer_is_shown(site, refusing_server, answer):
    refusing_server.answer = answer
    site.tasks(notify=url_of(refusing_server.port))
    shown = site.cli("notify-test", code=1).stdout
    assert answer in shown and "wrong login" not in shown and refusing_server.logins == 1


@pytest.mark.slow
@pytest.mark.parametrize(("tls", "way"), [("starttls", "file"), ("ssl", "verify=no")])
def test_an_alert_arrives_over_tls_with_its_addresses_as_typed(site, monkeypatch, tls, way):
    monkeypatch.delenv("SSL_CERT_FILE", raising=False)
    with MailServer(site.folder, LOGIN, SECRET, tls) as server:
        url = url_of(server.port, tls, address="o'neil@example.org")
        site.set(ALERT_URL=url + "&verify=no" * (way != "file"))
        site.set(SSL_CERT_FILE=way == "file" and server.certificate)
        site.tasks(task("job", command="false"), notify="${ALERT_URL}")
        site.tick()
        site.wait_for_runners()
    [mail] = server.mails
    assert [mail[name].addresses[0].addr_spec for name in ("From", "To")] == [
        "o'neil@example.org"
    ] * 2


@pytest.mark.slow
def test_a_url_with_a_self_signed_certificate_says_how_to_go_on(site, monkeypatch):
    monkeypatch.delenv("REQUESTS_CA_BUNDLE", raising=False)
    certificate = MailServer(site.folder, LOGIN, SECRET).certificate
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, site.folder / "mail.key")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        url, env = f"https://127.0.0.1:{server.server_port}/", {"REQUESTS_CA_BUNDLE": "site.pem"}
        certificate.rename(site.folder / "site.pem")
        refused, trusted = site.run_each([{"url": url}, {"url": url, "env": env}])
        site.tasks(notify=url.replace("https", "jsons"))
        assert "certificate" in site.cli("notify-test", code=1).stdout
        site.set(REQUESTS_CA_BUNDLE=site.folder / "site.pem")
        assert "HTTP 501" in site.cli("notify-test", code=1).stdout  # The server takes no POST.
        server.shutdown()
    assert json.dumps(env) in refused.message and trusted.outcome == "ok"
