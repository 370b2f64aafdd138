"""The examples of the manual, run as they stand."""

import json
import re
import subprocess
import sys

import webcron
from tests.harness import REPO, snippet, task
from webcron.tasksfile.keys import TASK_KEYS, TOP_KEYS
from webcron.tasksfile.parse import parse_file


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
