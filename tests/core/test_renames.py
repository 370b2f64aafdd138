"""Which task is which, after edits of the tasks file."""

import pytest

from tests.support.simulator import parse
from webcron.core.reconcile import apply_file
from webcron.core.state import State


def load(state, entries, now=1000):
    """`b<a` is the task b, renamed from a."""
    pairs = (entry.partition("<")[::2] for entry in entries.split())
    tasks = [
        {"name": name, "every": "1h", "command": "x"} | ({"renamed_from": old} if old else {})
        for name, old in pairs
    ]
    apply_file(state, parse(*tasks), now)
    return state


@pytest.mark.parametrize(
    ("files", "minutes_between", "first_task_is", "others"),
    [
        (["a", "b<a"], 1, "b", []),
        (["a", "b", "b<a"], 1, "b", []),
        (["a", "b<a", "c<b"], 1, "c", []),
        (["a", "b<a", "a<b", "b<a"], 90, "b", []),
        (["a", "b<a", "b<a a"], 1, "b", ["a"]),
        (["a", "b<a", "b<a a", "b<a"], 1, "b", ["a"]),
        (["a", "b<a", "", "a", "", "b<a"], 1, "b", ["a"]),
        (["a", "b<a", "", "a", "b<a"], 1, "b", ["a"]),
        (["a", "b<a a"], 1, "b", ["a"]),
        (["a", "b<a a", "b<a a c<a"], 1, "b", ["a", "c"]),
        (["a b", "b<a a<b"], 1, "b", ["a"]),
        (["a b", "b<a a<b", "a b", "b<a a<b"], 1, "b", ["a"]),
        (["a", "b<a a", "c<b a", "b<a a", "c<b a"], 1, "c", ["a"]),
        (["a", "b<a", "a c<b"], 1, "c", ["a"]),
        (["a b", "b<a c<b"], 1, "b", ["c"]),
        (["a", "b<a", "a"], 59, "a", []),
        (["a", "b<a", "a", "b<a"], 59, "b", []),
        (["a", "b<a", "a"], 61, "b", ["a"]),
        (["a", "b<a", "a", "b<a"], 61, "b", ["a"]),
    ],
)
def test_a_rename_is_applied_once(files, minutes_between, first_task_is, others):
    state = load(State(), files[0])
    first = state.tasks["a"].id
    for number, entries in enumerate(files[1:], 1):
        load(state, entries, 1000 + number * minutes_between * 60)
    assert state.by_id(first).task.name == first_task_is
    assert [name for name, one in state.tasks.items() if one.id != first] == others


@pytest.mark.parametrize(
    ("entries", "names"), [("b<a a<b", "bac"), ("b<a c<b d<c", "bcd"), ("b<a c<b", "abc")]
)
def test_a_task_with_a_past_gives_up_its_name_only_if_it_is_renamed_too(entries, names):
    state = load(State(), "a b c")
    state.tasks = {name: one.with_last_run(outcome="ok") for name, one in state.tasks.items()}
    ids = [one.id for one in state.tasks.values()]
    assert "".join(map(load(state, entries).name_for_id, ids)) == names


@pytest.mark.parametrize(
    ("files", "owner"), [(["a", "b", "b<a"], "b"), (["a", "b<a", "b<a a", "b<a"], "a")]
)
def test_a_removed_tasks_runs_go_to_a_task_that_is_renamed_from_it_afterwards(files, owner):
    state = State()
    for number, entries in enumerate(files):
        load(state, entries, 1000 + number)
        state.tasks = {name: one.with_last_run(outcome="ok") for name, one in state.tasks.items()}
    assert state.owner(state.tasks["a"].id, ["a"]).task.name == owner


def test_an_old_name_can_be_given_up_a_second_time():
    state = State()
    for day, entries in enumerate(["a", "b<a", "b a"]):
        load(state, entries, 1000 + day * 86400)
    second = state.tasks["a"].id
    assert load(state, "b c<a a", 10**6).name_for_id(second) == "c"


def test_an_id_can_be_foreseen_and_is_never_used_again():
    first = load(state := State(), "a").tasks["a"].id
    assert load(State(), "b a", now=2000).tasks["a"].id == first != "a"
    state.tasks.clear()
    assert load(state, "a").tasks["a"].id != first and state.by_id(first) is None
