"""Applies a reason policy to the attributions of one model."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from triad_mlflow.core.arrays import Flags, Floats, Ints
from triad_mlflow.core.attribution import Attribution
from triad_mlflow.core.ranking import (
    REQUESTED_SIDE,
    UNKNOWN_SIDE,
    SelectionRule,
    Sides,
    count_agreements,
    select_reasons,
)
from triad_mlflow.core.runtime import map_blocks
from triad_mlflow.data.rows import Rows
from triad_mlflow.reasons.policy import ReasonPolicy
from triad_mlflow.reasons.statements import StatementCatalog
from triad_mlflow.reasons.table import ReasonTable

# A shortfall below this many standard deviations of the score is rounding error.
_ROUNDING_IN_SCORE_SDS = 1e-11
_BLOCK_ROW_COUNT = 1024

FindSides = Callable[[float, Ints, Ints], Ints]
"""Takes `adverse_sign`, row indices and feature indices, and returns the side of each pair."""


class _DeployedArrays(NamedTuple):
    """What decides a reason's statement, whichever replica's contributions rank the factors."""

    x: Floats
    f: Floats
    information: Floats
    flags: Flags


@dataclass(frozen=True)
class Ranker:
    """Selects each row's reasons."""

    policy: ReasonPolicy
    catalog: StatementCatalog
    baselines: Floats  # The comparison group's mean contributions: (1 + replicas, features).
    theta_abs: float
    score_sd: float

    def rank_reasons(
        self, rows: Rows, attribution: Attribution, output: Floats, find_sides: FindSides
    ) -> ReasonTable:
        """Return the reasons of `rows`, which hold the values of the explained features."""
        deployed = _DeployedArrays(rows.x, attribution.f, attribution.channels.I, attribution.flags)
        sides = np.full(rows.x.shape[::-1], UNKNOWN_SIDE, np.int8)
        row_indices = self.policy.select_rows(output)
        selected, amounts = self._select_statements(
            0, attribution.f, deployed, row_indices, sides, find_sides
        )
        return ReasonTable(self.catalog, rows, selected, *amounts)

    def compute_stability(
        self,
        table: ReasonTable,
        attribution: Attribution,
        row_indices: Ints,
        replica_f: Floats,
        find_sides: FindSides,
    ) -> Floats:
        """Return, for each reason of the selected rows, the fraction of replicas that agree.

        A replica is compared with its own baseline. It agrees if it cites the same factor, or
        another one with the same wording. Sides are those of the deployed model.
        """

        def find_selected_sides(adverse_sign: float, indices: Ints, features: Ints) -> Ints:
            return find_sides(adverse_sign, row_indices[indices], features)

        arrays = table.rows.x, attribution.f, attribution.channels.I, attribution.flags
        deployed = _DeployedArrays._make(array.take(row_indices, axis=1) for array in arrays)
        selected = table.statement_ids[row_indices]
        is_used = selected >= 0
        # The sides of the deployed model's own reasons are already known.
        sides = np.full(deployed.x.shape[::-1], UNKNOWN_SIDE, np.int8)
        used_ids = selected[is_used]
        sides[np.nonzero(is_used)[0], self.catalog.features[used_ids]] = self.catalog.sides[
            used_ids
        ]
        counts = np.zeros(selected.shape)
        all_rows = np.arange(len(row_indices))
        for number, f in enumerate(replica_f, 1):
            by_replica = self._select_statements(
                number, f, deployed, all_rows, sides, find_selected_sides
            )[0]
            count_agreements(self._agreement_keys, selected, by_replica, counts)
        return np.where(is_used, counts / len(replica_f), np.nan)

    def _select_statements(
        self,
        model_index: int,
        ranked_f: Floats,
        deployed: _DeployedArrays,
        row_indices: Ints,
        sides: Sides,
        find_sides: FindSides,
    ) -> tuple[Ints, Floats]:
        """Return the statement ids, and their contributions and shortfalls."""
        selected = np.full((ranked_f.shape[1], self._slot_count), -1)
        amounts = np.full((2, *selected.shape), np.nan)
        arguments = (
            self.catalog.index,
            self._rule,
            self._baselines[model_index],
            ranked_f,
            *deployed,
        )

        def select_block(start: int, stop: int) -> None:
            pending = row_indices[start:stop]
            # A side selects a statement, which may repeat another one and so free a slot.
            while True:
                select_reasons(*arguments, sides, pending, selected, amounts)
                is_requested = sides[pending] == REQUESTED_SIDE
                indices, features = np.divmod(np.flatnonzero(is_requested), sides.shape[1])
                if not len(indices):
                    return
                requesting = pending[indices]
                sides[requesting, features] = find_sides(
                    self.policy.adverse_sign, requesting, features
                )
                pending = pending[is_requested.any(axis=1)]

        map_blocks(select_block, len(row_indices), _BLOCK_ROW_COUNT)
        return selected, amounts

    @cached_property
    def _slot_count(self) -> int:
        extra_count = int(self.catalog.index.is_always_cited.sum())
        return min(self.policy.k + extra_count, len(self.catalog.factor_names))

    @cached_property
    def _baselines(self) -> Floats:
        return np.ascontiguousarray(self.baselines)

    @cached_property
    def _rule(self) -> SelectionRule:
        rounding_error = max(_ROUNDING_IN_SCORE_SDS * self.score_sd, float(np.finfo(float).tiny))
        min_shortfall = max(self.theta_abs, rounding_error)
        return SelectionRule(
            max_reason_count=min(self.policy.k, len(self.catalog.factor_names)),
            theta_rel=self.policy.theta_rel,
            adverse_sign=self.policy.adverse_sign,
            min_shortfall=min_shortfall,
            # An adverse decision always gets its largest adverse factor, however small.
            min_first_shortfall=min_shortfall if self.policy.cutoff is None else rounding_error,
            min_always_cited_shortfall=rounding_error,
        )

    @cached_property
    def _agreement_keys(self) -> Ints:
        """The ids of each statement's factor, code and text."""
        wording_ids = np.vstack([self.catalog.index.wording_ids, [-1, -1]])
        return np.column_stack([self.catalog.factors, wording_ids])
