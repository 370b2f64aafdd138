"""The `url` action. It sets no timeout, because that of requests applies to each read."""

import os
import sys
from collections.abc import Mapping
from http.client import responses
from typing import Any

import requests

import webcron
from webcron.core.models import Task
from webcron.core.secrets import expand
from webcron.runner.protocol import TaskError

MAX_REDIRECTS = 5


class _Session(requests.Session):
    def __init__(self, own_headers: list[str]) -> None:
        super().__init__()
        self.own_headers, self.max_redirects = own_headers, MAX_REDIRECTS
        self.headers["User-Agent"] = f"webcron/{webcron.__version__}"

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        # requests drops Authorization on the way to another host, but keeps all other headers.
        if self.should_strip_auth(response.request.url, prepared_request.url):
            for name in self.own_headers:
                prepared_request.headers.pop(name, None)
        super().rebuild_auth(prepared_request, response)


def _skip_redirect_body(response: requests.Response, **_: object) -> None:
    """requests would read all of it into memory."""
    if response.is_redirect:
        response.raw.close()


def request_url(task: Task, variables: Mapping[str, str]) -> None:
    url, headers, body = expand([task.url, task.headers, task.body], variables)
    os.environ["NETRC"] = os.devnull  # Or ~/.netrc would replace the task's Authorization.
    try:
        response = _Session(list(headers)).request(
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
    except Exception as error:
        raise TaskError(_explain(error)) from None
    if not 200 <= response.status_code < 300:
        raise TaskError(f"HTTP {response.status_code} {responses.get(response.status_code, '')}")


def _explain(error: BaseException) -> str:
    """The library's messages quote the URL and headers, which may hold a variable's value."""
    if isinstance(error, requests.TooManyRedirects):
        return f"more than {MAX_REDIRECTS} redirects"
    if isinstance(error, ValueError):
        return f"the URL or a header is not valid ({type(error).__name__})"
    while cause := error.__cause__ or error.__context__:
        error = cause
    return f"the request failed: {getattr(error, 'strerror', None) or type(error).__name__}"
