"""Compares the reference rows with the statistics that a pipeline's parts recorded in training."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import (
    KBinsDiscretizer,
    QuantileTransformer,
    RobustScaler,
    StandardScaler,
)

from triad_mlflow.models.adapters.base import Sample
from triad_mlflow.models.pipelines.lineage import Lineage
from triad_mlflow.models.pipelines.optbinning_steps import get_special_codes, iter_numeric_binnings
from triad_mlflow.models.pipelines.refitting import LabeledRows, Refitter, refit_step
from triad_mlflow.models.pipelines.steps import (
    Step,
    StepPath,
    as_2d,
    is_same_output,
    is_sampler,
    iter_leaf_steps,
)
from triad_mlflow.models.pipelines.tracing import Trace
from triad_mlflow.models.reference import (
    REFERENCE_MISMATCH,
    ReferenceMatch,
    compute_fraction_tolerance,
    validate_fraction,
)
from triad_mlflow.models.table import Native, get_column, is_sparse

_MAX_SIZE_DIFFERENCE = 0.1


class _RecordedQuantiles(NamedTuple):
    """Values of one column, and the fraction of the training rows below each."""

    column_index: int
    values: Any
    fractions: Any
    ignored_values: Any = ()


def match_fitted_statistics(
    refitter: Refitter, rows: LabeledRows, sample: Sample, trace: Trace
) -> ReferenceMatch:
    """Return the match, or raise ValueError if `rows` are from another population.

    `sample` is the first estimator's input for those rows.
    """
    match = _match_first_member(refitter, rows, sample, trace)
    if match.is_verified or len(refitter.parts.members) == 1:
        return match
    # In their original order, the training rows give the first member exactly its own fold.
    folds = refitter.get_folds(rows)
    if folds and np.max(folds[0][0]) < len(rows.labels):
        single = replace(
            refitter, parts=replace(refitter.parts, members=refitter.parts.members[:1])
        )
        fold = rows.take(folds[0][0])
        with suppress(ValueError):
            if _match_first_member(
                single, fold, single.transform_training_rows(fold), trace
            ).is_verified:
                return ReferenceMatch(True, len(rows.labels))
    return match


def _match_first_member(
    refitter: Refitter, rows: LabeledRows, sample: Sample, trace: Trace
) -> ReferenceMatch:
    """Combine the evidence of the first member's steps and of its estimator's split counts."""
    row_count = len(rows.labels)
    fold_fraction = refitter.compute_fold_fraction(rows)
    matches = list(_match_steps(refitter, rows, trace.lineage, fold_fraction))
    counts = refitter.parts.adapter.count_splits(sample)
    if counts is not None:
        # A cross-fitted encoder gave the training rows other values than it serves.
        paths = refitter.supervision.cross_fitted_paths
        cross_fitted = [feature for path in paths for feature in trace.lineage.step_inputs[path]]
        features = trace.feature_indices[0]
        counts = counts.drop_columns(np.isin(features, cross_fitted)).scale_to_fold(fold_fraction)
        match = counts.match_reference(list(map(trace.get_feature_name, features)))
        size = match.training_row_count and match.training_row_count * row_count / len(sample.y)
        # One fold differs from all training rows about as much as from another sample.
        matches.append(ReferenceMatch(match.is_verified and fold_fraction == 1, size))
    size = next((match.training_row_count for match in matches if match.training_row_count), None)
    has_same_size = size is None or abs(size / row_count - 1) < _MAX_SIZE_DIFFERENCE
    return ReferenceMatch(has_same_size and any(match.is_verified for match in matches), size)


def _match_steps(
    refitter: Refitter, rows: LabeledRows, lineage: Lineage, fold_fraction: float
) -> Iterator[ReferenceMatch]:
    """Yield the match of each step that was fitted on rows like these."""
    steps = refitter.parts.get_steps(0)
    steps = steps[: next((index for index, step in enumerate(steps) if is_sampler(step)), None)]
    supervision = refitter.supervision
    for path, step, data in iter_leaf_steps(steps, rows.data):
        if any(_is_upstream(other, path) for other in supervision.cross_fitted_paths):
            continue
        fraction = 1.0 if int(path[0]) < len(refitter.parts.shared_steps) else fold_fraction
        names = list(map(lineage.get_feature_name, lineage.step_inputs[path]))
        size = _get_recorded_size(step)
        size = size and size / fraction
        _validate_quantiles(step, as_2d(data), names, min(size or np.inf, len(rows.labels)))
        is_verified = _match_scaler_means(step, as_2d(data), names)
        is_encoder = hasattr(step, "encodings_") or hasattr(step, "mapping")
        if fraction == 1 and is_encoder and path in supervision.paths:
            refit = refit_step(step, data, rows.labels)
            is_verified = is_same_output(step.transform(data.copy()), refit.transform(data.copy()))
        yield ReferenceMatch(is_verified, size)


def _is_upstream(path: StepPath, other: StepPath) -> bool:
    """Return whether `path` comes before `other` in one sequence, and not in a parallel branch."""
    for first, second in zip(path, other, strict=False):
        if first != second:
            return isinstance(first, int) and isinstance(second, int) and first < second
    return False


def _get_recorded_size(step: Step) -> float | None:
    """Return the training row count of a scaler, or of optbinning or category-encoders."""
    names = ("n_samples_seen_", "_n_samples", "_count")
    sizes = next((getattr(step, name) for name in names if hasattr(step, name)), None)
    is_known = type(step).__module__.startswith(("sklearn.", "optbinning.", "category_encoders."))
    if not is_known or sizes is None:
        return None
    size = float(np.max(sizes))  # A scaler counts each column without its missing values.
    return size if size % 1 == 0 else None


def _validate_quantiles(step: Step, data: Native, names: list[str], row_count: float) -> None:
    """Raise ValueError if a recorded quantile is far from the same quantile of `data`."""
    for recorded in _iter_recorded_quantiles(step, data):
        values = np.asarray(get_column(data, recorded.column_index), np.float64)
        values = np.sort(values[~np.isnan(values) & ~np.isin(values, recorded.ignored_values)])
        if not len(values):
            continue
        tolerance = compute_fraction_tolerance(row_count * len(values) / data.shape[0])
        for quantile, expected in zip(recorded.values, recorded.fractions, strict=True):
            # Tied values may lie on either side of the quantile.
            margin = 1e-6 * abs(quantile)
            ranks = np.searchsorted(values, [quantile - margin, quantile + margin + 1e-300])
            actual = np.clip(expected, *ranks / len(values))
            validate_fraction(names[recorded.column_index], actual, expected, tolerance)


def _iter_recorded_quantiles(step: Step, data: Native) -> Iterator[_RecordedQuantiles]:
    if isinstance(step, SimpleImputer) and step.strategy == "median":
        markers = [step.missing_values] if isinstance(step.missing_values, int | float) else []
        for index, median in enumerate(step.statistics_):
            if not np.isnan(median):
                yield _RecordedQuantiles(index, [median], [0.5], markers)
    if isinstance(step, RobustScaler) and step.center_ is not None:
        for index, median in enumerate(step.center_):
            yield _RecordedQuantiles(index, [median], [0.5])
    if isinstance(step, QuantileTransformer) and not is_sparse(data):
        for index, quantiles in enumerate(step.quantiles_.T):
            yield _RecordedQuantiles(index, quantiles[::25], step.references_[::25])
    if isinstance(step, KBinsDiscretizer) and step.strategy == "quantile":
        for index in np.flatnonzero(step.n_bins_ == step.n_bins).tolist():
            fractions = np.linspace(0, 1, step.n_bins_[index] + 1)
            yield _RecordedQuantiles(index, step.bin_edges_[index], fractions)
    for index, binning in iter_numeric_binnings(step):
        is_continuous = hasattr(binning, "_n_records")
        counts = binning._n_records if is_continuous else binning._n_event + binning._n_nonevent
        cumulative = np.cumsum(counts[: len(binning.splits) + 1])
        fractions = cumulative[:-1] / max(cumulative[-1], 1)
        yield _RecordedQuantiles(index, binning.splits, fractions, get_special_codes(binning))


def _match_scaler_means(step: Step, data: Native, names: list[str]) -> bool:
    """Return whether a StandardScaler has the means of `data`. Raise if they are far apart."""
    if not isinstance(step, StandardScaler) or step.var_ is None:
        return False
    # Only means are compared, because a heavy tail makes the standard deviation too noisy.
    refit = StandardScaler(with_mean=False).fit(data)
    relative_error = np.sqrt(1 / step.n_samples_seen_ + 1 / refit.n_samples_seen_)
    tolerances = (0.15 + 5 * relative_error) * np.sqrt(np.maximum(step.var_, refit.var_))
    differences = np.abs(step.mean_ - refit.mean_)
    is_shifted = differences > tolerances + 1e-9 * np.abs(step.mean_)
    if is_shifted.any():
        index = int(is_shifted.argmax())
        raise ValueError(
            f"{REFERENCE_MISMATCH}: {names[index]!r} averaged {step.mean_[index]:.4g} in training, "
            f"and {refit.mean_[index]:.4g} in the reference rows. Pass rows from the training "
            "population, in the same units."
        )
    has_same_count = np.all(step.n_samples_seen_ == refit.n_samples_seen_)
    return bool(has_same_count and np.all(differences <= 1e-5 * np.sqrt(step.var_)))
