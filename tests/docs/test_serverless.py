"""The recipes of docs/serverless.md, on stand-ins for the hosts."""

import json
import os
import re
import signal
import sys
from urllib.parse import urlencode

import pytest
import requests

from tests.support.harness import PASSWORD, TOKEN, free_port, program, send, snippet, task
from webcron.store.machine_folder import signal_change

SERVE = """
import json, sys
from wsgiref.simple_server import make_server
{}
make_server("127.0.0.1", int(sys.argv[1]), app).serve_forever()
"""
# It takes an event as the request's body, and replies with the handler's result.
LAMBDA = """
from lambda_function import lambda_handler

def app(environ, start_response):
    event = json.loads(environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"])))
    result = json.dumps(lambda_handler(event, None)).encode()
    start_response("200 OK", [("Content-Length", str(len(result)))])
    return [result]
"""
JOBS = """
    import os

    def count(run):
        run.state["runs"] = run.state.get("runs", 0) + 1
        try:
            os.mkdir("written")
        except PermissionError:
            print("read-only")
"""


class Host:
    """Runs the code in a read-only folder, and sends all its processes a signal after a reply."""

    def __init__(self, site, database, code, after_reply, **variables):
        self.site, self.code, self.after_reply, self.server = site, code, after_reply, None
        values = {"TOKEN": TOKEN, "PASSWORD": PASSWORD, "STORE": database}
        for name, value in re.findall(r"WEBCRON_(\w+)=(.*)", snippet("serverless.md", "variables")):
            variables[f"WEBCRON_{name}"] = values.get(name, value)
        self.environment = os.environ | variables | {"SITE": str(site.folder)}
        site.set(WEBCRON_STORE=database)
        site.write("jobs.py", JOBS)
        site.tasks(task("job", call="jobs:count"))
        site.folder.chmod(0o555)

    def request(self, method, path, **options):
        if self.server and self.after_reply == signal.SIGSTOP:
            send(signal.SIGCONT, *self.site.processes())
        else:
            port = free_port()
            command = [sys.executable, "-c", SERVE.format(self.code), str(port)]
            if os.geteuid() == 0:  # Root may write to a read-only folder until it gives that up.
                drop = ["--bounding-set=-dac_override", "--inh-caps=-dac_override"]
                command = [program("setpriv"), *drop, *command]
            self.server = self.site.start(command, port, env=self.environment)
        reply = requests.request(method, self.server.url + path, timeout=60, **options)
        send(self.after_reply, *self.site.processes())
        assert reply.status_code == 200, reply.text + self.server.log.read_text()
        return reply.json()

    def check_that_each_slot_runs_once(self, *hits):
        for number, hit in enumerate(hits, 1):
            if number > 1:
                self.site.make_due("job")
                signal_change(self.site.settings.store)  # Or a thawed worker would not look.
            assert hit()["status"] == "ran"
            assert self.site.user_state("job") == {"runs": number}
        assert hits[0]()["status"] == "idle"
        runs = [(entry.outcome, entry.output) for entry in self.site.history()]
        assert runs == [("ok", "read-only\n")] * len(hits)


@pytest.fixture(params=[signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def deploy(request, site, postgres):
    def deploy(file, code, **variables):
        site.write(file, snippet("serverless.md", file))
        return Host(site, postgres.new_database(), code, request.param, **variables)

    yield deploy
    send(signal.SIGKILL, *site.processes())
    site.folder.chmod(0o755)


def test_lambda(deploy):
    host = deploy("lambda_function.py", LAMBDA, AWS_LAMBDA_FUNCTION_NAME="webcron")

    def by_schedule():
        return host.request("POST", "/", json={"source": "aws.events", "detail": {}})

    def by_function_url():
        http = {"method": "GET", "path": "/tick", "protocol": "HTTP/1.1", "sourceIp": "127.0.0.1"}
        event = {
            "version": "2.0",
            "rawPath": "/tick",
            "rawQueryString": urlencode({"token": TOKEN, "strict": 1}),
            "headers": {"host": "localhost", "x-forwarded-proto": "https"},
            "requestContext": {"http": http},
        }
        result = host.request("POST", "/", json=event)
        assert result["statusCode"] == 200, result
        return json.loads(result["body"])

    host.check_that_each_slot_runs_once(by_schedule, by_function_url)


def test_vercel(deploy):
    host = deploy("app.py", "from app import app", VERCEL="1")
    (cron,) = json.loads(snippet("serverless.md", "vercel.json"))["crons"]

    def by_cron():
        return host.request("GET", cron["path"], headers={"Authorization": f"Bearer {TOKEN}"})

    host.check_that_each_slot_runs_once(by_cron, by_cron)
