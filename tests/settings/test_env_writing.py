"""Changing one variable in .env."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from dotenv import dotenv_values
from hypothesis import example, given
from hypothesis import strategies as st

from webcron.settings.env_file import MAX_VALUE_SIZE, set_variable
from webcron.settings.environment import read_environment
from webcron.store import StoreError

PIECES = st.sampled_from([*"${}:-'\"\\\n\r #=n`\x85", "${A}", "${NO}", "${:-"])


@given(st.lists(PIECES | st.characters(codec="utf-8", min_codepoint=1)).map("".join))
@example("${A} ${NO} $${A} ${A:-x} '\"\\n\r\n\r # é\\")
def test_any_value_comes_back_exactly(tmp_path, value):
    (path := tmp_path / ".env").write_text("A=1\nKEY=old\nZ=\"2\"\nY='3'\n")
    set_variable(path, "KEY", value)
    found = read_environment(path)
    assert found.variables["KEY"] == value and not found.warnings
    assert dotenv_values(path) == {"A": "1", "KEY": value, "Z": "2", "Y": "3"}


@pytest.mark.parametrize(
    ("before", "value", "after"),
    [
        ("A=1", "x", "A=1\nKEY='x'\n"),
        ("# KEY\r\n\r\nexport KEY=1\r\nB=${KEY}", "x", "# KEY\r\n\r\nKEY='x'\nB=${KEY}"),
        ("KEY=1\nnot a line\nKEY='2\n3'\n", "x", "KEY='x'\nnot a line\n"),
        ("A='\nKEY=1\n'\n\nKEY=2\n# café\n", None, "A='\nKEY=1\n'\n\n# café\n"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_the_other_lines_stay(tmp_path, before, value, after, encoding):
    (shared := tmp_path / "shared").write_bytes(before.encode(encoding))
    (path := tmp_path / ".env").symlink_to(shared)
    set_variable(path, "KEY", value)
    assert shared.read_bytes() == after.encode(encoding) and shared.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("before", "value", "why"),
    [("A='1\n", "#", "unclosed"), ("", "\0", "NUL"), ("", "é" * MAX_VALUE_SIZE, "16 KB")],
    ids=["quote", "NUL", "size"],
)
def test_what_would_not_come_back_is_refused(tmp_path, before, value, why):
    (path := tmp_path / ".env").write_text(before)
    with pytest.raises(StoreError, match=why):
        set_variable(path, "KEY", value)
    assert path.read_text() == before


def test_no_change_is_lost_to_another(tmp_path):
    path, names = tmp_path / ".env", [f"KEY{number}" for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda name: set_variable(path, name, name), names))
    assert dotenv_values(path) == {name: name for name in names}
