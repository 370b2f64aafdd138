"""Recognising the host, and the problems that follow from it."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from webcron.core.problems import Problem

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
_HAS_NO_VOLUMES = ("Heroku", "Vercel")
_LINKS = ("current", "live", "latest")


def allows_background(environment: Mapping[str, str]) -> bool:
    return not any(map(environment.get, _FREEZES_AFTER_REPLY))


def is_one_off(environment: Mapping[str, str]) -> bool:
    """Whether this container ends with its command: on Heroku, Cloud Run or Fly.io."""
    is_one_off_dyno = environment.get("DYNO", "").startswith(("run", "release", "scheduler"))
    return is_one_off_dyno or any(map(environment.get, ("CLOUD_RUN_JOB", "RELEASE_COMMAND")))


def problems(
    environment: Mapping[str, str], store: Path | None, env_file: Path, root: str
) -> list[Problem]:
    """`store` is None for a database. `root` is the web server's document root, if known."""
    found = {}
    host = next((name for key, name in _WIPES_DISK.items() if environment.get(key)), None)
    if host and store and not _may_be_a_volume(host, store, environment):
        volume = "" if host in _HAS_NO_VOLUMES else " or to a folder on a lasting volume"
        found["wiped"] = (
            f"{host} wipes its disk, and the store with it: set WEBCRON_STORE to a PostgreSQL "
            f"URL (such as ${{DATABASE_URL}}){volume}."
        )
    has_env_file = bool(root) and os.path.exists(env_file)
    private = {
        "move it and the tasks file out": env_file if has_env_file else None,
        "set WEBCRON_STORE to a folder outside": store,
    }
    if has_env_file and store and store.parent == env_file.parent:
        private = {"move it, the tasks file and the store out, as one folder": env_file}
    for fix, path in private.items():
        if root and path and _is_inside(path, root):
            found[fix] = f"{path} is under DOCUMENT_ROOT, where the web may reach it: {fix}."
    return [Problem("host", message, key=key) for key, message in found.items()]


def _may_be_a_volume(host: str, store: Path, environment: Mapping[str, str]) -> bool:
    if host in _HAS_NO_VOLUMES or not environment.get("WEBCRON_STORE", "").strip():
        return False
    if host == "Lambda":
        return store.is_relative_to("/mnt")
    if volume := environment.get("RAILWAY_VOLUME_MOUNT_PATH"):
        return _is_inside(store, volume)
    # A relative path is taken on trust: the site's own folder may be on the volume.
    is_temporary = any(store.is_relative_to(path) for path in ("/tmp", "/var/tmp", "/dev/shm"))
    return not is_temporary or not os.path.isabs(environment["WEBCRON_STORE"].strip())


def deploy_link_above(store: Path, tasks: Path) -> Path | None:
    """The link, such as `current`, that the store is under. Moving it leaves the store behind."""
    given = [folder for folder in tasks.parents if folder == tasks.parent or folder.name in _LINKS]
    # The working folder has its links resolved, so look beside the deploy's folder too.
    nearby = [
        folder / name for folder in Path(os.path.realpath(tasks)).parents[1:4] for name in _LINKS
    ]
    links = (path for path in (*given, *nearby) if os.path.islink(path))
    return next((link for link in links if _is_inside(store, link)), None)


def _is_inside(path: Path, folder: str | Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def default_interpreter() -> str:
    # Under uWSGI and mod_wsgi, sys.executable is the server or another Python.
    version = f"python{sys.version_info.major}.{sys.version_info.minor}"
    candidates = (Path(sys.exec_prefix, "bin", name) for name in (version, "python3", "python"))
    return str(next(filter(Path.exists, candidates), sys.executable))
