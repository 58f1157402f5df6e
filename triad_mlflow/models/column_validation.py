"""Detects input columns that would be explained wrongly: undeclared sentinels and leaked labels."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats, sum_by_group
from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.data.schema import Schema, find_column
from triad_mlflow.models.training import HistogramReference, Reference, TrainingSpec

_MAX_CODE_COUNT = 5
_MIN_ORDINARY_COUNT = 3
_MIN_FRACTION = 0.01
_MIN_NEGATIVE_FRACTION = 0.002
# Amounts have long upper tails, so a high value must be this many ranges away, or be all nines.
_HIGH_GAP_IN_RANGES = 10
# A negative code lies this many of the lowest values' spacings below them.
_NEGATIVE_GAP_IN_SPACINGS = 4
_SPACING_VALUE_COUNT = 10

_SCREENED_ROW_COUNT = 5000
# Chance could put this many groups on either side of the mean label. A column that does not
# encode the labels sorts them all by that side less than once in 10,000 times.
_MIN_NOISY_GROUPS = 30
_MAX_NOISY_Z = 2
_MIN_GROUPS_PER_SIDE = 8


def validate_columns(
    schema: Schema, reference: Reference | HistogramReference, spec: TrainingSpec
) -> None:
    """Raise ValueError for a numeric column with an undeclared sentinel or encoded labels."""
    numeric = {i: column.name for i, column in enumerate(schema.columns) if column.levels is None}
    declared = {find_column(str(name), schema.names) for name in spec.missing_codes}
    undeclared = {index: name for index, name in numeric.items() if index not in declared}
    if isinstance(reference, HistogramReference):
        histograms = reference.histograms
        sentinels = {name: _find_in_histogram(histograms[i]) for i, name in undeclared.items()}
        raise_for_sentinels(sentinels, needs_rows=True)
        return
    codes = reference.missing_codes
    raise_for_sentinels(
        {name: find_sentinels(reference.x[i], codes[i]) for i, name in undeclared.items()}
    )
    for index, name in numeric.items():
        if reference.y is not None and _is_target_encoded(reference.x[index], reference.y):
            raise ValueError(
                f"Each value of {name!r} follows the mean label of its own rows, as a target or "
                "WoE encoding does. Replicas cannot repeat an encoding that was made outside the "
                "model, so its noise would count as information. Train with the encoder as a step "
                "of the pipeline, or with the column as a category."
            )


def raise_for_sentinels(sentinels: dict[str, list[float]], needs_rows: bool = False) -> None:
    """Raise ValueError if any column, by name, has a sentinel."""
    codes_by_name = {
        name: [int(code) for code in codes] for name, codes in sentinels.items() if codes
    }
    if not codes_by_name:
        return
    name, (code, *_) = next(iter(codes_by_name.items()))
    raise ValueError(
        f"{code} is frequent in {name!r} and far from its other values, so it may stand for a "
        "missing value, which a reason must not cite as an amount. If it does, pass "
        f"missing_codes={codes_by_name!r}{', with X_ref' if needs_rows else ''} (--missing-code "
        f"{name}={code}). For a column without codes, pass an empty list (--missing-code {name}=)."
    )


def find_sentinels(values: Floats, known_codes: Collection[float] = ()) -> list[float]:
    """Return the frequent integers at either end that lie far from all other values."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    is_unknown = ~np.isin(distinct, list(known_codes))
    return _find_at_both_ends(distinct[is_unknown], counts[is_unknown].astype(float), len(values))


def _find_in_histogram(histogram: Histogram) -> list[float]:
    """Return the sentinels of a column of which only the histogram is known."""
    if histogram.single_values is not None:  # Each bin holds one value.
        return _find_at_both_ends(histogram.round_values, histogram.counts, histogram.total_count)
    if len(histogram.counts) < 2:
        return []
    # The edge next to an end bin lies midway across any gap, so it stands for no value.
    inner_edges = histogram.lower[2:-1]
    distinct = np.r_[histogram.minimum, inner_edges, histogram.maximum]
    counts = np.r_[histogram.counts[0], np.ones(len(inner_edges)), histogram.counts[-1]]
    return _find_at_both_ends(distinct, counts, histogram.total_count)


def _find_at_both_ends(distinct: Floats, counts: Floats, row_count: float) -> list[float]:
    """Return the sentinels among ascending `distinct` values with these `counts`."""
    sentinels: list[float] = []
    # Codes at one end can hide those at the other by stretching the range, so the low end repeats.
    for sign in (1, -1, 1):
        ordinary = ~np.isin(distinct, sentinels)
        ascending = sign * distinct[ordinary][::sign]
        size = _count_lowest_codes(ascending, counts[ordinary][::sign], row_count, sign < 0)
        sentinels += (sign * ascending[:size]).tolist()
    return sorted(sentinels)


def _count_lowest_codes(ascending: Floats, counts: Floats, row_count: float, is_high: bool) -> int:
    """Return how many of the first values are codes. With `is_high`, all values are negated."""
    for size in range(min(_MAX_CODE_COUNT, len(ascending) - _MIN_ORDINARY_COUNT), 0, -1):
        codes = ascending[:size]
        ordinary = ascending[size:]
        if (codes % 1).any() or not codes.all() or counts[:size].mean() < MIN_ANONYMOUS_COUNT:
            continue
        fraction = counts[:size].sum() / row_count
        gap = ordinary[0] - codes[-1]
        spread = ordinary[-1] - ordinary[0]
        min_gap = spread * (_HIGH_GAP_IN_RANGES if is_high and not _has_only_nines(-codes) else 1)
        spacing = np.median(np.diff(ordinary[:_SPACING_VALUE_COUNT]))
        is_negative_code = not is_high and codes[-1] < 0 <= ordinary[0]
        if (gap > min_gap and fraction >= _MIN_FRACTION) or (
            is_negative_code
            and gap > _NEGATIVE_GAP_IN_SPACINGS * spacing
            and fraction >= _MIN_NEGATIVE_FRACTION
        ):
            return size
    return 0


def _has_only_nines(codes: Sequence[float] | Floats) -> bool:
    """Return whether each code is like 99, 997 or 99998."""
    return all(code > 90 and set(f"{code:.0f}"[:-1]) == {"9"} for code in codes)


def _is_target_encoded(values: Floats, y: Floats) -> bool:
    """Return whether `values` separates its noisy groups by the sign of their label residual."""
    screened = values[:_SCREENED_ROW_COUNT]
    if len(np.unique(screened)) >= 0.8 * len(screened) or not np.ptp(y):
        return False
    is_observed = ~np.isnan(values)
    groups, distinct = pd.factorize(values[is_observed])
    residuals = sum_by_group(groups, y[is_observed] - y.mean())
    z_scores = residuals / np.sqrt(sum_by_group(groups) * y.var())
    above = distinct[z_scores > 1e-6]
    below = distinct[z_scores < -1e-6]
    noisy_count = np.sum(np.abs(z_scores) < _MAX_NOISY_Z)
    if noisy_count < _MIN_NOISY_GROUPS or min(len(above), len(below)) < _MIN_GROUPS_PER_SIDE:
        return False
    return bool(above.min() > below.max() or above.max() < below.min())
