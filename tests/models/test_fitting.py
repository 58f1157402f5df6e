"""`fit_lgbm`, `fit_lgbm_gam` and `is_additive`."""

import numpy as np
import pandas as pd
import pytest

import triad_mlflow as triad
from tests.models.helpers import CREDIT_X, CREDIT_Y, SYNTHETIC_SCORE, build_explainer
from tests.models.helpers import SYNTHETIC_X as X
from tests.models.helpers import SYNTHETIC_Y as Y


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (
            np.random.default_rng(0).gamma(2, np.exp(SYNTHETIC_SCORE / 2)),
            {},
            "objective='regression'",
        ),
        (np.ones(len(X)), {}, "exactly two"),
        (np.where(Y == 1, np.nan, X["x1"] > 0), {}, "missing or infinite"),
        (Y, {"pos_label": "bad"}, "'bad' is not a value of the target"),
        (Y, {"num_leafs": 4}, "Did you mean 'num_leaf"),
        (Y, {"n_bags": 201}, "2 to 200"),
        (Y, {"sample_weight": -Y}, "not negative"),
    ],
)
def test_fit_lgbm_gam_invalid_argument_raises(y, options, message):
    with pytest.raises(ValueError, match=message):
        triad.fit_lgbm_gam(X, y, **options)


def test_fit_lgbm_gam_accepts_parameter_alias_and_pos_label():
    labels = np.where(Y == 1, "bad", "good")
    fit = triad.fit_lgbm_gam(X, labels, pos_label="bad", n_estimators=7, n_bags=2)
    assert fit.booster.num_trees() == 7
    assert len(fit.bag_boosters) == 2
    assert np.corrcoef(triad.TriadExplainer(fit).probability(X), Y)[0, 1] > 0.2


@pytest.mark.parametrize(
    "names", [["a b", "a_b", 'q":[,]{}'], ["收入", "<script>", "=1+1"], [2, 0, 1]]
)
def test_fit_lgbm_gam_any_column_names_are_matched_in_any_order(names):
    frame = X.set_axis(names, axis=1)
    fit = triad.fit_lgbm_gam(frame, Y, n_bags=2, num_iterations=30)
    explainer = triad.TriadExplainer(fit, missing_codes={names[0]: [-9]})
    assert explainer.explain(frame[:1]).channels["feature"].tolist() == names
    reordered = explainer.explain(frame[sorted(names)])
    pd.testing.assert_frame_equal(reordered.channels, explainer.explain(frame).channels)


def test_fit_lgbm_gam_sample_weight_centres_contributions_and_is_required_again():
    weights = np.where(Y == 1, 10.0, 1.0)
    fit = triad.fit_lgbm_gam(X, Y, sample_weight=weights, n_bags=3, num_iterations=40)
    contributions = triad.TriadExplainer(fit).explain(X).contributions
    np.testing.assert_allclose(np.average(contributions, axis=0, weights=weights), 0, atol=1e-12)
    assert build_explainer(fit.booster, X, Y, n_bags=3, sample_weight=weights).mode == "exact"
    with pytest.raises(ValueError, match="sample_weight"):
        build_explainer(fit.booster, X, Y, n_bags=3)


@pytest.mark.parametrize("learning_rate", [0.5, 1.5])
def test_fit_lgbm_with_goss_is_accepted(learning_rate):
    goss = {"data_sample_strategy": "goss", "top_rate": 0.5, "other_rate": 0.45}
    fit = triad.fit_lgbm(
        CREDIT_X, CREDIT_Y, n_bags=2, num_iterations=20, learning_rate=learning_rate, **goss
    )
    actual = triad.TriadExplainer(fit).probability(CREDIT_X)
    np.testing.assert_array_equal(actual, fit.booster.predict(CREDIT_X))


def test_is_additive_accepts_fit_result(fits):
    assert triad.is_additive(fits["gam"])
    assert not triad.is_additive(fits["lgbm"])


def test_is_additive_unsupported_type_raises():
    with pytest.raises(ValueError, match=r"Expected a LightGBM Booster.*got str"):
        triad.is_additive("model.txt")
