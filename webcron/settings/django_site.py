"""The tasks file of a Django site, which its backend and its middleware must agree on."""

import os
import sys
from typing import Any


def backend_tasks_file(options: dict[str, Any]) -> str | None:
    """The file of a backend with these OPTIONS, or None for the usual one."""
    folder = getattr(sys.modules["django.conf"].settings, "BASE_DIR", "")
    beside_manage = os.path.join(folder, "tasks.json")
    is_default = os.path.exists(beside_manage) and not os.environ.get("WEBCRON_TASKS")
    return options.get("tasks") or (beside_manage if is_default else None)


def site_tasks_file() -> str | None:
    """The file of this process's backend. None unless it is a Django site that sets TASKS."""
    conf = sys.modules.get("django.conf")
    if not (conf and conf.settings.configured and conf.settings.is_overridden("TASKS")):
        return None
    options = (backend.get("OPTIONS", {}) for backend in conf.settings.TASKS.values())
    return backend_tasks_file(next((one for one in options if "tasks" in one), {}))
