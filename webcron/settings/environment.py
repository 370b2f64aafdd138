"""The environment, with .env as the fallback for each variable."""

import io
import json
import os
from pathlib import Path

from dotenv.main import resolve_variables
from dotenv.parser import Binding, parse_stream

_CGI_REQUEST = ("HTTP_", "REDIRECT_", "REQUEST_", "REMOTE_", "QUERY_STRING", "GATEWAY_INTERFACE")


def read_environment(env_file: Path) -> tuple[dict[str, str], list[str]]:
    """The variables, and warnings about the file."""
    environment = dict(os.environ)
    if "GATEWAY_INTERFACE" in environment:
        # CGI puts the request there: the token, cookies, and a visitor's "Proxy" header.
        environment = {k: v for k, v in environment.items() if not k.startswith(_CGI_REQUEST)}
    try:
        raw = env_file.read_bytes()
        text = raw.decode(json.detect_encoding(raw), errors="surrogateescape")
    except FileNotFoundError:
        return environment, []
    except (OSError, UnicodeError) as error:
        return environment, [f"{env_file} can't be read: {getattr(error, 'strerror', 'not text')}."]
    lines = list(parse_stream(io.StringIO(text, newline=None)))
    bad = [line for line in lines if line.error or (line.key and line.value is None)]
    bad += [line for line in lines if "\0" in line.original.string]
    as_written = {line.key: line.value for line in lines if line.key and line not in bad}
    values = dict(resolve_variables(as_written.items(), override=False))
    # dotenv turns an unset ${DATABASE_URL} into nothing, which would mean the default store.
    values["WEBCRON_STORE"] = as_written.get("WEBCRON_STORE")
    found = {name: value for name, value in values.items() if value is not None and "=" not in name}
    warnings = [f".env, line {_line_number(line)}: write it as NAME=value" for line in bad]
    return found | environment, warnings


def _line_number(line: Binding) -> int:
    text = line.original.string  # It begins with the blank lines above it.
    return line.original.line + text[: -len(text.lstrip())].count("\n")
