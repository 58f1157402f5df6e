"""What the variance across replicas implies: shrinkage weights and flip probabilities."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtr

from triad_mlflow.core.arrays import Bools, Floats
from triad_mlflow.core.settings import Constants

_TINY = 1e-300  # Added to a denominator, so that 0 / 0 is 0.
_ALL_TERMS = (slice(None), None)


@dataclass(frozen=True)
class Shrinkage:
    """Each term's signal variance `tau2` and mean sampling variance `mean_v`.

    The methods take the bins of the term at `term_index`, or by default arrays of shape
    (terms, rows).
    """

    tau2: Floats
    mean_v: Floats
    replica_count: int
    constants: Constants

    def __post_init__(self) -> None:
        if self.tau2.any() and not np.any(self.mean_v > 1e-24 * self.tau2):
            raise ValueError(
                "The replicas are identical, so their variance is 0 and D would always be 0. "
                "Fit each replica on a different bootstrap resample, as fit_bagged does."
            )

    def compute_shrinkage_weight(
        self, f: Floats, r: Floats, v: Floats, term_index: Any = _ALL_TERMS
    ) -> Floats:
        """Return the supported fraction of `f`, from the replicas' mean `r` and variance `v`."""
        constants = self.constants
        tau2 = self.tau2[term_index]
        f2 = f * f
        v = shrink_variance(v, self.replica_count, self.mean_v[term_index], constants.prior_degrees)
        local_fraction = constants.local_signal_fraction * (tau2 > 0)
        signal = (1 - local_fraction) * tau2 + local_fraction * np.fmax(f2 - v, 0)
        # The part of f that the replicas do not reproduce is noise. The ratio is damped near 0.
        max_difference = 3 * np.sqrt(v)
        difference = np.fmin(np.fmax(f - r, -max_difference), max_difference)
        noise_fraction = f * difference / (f2 + v / 4 + _TINY)
        weight = signal / (signal + v + _TINY)
        weight *= 1 - constants.replica_mean_weight * noise_fraction
        return np.asarray(np.fmin(np.fmax(weight, 0), 1))

    def compute_strong_fraction(self, f: Floats, term_index: Any = _ALL_TERMS) -> Floats:
        """Return the fraction of `f` that is too large to be an artifact of sparse data."""
        size = self.constants.strong_effect_scale * f * f
        return np.asarray(np.fmax(size - self.tau2[term_index], 0) / np.fmax(size, _TINY))


def shrink_variance(
    v: Floats, replica_count: int, prior_variance: Floats | float, prior_degrees: float
) -> Floats:
    """Average a variance from few replicas with `prior_variance`, by their degrees of freedom."""
    degrees = replica_count - 1
    return np.asarray((prior_degrees * prior_variance + degrees * v) / (prior_degrees + degrees))


def estimate_tau2_by_moments(mean_f2: Floats, mean_v: Floats) -> Floats:
    """Return the signal variance as the mean squared contribution minus the sampling variance."""
    return np.maximum(0.0, mean_f2 - mean_v)


def estimate_tau2_by_likelihood(f: Floats, v: Floats, weights: Floats) -> float:
    """Return the tau2 that maximizes the weighted likelihood of `f ~ N(0, tau2 + v)`."""
    from scipy.optimize import minimize_scalar  # noqa: PLC0415  # Slow, and unused in serving.

    is_used = weights > 0
    f2 = f[is_used] ** 2
    mean_f2 = float(np.average(f2, weights=weights[is_used]))
    if mean_f2 == 0:
        return 0.0

    def compute_loss(log_ratio: float) -> float:
        # In units of mean_f2, for scale equivariance.
        variance = np.exp(log_ratio) + v[is_used] / mean_f2
        losses = np.log(variance) + f2 / mean_f2 / variance
        return float(np.average(losses, weights=weights[is_used]))

    # The loss can have several local minima, so a grid search comes first.
    grid = np.linspace(np.log(1e-8), np.log(1e2), 47)
    best = int(np.argmin([compute_loss(point) for point in grid]))
    if best == 0:
        return 0.0
    bounds = grid[best - 1], grid[min(best + 1, len(grid) - 1)]
    result = minimize_scalar(
        compute_loss, bounds=bounds, method="bounded", options={"xatol": 1e-10}
    )
    return mean_f2 * float(np.exp(result.x))


@dataclass(frozen=True)
class FlipModel:
    """Estimates the probability that retraining on another sample reverses a decision."""

    mean_score: float
    replica_means: Floats  # Each replica's summed contributions, averaged over the training rows.
    threshold: float  # The score at the cutoff, or NaN if no score attains it.
    reliability: float  # The fraction of the score variance that is not fitting noise.
    variance_scale: float
    prior_variance: float
    constants: Constants

    def compute_flip_probability(
        self, score: Floats, replica_totals: Floats, is_above_cutoff: Bools
    ) -> Floats:
        """Return each row's probability. `replica_totals` has shape (replicas, rows)."""
        if np.isnan(self.threshold):
            return np.zeros(len(score))
        count = len(replica_totals)
        totals = replica_totals - self.replica_means[:, None]
        mean = totals.sum(axis=0) / count
        variance = np.square(totals - mean).sum(axis=0) * (self.variance_scale / (count - 1))
        variance = shrink_variance(
            variance, count, self.prior_variance, self.constants.flip_prior_degrees
        )
        # Replicas share the model's sampling error, so another fit regresses towards the mean.
        deviation = (score - self.mean_score + count * mean) * (self.reliability / (count + 1))
        margin = deviation + (self.mean_score - self.threshold)
        standard_deviation = np.sqrt(self.constants.flip_variance * variance) + 1e-100
        return np.asarray(ndtr(np.where(is_above_cutoff, -margin, margin) / standard_deviation))
