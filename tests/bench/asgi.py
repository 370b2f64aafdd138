"""What the ASGI middleware costs a FastAPI app on uvicorn. It must leave 0.9 of the requests."""

import sys

from tests.bench.tools import alternate, ratio, waiting_tasks, wrk
from tests.harness import free_port

APPS = """
    import os, fastapi, webcron

    def bare():
        async def empty():
            return fastapi.Response()

        app = fastapi.FastAPI()
        app.add_api_route("/", empty)
        return app

    def on():
        app = bare()
        app.add_middleware(webcron.WebcronASGIMiddleware, prefix="/webcron")
        return app

    def off():
        os.environ["WEBCRON_BACKGROUND"] = "off"
        return on()
"""


def idle_asgi_hits(new_site, count=1000):
    site = new_site()
    site.write("apps.py", APPS)
    site.tasks(*waiting_tasks(count))
    site.tick()
    urls = {}
    for name in ("bare", "on", "off"):
        port = free_port()
        options = [f"--port={port}", "--no-access-log", "--factory", f"apps:{name}"]
        server = site.start([sys.executable, "-m", "uvicorn", *options], port)
        server.get("/")
        urls[name] = server.url
    rate = alternate(21, **{name: lambda url=url: wrk(url)[0] for name, url in urls.items()})
    for name in ("on", "off"):
        label = f"under the ASGI middleware / empty FastAPI route, background {name}"
        yield f"requests a second: {label}", ratio(rate[name], rate["bare"])
