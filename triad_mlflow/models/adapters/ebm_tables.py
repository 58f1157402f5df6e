"""Reads an EBM's term tables, outer bags and training counts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import override

from triad_mlflow.core.arrays import Floats, sum_by_group
from triad_mlflow.core.binning import assign_bins, get_level_cuts
from triad_mlflow.core.engines import TableSource
from triad_mlflow.core.histogram import Histogram, build_histogram, build_histogram_from_edges
from triad_mlflow.core.terms import Shape, Term
from triad_mlflow.data.schema import Schema
from triad_mlflow.models.split_counts import SplitCounts

# Fits on disjoint real samples differ by about this multiple of the adjusted bags' variance.
_TYPICAL_VARIANCE_SCALE = 1.5
_MAX_VARIANCE_SCALE = 6.1
# A main effect is weak if its mean square is below this fraction of the average one's.
_WEAK_EFFECT_FRACTION = 0.06
# Equal counts of distinct values identify the training rows only if there are this many values.
_MIN_DISTINCT_COUNT = 100
# More than this many bin weights do not share a common divisor by chance.
_MAX_COINCIDENTAL_BINS = 20


@dataclass(frozen=True)
class EBMTables(TableSource):
    """An EBM's tables on the bins of the core: one per level, and no unseen bin for numbers."""

    ebm: Any
    schema: Schema

    @override
    def get_terms(self, is_calibrated: bool) -> tuple[float, list[Term]]:
        intercept, shapes = self.get_shapes()
        deviations = self._to_shapes(self.ebm.standard_deviations_)
        weights = self._to_shapes(self.ebm.bin_weights_)
        terms = [
            Term(shape.features, shape.cuts, shape.f, deviation.f**2, weight.f)
            for shape, deviation, weight in zip(shapes, deviations, weights, strict=True)
        ]
        if is_calibrated:
            terms = [
                replace(term, v=np.mean([(bag.f - term.f) ** 2 for bag in bags], axis=0))
                for term, *bags in zip(terms, *self.get_adjusted_bags(), strict=True)
            ]
        return intercept, terms

    @override
    def get_replica_shapes(self) -> list[list[Shape]]:
        return [self._to_shapes(tables) for tables in zip(*self.ebm.bagged_scores_, strict=True)]

    def get_shapes(self) -> tuple[float, list[Shape]]:
        """Return the intercept and the term tables."""
        return float(np.ravel(self.ebm.intercept_)[0]), self._to_shapes(self.ebm.term_scores_)

    @property
    def variance_scale(self) -> float:
        """The factor by which the adjusted bags understate the sampling variance."""
        return min(self._subsampling_scale, _TYPICAL_VARIANCE_SCALE)

    def get_adjusted_bags(self) -> list[list[Shape]]:
        """Return the outer bags, adjusted to vary as fits on other samples would.

        Bags stop after different numbers of rounds, which rescales a term but keeps its shape.
        That averages out in the model, so a bag keeps only one bin's share of it. A weak feature
        may be pure noise, so its terms vary as if the bags differed only in their rows.
        """
        terms = self.get_terms(is_calibrated=False)[1]
        sizes = [term.average_bins(term.f2) for term in terms]
        main_sizes = {
            term.features[0]: size
            for term, size in zip(terms, sizes, strict=True)
            if len(term.features) == 1
        }
        min_size = _WEAK_EFFECT_FRACTION * sum(main_sizes.values()) / max(len(main_sizes), 1)
        weak_features = {feature for feature, size in main_sizes.items() if size < min_size}
        inflation = np.sqrt(max(self._subsampling_scale / _TYPICAL_VARIANCE_SCALE, 1))

        def adjust_shape(term: Term, size: float, shape: Shape) -> Shape:
            deviation = shape.f - term.f
            deviation -= term.average_bins(deviation)
            if weak_features & set(term.features):
                return replace(shape, f=term.f + inflation * deviation)
            rescaling = term.average_bins(deviation * term.f) / size if size else 0.0
            degrees_of_freedom = max(int(np.count_nonzero(term.n)) - 1, 1)
            deviation -= rescaling * (1 - degrees_of_freedom**-0.5) * term.f
            return replace(shape, f=term.f + deviation)

        return [list(map(adjust_shape, terms, sizes, bag)) for bag in self.get_replica_shapes()]

    def get_marginal(self, feature: int) -> tuple[Floats, Floats]:
        """Return the finest known cuts of a feature, and the training weight of each bin."""
        ebm = self.ebm
        terms = [
            (len(features), index)
            for index, features in enumerate(ebm.term_features_)
            if feature in features
        ]
        if terms:
            index = min(terms)[1]
            shape = self._to_shape(index, ebm.bin_weights_[index])
            axis = shape.features.index(feature)
            weights = np.moveaxis(shape.f.reshape(shape.dimensions), axis, 0)
            return shape.cuts[axis], weights.reshape(len(weights), -1).sum(axis=1)
        if (n_levels := self.schema.columns[feature].n_levels) is not None:
            return get_level_cuts(n_levels), ebm.histogram_weights_[feature]
        return ebm.histogram_edges_[feature][1:-1], ebm.histogram_weights_[feature][:-1]

    def count_splits(self, x: Floats, weights: Floats | None) -> SplitCounts:
        """Compare rows with the training weights, treating each bin edge as a root split."""
        row_count = x.shape[1]
        columns = []
        left_counts = []
        training_fractions = []
        for feature in sorted({j for features in self.ebm.term_features_ for j in features}):
            cuts, bin_weights = self.get_marginal(feature)
            counts = np.cumsum(
                sum_by_group(assign_bins(cuts, x[feature]), weights, len(bin_weights))
            )
            columns += [feature] * len(bin_weights)
            left_counts.append(row_count * counts / counts[-1])
            training_fractions.append(np.cumsum(bin_weights) / bin_weights.sum())
        # The bins hold weights, which give a row count only together with the sample weights.
        size = float(self.ebm.bin_weights_[0].sum() / (1 if weights is None else weights.mean()))
        return SplitCounts(
            np.array(columns),
            np.full(len(columns), float(row_count)),
            np.concatenate(left_counts),
            np.minimum(np.concatenate(training_fractions), 1.0),
            row_count,
            round(size) if self._has_integer_weights or weights is not None else None,
        )

    def has_same_distinct_values(self, x: Floats) -> bool:
        """Return whether each numeric column has its training extremes and distinct count."""
        distinct = {
            j: np.unique(x[j][~np.isnan(x[j])])
            for j, column in enumerate(self.schema.columns)
            if column.levels is None
        }
        return max(map(len, distinct.values()), default=0) >= _MIN_DISTINCT_COUNT and all(
            len(values) == self.ebm.unique_val_counts_[j]
            and (not len(values) or np.array_equal(values[[0, -1]], self.ebm.feature_bounds_[j]))
            for j, values in distinct.items()
        )

    def build_histograms(self) -> list[Histogram]:
        """Return each feature's training histogram, or raise ValueError if rows were weighted."""
        if not self._has_integer_weights or self._has_common_divisor or self._has_frequent_weight:
            raise ValueError(
                "This EBM was trained with sample weights or repeated rows, so its bins do not "
                "show how many rows support them. Pass its training rows as X_ref."
            )
        return list(map(self._build_histogram, range(len(self.schema.columns))))

    @property
    def _subsampling_scale(self) -> float:
        """Outer bags are overlapping subsamples, which vary less than independent samples."""
        holdout = get_holdout_fraction(self.ebm)
        bag_count = len(self.ebm.bag_weights_)
        return min(_MAX_VARIANCE_SCALE, (1 - holdout) / holdout * bag_count / (bag_count - 1))

    @property
    def _has_integer_weights(self) -> bool:
        return all((weights == np.round(weights)).all() for weights in self.ebm.bin_weights_)

    @property
    def _has_common_divisor(self) -> bool:
        weights = np.concatenate([weights[weights > 0] for weights in self.ebm.bin_weights_])
        return len(weights) > _MAX_COINCIDENTAL_BINS and np.gcd.reduce(weights.astype(np.int64)) > 1

    @property
    def _has_frequent_weight(self) -> bool:
        """Whether one weight of single-value bins is far more frequent than its neighbors."""
        frequencies: Counter[float] = Counter()
        for feature, distinct_count in enumerate(self.ebm.unique_val_counts_):
            weights = self.get_marginal(feature)[1][1:]
            if np.count_nonzero(weights) >= 0.8 * distinct_count:
                frequencies.update(weights.tolist())
        return any(
            count > 2 * max(frequencies[weight - 1], frequencies[weight + 1]) + 10
            for weight, count in frequencies.items()
            if weight > 1
        )

    def _build_histogram(self, feature: int) -> Histogram:
        cuts, weights = self.get_marginal(feature)
        column = self.schema.columns[feature]
        if column.levels is not None:
            return build_histogram(np.append([np.nan, 0], cuts), (), len(column.levels), weights)
        low, high = self.ebm.feature_bounds_[feature]
        # If each bin holds one value, the cuts are the midpoints between the values.
        values = [low]
        for cut in cuts:
            values.append(float(f"{2 * cut - values[-1]:.12g}"))
        has_bin_per_value = self.ebm.unique_val_counts_[feature] <= len(values)
        if not weights[1:].any() or (has_bin_per_value and np.isclose(values[-1], high, 1e-9, 0)):
            return build_histogram(np.array([np.nan, *values[:-1], high]), (), None, weights)
        if not np.isfinite([low, high]).all():
            raise ValueError(
                f"The EBM's bins do not show the range of {column.name!r}, which has infinite "
                "values. Pass its training rows as X_ref."
            )
        edges = np.clip(np.r_[low, cuts, high], low, high)
        return build_histogram_from_edges(edges, weights[1:], float(weights[0]))

    def _to_shapes(self, tables: Sequence[Floats]) -> list[Shape]:
        return [self._to_shape(index, table) for index, table in enumerate(tables)]

    def _to_shape(self, term_index: int, table: Floats) -> Shape:
        features = tuple(self.ebm.term_features_[term_index])
        all_cuts = []
        for axis, feature in enumerate(features):
            resolutions = self.ebm.bins_[feature]
            bins = resolutions[min(len(resolutions), len(features)) - 1]
            if isinstance(bins, dict):
                indices = [0, *(bins.get(level, -1) for level in resolutions[0]), -1]
                all_cuts.append(get_level_cuts(len(resolutions[0])))
            else:
                indices = list(range(len(bins) + 2))
                all_cuts.append(bins)
            table = np.take(table, indices, axis=axis)
        return Shape(features, tuple(all_cuts), table.ravel())


def get_holdout_fraction(ebm: Any) -> float:
    """Return the fraction of rows that a bag left out. `fit(bags=)` overrides validation_size."""
    return float(1 - np.mean(ebm.bag_weights_) / ebm.bin_weights_[0].sum())
