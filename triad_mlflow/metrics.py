"""Summaries of an explanation, and checks of the method on a given model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats, divide_or_nan
from triad_mlflow.core.attribution import CHANNELS
from triad_mlflow.core.links import Link
from triad_mlflow.core.statistics import Z_95, fit_slopes
from triad_mlflow.explain.explainer import TriadExplainer
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.models.replicas import fit_with_function


def channel_mass(explanation: TriadExplanation, *, by_feature: bool = False) -> Any:
    """Compute the fractions of mean |I|, |D| and |M| in their sum.

    Args:
        explanation: The explained rows.
        by_feature: Whether to compute the fractions for each feature.

    Returns:
        A Series indexed by channel or, with `by_feature`, a frame of shape (features, 3). The
        fractions are NaN where nothing contributes.
    """
    mass = explanation.attribution.mass
    if by_feature:
        features = pd.Index(explanation.state.model.schema.labels, name="feature")
        return pd.DataFrame(divide_or_nan(mass, mass.sum(axis=0)).T, features, list(CHANNELS))
    return pd.Series(divide_or_nan(mass.sum(axis=1), mass.sum()), list(CHANNELS))


def reconciliation_error(explanation: TriadExplanation, score: Any = None) -> float:
    """Compute how far the channels are from adding up to the score.

    Args:
        explanation: The explained rows.
        score: The scores to compare with, of shape (rows,). By default, the library's own.

    Returns:
        The largest |I + D + M + intercept - score|.
    """
    expected = explanation.score if score is None else np.asarray(score, np.float64)
    total = explanation.attribution.totals.sum(axis=0) + explanation.intercept
    return float(np.abs(total - expected).max(initial=0.0))


def holdout_check(explanation: TriadExplanation, y: Any) -> pd.DataFrame:
    """Measure how well the supported part (I + M) and the D part of the score predict outcomes.

    The labels are regressed on both row totals, through the model's link. A slope of 1 means that
    the part holds in full, and 0 that it does not hold at all.

    Args:
        explanation: Rows that the model was not trained on.
        y: Their labels, of shape (rows,).

    Returns:
        The rows `supported` and `D`, with `slope`, its standard error `se`, and its 95% interval
        from `low` to `high`.

    Raises:
        ValueError: `y` has another length, or a label that the model does not know.
    """
    model = explanation.state.model
    information, density, missingness = explanation.attribution.totals
    outcome = model.output_transform.transform_target(
        model.target.encode_labels(y, len(explanation))
    )
    return fit_holdout_slopes(
        [information + missingness, density], outcome, model.output_transform.link
    )


def fit_holdout_slopes(
    parts: Sequence[Floats], outcome_sums: Floats, link: Link, *group_sums: Floats
) -> pd.DataFrame:
    """Return the result of `holdout_check` for the arguments of `fit_slopes`."""
    slope, se = fit_slopes(parts, outcome_sums, link, *group_sums)
    columns = {"slope": slope, "se": se, "low": slope - Z_95 * se, "high": slope + Z_95 * se}
    return pd.DataFrame(columns, pd.Index(["supported", "D"], name="part"))


def bootstrap_stability(
    build: Callable[[Any, Any, int], TriadExplainer],
    X: Any,
    y: Any,
    *,
    X_eval: Any = None,
    n_boot: int = 10,
    seed: int = 0,
) -> pd.DataFrame:
    """Measure how much each feature's mean I, D and M vary when everything is refitted.

    A resample repeats rows, which defeats early stopping on a split of it, so `build` should use a
    fixed number of rounds.

    Args:
        build: A function `build(X, y, seed)` that fits a model and returns its explainer.
        X: The training rows, of shape (rows, columns).
        y: Their labels, of shape (rows,).
        X_eval: The rows that each explainer explains. By default, `X`.
        n_boot: The number of bootstrap resamples.
        seed: The seed of the resamples.

    Returns:
        The standard deviations across resamples, of shape (features, 3).

    Raises:
        ValueError: `n_boot` is out of range, or `y` does not have one label per row.
    """

    def compute_means(X_resample: Any, y_resample: Any, replica_seed: int) -> tuple[Any, Floats]:
        explainer = build(X_resample, y_resample, replica_seed)
        attribution = explainer.explain(X if X_eval is None else X_eval).attribution
        return explainer.feature_names, np.mean(attribution.channels, axis=2)

    names, means = zip(*fit_with_function(compute_means, X, y, n_boot, seed), strict=True)
    features = pd.Index(names[-1], name="feature")
    return pd.DataFrame(np.std(means, axis=0, ddof=1).T, features, list(CHANNELS))
