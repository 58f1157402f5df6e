"""Every bar of the effect charts, against the bin table and the training rows."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.evaluation.helpers import (
    IRREGULAR_ROW_COUNT,
    MISSING_CODES,
    build_irregular_explainer,
    compute_summary,
    make_irregular_data,
)
from tests.helpers import get_channel_matrix

pytestmark = pytest.mark.slow


def select_bar_rows(bar, values):
    if bar["kind"] in ("range", "value"):
        return (bar["lower"] <= values) & (values < bar["upper"]) & ~values.isin(MISSING_CODES)
    if bar["kind"] in ("code", "level"):
        return values == bar.get("value", bar["label"])
    return values.isna() & (bar["kind"] == "missing")


def look_up_effects(bin_table, name, values):
    """Return the effect of each distinct value in bins.csv."""
    bins = bin_table[bin_table["feature"] == name]
    if not len(bins):
        return np.zeros(1)
    by_label = bins.set_index("bin")["f"]
    ranges = bins.dropna(subset="lower")

    def look_up_effect(value):
        if pd.isna(value):
            return by_label["(missing)"]
        if isinstance(value, str):
            return by_label[value]
        return ranges["f"].iloc[np.searchsorted(ranges["lower"], value, "right") - 1]

    return np.array(list(map(look_up_effect, values.unique())))


def get_bar_values(bars, kind):
    return [bar["value"] for bar in bars if bar["kind"] == kind]


@settings(max_examples=4)
@given(seed=st.integers(0, 1000))
@pytest.mark.parametrize("kind", ["gam", "ebm", "stumps", "logistic", "lgbm"])
def test_effect_bars_match_contributions_of_their_rows(kind, seed):
    X, y = make_irregular_data(seed)
    explainer = build_irregular_explainer(kind, X, y)
    shapes = compute_summary(explainer, X, target=None)["shapes"]
    explanation = explainer.explain(X)
    f = explanation.contributions
    channels = {
        name: pd.DataFrame(get_channel_matrix(explanation, name), X.index, X.columns)
        for name in "IDM"
    }
    # A bar's channels do not account for sparse regions.
    has_combination = explanation.n_combinations > 0
    for name, bars in shapes.items():
        values = X[name]
        is_unassigned = pd.Series(True, X.index)
        scale = np.ptp(f[name]) + 1e-9
        for bar in sorted(bars, key=lambda bar: bar["kind"] == "others"):
            mask = is_unassigned.copy() if bar["kind"] == "others" else select_bar_rows(bar, values)
            is_unassigned &= ~mask
            assert bar["training_rows"] == pytest.approx(mask.sum())
            assert bar["kind"] != "range" or bar["training_rows"] < IRREGULAR_ROW_COUNT / 6
            if not mask.any():
                continue
            is_approximate = bar["kind"] == "range" and kind != "lgbm"
            tolerance = scale * (0.15 if is_approximate else 1e-6)
            assert bar["f"] == pytest.approx(f[name][mask].mean(), abs=tolerance)
            if kind == "lgbm" or not has_combination[mask].any():
                for channel, table in channels.items():
                    assert bar[channel] == pytest.approx(table[name][mask].mean(), abs=tolerance)
            if kind in ("gam", "ebm", "stumps"):
                effects = look_up_effects(explainer.bins, name, values[mask])
                assert bar["least"] - 1e-9 <= min(effects.min(), bar["f"])
                assert bar["most"] + 1e-9 >= max(effects.max(), bar["f"])
                extremes = (effects.min(), effects.max())
                assert is_approximate or (bar["least"], bar["most"]) == pytest.approx(extremes)
        assert not is_unassigned.any()

    assert get_bar_values(shapes["term"], "value") == [36, 60]
    assert get_bar_values(shapes["flag"], "value") == [0, 1]
    assert get_bar_values(shapes["months"], "code") == MISSING_CODES
    numeric_bar_count = sum(bar["kind"] in ("value", "range") for bar in shapes["months"])
    assert numeric_bar_count == X["months"].nunique() - len(MISSING_CODES)
    means = f["city"].groupby(X["city"]).mean().abs()
    labels = [bar["label"] for bar in shapes["city"] if bar["kind"] == "level"]
    assert means.drop(labels).max() <= means[labels].nlargest(14).min() + 1e-9
