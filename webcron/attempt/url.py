"""The `url` action. It sets no timeout, because that of requests applies to each read."""

import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from http.client import responses
from typing import Any
from urllib.parse import urlsplit

import requests

import webcron
from webcron.attempt.messages import TaskError
from webcron.core.models import Task
from webcron.core.secrets import expand

MAX_REDIRECTS = 5


class _Session(requests.Session):
    """Notices when a redirect drops something that the task asked to send."""

    def __init__(self, own_headers: list[str]) -> None:
        super().__init__()
        self.own_headers, self.max_redirects = own_headers, MAX_REDIRECTS
        self.headers["User-Agent"] = f"webcron/{webcron.__version__}"
        self.redirect_note = ""

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """requests calls this last when it prepares to follow a redirect."""
        old, new = response.request, prepared_request
        sent = [name for name in (*self.own_headers, "Authorization") if name in old.headers]
        # On the way to another host, requests drops Authorization but keeps custom secret headers.
        if self.should_strip_auth(old.url, new.url):
            for name in sent:
                new.headers.pop(name, None)
        elif "cookie" in map(str.lower, sent):  # requests drops it even on the same host.
            new.headers.setdefault("Cookie", old.headers["Cookie"])
        super().rebuild_auth(new, response)
        lost = [name for name in sent if name not in new.headers and name.lower() != "content-type"]
        dropped = [f"the header {name}" for name in dict.fromkeys(lost)]
        if old.body and not new.body:
            dropped.insert(0, f"the body of the {old.method}")
        elif old.method != new.method:
            dropped.insert(0, f"the method {old.method}")
        before, after = urlsplit(old.url), urlsplit(new.url)
        if before.query and not after.query and before.path.rstrip("/") == after.path.rstrip("/"):
            dropped.append("the query")
        if dropped and not self.redirect_note:
            self._note_redirect(response.status_code, old.url, new.url, " and ".join(dropped))

    def _note_redirect(self, code: int, old_url: str, new_url: str, dropped: str) -> None:
        old, new = urlsplit(old_url), urlsplit(new_url)
        target = f"{new.scheme}://{new.netloc.rpartition('@')[2]}{new.path}"  # Without secrets.
        self.redirect_note = f"a redirect (HTTP {code}) to {target} dropped {dropped}"
        is_same_page = (old.path.rstrip("/"), old.query) == (new.path.rstrip("/"), new.query)
        # Then it is the web server that redirects, and the handler has not seen the request.
        if is_same_page and old[:3] != new[:3]:
            query = ", with the same query" if new.query else ""
            raise TaskError(f'{self.redirect_note}: use that as the "url"{query}')


def _skip_redirect_body(response: requests.Response, **_: object) -> None:
    """requests would read all of it into memory."""
    if response.is_redirect:
        response.raw.close()


def _content_type(body: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(body), dict | list):
            return "application/json"
    if body.lstrip().startswith("<?xml"):
        return "application/xml"
    if re.fullmatch(r"[\w.%+\[\]-]+=[^\n]*\n?", body):
        return "application/x-www-form-urlencoded"
    return "text/plain; charset=utf-8"


def request_url(task: Task, variables: Mapping[str, str]) -> str:
    """Returns the attempt's message, which is empty unless a redirect dropped something."""
    url, headers, body = expand([task.url, task.headers, task.body], variables)
    os.environ["NETRC"] = os.devnull  # Or ~/.netrc would replace the task's Authorization.
    session = _Session(list(headers))
    if isinstance(body, str) and body:
        session.headers["Content-Type"] = _content_type(body)  # The task's own header wins.
    try:
        response = session.request(
            task.method or ("GET" if body is None else "POST"),
            url,
            headers={name: value.strip().encode() for name, value in headers.items()},
            data=body.encode() if isinstance(body, str) else None,
            json=None if isinstance(body, str) else body,
            hooks={"response": _skip_redirect_body},
            stream=True,
        )
        for chunk in response.iter_content(4096):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
    except TaskError:
        raise
    except Exception as error:
        raise TaskError(_explain(error)) from None
    if not 200 <= response.status_code < 300:
        status = f"HTTP {response.status_code} {responses.get(response.status_code, '')}"
        raise TaskError(", after ".join(filter(None, [status, session.redirect_note])))
    return session.redirect_note


def _explain(error: BaseException) -> str:
    """The library's messages quote the URL and headers, which may hold a variable's value."""
    if isinstance(error, requests.TooManyRedirects):
        return f"more than {MAX_REDIRECTS} redirects"
    if isinstance(error, ValueError):
        return f"the URL or a header is not valid ({type(error).__name__})"
    while cause := error.__cause__ or error.__context__:
        error = cause
    return f"the request failed: {getattr(error, 'strerror', None) or type(error).__name__}"
