"""What the ASGI middleware costs a FastAPI app on uvicorn."""

import sys

from tests.bench.tools import cpu_for_requests, ratio, waiting_tasks
from tests.support.harness import free_port

APPS = """
    import os, fastapi, webcron

    def bare():
        async def empty():
            return fastapi.Response()

        app = fastapi.FastAPI()
        app.add_api_route("/", empty)
        return app

    def wrapped(background):
        os.environ["WEBCRON_BACKGROUND"] = background
        app = bare()
        app.add_middleware(webcron.WebcronASGIMiddleware, prefix="/webcron")
        app.middleware_stack = app.build_middleware_stack()  # Now, while the setting holds.
        return app

    APPS = {b"bare": bare(), b"on": wrapped("on"), b"off": wrapped("off")}

    async def all_in_one(scope, receive, send):
        await APPS[dict(scope["headers"])[b"x-app"]](scope, receive, send)
"""


def idle_asgi_hits(new_site, count=1000):
    site, port = new_site(), free_port()
    site.write("apps.py", APPS)
    site.tasks(*waiting_tasks(count))
    site.tick()
    options = [f"--port={port}", "--no-access-log", "--lifespan=off", "apps:all_in_one"]
    server = site.start([sys.executable, "-m", "uvicorn", *options], port)
    # Long rounds, because the middleware's check comes once in 50 ms.
    paths = {"bare": "/", "on": "/", "off": "/"}
    took = cpu_for_requests(port, server.process.pid, rounds=41, turns=100, linger=0.06, **paths)
    for name in ("on", "off"):
        label = f"under the ASGI middleware / empty FastAPI route, background {name}"
        yield f"requests a CPU second: {label}", ratio(took["bare"], took[name])
