"""The attribution engines, which turn contributions and their variance into support weights.

`TableEngine` serves exact mode and `RowwiseEngine` serves approximate mode. Both apply the same
shrinkage and local support.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from typing_extensions import override

from triad_mlflow.core.arrays import Batch, Bools, Floats
from triad_mlflow.core.attribution import Attribution, Channels
from triad_mlflow.core.runtime import Result, get_thread_count, map_blocks
from triad_mlflow.core.settings import Settings
from triad_mlflow.core.shrinkage import Shrinkage
from triad_mlflow.core.sparse_regions import SparseRegionMatcher
from triad_mlflow.core.support import Support
from triad_mlflow.core.sweeps import Probes, Sweeper
from triad_mlflow.core.terms import ReplicaTotals, Shape, TableLookup, Term
from triad_mlflow.core.treeshap import ROW_LANES

_MAX_BLOCK_ROW_COUNT = 8 * ROW_LANES
_VALUES_PER_CHUNK = 1_000_000


class TableSource(ABC):
    """The contributions of an additive model and its replicas, as bin tables."""

    @abstractmethod
    def get_terms(self, is_calibrated: bool) -> tuple[float, list[Term]]:
        """Return the intercept and the centered terms. Only a newly built model has them."""

    @abstractmethod
    def get_replica_shapes(self) -> list[list[Shape]]:
        """Return the shapes of each replica."""

    def compute_deployed(self, batch: Batch) -> Floats | None:
        """Return the deployed model's contributions, or None if its terms give them exactly."""
        return None


class RowwiseSource(ABC):
    """The contributions of a model and its replicas, computed for each row."""

    intercept: float

    @abstractmethod
    def compute_all(self, batch: Batch) -> Floats:
        """Return contributions of shape (1 + replicas, features, rows), the model's first."""

    @abstractmethod
    def compute_deployed(self, batch: Batch) -> Floats:
        """Return the deployed model's contributions alone, of shape (features, rows)."""

    @abstractmethod
    def create_sweeper(self, probes: Probes) -> Sweeper:
        """Return a sweeper of the deployed model, whose input is a `Batch`."""


class Moments(NamedTuple):
    """A model's contributions `f`, with the replicas' mean `r` and variance `v`."""

    f: Floats
    r: Floats
    v: Floats
    replica_totals: Floats  # Each replica's sum over the features.

    @classmethod
    def from_contributions(cls, contributions: Floats, variance_scale: float) -> Self:
        """Reduce the result of `RowwiseSource.compute_all`."""
        replicas = contributions[1:]
        mean = replicas.sum(axis=0) / len(replicas)
        variance = np.square(replicas - mean).sum(axis=0) * (variance_scale / (len(replicas) - 1))
        return cls(contributions[0].copy(), mean, variance, replicas.sum(axis=1))


@dataclass
class Engine(ABC):
    """Computes the contributions and support weights of a batch of rows."""

    intercept: float
    shrinkage: Shrinkage
    support: Support
    region_matcher: SparseRegionMatcher
    settings: Settings

    @abstractmethod
    def compute_attribution(self, batch: Batch) -> Attribution:
        """Return the deployed model's contributions and their support weights."""

    @abstractmethod
    def compute_replica_contributions(self, batch: Batch) -> Floats:
        """Return the replicas' contributions, of shape (replicas, features, rows)."""

    @abstractmethod
    def compute_replica_totals(
        self, batch: Batch, attribution: Attribution, row_selection: slice | Bools
    ) -> Floats:
        """Return the replicas' contributions to the selected rows, summed over the features."""


@dataclass
class TableEngine(Engine):
    """The engine of exact mode, which looks up `f` and its variance in bin tables."""

    source: TableSource
    terms: Sequence[Term]

    def __post_init__(self) -> None:
        self.shrinkage_weights = []
        strong_fractions = {}
        for index, term in enumerate(self.terms):
            r = term.f if term.r is None else term.r
            weights = self.shrinkage.compute_shrinkage_weight(term.f, r, term.v, index)
            self.shrinkage_weights.append(weights * (self.settings.is_calibrated | (term.n > 0)))
            if len(term.features) == 1:
                fractions = self.shrinkage.compute_strong_fraction(term.f, index)
                strong_fractions[term.features[0]] = term.cuts[0], fractions
        self.relaxed_support = self.support.relax_for_strong_effects(strong_fractions)
        self.has_interactions = any(len(term.features) > 1 for term in self.terms)
        self._lookup = TableLookup(self.terms, self.shrinkage_weights)
        self._favor_missing = self.settings.pair_split == "aware" or not self.has_interactions

    @override
    def compute_attribution(self, batch: Batch) -> Attribution:
        x = batch.x
        f = self.source.compute_deployed(batch)
        if f is not None:
            w, flags = self._combined_weights.compute_support(x)
            matches = self.region_matcher.flag_rows(x, w, flags)
            return Attribution(f, w, flags, region_matches=matches)

        support, flags = self.relaxed_support.compute_support(x)
        matches = self.region_matcher.flag_rows(x, support, flags)
        f, w = self._lookup.look_up_features(x, support, flags, self._favor_missing)
        attribution = Attribution(f, w, flags, region_matches=matches)
        if self._favor_missing:
            return attribution

        channels = np.zeros((3, *x.shape))
        term_channels = np.array(self.compute_term_attribution(x).channels)
        for index, term in enumerate(self.terms):
            channels[:, list(term.features)] += term_channels[:, [index]] / len(term.features)
        return replace(attribution, explicit_channels=Channels(*channels))

    def compute_term_attribution(self, x: Floats, match_regions: bool = True) -> Attribution:
        """Return an attribution by term. Disable `match_regions` if `x` does not hold real rows."""
        support, flags = self.relaxed_support.compute_support(x)
        if match_regions:
            self.region_matcher.flag_rows(x, support, flags)
        term_flags = np.zeros((len(self.terms), x.shape[1]), np.uint8)
        for index, term in enumerate(self.terms):
            term_flags[index] = np.bitwise_or.reduce(flags[list(term.features)])
        return Attribution(*self._lookup.look_up_terms(x, support), term_flags)

    def compute_all_contributions(self, batch: Batch) -> Floats:
        """Return contributions of shape (1 + replicas, features, rows), the model's first."""
        f = self.compute_attribution(batch).f
        return np.concatenate([f[None], self.compute_replica_contributions(batch)])

    @override
    def compute_replica_contributions(self, batch: Batch) -> Floats:
        support, flags = self.support.compute_support(batch.x)
        results = (
            lookup.look_up_features(batch.x, support, flags, self._favor_missing)
            for lookup in self._replica_lookups
        )
        return np.array([f for f, _ in results])

    @override
    def compute_replica_totals(
        self, batch: Batch, attribution: Attribution, row_selection: slice | Bools
    ) -> Floats:
        return self._replica_totals.compute_totals(np.ascontiguousarray(batch.x[:, row_selection]))

    @cached_property
    def _replica_totals(self) -> ReplicaTotals:
        return ReplicaTotals(self.source.get_replica_shapes())

    @cached_property
    def _replica_lookups(self) -> list[TableLookup]:
        return [TableLookup(shapes) for shapes in self.source.get_replica_shapes()]

    @cached_property
    def _combined_weights(self) -> Support:
        """Support times the shrinkage weight, so that one lookup gives `w`."""
        factors = {
            term.features[0]: (term.cuts[0], weights)
            for term, weights in zip(self.terms, self.shrinkage_weights, strict=True)
        }
        return self.relaxed_support.multiply_by(factors)


@dataclass
class RowwiseEngine(Engine):
    """The engine of approximate mode, which computes the variance across replicas for each row."""

    source: RowwiseSource
    variance_scale: float

    def __post_init__(self) -> None:
        self._decay = self.support.to_decay_only()

    @override
    def compute_attribution(self, batch: Batch) -> Attribution:
        def compute_block(block: Batch) -> tuple[Floats, Floats, Floats]:
            f, r, v, totals = Moments.from_contributions(
                self._compute_all(block), self.variance_scale
            )
            return f, self.shrinkage.compute_shrinkage_weight(f, r, v), totals

        return self._apply_support(batch.x, *concatenate_blocks(_map_batch(compute_block, batch)))

    def compute_attribution_from_moments(self, x: Floats, moments: Moments) -> Attribution:
        """Return the attribution of rows whose `moments` are already computed."""
        w = self.shrinkage.compute_shrinkage_weight(moments.f, moments.r, moments.v)
        return self._apply_support(x, moments.f, w, moments.replica_totals)

    @override
    def compute_replica_contributions(self, batch: Batch) -> Floats:
        return compute_in_parallel(self._compute_all, batch)[1:]

    @override
    def compute_replica_totals(
        self, batch: Batch, attribution: Attribution, row_selection: slice | Bools
    ) -> Floats:
        assert attribution.replica_totals is not None
        return attribution.replica_totals[:, row_selection]

    def _apply_support(self, x: Floats, f: Floats, w: Floats, totals: Floats) -> Attribution:
        support, flags = self.support.compute_support(x)
        if self.settings.is_calibrated:
            if (support < 1).any():
                decay = self._decay.compute_support(x)[0]
                support += (decay - support) * self.shrinkage.compute_strong_fraction(f)
            w *= support
        matches = self.region_matcher.flag_rows(x, w, flags)
        return Attribution(f, w, flags, region_matches=matches, replica_totals=totals)

    def _compute_all(self, batch: Batch) -> Floats:
        if not batch.x.shape[1]:  # Some libraries reject an empty batch.
            return np.empty((1 + self.shrinkage.replica_count, *batch.x.shape))
        return self.source.compute_all(batch)


def iter_row_chunks(column_count: int, row_count: int) -> Iterator[slice]:
    """Yield row slices small enough that all replicas' contributions fit in modest memory."""
    size = max(_VALUES_PER_CHUNK // column_count, ROW_LANES)
    return (slice(start, start + size) for start in range(0, row_count, size))


def concatenate_blocks(blocks: Sequence[Sequence[Floats]]) -> Sequence[Floats]:
    """Concatenate the corresponding arrays of each block along the row axis."""
    return blocks[0] if len(blocks) == 1 else list(map(np.hstack, zip(*blocks, strict=True)))


def compute_in_parallel(function: Callable[[Batch], Floats], batch: Batch) -> Floats:
    """Apply `function` to blocks of rows in parallel, and concatenate the results."""
    return np.concatenate(_map_batch(function, batch), axis=-1)


def _map_batch(function: Callable[[Batch], Result], batch: Batch) -> list[Result]:
    row_count = batch.x.shape[1]
    if row_count < 2 * ROW_LANES:
        return [function(batch)]
    # Several blocks per thread, so that one slow thread does not delay the result.
    vector_count = max(row_count // (4 * ROW_LANES * get_thread_count()), 1)
    block_size = min(vector_count * ROW_LANES, _MAX_BLOCK_ROW_COUNT)
    return map_blocks(
        lambda start, stop: function(batch.take(slice(start, stop))), row_count, block_size
    )
