"""Additive models as bin tables, and table lookup for a batch of rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from triad_mlflow.core.arrays import Flags, Floats, Ints, compute_offsets
from triad_mlflow.core.binning import assign_bins, count_bins, get_bin_starts, search_bins
from triad_mlflow.core.runtime import kernel, map_blocks
from triad_mlflow.core.support import BLOCK_ROW_COUNT, MISSING

# Added to |f|, so that a term whose value is exactly 0 still gives its feature a support weight.
_MIN_MAGNITUDE = 1e-290


@dataclass(frozen=True)
class Shape:
    """A function of one or more features, with a value `f` per bin, flattened in C order.

    A smooth function of one feature is a line in each bin: `f + slope * (x - centers)`.
    """

    features: tuple[int, ...]
    cuts: tuple[Floats, ...]
    f: Floats
    centers: Floats | None = field(default=None, kw_only=True)
    slope: Floats | None = field(default=None, kw_only=True)

    @property
    def dimensions(self) -> tuple[int, ...]:
        """The number of bins along each feature."""
        return tuple(count_bins(cuts) for cuts in self.cuts)

    def compute_linear_part(self, x: Floats) -> Floats:
        """Return `slope * (x - centers)` for each row of the feature matrix."""
        assert self.centers is not None
        assert self.slope is not None
        values = x[self.features[0]]
        bins = assign_bins(self.cuts[0], values)
        slope = self.slope[bins]
        deviations = np.where(np.isfinite(values) & (slope != 0), values - self.centers[bins], 0.0)
        return np.where(np.isinf(values) & (slope != 0), np.nan, slope * deviations)

    def compute_feature_means(self, bin_weights: Floats, favor_missing: bool) -> Floats:
        """Return the mean contribution that `TableLookup.look_up_features` gives each feature."""
        is_missing = np.indices(self.dimensions).reshape(len(self.features), -1) == 0
        receives = is_missing | ~is_missing.any(axis=0) | (not favor_missing)
        allocation = receives / receives.sum(axis=0)
        return np.asarray(allocation @ (self.f * bin_weights) / bin_weights.sum())


@dataclass(frozen=True)
class Term(Shape):
    """A centered shape, with the sampling variance `v` and training weight `n` of each bin."""

    v: Floats
    n: Floats
    r: Floats | None = field(default=None, kw_only=True)  # The replicas' mean; None if it is `f`.
    within_variance: Floats | None = field(default=None, kw_only=True)  # Of f inside each bin.

    @property
    def f2(self) -> Floats:
        """The mean squared contribution in each bin."""
        return self.f**2 if self.within_variance is None else self.f**2 + self.within_variance

    def average_bins(self, values: Floats) -> float:
        """Return the mean of per-bin `values` over the training rows. Empty bins may hold NaN."""
        return float(np.average(np.where(self.n > 0, values, 0.0), weights=self.n))


class Axes(NamedTuple):
    """The distinct (feature, cuts) pairs of some shapes. Shapes with one axis share its search."""

    features: Ints
    cuts: Floats
    cut_offsets: Ints
    term_axes: Ints  # The axis indices of every shape, concatenated.
    term_offsets: Ints


def pack_axes(shapes: Sequence[Shape]) -> Axes:
    """Return the axes of `shapes` as flat arrays for the kernels."""
    axis_indices: dict[tuple[int, bytes], int] = {}
    term_axes = [
        axis_indices.setdefault((feature, cuts.tobytes()), len(axis_indices))
        for shape in shapes
        for feature, cuts in zip(shape.features, shape.cuts, strict=True)
    ]
    all_cuts = [np.frombuffer(cuts) for _, cuts in axis_indices]
    return Axes(
        features=np.array([feature for feature, _ in axis_indices], np.int64),
        cuts=np.concatenate([np.empty(0), *all_cuts]),
        cut_offsets=compute_offsets([len(cuts) for cuts in all_cuts]),
        term_axes=np.array(term_axes, np.int64),
        term_offsets=compute_offsets([len(shape.features) for shape in shapes]),
    )


class _PackedTables(NamedTuple):
    axes: Axes
    f: Floats
    shrinkage_weights: Floats
    bin_offsets: Ints


class TableLookup:
    """Looks up contributions and support weights in shapes with a shrinkage weight per bin."""

    def __init__(
        self, shapes: Sequence[Shape], shrinkage_weights: Sequence[Floats] | None = None
    ) -> None:
        f = np.concatenate([np.empty(0), *(shape.f for shape in shapes)])
        self._curves = {i: shape for i, shape in enumerate(shapes) if shape.slope is not None}
        self._packed = _PackedTables(
            pack_axes(shapes),
            f,
            np.concatenate(shrinkage_weights) if shrinkage_weights else np.zeros(len(f)),
            compute_offsets([len(shape.f) for shape in shapes]),
        )

    def look_up_features(
        self, x: Floats, support: Floats, flags: Flags, favor_missing: bool
    ) -> tuple[Floats, Floats]:
        """Return `f` and `w`, of shape (features, rows).

        An interaction term is divided equally among its features or, with `favor_missing`, among
        those that are missing if there are any.
        """
        f = np.empty(x.shape)
        w = np.empty(x.shape)

        def look_up_block(start: int, stop: int) -> None:
            _look_up_features(self._packed, x, support, flags, favor_missing, start, stop, f, w)

        map_blocks(look_up_block, x.shape[1], BLOCK_ROW_COUNT)
        for curve in self._curves.values():
            f[curve.features[0]] += curve.compute_linear_part(x)
        return f, w

    def look_up_terms(self, x: Floats, support: Floats) -> tuple[Floats, Floats]:
        """Return `f` and `w`, of shape (terms, rows)."""
        f, w = np.empty((2, len(self._packed.bin_offsets) - 1, x.shape[1]))
        _look_up_terms(self._packed, x, support, f, w)
        for index, curve in self._curves.items():
            f[index] += curve.compute_linear_part(x)
        return f, w


class _PackedReplicas(NamedTuple):
    axes: Axes
    f: Floats  # Shape (bins, replicas), as are `centers` and `slope`.
    bin_offsets: Ints
    centers: Floats
    slope: Floats
    slope_offsets: Ints


class ReplicaTotals:
    """Sums each replica's shapes over the features, with one bin search for all replicas."""

    def __init__(self, replica_shapes: Sequence[Sequence[Shape]]) -> None:
        by_features: dict[tuple[int, ...], dict[int, Shape]] = {}
        for replica, shapes in enumerate(replica_shapes):
            for shape in shapes:
                by_features.setdefault(shape.features, {})[replica] = shape
        stacked = [stack_shapes(shapes, len(replica_shapes)) for shapes in by_features.values()]
        empty = np.empty((0, len(replica_shapes)))
        slopes = [empty if shape.slope is None else shape.slope for shape in stacked]
        centers = [shape.centers for shape in stacked if shape.centers is not None]
        self._packed = _PackedReplicas(
            axes=pack_axes(stacked),
            f=np.concatenate([empty, *(shape.f for shape in stacked)]),
            bin_offsets=compute_offsets([len(shape.f) for shape in stacked]),
            centers=np.concatenate([empty, *centers]),
            slope=np.concatenate([empty, *slopes]),
            slope_offsets=compute_offsets([len(slope) for slope in slopes]),
        )

    def compute_totals(self, x: Floats) -> Floats:
        """Return the sums, of shape (replicas, rows)."""
        totals = np.zeros((x.shape[1], self._packed.f.shape[1]))
        map_blocks(
            lambda start, stop: _add_replica_terms(self._packed, x, start, stop, totals),
            x.shape[1],
            BLOCK_ROW_COUNT,
        )
        return totals.T


def stack_shapes(shapes: dict[int, Shape], column_count: int) -> Shape:
    """Resample shapes of the same features onto the union of their cuts.

    The result's arrays have shape (bins, column_count). `shapes` is keyed by column index, and the
    other columns are 0.
    """
    features = next(iter(shapes.values())).features
    cuts_by_axis = zip(*(shape.cuts for shape in shapes.values()), strict=True)
    cuts = tuple(np.unique(np.concatenate(axis_cuts)) for axis_cuts in cuts_by_axis)
    starts = [get_bin_starts(axis_cuts) for axis_cuts in cuts]
    f, centers, slope = np.zeros((3, np.prod([len(axis) for axis in starts]), column_count))
    for column, shape in shapes.items():
        axis_bins = np.ix_(*map(assign_bins, shape.cuts, starts))
        bins = np.ravel_multi_index(axis_bins, shape.dimensions).ravel()
        f[:, column] = shape.f[bins]
        if shape.centers is not None and shape.slope is not None:
            centers[:, column] = shape.centers[bins]
            slope[:, column] = shape.slope[bins]
    if slope.any():
        return Shape(features, cuts, f, centers=centers, slope=slope)
    return Shape(features, cuts, f)


@kernel
def search_axis_bins(axes: Axes, x: Floats, start: int, stop: int) -> Ints:
    """Return the bin indices of rows `start:stop`, of shape (axes, rows)."""
    bins = np.empty((len(axes.features), stop - start), np.int64)
    for axis in range(len(bins)):
        cuts = axes.cuts[axes.cut_offsets[axis] : axes.cut_offsets[axis + 1]]
        search_bins(cuts, x[axes.features[axis], start:stop], bins[axis])
    return bins


@kernel
def _look_up_term(
    tables: _PackedTables,
    term: int,
    axis_bins: Ints,
    support: Floats,
    start: int,
    flat_bins: Ints,
    f: Floats,
    w: Floats,
) -> None:
    """Write one term's `f` and `w`. Its support is the minimum over its features."""
    axes = tables.axes
    row_count = len(flat_bins)
    for i in range(row_count):
        flat_bins[i] = 0
        w[i] = 1.0
    for axis in axes.term_axes[axes.term_offsets[term] : axes.term_offsets[term + 1]]:
        bin_count = axes.cut_offsets[axis + 1] - axes.cut_offsets[axis] + 2
        bins = axis_bins[axis]
        axis_support = support[axes.features[axis], start:]
        for i in range(row_count):
            flat_bins[i] = flat_bins[i] * bin_count + bins[i]
            w[i] = min(w[i], axis_support[i])
    values = tables.f[tables.bin_offsets[term] :]
    weights = tables.shrinkage_weights[tables.bin_offsets[term] :]
    for i in range(row_count):
        f[i] = values[np.uint64(flat_bins[i])]
        w[i] *= weights[np.uint64(flat_bins[i])]


@kernel
def _look_up_terms(tables: _PackedTables, x: Floats, support: Floats, f: Floats, w: Floats) -> None:
    """Write each term's contribution to `f` and its support weight to `w`, by row."""
    row_count = x.shape[1]
    start = row_count - row_count  # A literal 0 would compile the callees a second time.
    axis_bins = search_axis_bins(tables.axes, x, start, row_count)
    flat_bins = np.empty(row_count, np.int64)
    for term in range(len(f)):
        _look_up_term(tables, term, axis_bins, support, start, flat_bins, f[term], w[term])


@kernel
def _look_up_features(
    tables: _PackedTables,
    x: Floats,
    support: Floats,
    flags: Flags,
    favor_missing: bool,
    start: int,
    stop: int,
    f: Floats,
    w: Floats,
) -> None:
    """Write each feature's `f`, and its `w` as the mean of its terms' weighted by magnitude."""
    axes = tables.axes
    row_count = stop - start
    axis_bins = search_axis_bins(axes, x, start, stop)
    flat_bins = np.empty(row_count, np.int64)
    term_f = np.empty(row_count)
    term_w = np.empty(row_count)
    missing_counts = np.empty(row_count)
    magnitudes = np.zeros((len(x), row_count))
    f[:, start:stop] = 0.0
    w[:, start:stop] = 0.0
    for term in range(len(tables.bin_offsets) - 1):
        _look_up_term(tables, term, axis_bins, support, start, flat_bins, term_f, term_w)
        term_axes = axes.term_axes[axes.term_offsets[term] : axes.term_offsets[term + 1]]
        missing_counts[:] = 0.0
        if favor_missing and len(term_axes) > 1:
            for axis in term_axes:
                row_flags = flags[axes.features[axis], start:stop]
                for i in range(row_count):
                    missing_counts[i] += row_flags[i] & MISSING
        equal_fraction = 1.0 / len(term_axes)
        for axis in term_axes:
            feature = axes.features[axis]
            row_flags = flags[feature, start:stop]
            feature_f = f[feature, start:stop]
            feature_w = w[feature, start:stop]
            feature_magnitudes = magnitudes[feature]
            for i in range(row_count):
                count = missing_counts[i]
                fraction = (row_flags[i] & MISSING) / count if count else equal_fraction
                magnitude = fraction * (abs(term_f[i]) + _MIN_MAGNITUDE)
                feature_f[i] += fraction * term_f[i]
                feature_w[i] += magnitude * term_w[i]
                feature_magnitudes[i] += magnitude
    for feature in range(len(x)):
        feature_w = w[feature, start:stop]
        feature_magnitudes = magnitudes[feature]
        for i in range(row_count):
            feature_w[i] = feature_w[i] / feature_magnitudes[i] if feature_magnitudes[i] else 0.0


@kernel
def _add_replica_terms(
    replicas: _PackedReplicas, x: Floats, start: int, stop: int, totals: Floats
) -> None:
    """Add every term of each replica to `totals`, for the rows from `start` to `stop`."""
    axes = replicas.axes
    block_totals = totals[start:stop]
    axis_bins = search_axis_bins(axes, x, start, stop)
    flat_bins = np.empty(stop - start, np.int64)
    for term in range(len(replicas.bin_offsets) - 1):
        flat_bins[:] = 0
        for axis in axes.term_axes[axes.term_offsets[term] : axes.term_offsets[term + 1]]:
            bin_count = axes.cut_offsets[axis + 1] - axes.cut_offsets[axis] + 2
            bins = axis_bins[axis]
            for i in range(len(flat_bins)):
                flat_bins[i] = flat_bins[i] * bin_count + bins[i]
        f = replicas.f[replicas.bin_offsets[term] :]
        for i in range(len(flat_bins)):
            for replica in range(f.shape[1]):
                block_totals[i, replica] += f[np.uint64(flat_bins[i]), replica]

        offset = replicas.slope_offsets[term]
        if offset < replicas.slope_offsets[term + 1]:
            values = x[axes.features[axes.term_axes[axes.term_offsets[term]]], start:stop]
            centers = replicas.centers[offset:]
            slope = replicas.slope[offset:]
            for i in range(len(flat_bins)):
                k = np.uint64(flat_bins[i])
                if np.isfinite(values[i]):
                    for replica in range(f.shape[1]):
                        deviation = values[i] - centers[k, replica]
                        block_totals[i, replica] += slope[k, replica] * deviation
