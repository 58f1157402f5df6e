"""Builds exact mode's bin tables, from an estimator's own shapes or by probing a pipeline.

In both cases a bin's variance `v` is the mean, over its rows, of the variance across replicas.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from typing_extensions import override

from triad_mlflow.core.arrays import Batch, Floats, sum_by_group
from triad_mlflow.core.binning import (
    BinnedRows,
    add_point_bins,
    assign_bins,
    compute_quantile_cuts,
    find_exact_steps,
    find_observed_steps,
    find_step_intervals,
    get_bin_starts,
    get_level_cuts,
)
from triad_mlflow.core.engines import TableSource
from triad_mlflow.core.runtime import map_blocks
from triad_mlflow.core.support import BLOCK_ROW_COUNT
from triad_mlflow.core.terms import Shape, Term, stack_shapes
from triad_mlflow.data.rows import Rows
from triad_mlflow.models.adapters.base import StandaloneAdapter
from triad_mlflow.models.contracts import ContributionProvider, ReplicaInfo
from triad_mlflow.models.contributions import (
    MemberProvider,
    compute_in_chunks,
    compute_member_mean,
    get_mean_intercept,
)
from triad_mlflow.models.pipelines.optbinning_steps import find_all_special_codes
from triad_mlflow.models.pipelines.predictor import PipelinePredictor
from triad_mlflow.models.table import Layout
from triad_mlflow.models.training import Reference

# How many training ranges beyond the rows to search for steps. The first that scores is used.
_EXTRAPOLATIONS = (10.0, 0.0)

ValuesByFeature = Mapping[int, Floats]


@dataclass(kw_only=True)
class _BuiltTables(TableSource):
    """Tables whose intercept and terms are computed from reference rows. None once loaded."""

    terms: tuple[float, list[Term]] | None = None

    @override
    def get_terms(self, is_calibrated: bool) -> tuple[float, list[Term]]:
        assert self.terms is not None
        return self.terms


@dataclass
class _ShapeTables(_BuiltTables):
    """The tables of an estimator whose shapes are exact, so that contributions are looked up."""

    replicas: Sequence[ContributionProvider]
    layout: Layout

    @override
    def get_replica_shapes(self) -> list[list[Shape]]:
        return self._replica_shapes

    @cached_property
    def _replica_shapes(self) -> list[list[Shape]]:
        # Lazy, because most requests never need to parse the replicas.
        return [replica.compute_shapes(self.layout)[1] for replica in self.replicas]


@dataclass
class ProbedTables(_BuiltTables):
    """The tables of an additive pipeline. They give only weights; contributions are computed."""

    deployed: Sequence[MemberProvider]
    feature_means: Floats
    replica_shapes: list[list[Shape]]

    @override
    def get_replica_shapes(self) -> list[list[Shape]]:
        return self.replica_shapes

    @override
    def compute_deployed(self, batch: Batch) -> Floats:
        f = np.empty(batch.x.shape)
        row_count = batch.x.shape[1]

        def compute_block(start: int, stop: int) -> None:
            block = batch
            if stop - start < row_count:  # Unlike `Batch.take`, this does not copy `x`.
                tables = [table.take(slice(start, stop)) for table in batch.tables]
                block = Batch(batch.x[:, start:stop], tables)
            uncentered = compute_member_mean(self.deployed, block)[:-1]
            np.subtract(uncentered, self.feature_means[:, None], out=f[:, start:stop])

        map_blocks(compute_block, row_count, BLOCK_ROW_COUNT)
        return f


def create_standalone_tables(
    adapter: StandaloneAdapter, replicas: ReplicaInfo, reference: Reference | None = None
) -> TableSource:
    """Return the tables of an additive standalone estimator. Its terms need the `reference`."""
    if adapter.builtin_tables:
        return adapter.builtin_tables
    tables = _ShapeTables(replicas.providers, adapter.layout)
    if reference is None:
        return tables
    intercept, shapes = adapter.create_provider(adapter.layout).compute_shapes(adapter.layout)
    shapes_by_features = {shape.features: {0: shape} for shape in shapes}
    for number, replica_shapes in enumerate(tables.get_replica_shapes(), 1):
        for shape in replica_shapes:
            shapes_by_features.get(shape.features, {})[number] = shape

    terms = []
    row_weights = reference.training_weights
    for shape in shapes:
        # All rows in a bin of the combined cuts are alike, so each such bin acts as one row.
        stacked = stack_shapes(shapes_by_features[shape.features], 1 + replicas.count)
        row_bins = assign_bins(stacked.cuts[0], reference.x[shape.features[0]])
        weights = sum_by_group(row_bins, row_weights, len(stacked.f))
        binned = BinnedRows.from_values(shape.cuts[0], get_bin_starts(stacked.cuts[0]), weights)
        replica_f = _center_contributions(stacked.f.T[1:], weights)
        mean = float(np.average(shape.f, weights=binned.bin_weights))
        intercept += mean
        centered = replace(shape, f=shape.f - mean)
        terms.append(_create_term(centered, binned, *_compute_replica_moments(replica_f)))
    tables.terms = intercept, terms
    return tables


def tabulate_contributions(
    predictor: PipelinePredictor,
    deployed: list[MemberProvider],
    replica_contributions: Iterable[Floats],
    reference: Reference,
) -> ProbedTables:
    """Return an additive pipeline's tables, from each replica's `compute_member_mean` result."""
    x = reference.scored.batch.x
    weights = reference.training_weights
    f = compute_in_chunks(deployed, reference.scored.batch)
    means = _compute_means(f, weights)
    used_features = np.concatenate([member.feature_indices for member in deployed])
    prober = _Prober(predictor, deployed, means)
    axes = prober.create_axes({j: x[j] for j in range(len(x)) if j in used_features}, f, weights)
    replica_shapes = []

    def tabulate_replica(contributions: Floats) -> Floats:
        centered = _center_contributions(contributions[:-1], weights)
        replica_shapes.append([axis.fit_shape(centered[axis.feature]) for axis in axes])
        return centered

    r, v = _compute_replica_moments(map(tabulate_replica, replica_contributions))
    f -= means[:, None]
    terms = []
    for axis in axes:
        j = axis.feature
        shape = axis.fit_shape(f[j])
        within = np.nan_to_num(axis.binned.compute_means((f[j] - shape.f[axis.binned.bins]) ** 2))
        term = replace(_create_term(shape, axis.binned, r[j], v[j]), within_variance=within)
        if np.ptp(f[j]) > 0 or term.average_bins(term.v) > 0:
            terms.append(term)
    prober.fill_empty_bins(terms)
    intercept = get_mean_intercept(deployed) + means.sum()
    return ProbedTables(deployed, means[:-1], replica_shapes, terms=(intercept, terms))


def _compute_means(f: Floats, weights: Floats) -> Floats:
    """Return the weighted mean of each row of `f`, which is exact for a constant row."""
    return np.asarray(f[:, 0] + (f - f[:, :1]) @ weights / weights.sum())


def _center_contributions(f: Floats, weights: Floats) -> Floats:
    return f - _compute_means(f, weights)[:, None]


def _compute_replica_moments(replica_contributions: Iterable[Floats]) -> tuple[Floats, Floats]:
    """Return the mean and the variance across replicas, by Welford's streaming algorithm."""
    remaining = iter(replica_contributions)
    mean = next(remaining).copy()
    squares = np.zeros(mean.shape)
    count = 1
    for count, deviations in enumerate((f - mean for f in remaining), 2):
        mean += deviations / count
        squares += deviations**2 * (1 - 1 / count)
    return mean, squares / (count - 1)


def _create_term(shape: Shape, binned: BinnedRows, r: Floats, v: Floats) -> Term:
    """Average the per-row `r` and `v` in each bin. An empty bin gets `f` and the overall `v`."""
    has_rows = binned.bin_weights > 0
    return Term(
        shape.features,
        shape.cuts,
        shape.f,
        v=np.where(has_rows, binned.compute_means(v), np.average(v, weights=binned.weights)),
        n=binned.bin_weights,
        r=np.where(has_rows, binned.compute_means(r), shape.f),
        centers=shape.centers,
        slope=shape.slope,
    )


@dataclass(frozen=True)
class _Axis:
    """The reference rows in the bins of one feature."""

    feature: int
    binned: BinnedRows
    is_smooth: bool  # The effect is not a step function, so each bin gets a slope.

    def fit_shape(self, f: Floats) -> Shape:
        """Tabulate per-row contributions. An empty bin gets 0."""
        binned = self.binned
        means = binned.compute_means(f)
        shape = Shape((self.feature,), (binned.cuts,), np.nan_to_num(means))
        if not self.is_smooth:
            return shape
        slope = binned.compute_slopes(f, means)
        # A bin with one value takes the slope between its neighbors, unless it is a code's bin.
        is_ordinary = binned.bin_weights > 0
        is_ordinary[0] = False
        is_ordinary[2:-1] &= np.nextafter(binned.cuts[:-1], np.inf) != binned.cuts[1:]
        if is_ordinary.sum() > 1:
            gradient = np.gradient(means[is_ordinary], binned.centers[is_ordinary])
            slope[is_ordinary] = np.where(
                np.isnan(slope[is_ordinary]), gradient, slope[is_ordinary]
            )
        slope[0] = 0.0
        return replace(shape, centers=np.nan_to_num(binned.centers), slope=np.nan_to_num(slope))


class _Prober:
    """Evaluates an additive model at chosen values of all its input columns at once."""

    def __init__(
        self, predictor: PipelinePredictor, deployed: list[MemberProvider], feature_means: Floats
    ) -> None:
        self._predictor = predictor
        self._deployed = deployed
        self._feature_means = feature_means
        self._columns = predictor.features.schema.columns
        self._input_count = len(predictor.features.inputs.columns)

    def create_axes(self, values: ValuesByFeature, f: Floats, weights: Floats) -> list[_Axis]:
        """Bin each feature at the steps of its effect, or at quantiles if that is smooth."""
        numeric = {j: values[j] for j in values if self._columns[j].levels is None}
        steps = self._find_steps(numeric, f)
        axes = []
        for j, feature_values in values.items():
            if j in numeric:
                known_cuts = steps[j]
                cuts = compute_quantile_cuts(feature_values) if known_cuts is None else known_cuts
                cuts = add_point_bins(cuts, self._predictor.missing_codes.get(j, ()))
            else:
                cuts = known_cuts = get_level_cuts(self._columns[j].n_levels or 0)
            binned = BinnedRows.from_values(cuts, feature_values, weights)
            axes.append(_Axis(j, binned, is_smooth=known_cuts is None))
        return axes

    def fill_empty_bins(self, terms: list[Term]) -> None:
        """Set `f` in each bin without rows to the model's value, or NaN if it cannot score it."""
        for term in terms:
            term.f[term.n == 0] = np.nan
        input_terms = {
            term.features[0]: term for term in terms if term.features[0] < self._input_count
        }
        # Separately, since many models reject a missing value or an unseen category.
        for part in (slice(0, 1), slice(1, -1), slice(-1, None)):
            bins = {}
            points = {}
            for j, term in input_terms.items():
                bins[j] = np.arange(len(term.n))[part][term.n[part] == 0]
                if len(bins[j]):
                    points[j] = self._get_bin_values(term)[bins[j]]
            for j, contributions in self._evaluate_where_possible(points).items():
                term = input_terms[j]
                assert term.r is not None
                term.f[bins[j]] = term.r[bins[j]] = contributions
                if term.centers is not None:
                    term.centers[bins[j]] = np.nan_to_num(points[j])

    def _find_steps(self, values: ValuesByFeature, f: Floats) -> dict[int, Floats | None]:
        """Return each numeric feature's cuts, or None for a smooth effect."""
        responses = {j: f[j].round(12) for j in values}
        steps = {j: find_observed_steps(values[j], responses[j]) for j in values}
        inputs = {j: values[j] for j in values if j < self._input_count}
        # A step that is one value wide is found only by probing that exact value.
        special_codes = find_all_special_codes(self._predictor.parts.prediction_steps)
        hints = {}
        for j in inputs:
            intervals = find_step_intervals(values[j], responses[j])
            hints[j] = np.append(special_codes, () if intervals is None else intervals)
        for extrapolation in _EXTRAPOLATIONS:
            with suppress(Exception):  # A step may reject a synthetic value with any exception.
                exact_steps = find_exact_steps(self._evaluate_points, inputs, hints, extrapolation)
                return steps | dict.fromkeys(inputs) | exact_steps
        return steps

    def _get_bin_values(self, term: Term) -> Floats:
        """Return a value in each bin of `term`."""
        cuts = term.cuts[0]
        is_categorical = self._columns[term.features[0]].levels
        lowest = 0.0 if is_categorical or not len(cuts) else np.nextafter(cuts[0], -np.inf)
        return np.append([np.nan, lowest], cuts)

    def _evaluate_where_possible(self, points: ValuesByFeature) -> ValuesByFeature:
        """Return `_evaluate_points` without the features whose points the model rejects."""
        with suppress(Exception):
            return self._evaluate_points(points) if points else {}
        results: dict[int, Floats] = {}
        if len(points) > 1:
            for half in (list(points)[::2], list(points)[1::2]):
                results |= self._evaluate_where_possible({j: points[j] for j in half})
        return results

    def _evaluate_points(self, points: ValuesByFeature) -> ValuesByFeature:
        """Return each feature's centered contribution at its `points`."""
        row_count = max(map(len, points.values()))
        x = np.repeat(self._predictor.examples.x[:, :1], row_count, axis=1)
        unseen = {}
        for j, values in points.items():
            x[j, : len(values)] = values
            levels = self._columns[j].levels
            if levels is not None and (values == len(levels)).any():
                unseen[j] = np.full(row_count, _create_unseen_level(levels.values), object)
        batch = self._predictor.score_probe_rows(Rows(x, unseen)).batch
        f = compute_member_mean(self._deployed, batch)
        return {j: f[j, : len(values)] - self._feature_means[j] for j, values in points.items()}


def _create_unseen_level(levels: tuple[object, ...]) -> object:
    """Return a value of the same type as `levels` that is not among them."""
    numbers = [level for level in levels if isinstance(level, int | float)]
    return max(numbers) + 1 if numbers and len(numbers) == len(levels) else "(unseen)"
