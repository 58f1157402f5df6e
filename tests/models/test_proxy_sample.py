"""A proxy sample: reference rows from the training population that are not the training rows."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from optbinning import BinningProcess
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import triad_mlflow as triad
from tests.helpers import evaluate_batches
from tests.models import kinds
from tests.models.helpers import (
    CREDIT,
    CREDIT_Y,
    REFERENCE_MISMATCH,
    X_TRAIN,
    Y_TRAIN,
    ZERO_FILLED,
    assert_reference_verified,
    build_explainer,
    mark_slow_kinds,
    reload_explainer,
)
from tests.models.kinds import CREDIT_FEATURES, IS_BAD, KINDS, TEST_ROWS, TRAINING_ROWS
from triad_mlflow.evaluation.config import EvaluationConfig
from triad_mlflow.evaluation.policy import Policy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

X, Y, *_ = triad.synthetic.make_credit_portfolio(26_000)
TRAINING_ROW_COUNT = 2000
HOLDOUT = slice(-2000, None)  # Of X.
PROXY = slice(2000, 4400)  # Of RAW.
# The classifiers that record statistics of their training rows.
KINDS_WITH_STATISTICS = mark_slow_kinds(
    name for name, kind in KINDS.items() if kind.y is IS_BAD and name != "bins and dummies"
)


@cache
def fit_on_portfolio(name):
    """Return a model of this kind fitted on the first rows of X, and X with the model's dtypes."""
    if name == "lightgbm":
        frame = X.astype({"housing": "category", "purpose": "category"})
    else:
        frame = KINDS[name].typed(X)
    return KINDS[name].fit(frame[TRAINING_ROWS], Y[TRAINING_ROWS]), frame


def build_portfolio_explainer(name, reference_rows, seed=0):
    model, frame = fit_on_portfolio(name)
    return build_explainer(model, frame[reference_rows], Y[reference_rows], n_bags=None, seed=seed)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightgbm", "xgboost booster", "random forest", "logistic"])
def test_proxy_sample_density_mass_matches_training_rows(name):
    def compute_mean_density_mass(row_count, start_indices):
        masses = []
        for seed, start in enumerate(start_indices):
            explainer = build_portfolio_explainer(name, slice(start, start + row_count), seed)
            masses.append(triad.metrics.channel_mass(explainer.explain(X[HOLDOUT]))["D"])
        return np.mean(masses)

    # Each mass is the mean of two builds, because sampling noise can move a single one by 20%.
    expected = compute_mean_density_mass(TRAINING_ROW_COUNT, [0, 0])
    for size_ratio in (0.7, 1.5, 10):
        actual = compute_mean_density_mass(round(size_ratio * TRAINING_ROW_COUNT), [2000, 4000])
        assert actual == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("name", KINDS_WITH_STATISTICS)
def test_proxy_sample_is_scaled_to_training_row_count(name):
    X_ref = KINDS[name].typed(CREDIT_FEATURES[PROXY])
    n_bags = None if "ebm" in name else 2
    explainer = build_explainer(kinds.get_source_model(name), X_ref, IS_BAD[PROXY], n_bags)
    assert explainer.provenance["reference"] == "stand-in"
    histogram = explainer.state.statistics.histograms[0]
    tolerance = 0.1 if name == "undersampling, catboost" else 0.06
    assert histogram.total_count == pytest.approx(TRAINING_ROW_COUNT, rel=tolerance)


@pytest.mark.parametrize("name", KINDS_WITH_STATISTICS)
@pytest.mark.parametrize(
    "modify_rows",
    [lambda X: X.assign(Amount=X["Amount"] / 12), lambda X: X[X["Seniority"] < 6]],
    ids=["units", "population"],
)
def test_proxy_sample_with_other_units_or_population_raises(name, modify_rows):
    X_ref = modify_rows(KINDS[name].typed(CREDIT_FEATURES[TEST_ROWS]))
    with pytest.raises(ValueError, match=REFERENCE_MISMATCH):
        triad.TriadExplainer(kinds.get_source_model(name), X_ref=X_ref, y_ref=IS_BAD[X_ref.index])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        RandomForestClassifier(30, max_depth=2, random_state=0),
        RandomForestClassifier(10, max_depth=4, random_state=0),
        CalibratedClassifierCV(RandomForestClassifier(10, max_depth=4, random_state=0), cv=3),
        kinds.make_lightgbm(subsample=0.5, subsample_freq=1),
    ],
    ids=["shallow", "few trees", "folds", "bagged"],
)
def test_verification_subsampled_trees_verify_only_training_rows(model):
    frame = kinds.select_numeric_columns(X)
    model.fit(frame[TRAINING_ROWS], Y[TRAINING_ROWS])
    assert_reference_verified(build_explainer(model, frame[TRAINING_ROWS], Y[TRAINING_ROWS]))
    disjoint_samples = [slice(start, start + 2000) for start in range(2000, 12_000, 2000)]
    for sample in [slice(100, 2000), *disjoint_samples]:
        explainer = build_explainer(model, frame[sample], Y[sample])
        assert explainer.provenance["reference"] == "stand-in"


@pytest.mark.slow
def test_verification_inexact_lightgbm_counts_verify_training_rows():
    branch = pd.Series(np.random.default_rng(4).integers(150, size=len(CREDIT))).map("b{}".format)
    frame = CREDIT[:3500].drop(columns=["rownames", "Status", "Age", "Marital"])
    frame = frame.assign(branch=branch)
    y = CREDIT_Y[:3500]
    text_columns = kinds.get_text_columns(frame)
    scaler = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    steps = make_column_transformer(
        (scaler, list(kinds.select_numeric_columns(frame))),
        (BinningProcess(text_columns, categorical_variables=text_columns), text_columns),
    )
    model = make_pipeline(steps, kinds.make_lightgbm(n_estimators=100, learning_rate=0.05))
    assert_reference_verified(build_explainer(model.fit(frame, y), frame, y))


@pytest.mark.slow
@pytest.mark.parametrize("params", [{"auto_class_weights": "Balanced"}, {"scale_pos_weight": 4}])
def test_verification_catboost_with_class_weights_verifies_training_rows(params):
    frame = kinds.fill_missing_text(X_TRAIN)
    model = kinds.make_catboost(cat_features=kinds.TEXT_COLUMNS, **params).fit(frame, Y_TRAIN)
    assert_reference_verified(build_explainer(model, frame, Y_TRAIN))


@pytest.fixture(scope="module")
def bare_logistic():
    """A model that records neither its training row count nor any statistic of a column."""
    return kinds.make_logistic(solver="newton-cholesky").fit(ZERO_FILLED[TRAINING_ROWS], Y_TRAIN)


def test_verification_shuffled_training_rows_are_verified(bare_logistic):
    order = np.random.default_rng(0).permutation(TRAINING_ROW_COUNT)
    explainer = triad.TriadExplainer(
        bare_logistic, X_ref=ZERO_FILLED.iloc[order], y_ref=IS_BAD[order]
    )
    assert_reference_verified(explainer)


def test_proxy_sample_without_recorded_row_count_requires_training_rows(bare_logistic):
    reference = {"X_ref": ZERO_FILLED[PROXY], "y_ref": IS_BAD[PROXY]}
    with pytest.raises(ValueError, match="training_rows"):
        triad.TriadExplainer(bare_logistic, **reference)
    explainer = triad.TriadExplainer(bare_logistic, **reference, training_rows=TRAINING_ROW_COUNT)
    assert explainer.bins["n"].sum() == pytest.approx(ZERO_FILLED.shape[1] * TRAINING_ROW_COUNT)


def test_proxy_sample_without_recorded_statistics_in_other_units_raises(bare_logistic):
    X_ref = ZERO_FILLED[PROXY].assign(Seniority=12 * ZERO_FILLED["Seniority"])
    with pytest.raises(ValueError, match="units"):
        triad.TriadExplainer(bare_logistic, X_ref=X_ref, y_ref=IS_BAD[PROXY], training_rows=2000)


def test_proxy_sample_wrong_training_rows_or_too_few_rows_raises():
    model = make_pipeline(SimpleImputer(), kinds.make_lightgbm())
    model.fit(kinds.select_numeric_columns(X)[:9000], Y[:9000])
    with pytest.raises(ValueError, match="trained on about 9,000"):
        triad.TriadExplainer(model, X_ref=X[9000:20_000], y_ref=Y[9000:20_000], training_rows=500)
    with pytest.raises(ValueError, match="Pass at least 2,250"):
        triad.TriadExplainer(model, X_ref=X[HOLDOUT], y_ref=Y[HOLDOUT])


@pytest.mark.slow
def test_evaluation_proxy_sample_is_reported_and_rejected_as_holdout(tmp_path):
    proxy_rows = slice(2000, 5000)
    state = reload_explainer(build_portfolio_explainer("lightgbm", proxy_rows), tmp_path).state
    assert "reference: stand-in" in (tmp_path / "model/MLmodel").read_text()
    assert_reference_verified(kinds.get_explainer("lightgbm"))

    policy = {"limits": {"roc_auc": {"min": 0.5}}}
    config = EvaluationConfig(state, "m", "bad", Policy.from_source(policy))
    with pytest.raises(ValueError, match="trust_holdout"):
        config.validate_overlap_detection()
    config = EvaluationConfig(
        state, "m", "bad", Policy.from_source(policy | {"trust_holdout": True})
    )
    config.validate_overlap_detection()

    frame = X.assign(bad=Y)
    assert evaluate_batches(config, [frame[proxy_rows]]).summary["verdict"] == "breached"
    summary = evaluate_batches(config, [frame[HOLDOUT]]).summary
    assert summary["verdict"] == "passed"
    assert "proxy sample" in summary["checks"][0]["warning"]
    assert "3,000 rows that resemble the roughly 2,000" in str(summary["findings"])
