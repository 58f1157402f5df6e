"""The bins of a training histogram."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from triad_mlflow.core.histogram import build_histogram


@given(
    seed=st.integers(0, 1000),
    skew=st.floats(0.1, 4),
    scale=st.sampled_from([1e-9, 1.0, 1e9]),
    outlier_count=st.sampled_from([0, 100]),
)
def test_histogram_skewed_values_bins_follow_quantiles(seed, skew, scale, outlier_count):
    values = scale * np.random.default_rng(seed).lognormal(0, skew, 3000)
    outliers = np.full(outlier_count, scale * 1e12)
    histogram = build_histogram(np.append(values, outliers), (), None)

    deciles = np.quantile(values, np.arange(1, 10) / 10)
    np.testing.assert_allclose(histogram.count_below(deciles), np.arange(1, 10) * 300, atol=20)
    assert (histogram.upper[:-1] <= histogram.lower[1:]).all()
    assert not np.isin(values, histogram.lower).any()


@given(
    st.lists(st.floats(-1e30, 1e30) | st.integers(-5, 5) | st.just(np.nan), min_size=1, max_size=60)
)
def test_histogram_any_values_counts_each_in_one_bin(values):
    values = np.array(values, float)
    histogram = build_histogram(values, (), None)

    is_in_bin = (values[:, None] >= histogram.lower) & (values[:, None] < histogram.upper)
    np.testing.assert_array_equal(is_in_bin.sum(axis=0), histogram.counts)
    assert histogram.total_count == len(values)
