"""95% confidence intervals, sample sizes, population stability and calibration slopes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from triad_mlflow.core.arrays import Floats, divide_or_nan
from triad_mlflow.core.links import Link, compute_glm_variance, to_output, to_score

Z_95 = float(special.ndtri(0.975))
_MAX_NEWTON_STEPS = 50
_BLOCK_ROW_COUNT = 50_000


class Interval(NamedTuple):
    """An estimate with the bounds of its 95% confidence interval."""

    value: float
    low: float
    high: float


UNKNOWN_INTERVAL = Interval(np.nan, np.nan, np.nan)


def compute_rate_interval(event_count: float, row_count: float) -> Interval:
    """Return Wilson's interval for a proportion."""
    if not row_count:
        return UNKNOWN_INTERVAL
    center = (event_count + Z_95**2 / 2) / (row_count + Z_95**2)
    variance = event_count * (row_count - event_count) / row_count + Z_95**2 / 4
    margin = Z_95 * np.sqrt(variance) / (row_count + Z_95**2)
    return Interval(event_count / row_count, max(center - margin, 0.0), min(center + margin, 1.0))


def compute_mean_interval(row_count: float, total: float, sum_of_squares: float) -> Interval:
    """Return Student's interval for a mean. Its bounds are NaN if all values are equal."""
    mean = float(divide_or_nan(total, row_count))
    squared_deviations = sum_of_squares - total * mean
    if row_count < 2 or squared_deviations <= 1e-14 * sum_of_squares:
        return Interval(mean, np.nan, np.nan)
    standard_error = np.sqrt(squared_deviations / (row_count - 1) / row_count)
    margin = float(special.stdtrit(row_count - 1, 0.975) * standard_error)
    return Interval(mean, mean - margin, mean + margin)


def compute_rate_ratio_interval(
    event_count: float, row_count: float, reference_event_count: float, reference_row_count: float
) -> Interval:
    """Return Katz's interval for a ratio of rates, adding 0.5 to each count so that 0 has one."""
    if not reference_event_count:
        return UNKNOWN_INTERVAL
    a, n, b, m = np.add([event_count, row_count, reference_event_count, reference_row_count], 0.5)
    center = (a / n) / (b / m)
    factor = np.exp(Z_95 * np.sqrt(1 / a - 1 / n + 1 / b - 1 / m))
    ratio = (event_count / row_count) / (reference_event_count / reference_row_count)
    return Interval(ratio, min(center / factor, ratio), max(center * factor, ratio))


def compute_auc_interval(positives: Floats, negatives: Floats) -> Interval:
    """Return DeLong's interval for the AUC, from each class's count at each ascending output."""
    if not positives.any() or not negatives.any():
        return UNKNOWN_INTERVAL
    placements = compute_placements(positives, negatives)
    auc = float(positives @ placements[0] / positives.sum())
    margin = compute_auc_margin(placements, positives, negatives)
    return Interval(auc, float(np.maximum(auc - margin, 0)), float(np.minimum(auc + margin, 1)))


def compute_placements(positives: Floats, negatives: Floats) -> Floats:
    """Return, per class and output, the fraction of the other class that is ranked correctly."""
    negatives_below = (np.cumsum(negatives) - negatives / 2) / negatives.sum()
    positives_below = (np.cumsum(positives) - positives / 2) / positives.sum()
    return np.array([negatives_below, 1 - positives_below])


def compute_auc_margin(placements: Floats, positives: Floats, negatives: Floats) -> float:
    """Return the half-width of DeLong's interval. For a paired test, pass placement differences."""
    if min(positives.sum(), negatives.sum()) < 2:
        return np.nan
    variance = 0.0
    for values, counts in zip(placements, (positives, negatives), strict=True):
        total = counts.sum()
        variance += counts @ (values - counts @ values / total) ** 2 / (total - 1) / total
    return Z_95 * float(np.sqrt(variance))


@dataclass(frozen=True)
class SampleSize:
    """The row count, and the sums of the weights and of their squares. Merges with `+`."""

    row_count: int
    weight: float
    squared_weight: float

    @classmethod
    def from_weights(cls, weights: Floats) -> Self:
        """Summarize one weight per row."""
        return cls(len(weights), float(weights.sum()), float(np.square(weights).sum()))

    def __add__(self, other: "SampleSize") -> "SampleSize":
        return SampleSize(
            self.row_count + other.row_count,
            self.weight + other.weight,
            self.squared_weight + other.squared_weight,
        )

    @property
    def effective_scale(self) -> float:
        """The factor that turns a sum of weights into an effective row count."""
        return self.weight / self.squared_weight if self.row_count else 0.0

    @property
    def effective_row_count(self) -> float:
        """Kish's effective sample size, which is `row_count` when all weights are equal."""
        return self.weight * self.effective_scale

    @property
    def is_weighted(self) -> bool:
        """Whether any weight differs from 1."""
        return not self.row_count == self.weight == self.squared_weight


class PopulationStability(NamedTuple):
    """The shift of a binned distribution from its training counts."""

    psi: float
    shifted_fraction: float  # The fraction of rows that would have to change bins.
    # The PSI minus the 99.9th percentile of its sampling noise, with empty bins damped.
    psi_lower_bound: float

    @classmethod
    def from_counts(cls, training_counts: Floats, counts: Floats) -> Self:
        """Compare `counts` with `training_counts` in the same bins."""
        is_used = (training_counts > 0) | (counts > 0)
        training_total = training_counts.sum()
        total = counts.sum()
        # Half a training row in every bin keeps the logarithm of an empty one finite.
        expected = (training_counts[is_used] + 0.5) / training_total
        actual = counts[is_used] / total + 0.5 / training_total
        difference = actual - expected
        psi = float(difference @ np.log(actual / expected))
        damped_psi = float(difference @ np.log((actual + 0.5 / total) / (expected + 0.5 / total)))
        chi_squared = float(special.chdtri(max(len(actual) - 1, 1), 0.001))
        noise = (1 / training_total + 1 / total) * chi_squared
        return cls(psi, float(np.abs(difference).sum() / 2), max(damped_psi - noise, 0.0))


def fit_slopes(
    predictors: Sequence[Floats],
    outcome_sums: Floats,
    link: Link,
    row_counts: Floats | None = None,
    squared_sums: Floats | None = None,
) -> tuple[Floats, Floats]:
    """Fit a GLM with an intercept, and return the slopes and their robust standard errors.

    Each entry is one row, or `row_counts` rows whose outcomes have the provided sums. Results are
    NaN for a constant predictor, and for all if no finite fit exists, as under perfect separation.
    """
    slopes, errors = np.full((2, len(predictors)), np.nan)
    counts = np.ones(len(outcome_sums)) if row_counts is None else row_counts
    outcome = outcome_sums / counts
    if counts.sum() <= len(predictors) + 1 or not np.isfinite(outcome).all() or not np.ptp(outcome):
        return slopes, errors
    used = [i for i, part in enumerate(predictors) if np.ptp(part) > 1e-12 * np.abs(part).max()]
    means = [np.mean(predictors[i]) for i in used]
    scales = np.array([np.std(predictors[i]) for i in used])
    within_squares = np.zeros(len(counts))
    if squared_sums is not None:
        within_squares = np.maximum(squared_sums - outcome_sums * outcome, 0)

    def compute_newton_terms(beta: Floats) -> tuple[Floats, Floats, Floats]:
        """Return the information matrix, the covariance of the scores, and the gradient."""
        information, covariance = np.zeros((2, len(beta), len(beta)))
        gradient = np.zeros(len(beta))
        for start in range(0, len(outcome), _BLOCK_ROW_COUNT):
            block = slice(start, start + _BLOCK_ROW_COUNT)
            weights = counts[block]
            scaled = [(predictors[i][block] - means[k]) / scales[k] for k, i in enumerate(used)]
            design = np.array([np.ones(len(weights)), *scaled])
            mean = to_output(link, beta @ design)
            residuals = outcome[block] - mean
            information += (design * (weights * compute_glm_variance(link, mean))) @ design.T
            covariance += (design * (weights * residuals**2 + within_squares[block])) @ design.T
            gradient += design @ (weights * residuals)
        return information, covariance, gradient

    tolerance = 1e-9 * (outcome.std() if link == "identity" else 1.0)
    with np.errstate(all="ignore"):
        intercept = to_score(link, np.array(outcome_sums.sum() / counts.sum()))
        beta = np.append(intercept, np.zeros(len(used)))
        for _ in range(_MAX_NEWTON_STEPS):
            information, covariance, gradient = compute_newton_terms(beta)
            if not np.isfinite(information).all() or np.linalg.cond(information) > 1e12:
                break
            inverse = np.linalg.inv(information)
            step = inverse @ gradient
            if np.abs(step).max() < tolerance:
                slopes[used] = beta[1:] / scales
                # The sandwich estimator: real outcomes are rarely dispersed as the link assumes.
                errors[used] = np.sqrt(np.diag(inverse @ covariance @ inverse))[1:] / scales
                break
            beta += step if link == "identity" else step / max(1.0, np.abs(step).max() / 2)
    return slopes, errors
