"""The `url` action. It sets no timeout, because that of requests applies to each read."""

import codecs
import json
import os
import re
import ssl
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from http.client import HTTPConnection, HTTPResponse, responses
from typing import Any
from urllib.parse import urlsplit

import requests
import webencodings
from msgspec.structs import replace
from requests.structures import CaseInsensitiveDict

import webcron
from webcron.attempt.messages import MAX_SENT_MESSAGE, TaskError, failed
from webcron.core.attempts import AttemptResult
from webcron.core.task import Task
from webcron.secrets import expand, public_url

MAX_REDIRECTS = 5
MAX_PAGE_SIZE = 512 * 1024  # How much of a page is searched for its text, or for a password field.
# A whole part of a URL, as in /wp-login.php, /users/sign_in, login.example.org or ?do=login.
_LOGIN = re.compile(
    r"(?i)(?:[/=]|%2F)(?:[a-z]+[-_])?(?:log[-_]?[io]n|sign[-_]?[io]n|sso|auth|authorize)"
    r"(?:[-_]?(?:form|page|required))?(?=$|[/.?&;#])"
)

_CHARSET_IN_PAGE = re.compile(
    rb"""(?i)<(?:meta\s[^<>]*?charset|\?xml\s[^<>]*?encoding)\s*=\s*["']?([\w-]++)[^>]*>"""
)


class _FinalResponse(HTTPResponse):
    """Skips "102 Processing" and "103 Early Hints", which http.client takes for the reply."""

    def begin(self) -> None:
        super().begin()
        while 102 <= self.status < 200:
            self.headers = None  # type: ignore[assignment]  # Or `begin` would read nothing.
            super().begin()


class _Session(requests.Session):
    """Notices when a redirect drops something that the task asked to send."""

    def __init__(self, own_headers: Mapping[str, str]) -> None:
        super().__init__()
        self.own_headers, self.max_redirects = CaseInsensitiveDict(own_headers), MAX_REDIRECTS
        self.headers["User-Agent"] = f"webcron/{webcron.__version__}"
        self.redirect_note = ""

    def rebuild_auth(self, prepared_request: Any, response: Any) -> None:
        """Decide which headers follow a redirect. This is the last hook that requests calls."""
        old, new = response.request, prepared_request
        sent = [name for name in (*self.own_headers, "Authorization") if name in old.headers]
        # On the way to another host, requests drops Authorization but keeps custom secret headers.
        if self.should_strip_auth(old.url, new.url):
            for name in sent:
                new.headers.pop(name, None)
            self.own_headers.clear()
        elif own := self.own_headers.get("Cookie"):  # requests drops it even on the same host.
            new.headers["Cookie"] = _merge_cookies(own, new.headers.get("Cookie", ""))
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
        target = public_url(new_url)
        self.redirect_note = f"a redirect (HTTP {code}) to {target} dropped {dropped}"
        is_same_page = (old.path.rstrip("/"), old.query) == (new.path.rstrip("/"), new.query)
        # Then it is the web server that redirects, and the handler has not seen the request.
        if is_same_page and old[:3] != new[:3]:
            query = ", with the same query" if new.query else ""
            raise TaskError(f'{self.redirect_note}: use that as the "url"{query}')


def _merge_cookies(own: str, received: str) -> bytes:
    """A cookie that the server has set replaces the task's of the same name, as in a browser."""
    ours, theirs = own.encode().split(b";"), received.encode("latin-1").split(b";")
    replaced = {pair.partition(b"=")[0].strip() for pair in theirs}
    kept = [pair for pair in ours if pair.partition(b"=")[0].strip() not in replaced]
    return b"; ".join(filter(None, map(bytes.strip, kept + theirs)))


def _skip_redirect_body(response: requests.Response, **_: object) -> None:
    """Close a redirect's body, which requests would read into memory."""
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


def request_url(task: Task, variables: Mapping[str, str]) -> AttemptResult:
    """Prints the reply. The result's output is a page's text, to be kept in case of a failure."""
    url, headers, body = expand([task.url, task.headers, task.body], variables)
    os.environ["NETRC"] = os.devnull  # Or ~/.netrc would replace the task's Authorization.
    HTTPConnection.response_class = _FinalResponse  # This process makes no other request.
    session = _Session(headers)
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
        page = _print_body(response)
    except TaskError:
        raise
    except Exception as error:
        raise TaskError(_explain(error)) from None
    is_ok = 200 <= response.status_code < 300
    has_moved = bool(response.history) and _page_of(response.url) != _page_of(url)
    note = session.redirect_note or f"a redirect to {public_url(response.url)}" * has_moved
    if not is_ok:
        status = f"HTTP {response.status_code} {responses.get(response.status_code, '')}"
        result = failed(", after ".join(filter(None, [status, note])))
    elif has_moved and _is_login(task, url, response.url, page):
        result = failed(f"it was redirected to a login page, {public_url(response.url)}")
    else:
        result = AttemptResult("ok", session.redirect_note or (note and f"it followed {note}"))
    is_html = "html" in response.headers.get("Content-Type", "") and re.search(r"<\w+[ >]", page)
    if is_html and (result.outcome != "ok" or task.expect or task.fail_if):
        from webcron.attempt.html_text import visible_text

        return replace(result, output=visible_text(page)[:MAX_SENT_MESSAGE])
    return result


def _print_body(response: requests.Response) -> str:
    """Print the reply as UTF-8, whatever its charset. Returns its beginning."""
    page = ""
    for text in _decoded(response):
        sys.stdout.buffer.write(text.encode(errors="replace"))
        sys.stdout.buffer.flush()
        page += text[: MAX_PAGE_SIZE - len(page)]
    return page


def _decoded(response: requests.Response) -> Iterator[str]:
    """The reply's text, in the charset that its header names, or else the page itself."""
    content_type = response.headers.get("Content-Type", "").lower()
    declared = _encoding(response.encoding or "") if "charset=" in content_type else None
    decoder, head = webencodings.IncrementalDecoder(declared or "utf-8", "replace"), b""
    for chunk in response.iter_content(4096):
        if not declared and len(head) < 4096 and re.search("html|xml", content_type):
            head += chunk
            found = _CHARSET_IN_PAGE.search(re.sub(rb"(?s)<!--.*?(?:-->|$)", b"", head))
            # A page whose tag can be read as ASCII is not in UTF-16, whatever the tag says.
            if found and not found[1].lower().startswith(b"utf"):
                declared = _encoding(found[1].decode())
                decoder = webencodings.IncrementalDecoder(declared or "utf-8", "replace")
        yield decoder.decode(chunk)
    yield decoder.decode(b"", final=True)


def _encoding(label: str) -> Any:
    """Browsers' labels come first, since they read iso-8859-1 as Windows-1252, for example."""
    if known := webencodings.lookup(label):
        return known
    with suppress(LookupError, ValueError):
        b"a".decode(label, "replace")  # This refuses codecs such as zlib.
        return webencodings.Encoding(label, codecs.lookup(label))
    return None


def _page_of(url: str) -> tuple[str, str, str]:
    parts = urlsplit(requests.utils.requote_uri(url))
    return (parts.hostname or "").removeprefix("www."), parts.path.rstrip("/"), parts.query


def _is_login(task: Task, asked: str, reached: str, page: str) -> bool:
    # Any page can have a login box, so a password field counts only if there is no "expect".
    has_password_field = not task.expect and re.search(r"""(?i)type\s*=\s*["']?password""", page)
    words = {*_LOGIN.findall(reached)} - {*_LOGIN.findall(asked.partition("?")[0])}
    return bool(words or has_password_field)


def _explain(error: BaseException) -> str:
    """Why a request failed. The library's own message may quote a secret in the URL or headers."""
    if isinstance(error, requests.TooManyRedirects):
        return f"more than {MAX_REDIRECTS} redirects"
    if isinstance(error, ValueError):
        return f"the URL or a header is not valid ({type(error).__name__})"
    while cause := error.__cause__ or error.__context__:
        error = cause
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"the site's certificate is not trusted ({error.verify_message}). If it is your own, "
            'name its file in "env": {"REQUESTS_CA_BUNDLE": "site.pem"}'
        )
    return f"the request failed: {getattr(error, 'strerror', None) or type(error).__name__}"
