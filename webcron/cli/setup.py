"""Getting started: init, serve and urls."""

import os
import secrets
import socket
import sys
import time
from contextlib import suppress
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NoReturn

import click

from webcron.cli import common
from webcron.manage.status import Status
from webcron.settings import MIN_TOKEN_LENGTH, Settings
from webcron.settings.reloading import SecretsReloader
from webcron.store.files import append_lines
from webcron.tasks_file import django_project
from webcron.tasks_file.keys import TASK_KEYS
from webcron.web.request import query_pair
from webcron.web.snippets import labelled, public_urls


@click.command()
def init() -> None:
    """Write the secrets to .env, and a starter tasks file."""
    settings = common.load_settings()
    folder = settings.tasks.parent
    folder.mkdir(parents=True, exist_ok=True)
    missing = [f"WEBCRON_{name}" for name in ("TOKEN", "PASSWORD") if not settings.get(name)]
    if append_lines(settings.env_file, [f"{name}={secrets.token_urlsafe(24)}" for name in missing]):
        click.echo(f"Added {' and '.join(missing)} to .env.")
    if settings.env_file.exists():
        settings.env_file.chmod(0o600)
    if is_django := django_project.is_project(folder):
        zone = django_project.find_time_zone(folder, settings.python, settings.environment)
        click.echo("\n".join(django_project.set_up(settings.tasks, zone)))
    elif not settings.tasks.exists():
        settings.tasks.write_bytes(Path(__file__).with_name("starter.json").read_bytes())
        click.echo(f"Wrote {settings.tasks.name}, with three sample tasks.")
    store = Path(settings.store)
    inside = store.relative_to(folder) if folder in store.parents else ".webcron"
    gitignore = folder / ".gitignore"
    gitignore.touch()
    ignored = {line.strip("/") for line in gitignore.read_text(errors="replace").split()}
    wanted = (".env", f"{inside}/", f"{settings.tasks.name}.bak")
    if append_lines(gitignore, [line for line in wanted if line.strip("/") not in ignored]):
        click.echo("Told git to ignore .env and webcron's data.")
    click.echo("webcron is set up." + ("" if is_django else " `webcron serve` starts it."))


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True)
@click.option("--ping", metavar="DURATION", help="Play the monitor: hit /tick this often.")
def serve(host: str, port: int, ping: str | None) -> NoReturn:
    """Serve with gunicorn, and print the URLs."""
    settings = common.load_settings()
    try:
        period = TASK_KEYS["every"].parse(ping) if ping else None
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--ping") from None
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        # Bound here, so that a port in use is one clear line, and the first ping finds it open.
        listener = socket.create_server((host.strip("[]"), port), family=family)
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise click.ClickException(
            f"Can't listen on {host}, port {port} ({cause}). Try another --port or --host."
        ) from None
    address, port = listener.getsockname()[:2]
    address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address, address)
    _print_urls(settings, f"http://{f'[{address}]' if ':' in address else address}:{port}")
    server = os.getpid()
    if period and settings.token and os.fork() == 0:
        listener.close()
        _ping(server, HTTPConnection(address, port, timeout=60), settings, period)
    listener.set_inheritable(True)
    os.environ["WEBCRON_TASKS"] = str(settings.tasks)
    options = ["--config=python:webcron.web.gunicorn_config", f"--bind=fd://{listener.fileno()}"]
    os.execv(sys.executable, [sys.executable, "-m", "gunicorn", *options, "webcron:create_app()"])


def _print_urls(settings: Settings, base: str) -> None:
    status = Status(settings)
    no_token = (
        [] if settings.token else [settings.missing_secret_message("TOKEN", MIN_TOKEN_LENGTH)]
    )
    common.print_problems(no_token + status.problems(setup_only=True), status.warnings())
    if settings.token:
        urls = public_urls(settings, base)
        click.echo(f"Give a monitor:  {urls['tick']}\nHealth:          {urls['health']}")
    click.echo(f"Dashboard:       {base}/  (the password is WEBCRON_PASSWORD, in .env)")


def _ping(server: int, connection: HTTPConnection, settings: Settings, period: float) -> NoReturn:
    due, reloader = time.monotonic(), SecretsReloader(settings)
    with suppress(KeyboardInterrupt):
        while os.getppid() == server:
            if time.monotonic() >= due:
                reloader.reload()
                with suppress(OSError, HTTPException):
                    connection.request("GET", f"/tick?{query_pair('token', settings.token or '')}")
                    if (response := connection.getresponse()).status != 200:
                        click.echo(f"ping: {response.read().decode().strip()}", err=True)
                connection.close()
                due = max(due + period, time.monotonic())
            time.sleep(min(0.2, max(0, due - time.monotonic())))
    os._exit(0)


@click.command()
@click.option(
    "--base",
    default="http://127.0.0.1:8000",
    show_default=True,
    callback=common.validate_base_url,
    help="The site's URL, with the middleware's prefix or the CGI script's path.",
)
@common.json_option
def urls(base: str, as_json: bool) -> None:
    """Show what to paste into a monitor or a page."""
    settings = common.load_settings()
    found = public_urls(settings, base)
    if not found["image"]:
        raise click.ClickException(settings.missing_secret_message("TOKEN", MIN_TOKEN_LENGTH))
    if as_json:
        common.print_json(found)
    else:
        click.echo("\n".join(f"{label}:\n  {text}" for label, text in labelled(found).items()))
