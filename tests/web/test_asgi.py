"""The ASGI middleware, on uvicorn."""

import asyncio
import re
import select
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from socket import create_connection
from urllib.parse import quote

import flask
import pytest
import requests
from websockets.sync.client import connect

from tests.support.harness import (
    PASSWORD,
    TOKEN,
    blocking_task,
    free_port,
    snippet,
    task,
    wait_until,
)
from webcron import WebcronASGIMiddleware, WebcronMiddleware
from webcron.dispatch.dispatcher import Dispatcher

STREAM = """
    import asyncio, contextlib, os

    async def lines():
        yield b"first\\n"
        while not os.path.exists("more"):
            await asyncio.sleep(0.02)
        yield b"last\\n"
"""
FASTAPI = """
    import fastapi

    @contextlib.asynccontextmanager
    async def lifespan(app):
        yield {"greeting": "hello"}
        open("stopped", "w").write("yes")

    application = app = fastapi.FastAPI(lifespan=lifespan)

    @app.get("/")
    async def home(request: fastapi.Request):
        return fastapi.Response(request.state.greeting)

    @app.get("/stream")
    async def stream():
        return fastapi.responses.StreamingResponse(lines())

    @app.websocket("/webcron/echo")
    async def echo(socket: fastapi.WebSocket):
        await socket.accept()
        await socket.send_text(await socket.receive_text())
"""
DJANGO = """
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import HttpResponse, StreamingHttpResponse
    from django.urls import path

    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], SECRET_KEY="x")
    urlpatterns = [
        path("", lambda request: HttpResponse("hello")),
        path("stream", lambda request: StreamingHttpResponse(lines())),
    ]
    application = get_asgi_application()
"""
APPS = {"fastapi": FASTAPI, "django-asgi": DJANGO}


def uvicorn(site, *options, label="fastapi", prefix="/webcron", before=""):
    wrap = before + snippet("your-app.md", label).replace("/webcron", prefix)
    site.write("host.py", textwrap.dedent(STREAM + APPS[label]) + wrap)
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", f"--port={port}", *options, "host:application"]
    return site.start(command, port)


async def empty_app(scope, receive, send):
    pass


def request_for(path, **more):
    scope = {"type": "http", "http_version": "1.1", "method": "GET", "path": path}
    return scope | {"query_string": b"", "headers": []} | more


@pytest.mark.slow
@pytest.mark.parametrize("label", APPS)
def test_a_host_app_streams_while_a_task_runs(site, label):
    site.tasks(blocking_task("job"))
    server = uvicorn(site, label=label)
    lines = server.get("/stream", stream=True).iter_lines(chunk_size=None)
    assert next(lines) == b"first"
    site.task_pid()
    assert server.get("/").text == "hello"
    assert server.get("/webcron/tick", params={"token": TOKEN}).json()["status"] == "busy"
    assert server.get("/webcronies/tick").status_code == 404
    assert server.get("/webcron").url == f"{server.url}/webcron/login"
    site.write("more", "")
    assert list(lines) == [b"last"]
    if label == "fastapi":
        with connect(f"ws://127.0.0.1:{server.port}/webcron/echo", proxy=None) as socket:
            socket.send("again")
            assert socket.recv(30) == "again"
        server.stop()
        assert site.lines("stopped") == ["yes"]


def test_with_background_off_one_visitor_waits_for_the_task_and_the_others_do_not(site):
    site.set(WEBCRON_BACKGROUND="off")
    site.tasks(blocking_task("job"))
    server = uvicorn(site)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(server.get, "/")
        site.task_pid()
        assert server.get("/").text == "hello" and not first.done()
        site.write("go", "")
        assert first.result().text == "hello"
    assert [entry.outcome for entry in site.history()] == ["ok"]


@pytest.mark.slow
def test_the_dashboard_under_a_root_path_and_a_prefix_in_any_alphabet(site):
    site.set(WEBCRON_EDIT="on")
    site.tasks(task("job"))
    server, session = uvicorn(site, "--root-path=/api", prefix="/tâches"), requests.Session()
    public = quote("/api/tâches")

    def send(method, path, **options):
        """As a proxy that takes /api off would."""
        url, cookies = f"{server.url}/tâches{path}", session.cookies.get_dict()
        return session.request(method, url, cookies=cookies, allow_redirects=False, **options)

    head = send("HEAD", f"/tick?token={TOKEN}&wait=25")
    assert (head.status_code, head.content, site.lines()) == (200, b"", ["job"])
    assert send("GET", "").headers["Location"] == f"{public}/login"
    assert send("GET", "/é").status_code == 404
    assert send("HEAD", "/login").status_code == 200
    csrf = re.search('name="csrf_token" value="(.*?)"', send("GET", "/login").text)[1]
    chunks = iter([f"csrf_token={csrf}".encode(), f"&password={quote(PASSWORD)}".encode()])
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    assert send("POST", "/login", data=chunks, headers=form).headers["Location"] == f"{public}/"
    backup = send("GET", "/backup")
    assert backup.headers["Transfer-Encoding"] == "chunked" and backup.json()
    csrf = re.search('name="csrf_token" value="(.*?)"', send("GET", "/tools").text)[1]
    upload = {"file": ("backup.json", backup.content + b" " * 2_000_000)}
    assert send("POST", "/restore", data={"csrf_token": csrf}, files=upload).status_code == 200


@pytest.mark.parametrize("background", ["on", "off"])
def test_no_check_runs_on_the_event_loop_and_requests_share_them(site, monkeypatch, background):
    site.set(WEBCRON_BACKGROUND=background)
    site.tasks(task("job", cron="0 3 29 2 *"))
    site.tick()
    threads, signatures = [], Dispatcher.signatures
    monkeypatch.setattr(
        Dispatcher, "signatures", lambda d: threads.append(threading.get_ident()) or signatures(d)
    )
    app = WebcronASGIMiddleware(empty_app, tasks=site.path)

    async def visit():
        for _ in range(5000):
            await app(request_for("/"), None, None)

    asyncio.run(visit())
    wait_until(lambda: threads)
    assert threading.get_ident() not in threads and len(threads) < 2500


@pytest.mark.parametrize("path", ["/webcron/tick", "/api/webcron/tick"])
def test_a_server_may_leave_the_root_path_out_of_the_path(site, path):
    sent = []

    async def send(message):
        sent.append(message)

    app = WebcronASGIMiddleware(empty_app, "/webcron", tasks=site.path)
    asyncio.run(app(request_for(path, root_path="/api", query_string=b"token=\xe9"), None, send))
    assert sent[0]["status"] == 401


def test_a_visitor_who_leaves_during_a_long_reply_holds_no_thread(site, monkeypatch):
    async def send(message):
        raise OSError("gone")

    def long_reply(self, environ, start_response):
        start_response("200 OK", [])
        return [b"x"] * 100

    monkeypatch.setattr("webcron.web.routes.Routes.__call__", long_reply)
    app = WebcronASGIMiddleware(empty_app, "/webcron", tasks=site.path)
    with pytest.raises(OSError, match="gone"):
        asyncio.run(asyncio.wait_for(app(request_for("/webcron/backup"), None, send), 10))


def test_the_wrong_class_names_the_right_one():
    import fastapi  # Here, or each of pytest's workers would pay for it.

    app = fastapi.FastAPI()
    app.add_middleware(WebcronMiddleware)
    with pytest.raises(TypeError, match="use WebcronASGIMiddleware"):
        asyncio.run(app(request_for("/"), None, None))
    for wsgi_app in (host := flask.Flask("host"), host.wsgi_app):
        with pytest.raises(TypeError, match="use WebcronMiddleware"):
            WebcronASGIMiddleware(wsgi_app)


def test_only_a_prefix_needs_the_extra(site, monkeypatch):
    monkeypatch.setitem(sys.modules, "a2wsgi", None)
    WebcronASGIMiddleware(empty_app, tasks=site.path)
    with pytest.raises(ImportError, match="`asgi` extra"):
        WebcronASGIMiddleware(empty_app, "/webcron", tasks=site.path)


@pytest.mark.slow
def test_bodies_that_never_come_hold_up_no_hit_and_are_given_up(site):
    site.tasks(task("job"))
    server = uvicorn(site, before="import webcron.web.asgi; webcron.web.asgi.BODY_TIMEOUT = 3\n")
    head = (
        b"POST /webcron/login HTTP/1.1\r\nHost: site\r\nContent-Length: 99\r\n"
        b"Content-Type: application/x-www-form-urlencoded\r\nExpect: 100-continue\r\n\r\n"
    )
    with ExitStack() as stack:
        address = ("127.0.0.1", server.port)
        stalled = [stack.enter_context(create_connection(address, 30)) for _ in range(10)]
        for client in stalled:
            client.sendall(head)
        assert all(b" 100 " in client.recv(999) for client in stalled)
        assert server.get("/webcron/tick").status_code == 401
        assert not select.select(stalled, [], [], 0)[0]
        assert all(b" 400 " in client.recv(999) for client in stalled)
