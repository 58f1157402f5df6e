"""The waterfall chart of one row."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import get_channel_matrix


def get_labels(axes):
    return [label.get_text() for label in axes.get_yticklabels()]


def test_plot_waterfall_bars_run_from_intercept_to_score(explainer, holdout):
    explanation = explainer.explain(holdout[:1].assign(annual_income=1e9, bureau_score=np.nan))
    axes = explanation.plot_waterfall(0, max_features=6)
    information, missingness, density = axes.containers
    starts = [bar.get_x() for bar in information]
    ends = [bar.get_x() + bar.get_width() for bar in density]
    np.testing.assert_allclose(starts, [explanation.intercept, *ends[:-1]])
    assert ends[-1] == pytest.approx(explanation.score[0])
    order = np.argsort(-explanation.contributions.abs().iloc[0].to_numpy(), kind="stable")[:6]
    for bars, channel in [(information, "I"), (density, "D"), (missingness, "M")]:
        widths = [bar.get_width() for bar in bars][:6]
        np.testing.assert_allclose(
            widths, get_channel_matrix(explanation, channel)[0, order], atol=1e-12
        )

    labels = get_labels(axes)
    assert {"annual_income = 1,000,000,000 *", "bureau_score = missing"} <= set(labels)
    assert labels[-1] == "other (4)"
    assert density[0].get_hatch()
    assert density[0].get_facecolor()[3] < information[0].get_facecolor()[3] == 1
    assert ("approximate" in axes.get_title("left")) == explanation.approximate


@pytest.mark.slow
def test_plot_waterfall_channel_option_includes_its_largest_feature(explainers, holdout):
    explanation = explainers["gam"].explain(holdout.assign(years_employed=np.nan))
    magnitudes = explanation.contributions.abs()
    ranks = magnitudes.rank(axis=1, ascending=False)["years_employed"]
    feature_index = magnitudes.columns.get_loc("years_employed")
    has_largest_missingness = (
        np.abs(get_channel_matrix(explanation, "M")).argmax(axis=1) == feature_index
    )
    row_index = int((ranks * has_largest_missingness).argmax())
    for channel in (None, "M"):
        labels = get_labels(explanation.plot_waterfall(row_index, 2, channel=channel))
        assert ("years_employed = missing" in labels) == bool(channel)


@pytest.mark.slow
def test_plot_waterfall_in_threads_draws_distinct_figures(explainers, holdout, tmp_path):
    explanation = explainers["gam"].explain(holdout[:4])

    def save_figure(index):
        explanation.plot_waterfall(index).figure.savefig(tmp_path / f"{index}.png")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(save_figure, range(4)))
    assert len({path.read_bytes() for path in tmp_path.iterdir()}) == 4


def test_plot_waterfall_row_out_of_range_raises(explainers, holdout):
    with pytest.raises(ValueError, match="outside the 4 explained rows"):
        explainers["gam"].explain(holdout[:4]).plot_waterfall(4)
