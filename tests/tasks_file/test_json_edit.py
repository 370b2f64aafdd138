"""Changing JSON text in place."""

import json

from hypothesis import given
from hypothesis import strategies as st

from webcron.tasks_file import jsonc
from webcron.tasks_file.json_edit import Container

GAPS = st.sampled_from(["", " ", "\n  ", "\r\n", " // c, ]\n", "/* c, } */"])
VALUES = st.sampled_from(["1", '"a, \\"]//"', '{"k": [1, {}] }', "[]", "null"])


@given(st.lists(st.tuples(GAPS, VALUES, GAPS), max_size=3), st.booleans(), GAPS, st.data())
def test_editing_text_keeps_the_other_values_and_all_comments(items, trailing, gap, data):
    text = "[" + ",".join(map("".join, items)) + "," * (trailing and bool(items)) + gap + "]"
    values, container = jsonc.parse(text), Container(text)
    edits = [(container.extended(["7", "8"]), [*values, 7, 8])]
    if items:
        at = data.draw(st.integers(0, len(items) - 1))
        edits.append((container.without(container.items[at]), values[:at] + values[at + 1 :]))
    for edited, expected in edits:
        assert edited.count(" c, ") == text.count(" c, ")
        assert (jsonc.parse if trailing or " c, " in text else json.loads)(edited) == expected
