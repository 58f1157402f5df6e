"""The reasons of a batch as arrays. Python records are created only on demand."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.core.runtime import disable_gc
from triad_mlflow.data.levels import Level
from triad_mlflow.data.rows import Rows
from triad_mlflow.reasons.statements import StatementCatalog


class ReasonCode(NamedTuple):
    """One adverse-action reason.

    Attributes:
        feature: The factor's name, which is the feature's unless a code book groups features.
        group: "A" if the training data supports the effect, and "B" if it rests on D or M.
        subtype: "derogatory", "insufficient_density", "unstable" or "insufficient_missing".
        contribution: The factor's contribution to the score.
        text: The wording, or None if the code book has no sentence that is known to be true.
        code: The code book's reason code.
        shortfall: How much worse the contribution is than the baseline's. It is always positive.
        stability: The fraction of the replicas that also cite it, if that was requested.
        value: The applicant's value, or None if it is missing.
        side: "high" or "low", or None if no direction applies, as for a category.
        member: The feature that has the value. In a group, it is the most adverse one.
        needs_review: Whether the reason has no text that is known to be true.
    """

    feature: str | int
    group: str
    subtype: str
    contribution: float
    text: str | None
    code: str | None
    shortfall: float
    stability: float | None = None
    value: Level | None = None
    side: str | None = None
    member: str | int | None = None
    needs_review: bool = False


@dataclass(frozen=True)
class ReasonTable:
    """Arrays of shape (rows, slots), most adverse first. An unused slot holds -1 or NaN."""

    catalog: StatementCatalog
    rows: Rows
    statement_ids: Ints
    contribution: Floats
    shortfall: Floats
    stability: Floats | None = None

    @cached_property
    def factor_ids(self) -> Ints:
        """Each slot's index in `catalog.factor_names`."""
        return self.catalog.factors[self.statement_ids]

    @property
    def needs_review(self) -> Bools:
        """Whether each row has a reason that needs review."""
        return np.asarray(self.catalog.needs_review[self.statement_ids].any(axis=1))

    @cached_property
    def flat_indices(self) -> tuple[Ints, Ints, Ints]:
        """The row, statement and feature of every reason."""
        is_used = self.statement_ids >= 0
        statement_ids = self.statement_ids[is_used]
        return np.nonzero(is_used)[0], statement_ids, self.catalog.features[statement_ids]

    def format_values(self) -> Any:
        """Return the cited values as an Arrow string array, in the order of `flat_indices`."""
        row_indices, _, features = self.flat_indices
        return self.catalog.value_decoder.to_strings(self.rows, features, row_indices)

    @disable_gc()
    def to_reason_codes(self) -> list[list[ReasonCode]]:
        """Return each row's reasons."""
        row_indices, statement_ids, features = self.flat_indices
        statements = map(self.catalog.statements.__getitem__, statement_ids.tolist())
        values = self.catalog.value_decoder.to_values(self.rows, features, row_indices)
        reasons = [
            ReasonCode._make(
                (*fields[:3], contribution, *fields[3:5], shortfall, stability, value, *fields[5:])
            )
            for fields, value, contribution, shortfall, stability in zip(
                statements, values, *self._flatten_amounts(), strict=True
            )
        ]
        return self._split_by_row(reasons)

    @disable_gc()
    def to_records(self) -> list[list[dict[str, Any]]]:
        """Return each row's reasons as served, with names and values as text."""
        templates = self.catalog.records
        statement_ids = self.flat_indices[1].tolist()
        values = self.format_values().to_pylist() if statement_ids else ()
        records = [
            {
                **templates[statement_id],
                "value": value,
                "contribution": contribution,
                "shortfall": shortfall,
            }
            | ({} if stability is None else {"stability": stability})
            for statement_id, value, contribution, shortfall, stability in zip(
                statement_ids, values, *self._flatten_amounts(), strict=True
            )
        ]
        return self._split_by_row(records)

    def _flatten_amounts(self) -> list[list[Any]]:
        is_used = self.statement_ids >= 0
        return [
            [None] * len(self.flat_indices[0]) if amounts is None else amounts[is_used].tolist()
            for amounts in (self.contribution, self.shortfall, self.stability)
        ]

    def _split_by_row(self, reasons: list[Any]) -> list[list[Any]]:
        stops = np.cumsum(
            np.bincount(self.flat_indices[0], minlength=len(self.statement_ids))
        ).tolist()
        return [reasons[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
