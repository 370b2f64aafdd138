"""Recognising the host, and the problems that follow from it."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

# Each host is recognised by an environment variable.
_FREEZES_AFTER_REPLY = ("K_SERVICE", "AWS_LAMBDA_FUNCTION_NAME", "VERCEL", "PYTHONANYWHERE_SITE")
_WIPES_DISK = {
    "DYNO": "Heroku",
    "RENDER": "Render",
    "RAILWAY_SERVICE_ID": "Railway",
    "FLY_APP_NAME": "Fly.io",
    "K_SERVICE": "Cloud Run",
    "AWS_LAMBDA_FUNCTION_NAME": "Lambda",
    "VERCEL": "Vercel",
}


def allows_background(environment: Mapping[str, str]) -> bool:
    return not any(map(environment.get, _FREEZES_AFTER_REPLY))


def problems(
    environment: Mapping[str, str], store: Path | None, env_file: Path, root: str
) -> list[str]:
    """`store` is None for a database. `root` is the web server's document root, if known."""
    found = []
    host = next((name for key, name in _WIPES_DISK.items() if environment.get(key)), None)
    if host and not environment.get("WEBCRON_STORE", "").strip():
        found.append(
            f"{host} wipes its disk, and the store with it: set WEBCRON_STORE to a PostgreSQL "
            "URL (such as ${DATABASE_URL}) or to a folder on a lasting volume."
        )
    if store:
        nearest = next(path for path in (store, *store.parents) if os.path.exists(path))
        if not os.access(nearest, os.W_OK | os.X_OK):
            found.append(f"{nearest} is not writable: allow it, or set WEBCRON_STORE.")
    private = {
        "move it and the tasks file out": env_file if root and os.path.exists(env_file) else None,
        "set WEBCRON_STORE to a folder outside": store,
    }
    for fix, path in private.items():
        if root and path and Path(os.path.realpath(path)).is_relative_to(os.path.realpath(root)):
            found.append(f"{path} is under DOCUMENT_ROOT, where the web may reach it: {fix}.")
    return found


def default_interpreter() -> str:
    # Under uWSGI and mod_wsgi, sys.executable is the server or another Python.
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    candidates = (Path(sys.exec_prefix, "bin", name) for name in (version, "python3", "python"))
    return str(next(filter(Path.exists, candidates), sys.executable))
