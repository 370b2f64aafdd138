"""Tasks that request a URL."""

import json
from urllib.parse import urlencode

import pytest

from tests.support.harness import (
    task,
)
from webcron.secrets import public_url

ERROR_PAGE = """<html><head><title>Oops</title><style>body {color: red}</style>
<script>var a = 1</script></head><body><h1>Error establishing a database connection</h1>"""


def page(web, html, **query):
    return f"{web.url}/cron.php?{urlencode({'html': html, **query})}"


@pytest.mark.slow
def test_a_page_is_checked_and_its_alert_has_its_text(site, web):
    broken = task("wp", url=page(web, ERROR_PAGE), fail_if="database connection")
    site.tasks(broken, notify=f"json://127.0.0.1:{web.server_port}/hook")
    assert site.outcomes() == [("wp", "failed")]
    [message] = [json.loads(one.body)["message"] for one in web.requests if one.path == "/hook"]
    assert "Error establishing" in message and f"{web.url}/cron.php" in message
    assert "color" not in message and "var a" not in message
    entry = site.run_one(url=page(web, ERROR_PAGE, code=500))
    assert entry.output.splitlines() == ["Oops", "Error establishing a database connection"]


REDIRECTS = [
    ("/login.php", "failed"),
    ("/login_form.php", "failed"),
    ("/wp-login.php?redirect_to=x", "failed"),
    ("/users/sign_in", "failed"),
    ("/?html=<input+type=password>", "failed"),
    ("/done.php", "ok"),
    ("/blogin-tips", "ok"),
]


@pytest.mark.slow
def test_a_redirect_is_named_and_one_to_a_login_fails(site, web):
    urls = [f"{web.url}/cron.php?{urlencode({'to': target})}" for target, _ in REDIRECTS]
    entries = site.run_each({"url": url} for url in urls)
    for entry, (target, outcome) in zip(entries, REDIRECTS, strict=True):
        assert entry.outcome == outcome and web.url + target.partition("?")[0] in entry.message


REPLIES = [
    ("/?code=204", "ok", ""),
    ("/?interim=103", "ok", ""),
    ("/?interim=102+100+103&code=404", "failed", "HTTP 404 Not Found"),
    ("/?code=404", "failed", "HTTP 404 Not Found"),
    ("/?code=304", "failed", "HTTP 304 Not Modified"),
    ("/?hops=5", "ok", "it followed a redirect to /"),
    ("/?hops=6", "failed", "more than 5 redirects"),
    ("/trickle?to=/", "ok", "it followed a redirect to /"),
    ("/trickle", "timeout", 'stopped at its "timeout" of 3 seconds'),
]


@pytest.mark.slow
def test_urls(site, web):
    rows = [
        {"url": web.url + path, "timeout": 3 if outcome == "timeout" else 15}
        for path, outcome, _ in REPLIES
    ]
    *entries, last = site.run_each([*rows, {}])
    for entry, (path, outcome, message) in zip(entries, REPLIES, strict=True):
        assert entry.outcome == outcome, path
        assert entry.message.replace(web.url, "").partition(". ")[0] == message
    assert last.outcome == "ok"


def test_methods_bodies_and_headers(site, web):
    elsewhere = web.url.replace("127.0.0.1", "localhost")
    site.tasks(
        task("text", url=web.url, body="é"),
        task("json", url=web.url, body={"a": 1}, method="put"),
        task("same", url=web.url + "/?hops=1", headers={"X-Key": "k"}),
        task("other", url=f"{web.url}/?to={elsewhere}", headers={"X-Key": "k"}),
    )
    site.outcomes()
    sent = [(r.method, r.body) for r in web.requests[:3]]
    assert sent == [("POST", "é".encode()), ("PUT", b'{"a": 1}'), ("GET", b"")]
    assert [r.headers["X-Key"] for r in web.requests[2:]] == ["k", "k", "k", None]


def test_a_project_file_cannot_shadow_what_a_url_task_imports(site, web):
    site.write("email.py", "raise SystemExit")
    assert site.run_one(url=web.url).outcome == "ok"


LOSSES = [
    (
        "/folder",
        {"body": "a=1"},
        "failed",
        "/folder/ dropped the body of the POST: use that as",
    ),
    ("/folder?full=1", {}, "ok", "dropped the query"),
    ("/folder", {"method": "POST"}, "failed", "dropped the method POST"),
    ("/form?to=/done", {"body": "a=1"}, "ok", "/done dropped the body of the POST"),
    ("/?to=http://localhost:PORT/x", {"headers": {"X-Key": "k"}}, "ok", "the header X-Key"),
    ("/folder", {"headers": {"Cookie": "a=1"}}, "ok", ""),
]


def test_a_redirect_that_drops_something_is_never_a_plain_ok(site, web):
    entries = site.run_each(
        {"url": web.url + path.replace("PORT", str(web.server_port)), **keys}
        for path, keys, _, _ in LOSSES
    )
    for entry, (path, _, outcome, message) in zip(entries, LOSSES, strict=True):
        assert entry.outcome == outcome and message in entry.message, path
        assert bool(message) == bool(entry.message)
    assert web.requests[-1].headers["Cookie"] == "a=1"  # The last row's, after its redirect.


def test_a_text_body_gets_the_type_that_fits(site, web):
    bodies = ["full=1&b=2", '{"a": 1}', "<?xml ?><a/>", "Hello, a = b"]
    own = task("own", url=web.url, body="a=1", headers={"content-type": "text/csv"})
    site.tasks(*(task(body, url=web.url, body=body) for body in bodies), own)
    site.tick()
    types = [request.headers["Content-Type"].partition(";")[0] for request in web.requests]
    assert " ".join(types).replace("application/", "") == (
        "x-www-form-urlencoded json xml text/plain text/csv"
    )


@pytest.mark.slow
def test_a_task_that_asks_its_own_busy_site_gets_a_hint(site):
    site.set(WEBCRON_BACKGROUND="off")
    server = site.gunicorn("--threads=1")
    site.tasks(task("self", url=f"{server.url}/login", timeout=1))
    assert server.tick().json()["runs"][0]["outcome"] == "timeout"
    assert "same site" in site.history()[0].message


def test_a_redirects_cookies_join_the_tasks_own(site, web):
    def hop(cookie, to):
        return f"/?{urlencode({'cookie': cookie, 'to': to})}"

    elsewhere = web.url.replace("127.0.0.1", "localhost")
    path = hop("lang=en", hop("id=new", hop("x=1", elsewhere + hop("other=1", "/end"))))
    site.run_one(url=web.url + path, headers={"cookie": "key=k; id=old"})
    sent = [sorted(request.headers.get("Cookie", "").split("; ")) for request in web.requests]
    assert sent == [
        ["id=old", "key=k"],
        ["id=old", "key=k", "lang=en"],
        ["id=new", "key=k", "lang=en"],
        [""],
        ["other=1"],
    ]


@pytest.mark.slow
def test_a_page_is_read_in_the_charset_that_it_names(site, web):
    rows = [
        ('<meta charset="windows-1251">', "cp1251", "Ошибка"),
        ('<META http-equiv=Content-Type content="text/html; charset=ISO-8859-1">', "cp1252", "é €"),
        ("<meta charset=utf-16>", "utf-8", "é"),
        ("<meta charset=zlib>", "utf-8", "é"),
        ("<meta charset=Windows-31J>", "cp932", "①エラー"),
        ("<meta charset=windows-874>", "cp874", "ผิด"),
        ("<!-- <meta charset=koi8-r> --><meta charset=windows-1251>", "cp1251", "Ошибка"),
        ("<meta charset=iso-8859-1>", "utf-8-sig", "é"),
        ("<meta charset=latin-1>", "latin-1", "é"),
        ("", "utf-16", "é"),
    ]
    entries = site.run_each(
        {"url": page(web, f"{meta}<p>{text}</p>", charset=charset), "fail_if": text}
        for meta, charset, text in rows
    )
    assert [entry.excerpt for entry in entries] == [f"matching line: {row[2]}" for row in rows]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("me:1234#x@example.org/a", "example.org/a"),
        ("me:1234?x@example.org/a", "me:***"),
        ("me:1234/x@example.org/a", "me:***"),
        ("me:/x@example.org/a", "example.org/a"),
        ("me@mail.org:pa/ss@example.org/a", "example.org/a"),
        ("me:pa@ss@example.org:81/a?key=1", "example.org:81/a"),
        ("example.org:81/a?to=me@mail.org/secret", "example.org:***"),
        ("me:pass@example.org/a?to=me@mail.org", "example.org/a"),
        ("me:pa@ss#w@example.org/a", "***"),
        ("me:p@1234/w@example.org/a", "***"),
        ("[::1]:81/a?to=me@mail.org", "[::1]:81/a"),
    ],
)
def test_no_part_of_a_password_is_shown(url, shown):
    assert public_url(f"https://{url}") == f"https://{shown}"
