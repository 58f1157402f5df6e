"""The support weight `w` and the channels, compared with formulas and with simulated truth."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from tests.helpers import fit_kind, get_channel_matrix
from triad_mlflow import metrics, synthetic


@pytest.fixture(scope="module")
def gap_fit():
    X, y, *_ = synthetic.make_density_gap()
    return triad.fit_lgbm_gam(X, y)


def compute_central_range(values):
    return np.ptp(values.quantile([0.01, 0.99]))


@pytest.mark.slow
def test_weights_exact_mode_match_formulas(gap_fit):
    X = gap_fit.spec.X
    explainer = triad.TriadExplainer(gap_fit)
    bins = explainer.bins.query("feature == 'x0' and n > 0")
    counts = bins["n"].to_numpy()
    f = bins["f"].to_numpy()
    bin_indices = np.searchsorted(bins["lower"], X["x0"], side="right") - 1
    np.testing.assert_array_equal(np.bincount(bin_indices), counts)

    # The mean and variance of the replicas' centered effects, averaged over each bin's rows.
    probe = X.assign(x1=0, x2=0)
    effects = np.array([replica.predict(probe, raw_score=True) for replica in gap_fit.bag_boosters])
    effects -= effects.mean(axis=1, keepdims=True)
    r = np.bincount(bin_indices, effects.mean(axis=0)) / counts
    v = np.bincount(bin_indices, effects.var(axis=0, ddof=1)) / counts
    np.testing.assert_allclose(bins[["r", "v"]].T, [r, v], atol=1e-12)

    # The feature's signal and noise variances.
    mean_v = np.average(v, weights=counts)
    tau2 = np.average(f**2, weights=counts) - mean_v
    sigma2 = np.average(counts * v, weights=counts)
    shrinkage = explainer.shrinkage.set_index("term").loc["x0", ["tau2", "sigma2", "k"]]
    np.testing.assert_allclose(shrinkage, [tau2, sigma2, sigma2 / tau2])

    # The shrinkage weight of each bin.
    noise = (12 * mean_v + 7 * v) / 19
    signal = 0.9 * tau2 + 0.1 * np.maximum(f**2 - noise, 0)
    deviation = np.clip(f - r, -3 * noise**0.5, 3 * noise**0.5)
    agreement = 1 - 0.85 * f * deviation / (f**2 + noise / 4)
    bin_weights = np.clip(signal / (signal + noise) * agreement, 0, 1)
    np.testing.assert_allclose(bins["w"], bin_weights)

    # The weight of each row, discounted where few training rows are nearby.
    values = X["x0"].to_numpy()
    radius = compute_central_range(X["x0"]) / 80
    neighbor_counts = (np.abs(values - values[:, None]) <= radius).sum(axis=1)
    support = np.minimum(1, neighbor_counts / 10)
    discount = (1 - support) * np.minimum(1, 2.5 * tau2 / f[bin_indices] ** 2)
    errors = (
        get_channel_matrix(explainer.explain(X), "w")[:, 0]
        - (1 - discount) * bin_weights[bin_indices]
    )
    assert np.abs(errors[neighbor_counts > 20]).max() < 1e-9
    assert np.abs(errors).max() < 0.2  # Histogram counts can be off by one or two rows.

    plain_weights = get_channel_matrix(
        triad.TriadExplainer(gap_fit, weights="plain").explain(X), "w"
    )[:, 0]
    np.testing.assert_allclose(plain_weights, (tau2 / (tau2 + v))[bin_indices])


@pytest.mark.slow
@pytest.mark.parametrize("lam", [0.0, 0.5, 2.0])
def test_weights_beyond_training_range_decay_exponentially(gap_fit, lam):
    X = gap_fit.spec.X
    distances = np.array([0, 0.1, 0.5])
    frame = X[:3].assign(x0=X["x0"].max() + compute_central_range(X["x0"]) * distances)
    explanation = triad.TriadExplainer(gap_fit, lam=lam).explain(frame)

    w = get_channel_matrix(explanation, "w")[:, 0]
    np.testing.assert_allclose(w / w[0], np.exp(-4 * lam * distances), rtol=0.01)
    assert get_channel_matrix(explanation, "oov")[:, 0].tolist() == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize(("keep_frac", "max_weight"), [(0.02, 0.5), (0.0, 0.25)])
def test_weights_in_density_gap_are_low(kind, keep_frac, max_weight):
    X, y, *_ = synthetic.make_density_gap(keep_frac=keep_frac)
    X_test = synthetic.make_additive(seed=9).X
    w = get_channel_matrix(triad.TriadExplainer(fit_kind(kind, X, y)).explain(X_test), "w")[:, 0]

    is_in_gap = X_test["x0"].between(1, 2.5)
    assert w[is_in_gap].mean() <= max_weight
    assert w[~is_in_gap].mean() >= 0.75
    assert roc_auc_score(is_in_gap, 1 - w) >= 0.85


@pytest.mark.parametrize(
    ("feature", "value"),
    [
        ("debt_to_income", 10.0),
        ("debt_to_income", np.inf),
        ("housing", "boat"),
        ("grade", 7),
        ("annual_income", np.nan),
    ],
)
def test_weights_unseen_value_is_oov_with_negligible_weight(explainer, holdout, feature, value):
    channels = explainer.explain(holdout[:50].assign(**{feature: value})).channels
    feature_channels = channels[channels["feature"] == feature]
    assert feature_channels["oov"].all()
    assert feature_channels["w"].max() <= 0.01


@pytest.mark.slow
def test_weights_large_effect_at_rare_values_remain_high(kind):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"gain": rng.normal(size=4000), "other": rng.normal(size=4000)})
    X.loc[:79, "gain"] = rng.uniform(10, 60, 80)
    y = 5.0 * (X["gain"] > 5) + X["other"] + rng.normal(size=4000)
    explainer = triad.TriadExplainer(fit_kind(kind, X, y, objective="regression"))
    explanation = explainer.explain(X[:80])

    support, _ = explainer.state.engine.support.compute_support(explanation.x)
    assert support[0].mean() < 0.6
    assert np.median(get_channel_matrix(explanation, "w")[:, 0]) > 0.9


def test_cause_pair_term_with_unseen_value_is_combination_for_other_feature():
    X = pd.DataFrame(np.random.default_rng(0).uniform(-1, 1, (3000, 2)), columns=["a", "b"])
    bagged_fit = fit_kind("ebm", X, 5 * X["a"] * X["b"], objective="regression", interactions=1)
    explanation = triad.TriadExplainer(bagged_fit).explain({"a": [0.8, 0.8], "b": [0.8, 9]})
    assert explanation.channels["cause"].tolist() == ["", "", "combination", "outside"]


def test_oov_training_rows_are_never_flagged(explainer, portfolio):
    X, _ = portfolio
    assert not explainer.explain(X).channels["oov"].any()


def test_oov_declared_but_unobserved_category_is_flagged(kind):
    X, y, *_ = synthetic.make_additive(600)
    X["x1"] = pd.Categorical(np.where(X["x1"] > 0, "a", "b"), ["a", "b", "never"])
    explanation = triad.TriadExplainer(fit_kind(kind, X, y)).explain(X[:1].assign(x1="never"))
    assert get_channel_matrix(explanation, "oov")[0, 1]
    assert get_channel_matrix(explanation, "w")[0, 1] == 0


@pytest.mark.slow
def test_information_channel_noise_feature_has_little_mass(kind):
    fractions = []
    for seed in range(4):
        X, y, *_ = synthetic.make_noise_feature(2000, seed)
        explanation = triad.TriadExplainer(fit_kind(kind, X, y, seed, n_bags=8)).explain(X)
        mass = metrics.channel_mass(explanation, by_feature=True).fillna(0)
        fractions.append(mass.loc["noise", "I"])
    assert np.mean(fractions) <= 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mechanism", "effect"), [("MNAR", 1), ("MNAR", -1), ("MAR", 0), ("MCAR", 0)]
)
def test_missingness_channel_matches_true_effect(kind, mechanism, effect):
    actual = []
    expected = []
    for seed in range(3):
        X, y, eta, meta = synthetic.make_missingness(5000, seed, mechanism, missing_effect=effect)
        is_missing = meta["mask"]
        true_effect = eta - synthetic.true_shapes(X)[["x1", "x2"]].sum(axis=1)
        expected.append(true_effect[is_missing].mean() - true_effect.mean())
        # Pair terms would attribute part of the other features' effects to the missing one.
        bagged_fit = fit_kind(kind, X, y, interactions=0, max_rounds=2000)
        explanation = triad.TriadExplainer(bagged_fit).explain(X[is_missing])
        actual.append(get_channel_matrix(explanation, "M")[:, 0].mean())
    assert np.mean(actual) == pytest.approx(np.mean(expected), rel=0.25, abs=0.12)


@pytest.mark.slow
def test_density_channel_more_training_rows_reduce_mass(kind):
    X_test = synthetic.make_additive(1000, seed=9).X

    def compute_density_mass(row_count):
        X, y, *_ = synthetic.make_additive(row_count)
        explanation = triad.TriadExplainer(fit_kind(kind, X, y)).explain(X_test)
        return metrics.channel_mass(explanation)["D"]

    assert compute_density_mass(8000) < compute_density_mass(500) / 2


def test_missing_codes_go_to_missingness_channel_and_do_not_extend_range(kind):
    X, y, _, meta = synthetic.make_missingness(2000)
    X = X.fillna(-9)
    bagged_fit = fit_kind(kind, X, y)
    explainer = triad.TriadExplainer(bagged_fit, missing_codes={"x0": [-9, -8]})
    explainer_without_codes = triad.TriadExplainer(bagged_fit, missing_codes={"x0": []})

    explanation = explainer.explain(X)
    np.testing.assert_array_equal(explanation.score, explainer_without_codes.explain(X).score)
    np.testing.assert_array_equal(get_channel_matrix(explanation, "M")[:, 0] != 0, meta["mask"])
    probe_explanation = explainer.explain(X[:3].assign(x0=[-9, -8, -5]))
    assert get_channel_matrix(probe_explanation, "oov")[:, 0].tolist() == [False, True, True]
    with pytest.raises(ValueError, match="'x9', which is not a feature"):
        triad.TriadExplainer(bagged_fit, missing_codes={"x9": [-9]})
