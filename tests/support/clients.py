"""A site's pages as a browser and plain requests see them."""

import html
import json
import re

import flask
from werkzeug.test import Client

from tests.support.harness import PASSWORD, TOKEN
from webcron import WebcronMiddleware, create_app
from webcron.tasks_file import jsonc
from webcron.web.dashboard.form_fields import fields_of, with_spelling_fixed

TICK, HEALTH = f"/tick?wait=25&token={TOKEN}", f"/health?token={TOKEN}"


def client_of(site):
    return Client(create_app(site.path))


def host_app(site, **options):
    app = flask.Flask("host")
    app.add_url_rule("/", "page", lambda: "the page")
    app.add_url_rule("/webcrony", "near", lambda: flask.request.path)
    app.wsgi_app = WebcronMiddleware(app.wsgi_app, tasks=site.path, **options)
    return Client(app)


class DashboardClient:
    def __init__(self, site, client=None, base="", **request):
        self.client, self.base, self.request = (
            client or Client(create_app(site.path)),
            base,
            request,
        )

    def get(self, path, **query):
        return self.client.get(self.base + path, query_string=query, **self.request)

    def hidden(self, name, path, /, **query):
        return re.search(f'name="{name}" value="(.*?)"', self.get(path, **query).text)[1]

    def post(self, path, query=None, **form):
        form.setdefault("csrf_token", self.hidden("csrf_token", "/login"))
        return self.client.post(self.base + path, data=form, query_string=query, **self.request)

    def log_in(self):
        assert self.post("/login", password=PASSWORD).status_code == 302
        return self

    def open_form(self, **query):
        """What a browser would send back unchanged."""
        base = html.unescape(self.hidden("base", "/edit", **query))
        fixed = with_spelling_fixed(entry := json.loads(base))
        dropped = [key for key in entry if key not in fixed]
        return fields_of(fixed) | {"base": base, "save": "", "drop": dropped}

    def edit(self, entry, **changes):
        query = {"name": entry["name"]} if entry else {}
        return self.post("/edit", query, **self.open_form(**query) | changes)


def hidden_fields(page, action=None):
    """Of the page's form that posts to `action`, or else of its last form."""
    forms = re.findall(r"<form.*?</form>", page.text, re.DOTALL)
    form = [one for one in forms if action is None or f'action="{action}"' in one][-1]
    fields = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', form, re.DOTALL)
    return {name: html.unescape(value).replace("\n", "\r\n") for name, value in fields}


def text_of(response):
    return html.unescape(" ".join(re.sub(r"<[^>]*>", " ", response.text).split()))


def expect(target):
    from playwright.sync_api import expect  # Only `make test-all` installs it.

    expect.set_options(timeout=30_000)
    return expect(target)


class Owner:
    def __init__(self, context, url):
        self.context, self.url, self.errors = context, url, []
        self.page = self.new_tab()

    def new_tab(self):
        page = self.context.new_page()
        page.on("pageerror", self.errors.append)
        page.on("console", lambda line: "status of 4" in line.text or self.errors.append(line.text))
        return page

    def open(self, path="/", page=None):
        page = page or self.page
        page.goto(self.url + path)
        if "/login" in page.url:
            page.get_by_label("Password").fill(PASSWORD)
            self.press("Log in", page)
        return page

    def press(self, name, page=None):
        page = page or self.page
        target = page.get_by_role("button", name=name, exact=True)
        with page.expect_navigation():
            target.or_(page.get_by_role("link", name=name, exact=True)).first.click()

    def set_secret(self, name, value):
        """On the Settings page."""
        card = self.page.locator(f"#secret-{name}")
        if card.get_attribute("open") is None:
            card.locator("summary").click()
        card.get_by_role("textbox").fill(value)
        with self.page.expect_navigation():
            card.get_by_role("button").first.click()
        self.sees(f"{name} is saved")

    def go_back(self):
        # Playwright's own `go_back` can fail just after a page has loaded.
        with self.page.expect_navigation():
            self.page.evaluate("setTimeout(() => history.back())")

    def sees(self, text, page=None):
        expect((page or self.page).locator("main")).to_contain_text(text)


def tasks_in(site):
    return jsonc.parse(site.path.read_text())["tasks"]
