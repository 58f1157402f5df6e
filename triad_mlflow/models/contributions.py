"""The contributions of a model's members. A feature's is the sum over the columns made from it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from typing_extensions import override

from triad_mlflow.core.arrays import Batch, Floats, Ints, sum_by_feature
from triad_mlflow.core.binning import (
    BinnedRows,
    add_point_bins,
    compute_quantile_cuts,
    find_observed_steps,
    get_level_cuts,
)
from triad_mlflow.core.engines import RowwiseSource, iter_row_chunks
from triad_mlflow.core.sweeps import Probes, Sweeper
from triad_mlflow.core.terms import Shape, TableLookup
from triad_mlflow.core.treeshap import TreeShap
from triad_mlflow.data.columns import Column
from triad_mlflow.models.adapters.forests import ForestProvider
from triad_mlflow.models.contracts import ContributionProvider
from triad_mlflow.models.table import Layout, Table


@dataclass(frozen=True)
class Recoder:
    """Replaces a replica's refitted steps with lookup tables, so that no request runs them.

    Each of the replica's columns is a copy of a deployed column, or a function of its feature.
    """

    source_columns: Ints  # Per column: the deployed column that it copies, or -1.
    shapes: Sequence[Shape]  # For the columns that are not copies.
    level_counts: Ints  # Per column: the number of categories, or -1 if it is numeric.

    @classmethod
    def from_tables(
        cls,
        table: Table,
        deployed_table: Table,
        feature_indices: Ints,
        x: Floats,
        columns: Sequence[Column],
        missing_codes: Mapping[int, Collection[float]],
    ) -> Self:
        """Learn the recoding from a replica's input `table` for the feature matrix `x`."""
        index_by_hash = {_hash_column(values): i for i, values in enumerate(deployed_table.matrix)}
        sources = np.array([index_by_hash.get(_hash_column(values), -1) for values in table.matrix])
        shapes = []
        for index in np.flatnonzero(sources < 0):
            feature = int(feature_indices[index])
            column = columns[feature] if feature >= 0 else None
            codes = missing_codes.get(feature, ())
            shapes.append(
                _fit_shape(max(feature, 0), x[feature], table.matrix[index], column, codes)
            )
        level_counts = np.full(len(sources), -1)
        for column_index, levels in table.layout.levels.items():
            level_counts[column_index] = len(levels)
        return cls(sources, shapes, level_counts)

    def recode_table(self, deployed_table: Table, x: Floats) -> Table:
        """Return the replica's input, from the deployed estimator's and the feature matrix."""
        matrix = deployed_table.matrix[self.source_columns]
        matrix[self.source_columns < 0] = self._lookup.look_up_terms(x, x)[0]
        return Table(self._layout, None, matrix)

    @cached_property
    def _lookup(self) -> TableLookup:
        return TableLookup(self.shapes)

    @cached_property
    def _layout(self) -> Layout:
        counts = self.level_counts.tolist()
        return Layout(
            len(counts), {i: range(count) for i, count in enumerate(counts) if count >= 0}
        )


def _hash_column(values: Floats) -> int:
    return hash(np.nan_to_num(values + 0.0, nan=np.inf).tobytes())


def _fit_shape(
    feature: int, values: Floats, outputs: Floats, column: Column | None, codes: Collection[float]
) -> Shape:
    """Tabulate `outputs` as a function of `values`. An empty bin gets the most common output."""
    steps: Floats | None
    if column is None:
        cuts = steps = np.empty(0)
    elif column.levels is not None:
        cuts = steps = get_level_cuts(len(column.levels))
    else:
        steps = find_observed_steps(values, outputs)
        cuts = add_point_bins(compute_quantile_cuts(values) if steps is None else steps, codes)
    binned = BinnedRows.from_values(cuts, values, np.ones(len(values)))
    means = binned.compute_means(outputs)
    f = np.where(binned.bin_weights > 0, means, means[binned.bin_weights.argmax()])
    if steps is not None:
        return Shape((feature,), (cuts,), f)
    slope = np.nan_to_num(binned.compute_slopes(outputs, means))
    return Shape((feature,), (cuts,), f, centers=np.nan_to_num(binned.centers), slope=slope)


@dataclass(frozen=True)
class MemberProvider:
    """One estimator of the deployed model or of a replica, with the feature of each column."""

    provider: ContributionProvider
    feature_indices: Ints
    recoder: Recoder | None = None  # Without one, it takes the deployed estimator's input.

    @property
    def is_additive(self) -> bool:
        """Whether no part of the score depends on two features."""
        return self.provider.is_additive(self.feature_indices)


def compute_member_mean(members: Sequence[MemberProvider], batch: Batch) -> Floats:
    """Return the members' mean contributions, with a last row for the columns of no feature."""
    results = (
        member.provider.compute_by_feature(
            member.recoder.recode_table(table, batch.x) if member.recoder else table,
            member.feature_indices,
            batch.x,
        )
        for member, table in zip(members, batch.tables, strict=True)
    )
    return next(results) if len(members) == 1 else np.asarray(sum(results) / len(members))


def compute_in_chunks(members: Sequence[MemberProvider], batch: Batch) -> Floats:
    """Return `compute_member_mean`, making only a few rows of a wide input dense at a time."""
    column_count = max(len(member.feature_indices) for member in members)
    chunks = iter_row_chunks(column_count, batch.x.shape[1])
    return np.hstack([compute_member_mean(members, batch.take(chunk)) for chunk in chunks])


def get_mean_intercept(members: Sequence[MemberProvider]) -> float:
    """Return the mean of the members' intercepts."""
    return float(np.mean([member.provider.intercept for member in members]))


@dataclass
class RowwiseContributions(RowwiseSource):
    """Computes the contributions of the deployed members and of each replica's, for each row."""

    deployed: Sequence[MemberProvider]
    replicas: Sequence[Sequence[MemberProvider]]
    intercept: float

    @override
    def compute_all(self, batch: Batch) -> Floats:
        kernels = self._shared_kernels
        if kernels is None:
            models = (self.deployed, *self.replicas)
            return np.array([compute_member_mean(members, batch)[:-1] for members in models])
        results = [
            _run_shared_kernel(shap, member, table, len(batch.x))
            for shap, member, table in zip(kernels, self.deployed, batch.tables, strict=True)
        ]
        return results[0] if len(results) == 1 else np.mean(results, axis=0)

    @override
    def compute_deployed(self, batch: Batch) -> Floats:
        return compute_member_mean(self.deployed, batch)[:-1]

    @override
    def create_sweeper(self, probes: Probes) -> Sweeper:
        sweepers = [
            member.provider.create_sweeper(probes, table, member.feature_indices)
            for member, table in zip(self.deployed, probes.batch.tables, strict=True)
        ]

        def compute_changes(batch: Batch, row_indices: Ints, features: Ints) -> Floats:
            total = sum(
                sweeper(table, row_indices, features)
                for sweeper, table in zip(sweepers, batch.tables, strict=True)
            )
            return np.asarray(total / len(sweepers))

        return compute_changes

    @cached_property
    def _shared_kernels(self) -> list[TreeShap] | None:
        """One kernel per member, if it and all its replicas are forests with the same input."""
        kernels = []
        for members in zip(self.deployed, *self.replicas, strict=True):
            providers = [member.provider for member in members if not member.recoder]
            forests = [
                provider.forest
                for provider in providers
                if isinstance(provider, ForestProvider) and provider.can_share_kernel
            ]
            if len(forests) < len(members):
                return None
            kernels.append(TreeShap(forests))
        return kernels


def _run_shared_kernel(
    shap: TreeShap, member: MemberProvider, table: Table, feature_count: int
) -> Floats:
    """Return the contributions of a member and its replicas, summed by feature."""
    assert isinstance(member.provider, ForestProvider)
    by_column = shap.compute_contributions(member.provider.mask_missing_value(table.matrix))
    indices = member.feature_indices
    if indices.tolist() == list(range(feature_count)):
        return by_column
    flattened = by_column.transpose(1, 0, 2).reshape(len(indices), -1)
    sums = sum_by_feature(flattened, np.ones(len(indices)), indices, feature_count)[:-1]
    return sums.reshape(feature_count, len(by_column), -1).transpose(1, 0, 2)
