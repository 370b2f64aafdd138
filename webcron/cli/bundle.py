"""`webcron bundle`: one zip to unpack on a shared host."""

import hashlib
import importlib.util
import re
import shutil
import stat
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path, PurePosixPath

import click

import webcron
from webcron.cli.common import load_settings, print_problems
from webcron.secrets import passwords_in
from webcron.store.files import open_private
from webcron.tasks_file import TasksFile, jsonc
from webcron.tasks_file.parse import parse_file
from webcron.tasks_file.writer import NO_TASKS, TasksFileEditor, decode
from webcron.text import plural

PRIVATE, PUBLIC = "webcron-private", "public_html/webcron"
# glibc 2.17, as on CentOS 7. For the first name, pip also takes wheels for older ones.
PLATFORMS = ("manylinux2014_x86_64", "manylinux_2_17_x86_64")


def _validate_python(_: click.Context, __: click.Parameter, version: str) -> str:
    found = re.fullmatch(r"(3\.([1-9][0-9]))(\.[0-9]+)?", version)
    if not found or int(found[2]) < 11:
        raise click.BadParameter("write the host's version, 3.11 or later, as in 3.12")
    return found[1]


@click.command()
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--python",
    default="3.11",
    show_default=True,
    metavar="VERSION",
    callback=_validate_python,
    help="The host's Python.",
)
def bundle(file: Path, python: str) -> None:
    """Make a zip to unpack on a shared host."""
    if file.suffix.lower() != ".zip" or not file.parent.is_dir():
        raise click.BadParameter("name a .zip in a folder that exists", param_hint="FILE")
    tasks = TasksFile(load_settings().tasks)
    raw = _without_samples(tasks)
    parsed = parse_file(raw, tasks.name)
    if problems := [one.message for one in parsed.problems if one.level == "problem"]:
        print_problems(problems, [])
        raise click.ClickException("No bundle was made: fix the tasks file first.")
    if any("$" not in one for one in _passwords(raw)):
        raise click.ClickException(
            "No bundle was made: a URL in the tasks file has a password, and a zip can be left "
            "where anybody finds it. Write ${NAME} in its place, and set NAME in the host's .env."
        )
    with tempfile.TemporaryDirectory() as folder:
        _install_dependencies(Path(folder), python)
        libraries = _read_folder(Path(folder))
    libraries |= _read_folder(Path(webcron.__file__).parent, "webcron/")
    _write_zip(file, _contents(libraries, raw, python))
    click.echo(f"Wrote {file}, for Python {python}, with {plural(len(parsed.tasks), 'task')}.")
    click.echo(_template("README.txt").decode(), nl=False)
    click.echo(
        f"Upload the scripts that your tasks run into {PRIVATE}/, and add their variables to the "
        ".env there: neither is in the bundle."
    )


def _without_samples(file: TasksFile) -> bytes:
    if file.missing:
        return NO_TASKS.encode()
    if file.error:
        raise click.ClickException(file.error)
    if file.parse().options is None:
        return file.raw
    editor = TasksFileEditor(Path(file.path))
    samples = jsonc.parse(Path(__file__).with_name("starter.json").read_bytes())["tasks"]
    for index, entry in reversed(list(enumerate(editor.entries))):
        if entry in samples:
            editor.remove(index)
    return editor.raw


def _passwords(raw: bytes) -> list[str]:
    urls = re.findall(r"""://[^\s"']+""", decode(raw)[0])
    return [password for url in urls for password in passwords_in(url.partition("?")[0])]


def _install_dependencies(folder: Path, python: str) -> None:
    from importlib import metadata  # Here, because it would slow the start of every command.

    if not importlib.util.find_spec("pip"):
        raise click.ClickException(f"This needs pip: run `{sys.executable} -m ensurepip`.")
    try:
        needs = metadata.requires("webcron") or []
    except metadata.PackageNotFoundError:
        raise click.ClickException("This needs a webcron that was installed with pip.") from None
    command = [sys.executable, "-P", "-m", "pip", "install", "--quiet", "--no-input", "--no-user"]
    command += ["--no-compile", "--retries=1", "--disable-pip-version-check", f"--target={folder}"]
    command += ["--only-binary=:all:", "--implementation=cp", f"--python-version={python}"]
    command += [f"--platform={platform}" for platform in PLATFORMS]
    command += [need for need in needs if not re.search(r";.*\bextra\b", need)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = "\n".join(f"  {line}" for line in done.stderr.strip().splitlines()[-3:])
        raise click.ClickException(
            f"pip could not get webcron's dependencies for Python {python}. Check the network, "
            f"and that --python is a released version. pip said:\n{said}"
        )
    shutil.rmtree(folder / "bin", ignore_errors=True)  # These name this computer's Python.


def _read_folder(folder: Path, prefix: str = "") -> dict[str, bytes]:
    return {
        prefix + path.relative_to(folder).as_posix(): path.read_bytes()
        for path in sorted(folder.rglob("*"))
        if path.is_file() and path.parent.name != "__pycache__"
    }


def _template(name: str) -> bytes:
    # Read as text, because a script with Windows line ends does not start.
    return (Path(__file__).with_name("bundle_files") / f"{name}.in").read_text().encode()


def _contents(libraries: dict[str, bytes], tasks: bytes, python: str) -> dict[str, bytes]:
    """In the order of unpacking: the guard before the tasks, the code before what starts it."""
    # Named for its contents, so that a later bundle neither mixes with it nor changes running code.
    digest = hashlib.sha256(b"".join(name.encode() + data for name, data in libraries.items()))
    lib = f"lib-{digest.hexdigest()[:8]}"
    start = _template("webcron_start.py").replace(b"@PYTHON@", python.encode())
    return {
        "webcron-README.txt": _template("README.txt"),
        f"{PRIVATE}/.htaccess": b"Require all denied\n",
        **{f"{PRIVATE}/{lib}/{name}": data for name, data in libraries.items()},
        f"{PRIVATE}/new/tasks.json": tasks,
        f"{PRIVATE}/webcron_start.py": start.replace(b"@LIBRARIES@", lib.encode()),
        # cPanel overwrites the first with a file that loads the one named in its settings.
        **dict.fromkeys(
            (f"{PRIVATE}/passenger_wsgi.py", f"{PRIVATE}/webcron_wsgi.py"),
            _template("passenger_wsgi.py"),
        ),
        f"{PRIVATE}/tmp/restart.txt": b"",  # Passenger restarts when this file's time changes.
        f"{PUBLIC}/.htaccess": _template("public.htaccess"),
        f"{PUBLIC}/index.html": _template("index.html"),
        f"{PUBLIC}/webcron.cgi": _template("webcron.cgi"),
    }


def _mode(name: str) -> int:
    mode = stat.S_IFDIR | 0o755 if name.endswith("/") else stat.S_IFREG | 0o644
    if name.startswith(f"{PRIVATE}/new/"):
        return mode & ~0o077
    return mode | 0o111 if name.endswith(".cgi") else mode


def _write_zip(file: Path, contents: dict[str, bytes]) -> None:
    entries: dict[str, bytes] = {}
    for name, data in contents.items():
        entries |= {f"{folder}/": b"" for folder in reversed(PurePosixPath(name).parents[:-1])}
        entries[name] = data
    del entries["public_html/"]  # Unpacking must not change the mode of the site's own folder.
    file.unlink(missing_ok=True)  # Or an earlier file's mode would stay.
    with open(file, "wb", opener=open_private) as output, zipfile.ZipFile(output, "w") as archive:
        for name, data in entries.items():
            entry = zipfile.ZipInfo(name, time.localtime()[:6])
            entry.create_system, entry.external_attr = 3, _mode(name) << 16  # 3 is Unix.
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED if data else zipfile.ZIP_STORED)
