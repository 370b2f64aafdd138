"""Alerts that go to the tests' HTTP server."""

import json


def hook(web, path="/"):
    return web.url.replace("http", "json") + path


def titles(web):
    """Without the site's name."""
    bodies = [json.loads(request.body) for request in web.requests if request.code == 200]
    return [body["title"].partition(": ")[2] for body in bodies]


def bodies(web):
    return [json.loads(request.body)["message"] for request in web.requests if request.code == 200]
