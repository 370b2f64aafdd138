import json

from tests.support.harness import task
from webcron.tasks_file.parse import parse_file


def parsed(top=(), **keys):
    """A file with the task "t", which has these keys, and the plain task "a"."""
    return parse_file(
        json.dumps({**dict(top), "tasks": [task("t", **keys), task("a")]}).encode(), "f"
    )
