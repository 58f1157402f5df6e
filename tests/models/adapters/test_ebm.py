"""Explainable Boosting Machines, compared with their own scores and tables."""

import copy
from functools import cache

import numpy as np
import pandas as pd
import pytest
from interpret.glassbox import (
    ExplainableBoostingClassifier,
    ExplainableBoostingRegressor,
    merge_ebms,
)
from interpret.privacy import DPExplainableBoostingClassifier

import triad_mlflow as triad
from tests.helpers import POLICY, QUICK_EBM, get_channel_matrix, sum_channels
from tests.models import kinds
from tests.models.helpers import (
    CREDIT_X,
    CREDIT_Y,
    ZERO_FILLED,
    get_internal_model,
    reconstruct_score,
)
from tests.models.kinds import IS_BAD
from tests.models.reference_contributions import (
    build_equal_split_matrix,
    compute_detrended_bag_variance,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:interpret")

X, Y, TRUE_SCORE, _ = triad.synthetic.make_interacting(1500)
X = X.assign(
    x1=X["x1"].mask(X.index % 7 == 0),
    level=pd.Categorical(np.array([1.0, 2.5, 3.0])[np.digitize(X["x2"], [-2, 2])]),
    flag=pd.Categorical(X["x2"] > 1),
    count=np.digitize(X["x0"], [-2, -1, 0, 1]) ** 2,
)
# Plain dtypes, nulls in a column that had none, an unseen category and a value out of range.
X_TEST = X[:300].astype({"level": float, "flag": bool})
X_TEST["x0"] = X_TEST["x0"].mask(X_TEST.index % 5 == 0)
X_TEST.loc[:10, ["level", "x2"]] = 9.0, 50.0
INTERACTIONS = [(0, 1), (1, 3), (0, 1, 2)]


def fit_ebm(X=X, y=Y, sample_weight=None, bags=None, **params):
    model = kinds.make_ebm(**{"outer_bags": 4} | params)
    return model.fit(X, y, sample_weight=sample_weight, bags=bags)


@cache
def get_interaction_ebm():
    return fit_ebm(interactions=INTERACTIONS, max_rounds=600)


def get_term_channel(explanation, channel):
    """Return one channel as an array of shape (rows, terms)."""
    return explanation.term_channels[channel].to_numpy().reshape(len(explanation), -1)


def get_bin_variance(explainer, term):
    return explainer.bins.loc[explainer.bins["term"] == term, "v"]


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["separate", "low", "high", "gain"])
def test_term_channels_sum_to_eval_terms(missing):
    model = fit_ebm(missing=missing, interactions=INTERACTIONS)
    explanation = triad.TriadExplainer(model).explain(X_TEST)
    actual = sum(get_term_channel(explanation, channel) for channel in "IDM")
    np.testing.assert_allclose(actual, model.eval_terms(X_TEST), atol=1e-12)
    np.testing.assert_allclose(explanation.output, model.predict_proba(X_TEST)[:, 1], atol=1e-12)
    assert explanation.term_channels["term"].unique().tolist() == model.term_names_


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["rmse", "poisson_deviance", "gamma_deviance"])
def test_regressor_channels_sum_to_prediction_through_link(objective):
    model = ExplainableBoostingRegressor(**QUICK_EBM, outer_bags=4, objective=objective)
    model.fit(X, np.exp(TRUE_SCORE / 2))
    score = reconstruct_score(triad.TriadExplainer(model).explain(X_TEST))
    actual = score if objective == "rmse" else np.exp(score)
    np.testing.assert_allclose(actual, model.predict(X_TEST), rtol=1e-10)


def test_interaction_term_is_attributed_to_its_missing_features():
    model = get_interaction_ebm()
    term_scores = model.eval_terms(X_TEST)
    is_missing = X_TEST.isna().to_numpy()
    expected = np.zeros(X_TEST.shape)
    for row, term in np.ndindex(term_scores.shape):
        features = list(model.term_features_[term])
        recipients = [feature for feature in features if is_missing[row, feature]] or features
        expected[row, recipients] += term_scores[row, term] / len(recipients)

    explanation = triad.TriadExplainer(model).explain(X_TEST)
    np.testing.assert_allclose(sum_channels(explanation), expected, atol=1e-12)
    assert not get_channel_matrix(explanation, "M")[~is_missing].any()
    for channel in "IDM":
        assert (get_channel_matrix(explanation, channel) * expected >= -1e-24).all()


@pytest.mark.slow
def test_pair_split_half_divides_each_channel_equally():
    model = fit_ebm(interactions=[(0, 1), (1, 3)], max_rounds=600)
    explanation = triad.TriadExplainer(model, pair_split="half").explain(X_TEST)
    for channel in "IDM":
        expected = get_term_channel(explanation, channel) @ build_equal_split_matrix(model)
        np.testing.assert_allclose(get_channel_matrix(explanation, channel), expected, atol=1e-12)
    assert get_channel_matrix(explanation, "M")[X_TEST.notna()].any()


def test_variance_plain_weights_use_outer_bag_variance():
    model = get_interaction_ebm()
    actual = get_bin_variance(triad.TriadExplainer(model, weights="plain"), "x0")
    np.testing.assert_allclose(actual, model.standard_deviations_[0][:-1] ** 2)


def test_variance_calibrated_weights_use_scaled_detrended_variance():
    model = get_interaction_ebm()
    actual = get_bin_variance(triad.TriadExplainer(model, weights="calibrated"), "x0")
    np.testing.assert_allclose(actual, 1.5 * compute_detrended_bag_variance(model, 0), atol=1e-15)


def test_variance_scale_follows_validation_size():
    explainer = triad.TriadExplainer(fit_ebm(validation_size=0.5))
    assert get_internal_model(explainer).replicas.variance_scale == pytest.approx(4 / 3)


def test_variance_scale_follows_custom_bags():
    row_count = len(CREDIT_X)
    halves = [np.random.default_rng(seed).permutation(row_count) % 2 for seed in range(4)]
    bags = np.where(np.transpose(halves), 1, -1).astype(np.int8)  # -1 is a validation row.
    model = fit_ebm(CREDIT_X, CREDIT_Y, bags=bags)
    actual = get_bin_variance(triad.TriadExplainer(model), "Time")
    np.testing.assert_allclose(actual, 4 / 3 * compute_detrended_bag_variance(model, 1), atol=1e-15)


def test_explainer_custom_bags_without_validation_rows_raise():
    model = fit_ebm(CREDIT_X, CREDIT_Y, bags=np.ones((len(CREDIT_X), 4), np.int8))
    with pytest.raises(ValueError, match="no bag leaves rows out"):
        triad.TriadExplainer(model)


def test_explainer_without_reference_approximates_explainer_with_reference():
    actual = triad.TriadExplainer(get_interaction_ebm())
    expected = triad.TriadExplainer(get_interaction_ebm(), X_ref=X, y_ref=Y)
    weight_differences = get_channel_matrix(actual.explain(X), "w") - get_channel_matrix(
        expected.explain(X), "w"
    )
    assert np.abs(weight_differences).mean() < 0.01
    np.testing.assert_array_equal(
        get_channel_matrix(actual.explain(X_TEST), "oov"),
        get_channel_matrix(expected.explain(X_TEST), "oov"),
    )
    np.testing.assert_allclose(
        actual.state.profile.baselines["population"],
        expected.state.profile.baselines["population"],
        atol=1e-10,
    )


def test_explainer_array_input_and_excluded_main_terms_are_supported():
    frame = X[["x0", "x1", "x2"]]
    array = frame.to_numpy()
    model = fit_ebm(array, exclude=[0, 2], interactions=[(0, 1)])
    actual = triad.TriadExplainer(model).explain(array).score
    np.testing.assert_allclose(actual, model.decision_function(array))
    assert triad.TriadExplainer(model, X_ref=frame).feature_names == ["x0", "x1", "x2"]


def test_explainer_category_without_term_requires_reference():
    model = fit_ebm(exclude=["level"], interactions=0)
    assert not triad.TriadExplainer(model, X_ref=X).explain(X).channels["oov"].any()
    with pytest.raises(ValueError, match="no term for 'level'"):
        triad.TriadExplainer(model)


def test_explainer_fractional_sample_weights_require_reference():
    weights = np.random.default_rng(0).uniform(0.001, 0.002, len(X))
    model = fit_ebm(sample_weight=weights)
    with pytest.raises(ValueError, match=r"sample weights.*X_ref"):
        triad.TriadExplainer(model)
    explanation = triad.TriadExplainer(model, X_ref=X, sample_weight=weights).explain(X)
    assert get_channel_matrix(explanation, "w")[:, X.columns.get_loc("level")].mean() > 0.5


ROUNDED = ZERO_FILLED.assign(
    Amount=ZERO_FILLED["Amount"].round(-1), Income=ZERO_FILLED["Income"] // 2
)
FINE_BIN_PARAMS = {"max_bins": 1024, "outer_bags": 2, "interactions": 0}


def test_explainer_repeated_values_are_not_read_as_sample_weights():
    triad.TriadExplainer(fit_ebm(ROUNDED, IS_BAD, **FINE_BIN_PARAMS))


@pytest.mark.parametrize(
    "weights",
    [np.where(IS_BAD, 1, 10), np.full(len(IS_BAD), 3)],
    ids=["negative class", "all rows"],
)
def test_explainer_integer_sample_weights_require_reference(weights):
    model = fit_ebm(ROUNDED, IS_BAD, sample_weight=weights, **FINE_BIN_PARAMS)
    with pytest.raises(ValueError, match=r"sample weights.*X_ref"):
        triad.TriadExplainer(model)
    explainer = triad.TriadExplainer(
        model, X_ref=ROUNDED, y_ref=IS_BAD, sample_weight=weights, reasons=POLICY
    )
    assert explainer.state.profile.row_count == len(ROUNDED)


@pytest.mark.parametrize(
    ("make_model", "options", "message"),
    [
        (lambda: fit_ebm(outer_bags=1), {}, "one outer bag"),
        (lambda: fit_ebm(validation_size=0), {}, "validation_size=0"),
        (lambda: copy.deepcopy(get_interaction_ebm()).monotonize("x1"), {}, "monotonize"),
        (lambda: merge_ebms([fit_ebm(), fit_ebm(random_state=1)]), {}, "merge_ebms"),
        (lambda: DPExplainableBoostingClassifier(max_rounds=2).fit(X[["x0"]], Y), {}, "private"),
        (lambda: fit_ebm(y=np.digitize(TRUE_SCORE, [-1, 1]), interactions=0), {}, "Multiclass"),
        (ExplainableBoostingClassifier, {}, "not fitted"),
        (get_interaction_ebm, {"mode": "shap"}, "an EBM is explained exactly"),
        (get_interaction_ebm, {"X_ref": X.assign(x2=X["x2"] + 2)}, "a range of 'x2'"),
        (get_interaction_ebm, {"missing_codes": {"x0": [-9]}}, "needs X_ref"),
    ],
)
def test_explainer_unsupported_ebm_or_option_raises(make_model, options, message):
    model = make_model()
    with pytest.raises(ValueError, match=message):
        triad.TriadExplainer(model, **options)
