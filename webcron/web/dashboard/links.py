"""Links from a message to the part of Settings that deals with it."""

import re

from flask import g, url_for


def secrets_link(message: str) -> str | None:
    """The link to Secrets, if `message` says that one is not set."""
    is_unset = re.search(r"\$\{(?!WEBCRON_)\w+\} is not set", message)
    return url_for("settings.index", _anchor="secrets") if is_unset and g.settings.edit else None
