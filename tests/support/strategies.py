"""Random values for the keys of a tasks file."""

from hypothesis import strategies as st

FRAGMENTS = st.sampled_from([*"0123456789*/-,#L?: .@hmsdT+", "mon", "jan", "2027-", "pm", "٣", "²"])
WORDS = st.lists(FRAGMENTS, max_size=8).map("".join)
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9) | WORDS,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=4,
)
