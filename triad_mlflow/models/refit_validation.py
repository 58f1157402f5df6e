"""Compares a model with refits of it, to detect training that the replicas do not repeat."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.links import Link, compute_glm_variance, to_output
from triad_mlflow.core.trees import Forest
from triad_mlflow.models.training import Reference

FIRST_TREE_COUNT = 5
OFFSET_MESSAGE = (
    "The model was trained with an offset (init_score, base_margin or baseline), which is not part "
    "of it, so contributions would not describe its predictions. Train without one and pass the "
    "offset as a feature. If it had sample weights instead, pass them as sample_weight (--weight)."
)

# Different bins or tie-breaking change what the first trees learn by less than this fraction.
_FIRST_TREES_TOLERANCE = 0.1
# Tolerances on the mean residual, in standard errors. Row subsampling moves it by about one.
_DETERMINISTIC_TOLERANCE = 0.5
_RANDOM_TOLERANCE = 2.5
_MIN_RESIDUAL = 0.005  # In standard deviations of the label, for very large samples.
# The scores of a few features have about as many degrees of freedom; more features have more.
_MAX_DEGREES_OF_FREEDOM = 5
_SIGNIFICANCE_LEVEL = 1e-4


def has_same_first_trees(deployed: Forest, refit: Forest, x: Floats, y: Floats) -> bool:
    """Return whether the first trees of two deterministic fits explain as much of `y`."""
    trees = np.arange(min(deployed.n_trees, refit.n_trees, FIRST_TREE_COUNT))
    expected = np.cov(deployed.score_trees(trees, deployed.round_to_zero(x)), y)[0, 1]
    actual = np.cov(refit.score_trees(trees, refit.round_to_zero(x)), y)[0, 1]
    tolerance = _FIRST_TREES_TOLERANCE * max(abs(expected), abs(actual)) + 1e-12
    return bool(abs(expected - actual) <= tolerance)


def is_same_fit(
    score: Floats, refit_score: Floats, y: Floats, link: Link, column_count: int
) -> bool:
    """Return whether a refit is far closer to the model than a fit on another sample would be.

    That fit's distance would be about chi-squared, with one degree of freedom per column.
    """
    output = to_output(link, score)
    variance = compute_glm_variance(link, output)
    dispersion = 1.0 if link == "logit" else np.mean((y - output) ** 2 / variance)
    return bool(np.sum(variance * (score - refit_score) ** 2) <= 0.02 * column_count * dispersion)


def validate_no_offset(
    score: Floats,
    y: Floats,
    weights: Floats | None,
    link: Link,
    score_refit: Callable[[int], Floats] | None = None,
) -> None:
    """Raise ValueError if the mean training residual differs from a refit's, as after an offset.

    `score_refit(seed)` returns a refit's scores. It is None if the mean residual must be 0.
    """
    normalized = np.ones(len(y)) if weights is None else weights / weights.mean()
    label_sd = np.sqrt(np.cov(y, aweights=normalized))
    standard_error = label_sd * np.sqrt(normalized @ normalized) / len(y)

    def compute_residual(scores: Floats) -> float:
        return float(np.mean(normalized * (y - to_output(link, scores))))

    residual = compute_residual(score)
    tolerance = max(_DETERMINISTIC_TOLERANCE * standard_error, _MIN_RESIDUAL * label_sd)
    if abs(residual) <= tolerance:
        return
    # Class weights, a robust loss or short training also leave a residual.
    expected = [0.0] if score_refit is None else [compute_residual(score_refit(0))]
    if score_refit is not None and abs(residual - expected[0]) > tolerance:
        expected.append(compute_residual(score_refit(1)))
    if np.ptp(expected) > 1e-3 * standard_error:
        tolerance = max(tolerance, _RANDOM_TOLERANCE * standard_error, 2 * float(np.ptp(expected)))
    if abs(residual - np.mean(expected)) > tolerance + 0.1 * abs(np.mean(expected)):
        raise ValueError(OFFSET_MESSAGE)


def validate_replica_scores(
    score: Floats, replica_scores: Sequence[Floats], reference: Reference
) -> None:
    """Raise ValueError if the replicas' scores of some rows are unlike the model's `score`."""
    means = np.mean(replica_scores, axis=1)
    noise = means.std(ddof=1)
    if reference.is_verified:
        is_dissimilar = _is_uncorrelated(score, replica_scores)
    else:
        is_dissimilar = _exceeds_replica_spread(score, replica_scores, reference)
        noise *= np.sqrt(1 + reference.scale)
    if is_dissimilar or abs(means.mean() - score.mean()) > 0.25 * score.std() + 4 * noise + 1e-9:
        raise ValueError(
            f"The replicas do not resemble the model (mean score {means.mean():.3g}, expected "
            f"{score.mean():.3g}). Pass rows with the columns, units, labels and sample_weight "
            "that it was trained with. A model trained with an offset, such as an init_score, "
            "cannot be explained."
        )


def _is_uncorrelated(score: Floats, replica_scores: Sequence[Floats]) -> bool:
    """Return whether replicas of the training rows covary too little with the model."""
    covariances = np.array([np.cov(score, scores)[0, 1] for scores in replica_scores])
    covariance = covariances.mean()
    # One replica may differ by chance, but not if the others follow the model closely.
    if np.median(covariances) > 0.7 * score.var():
        covariance = min(covariance, 2 * covariances.min())
    return bool(covariance < 0.2 * score.var() - 1e-12)


def _exceeds_replica_spread(
    score: Floats, replica_scores: Sequence[Floats], reference: Reference
) -> bool:
    """Return whether the model is further from a proxy sample's replicas than an F-test allows."""
    scores = np.array([score, *replica_scores])
    scores = np.clip(scores, *np.quantile(scores, [0.02, 0.98]))  # Outliers dominate linear scores.
    replica_count = len(replica_scores)
    distance = (scores[0] - scores[1:].mean(axis=0)).var()
    expected = scores[1:].var(axis=0, ddof=1).mean() * (1 + reference.scale + 1 / replica_count)
    degrees = min(len(reference.x), _MAX_DEGREES_OF_FREEDOM)
    max_ratio = special.fdtri(degrees, degrees * (replica_count - 1), 1 - _SIGNIFICANCE_LEVEL)
    return bool(distance > max(max_ratio * expected, (0.25 * scores[0].std()) ** 2))
