"""Variance and slope estimators, on simulated data with known parameters."""

import numpy as np
import pytest
from sklearn.linear_model import PoissonRegressor

from triad_mlflow.core.shrinkage import estimate_tau2_by_likelihood
from triad_mlflow.core.statistics import fit_slopes


def test_likelihood_tau2_simulated_effects_recovers_signal_variance():
    rng = np.random.default_rng(0)
    noise_variance = rng.uniform(0.1, 3, 20_000)
    effects = rng.normal(0, np.sqrt(2 + noise_variance))
    weights = np.ones_like(noise_variance)

    assert estimate_tau2_by_likelihood(effects, noise_variance, weights) == pytest.approx(
        2, rel=0.05
    )
    assert estimate_tau2_by_likelihood(np.sqrt(noise_variance) / 2, noise_variance, weights) == 0


def test_fit_slopes_repeated_samples_standard_errors_match_spread():
    rng = np.random.default_rng(0)
    predictors = rng.normal(size=(2, 400))
    means = np.exp(1 + np.array([0.5, 0.2]) @ predictors)
    samples = rng.poisson(means, (300, 400)).astype(float)

    estimates = np.array([fit_slopes(predictors, y, "log") for y in samples])
    slopes, standard_errors = estimates.transpose(1, 0, 2)

    np.testing.assert_allclose(standard_errors.mean(axis=0), slopes.std(axis=0), rtol=0.15)
    reference = PoissonRegressor(alpha=0, tol=1e-10).fit(predictors.T, samples[0])
    np.testing.assert_allclose(slopes[0], reference.coef_, atol=1e-5)
