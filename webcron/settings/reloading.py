"""Keeping a server's token, page key and password up to date with .env."""

import os
from contextlib import suppress

from webcron.settings import Settings
from webcron.settings.environment import read_environment

CHECK_EVERY = 0.5
NAMES = ("WEBCRON_TOKEN", "WEBCRON_PAGE_KEY", "WEBCRON_PASSWORD")


class SecretsReloader:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._content: bytes | None = None
        # The `flask` command, or the app itself, may have copied .env into the environment.
        self._own = {name: os.environ[name] for name in NAMES if name in os.environ}
        in_file = self._in_file() if self._own else {}
        self._copied = [name for name, value in self._own.items() if in_file.get(name) == value]

    def _in_file(self) -> dict[str, str]:
        return read_environment(self._settings.env_file, ignoring=NAMES).variables

    def reload(self) -> None:
        content = b""
        with suppress(OSError):
            content = self._settings.env_file.read_bytes()
        if content != self._content:
            in_file = self._in_file()
            found = in_file | self._own | {n: in_file[n] for n in in_file.keys() & self._copied}
            self._settings.set_secrets({name: found.get(name, "") for name in NAMES})
            self._content = content
