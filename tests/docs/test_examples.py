"""The examples of the manual, run as they stand."""

import json
import os
import re
import subprocess
import sys

import pytest
import requests

import webcron
from tests.support.harness import REPO, free_port, program, snippet, task
from webcron.tasks_file.keys import TASK_KEYS, TOP_KEYS
from webcron.tasks_file.parse import parse_file


def example(label, page="writing-tasks.md"):
    return json.loads(snippet(page, label))


def test_long_work_in_steps(site):
    site.write("steps.py", snippet("writing-tasks.md", "steps.py"))
    site.tasks(example("steps") | {"daily": None, "every": "1d"})
    assert [site.outcomes()[0][1] for _ in range(3)] == ["rescheduled", "rescheduled", "ok"]
    output = "".join(entry.output for entry in reversed(site.history()))
    assert re.findall(r"\d+", output) == [str(customer) for customer in range(250)]


def test_passing_data_strict_order_and_a_heartbeat(site, web):
    site.set(HEARTBEAT_URL=web.url)
    site.write("rates.py", snippet("writing-tasks.md", "rates.py"))
    calls = {"early": "reprice", "fetch": "fetch", "reprice": "reprice"}
    tasks = [{"name": name, "every": "1h", "call": f"rates:{f}"} for name, f in calls.items()]
    site.tasks(*tasks, *example("order")["tasks"], example("heartbeat", "failures.md"))
    assert [outcome for _, outcome in site.outcomes()] == ["failed", "ok", "ok", "ok"]
    assert site.history("reprice")[0].output == "new price: 10.0\n" and len(web.requests) == 1
    site.cli("run", "export")
    assert (site.folder / "export.txt.gz").exists()


def test_every_key_is_documented_and_every_example_is_valid():
    reference = (REPO / "docs" / "tasks-file.md").read_text()
    assert [key for key in (*TOP_KEYS, *TASK_KEYS) if f"`{key}`" not in reference] == []
    pages = "".join(page.read_text() for page in (REPO / "README.md", *REPO.glob("docs/*.md")))
    blocks = re.findall(r"^```jsonc?\b.*?\n(.*?)^```", pages, re.M | re.S)
    blocks += re.findall(r"<<'END'\n(.*?)^END", pages, re.M | re.S)
    files = [b if '"tasks"' in b else f'{{"tasks": [{b}]}}' for b in blocks if '"name"' in b]
    assert len(files) > 4
    for text in (*files, (REPO / "webcron" / "cli" / "starter.json").read_text()):
        parsed = parse_file(text.encode(), "example")
        assert parsed.tasks and parsed.problems == []


def test_the_manuals_unit_test_and_recipes(site):
    site.write("steps.py", snippet("writing-tasks.md", "steps.py"))
    site.write("test_steps.py", snippet("writing-tasks.md", "test_steps.py"))
    code = "import test_steps; test_steps.test_it_goes_on_where_it_stopped()"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=site.folder, text=True)
    run = webcron.Run()
    run.save()
    assert run.seconds_left() > 0 and run.slot.tzinfo and run.state == {}
    site.tasks(task("job", cron="0 17 LW * *"))
    assert site.json("next", "job", "--after", "2027-07-01", "--count", 1) == [
        "2027-07-30T17:00:00+00:00"
    ]


def test_every_link_of_the_manual_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
        return {"", *(re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings)}

    broken = []
    for page in (REPO / "README.md", REPO / "CHANGELOG.md", *REPO.glob("docs/*.md")):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


@pytest.mark.slow
def test_the_tutorial(site):
    """test_bundle.py runs its `webcron bundle` and its steps on the host."""
    env = os.environ | {"PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    folder, port = site.folder / "cron", free_port()

    def run(label, cwd=folder):
        command = [program("bash"), "-ec", snippet("tutorial.md", label)]
        return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)

    assert "02:40 every day (Europe/Madrid)" in run("write", site.folder).stdout
    failed = run("fail")
    assert failed.returncode == 1 and "public_html" in failed.stdout + failed.stderr
    assert run("run").returncode == 0 and (folder / "site.tar.gz").exists()
    *set_up, serve = snippet("tutorial.md", "serve").replace("8000", str(port)).splitlines()
    script = "\n".join([*set_up, f"exec {serve}"])
    server = site.start(["bash", "-ec", script], port, cwd=folder, env=env)
    password = re.search("WEBCRON_PASSWORD=(.*)", server.log.read_text())[1]
    with requests.Session() as browser:
        assert "Add a task" in browser.post(f"{server.url}/login", {"password": password}).text


def test_the_readmes_line_can_be_pasted_at_the_end_of_the_samples(site):
    [line] = [one for one in (REPO / "README.md").read_text().splitlines() if '"hello"' in one][:1]
    head, _, tail = (REPO / "tasks.json").read_text().rpartition("  ]")
    site.path.write_text(f"{head}{line}\n  ]{tail}")
    assert "hello" in site.status().tasks
