"""Formatting numbers near a limit, and long names."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from triad_mlflow.reporting.formatting import format_percent_near_bound, truncate_names


@pytest.mark.parametrize(
    ("value", "expected"), [(0.29996, "29.996%"), (0.3, "30.0%"), (0.31234, "31.2%")]
)
def test_format_percent_near_bound_shows_which_side(value, expected):
    assert format_percent_near_bound(value, 0.3) == expected


@given(
    st.lists(st.text("ab_", max_size=4), min_size=1, unique=True),
    st.integers(0, 40),
    st.integers(0, 40),
    st.integers(8, 38),
)
def test_truncate_names_shared_ends_stay_distinct(
    middles, prefix_length, suffix_length, max_length
):
    names = ["x" * prefix_length + middle + "y" * suffix_length for middle in middles]
    labels = truncate_names(names, max_length)
    assert len(set(labels)) == len(labels)
    assert max(map(len, labels)) <= max_length
