"""The method's guarantees C1 to C7, over model kinds, data generators, seeds and settings."""

import copy
from dataclasses import replace
from functools import cache
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import triad_mlflow as triad
from tests.helpers import KINDS, fit_kind, get_channel_matrix, sum_channels
from triad_mlflow import synthetic
from triad_mlflow.core.engines import TableSource
from triad_mlflow.explain.building import _compute_table_statistics

MODEL_KINDS = st.sampled_from(KINDS)
GENERATORS = st.sampled_from(
    [
        synthetic.make_additive,
        synthetic.make_density_gap,
        synthetic.make_missingness,
        synthetic.make_noise_feature,
        synthetic.make_interacting,
    ]
)
SEEDS = st.integers(0, 2)
WEIGHTINGS = st.sampled_from(["calibrated", "plain"])
TAU_METHODS = st.sampled_from(["mom", "mle"])


@cache
def fit_cached_model(kind, generator, seed):
    """Fit a model whose last feature is constant."""
    X, y, *_ = generator(n=800, seed=seed)
    return fit_kind(kind, X.assign(constant=1.0), y, seed)


def make_edge_case_rows(bagged_fit, seed):
    """Return training rows with some values missing, far out of range or infinite."""
    rng = np.random.default_rng(seed)
    X = bagged_fit.spec.X[:150]
    for fraction, value in [(0.1, np.nan), (0.05, 40.0), (0.02, -np.inf)]:
        X = X.mask(rng.random(X.shape) < fraction, value)
    return X


def compute_library_score(kind, model, X):
    if kind == "ebm":
        return model.decision_function(X)
    return model.predict(X, raw_score=True)


def compute_library_contributions(kind, model, X):
    """Return the contributions that the model's library computes.

    An EBM term is split equally among its missing features, or among all if none is missing.
    """
    if kind != "ebm":
        return model.predict(X, pred_contrib=True)[:, :-1]
    contributions = np.zeros(X.shape)
    for feature_indices, term in zip(model.term_features_, model.eval_terms(X).T, strict=True):
        is_missing = X.isna().to_numpy()[:, feature_indices]
        is_recipient = is_missing | ~is_missing.any(axis=1, keepdims=True)
        fractions = is_recipient / is_recipient.sum(axis=1, keepdims=True)
        contributions[:, feature_indices] += term[:, None] * fractions
    return contributions


def build_engine_with_terms(explainer, transform_term):
    """Return the exact-mode engine that results from applying `transform_term` to each term."""
    state = explainer.state
    original = state.statistics
    intercept, terms = state.model.contributions.get_terms(original.settings.is_calibrated)
    source = mock.Mock(spec=TableSource)
    source.get_terms.return_value = (intercept, [transform_term(term) for term in terms])
    model = replace(state.model, contributions=source)
    statistics = _compute_table_statistics(model, original.settings, original.histograms)
    return replace(statistics, sparse_regions=original.sparse_regions).create_engine(state.model)


def scale_term(term, factor):
    replica_mean = None if term.r is None else factor * term.r
    return replace(term, f=factor * term.f, r=replica_mean, v=factor**2 * term.v)


def scale_booster(booster, factor):
    """Return a copy of a LightGBM booster with every leaf value multiplied by `factor`."""
    scaled = copy.copy(booster)
    for tree_index, tree in enumerate(booster.dump_model()["tree_info"]):
        for leaf_index in range(tree["num_leaves"]):
            value = booster.get_leaf_output(tree_index, leaf_index)
            scaled.set_leaf_output(tree_index, leaf_index, factor * value)
    return scaled


@pytest.mark.slow
@settings(max_examples=80)
@given(MODEL_KINDS, GENERATORS, SEEDS, WEIGHTINGS, st.sampled_from([0.0, 1.0, 3.0]), TAU_METHODS)
def test_channels_are_complete_exclusive_and_sign_consistent(
    kind, generator, seed, weights, lam, tau_method
):
    if kind == "lgbm":
        tau_method = "mom"  # Approximate mode has no other estimator.
    bagged_fit = fit_cached_model(kind, generator, seed)
    X = make_edge_case_rows(bagged_fit, seed)
    explainer = triad.TriadExplainer(bagged_fit, weights=weights, lam=lam, tau_method=tau_method)
    explanation = explainer.explain(X)
    contributions = explanation.contributions.to_numpy()

    # C1: the channels add up to each contribution.
    expected = compute_library_contributions(kind, bagged_fit.booster, X)
    np.testing.assert_allclose(sum_channels(explanation), expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(contributions, expected, rtol=0, atol=1e-12)

    # C2: with the intercept, they add up to the score.
    score = sum_channels(explanation).sum(axis=1) + explanation.intercept
    expected_score = compute_library_score(kind, bagged_fit.booster, X)
    np.testing.assert_allclose(score, expected_score, rtol=0, atol=1e-10)

    # C4: a missing value has no I, and a present value has no M.
    is_missing = X.isna().to_numpy()
    assert not get_channel_matrix(explanation, "I")[is_missing].any()
    assert not get_channel_matrix(explanation, "M")[~is_missing].any()

    for channel in "IDM":
        values = get_channel_matrix(explanation, channel)
        assert (values * np.sign(contributions) >= 0).all()  # C5: no channel has the other sign.
        if kind != "ebm":
            assert not values[:, -1].any()  # C7: the constant feature has no channels.
    w = get_channel_matrix(explanation, "w")
    assert ((w >= 0) & (w <= 1)).all()


@pytest.mark.slow
@settings(max_examples=10)
@given(GENERATORS, SEEDS)
def test_term_channels_constant_ebm_feature_are_zero(generator, seed):
    bagged_fit = fit_cached_model("ebm", generator, seed)
    X = bagged_fit.spec.X
    term_channels = triad.TriadExplainer(bagged_fit).explain(X).term_channels
    actual = term_channels.loc[term_channels["term"] == "constant", ["I", "D", "M"]]
    np.testing.assert_allclose(actual, np.zeros((len(X), 3)), atol=1e-12)


@pytest.mark.slow
@settings(max_examples=20)
@given(MODEL_KINDS, GENERATORS, SEEDS, WEIGHTINGS)
def test_density_channel_negligible_variance_is_zero(kind, generator, seed, weights):  # C3
    bagged_fit = fit_cached_model(kind, generator, seed)
    explainer = triad.TriadExplainer(bagged_fit, weights=weights)
    if kind == "lgbm":
        replicas = [scale_booster(bagged_fit.booster, 1 + 1e-6 * step) for step in (-1, 0, 1)]
        engine = triad.TriadExplainer(
            bagged_fit, bag_boosters=replicas, weights=weights
        ).state.engine
    else:
        engine = build_engine_with_terms(explainer, lambda term: replace(term, v=term.v * 1e-18))

    batch = explainer.explain(bagged_fit.spec.X).scored.batch
    support, _ = engine.support.compute_support(batch.x)
    is_supported = (support == 1).all(axis=0)
    assert is_supported.mean() > 0.5
    assert np.abs(engine.compute_attribution(batch).channels.D[:, is_supported]).max() < 1e-8


@pytest.mark.slow
@settings(max_examples=25)
@given(MODEL_KINDS, GENERATORS, SEEDS, WEIGHTINGS, st.sampled_from([1e-6, 0.3, 1e5]), TAU_METHODS)
def test_channels_scaled_model_scale_by_same_factor(  # C6
    kind, generator, seed, weights, factor, tau_method
):
    bagged_fit = fit_cached_model(kind, generator, seed)
    if kind == "lgbm":
        explainer = triad.TriadExplainer(bagged_fit, weights=weights)
        scaled_fit = replace(
            bagged_fit,
            booster=scale_booster(bagged_fit.booster, factor),
            bag_boosters=[scale_booster(replica, factor) for replica in bagged_fit.bag_boosters],
        )
        scaled_engine = triad.TriadExplainer(scaled_fit, weights=weights).state.engine
    else:
        explainer = triad.TriadExplainer(bagged_fit, weights=weights, tau_method=tau_method)
        scaled_engine = build_engine_with_terms(explainer, lambda term: scale_term(term, factor))

    batch = explainer.explain(make_edge_case_rows(bagged_fit, seed)).scored.batch
    actual = np.array(scaled_engine.compute_attribution(batch).channels) / factor
    expected = explainer.state.engine.compute_attribution(batch).channels
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.slow
@settings(max_examples=15)
@given(GENERATORS, SEEDS)
def test_exact_and_shap_modes_additive_model_give_same_contributions(generator, seed):
    bagged_fit = fit_cached_model("gam", generator, seed)
    X = make_edge_case_rows(bagged_fit, seed)
    exact = triad.TriadExplainer(bagged_fit, mode="exact").explain(X)
    shap = triad.TriadExplainer(bagged_fit, mode="shap").explain(X)

    assert (exact.approximate, shap.approximate) == (False, True)
    np.testing.assert_allclose(sum_channels(exact), sum_channels(shap), rtol=0, atol=1e-10)
    assert exact.intercept == pytest.approx(shap.intercept, abs=1e-10)


@pytest.mark.parametrize("error", [1e-4, np.nan])
def test_explain_corrupted_table_entry_raises(kind, fits, portfolio, error):
    X, _ = portfolio
    explainer = triad.TriadExplainer(fits[kind])
    engine = explainer.state.engine
    if kind == "lgbm":
        table = engine.source._shared_kernels[0]._packed.leaf_values
    else:
        table = engine._lookup._packed.f
    table[0] += error
    with pytest.raises(RuntimeError, match=r"do not reconcile: at row position \d+"):
        explainer.explain(X)
