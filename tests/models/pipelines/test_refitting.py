"""Replicas of pipelines, whose supervised steps are refitted with the estimator."""

import category_encoders as ce
import numpy as np
import pytest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import triad_mlflow as triad
from tests.helpers import get_channel_matrix
from tests.models import kinds
from tests.models.helpers import X_TRAIN as X
from tests.models.helpers import Y_TRAIN as Y
from tests.models.helpers import build_explainer, build_pipeline_explainer
from tests.models.kinds import CREDIT_FEATURES, IS_BAD, custom_steps
from tests.models.reference_contributions import compute_expected_contributions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*converge")


@pytest.mark.slow
def test_replica_variance_is_computed_after_summing_columns_by_feature():
    def fit_model(X, y, seed):
        return make_pipeline(kinds.make_preprocessor(), kinds.make_lightgbm()).fit(X, y)

    fit = triad.fit_bagged(fit_model, X, Y, n_bags=3)
    contributions = compute_expected_contributions(fit.booster, X, list(X)).to_numpy()
    by_replica = [compute_expected_contributions(replica, X, list(X)) for replica in fit]
    variance = np.var(by_replica, axis=0, ddof=1)
    tau2 = np.maximum((contributions**2).mean(axis=0) - variance.mean(axis=0), 0)
    actual = get_channel_matrix(triad.TriadExplainer(fit, weights="plain").explain(X), "w")
    np.testing.assert_allclose(actual, tau2 / (tau2 + variance), atol=1e-9)


@pytest.mark.slow
def test_replica_steps_replaced_by_lookup_tables_give_same_contributions():
    def fit_model(X, y, seed):
        model = make_pipeline(
            ce.WOEEncoder(), SimpleImputer(), StandardScaler(), kinds.make_lightgbm()
        )
        return model.fit(X, y)

    fit = triad.fit_bagged(fit_model, X, Y, n_bags=3)
    frame = X.dropna()
    explainer = triad.TriadExplainer(fit)
    actual = explainer.state.engine.compute_replica_contributions(
        explainer.explain(frame).scored.batch
    )
    expected = [compute_expected_contributions(replica, frame, list(X)).T for replica in fit]
    assert np.mean(np.abs(actual - np.array(expected)) > 1e-9) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_estimator",
    # LightGBM needs enough trees to split on the noise.
    [kinds.make_logistic, lambda: kinds.make_lightgbm(n_estimators=80)],
    ids=["logistic", "lightgbm"],
)
@pytest.mark.parametrize(
    "make_encoder",
    [
        lambda: kinds.make_preprocessor(kinds.make_target_encoder()),
        ce.WOEEncoder,
        ce.CatBoostEncoder,
        custom_steps.Evidence,
    ],
    ids=["target", "woe", "ordered", "custom"],
)
def test_supervised_encoder_noise_category_has_low_information(make_encoder, make_estimator):
    noise = np.random.default_rng(0).integers(150, size=len(CREDIT_FEATURES))
    frame = CREDIT_FEATURES.assign(branch=[f"b{code}" for code in noise])
    np.random.seed(0)  # noqa: NPY002  # An unseeded TargetEncoder uses the global generator.
    steps = make_encoder(), SimpleImputer(), StandardScaler(), make_estimator()
    _, explainer = build_pipeline_explainer(*steps, X=frame[:4000], y=IS_BAD[:4000], n_bags=8)
    mass = triad.metrics.channel_mass(explainer.explain(frame[4000:]), by_feature=True)
    assert mass.loc["branch", "I"] <= 0.15
    assert mass.loc["Records", "I"] > 0.8


def test_cross_fitting_encoder_is_refitted_without_duplicate_rows(monkeypatch):
    model = make_pipeline(
        kinds.make_preprocessor(kinds.make_target_encoder()), kinds.make_logistic()
    ).fit(X, Y)
    original_fit = LogisticRegression.fit
    amounts_by_fit = []

    def record_amounts(self, X, y):
        amounts_by_fit.append(X[:, 4])  # Amount, which is unique to each training row.
        return original_fit(self, X, y)

    monkeypatch.setattr(LogisticRegression, "fit", record_amounts)
    build_explainer(model, X, Y, n_bags=3)
    assert len(amounts_by_fit) >= 3
    for amounts in amounts_by_fit[-3:]:
        assert len(set(amounts)) == len(amounts)
