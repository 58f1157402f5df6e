"""Example cases: a typical row and a few extreme ones, for the report's waterfalls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple, Self

import numpy as np

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.links import to_finite_score
from triad_mlflow.core.overlap import hash_rows
from triad_mlflow.data.rows import Rows
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState


class _CaseKind(NamedTuple):
    title: str
    candidate_count: int = 1
    channel: str | None = None  # The channel whose largest contribution the waterfall must show.


# The keys are stored, and name the waterfall files.
_CASE_KINDS = {
    "typical": _CaseKind("A typical row", candidate_count=1000),
    "most_guessed": _CaseKind("The row most affected by low data support", channel="D"),
    "most_missing": _CaseKind("The row most affected by missing values", channel="M"),
    "closest_to_cutoff": _CaseKind("The row closest to the cutoff"),
}


class _Candidate(NamedTuple):
    cost: float  # The lowest is selected.
    row_hash: int  # Breaks ties independently of the row order.
    position: int
    identifier: object
    row: Rows

    @property
    def sort_key(self) -> tuple[float, int, int]:
        return self.cost, self.row_hash, self.position


@dataclass(frozen=True)
class CaseAccumulator:
    """The best candidates for each kind of case; for the typical case, a sample by hash."""

    candidates: dict[str, list[_Candidate]]

    @classmethod
    def from_explanation(
        cls, explanation: TriadExplanation, identifiers: Sequence[object] | None, positions: Ints
    ) -> Self:
        """Accumulate one batch. `positions` are the indices of its rows in the whole data set."""
        hashes, row_indices = np.unique(hash_rows(explanation.rows.x, np.nan), return_index=True)
        candidates = {}
        for kind, costs in _compute_costs(explanation).items():
            distinct_costs = costs[row_indices]
            best = np.flatnonzero(distinct_costs == distinct_costs.min())
            best = best[: _CASE_KINDS[kind].candidate_count]
            candidates[kind] = [
                _Candidate(
                    cost=float(costs[index]),
                    row_hash=int(row_hash),
                    position=int(positions[index]),
                    identifier=None if identifiers is None else identifiers[index],
                    row=explanation.rows.take([int(index)]),
                )
                for row_hash, index in zip(hashes[best], row_indices[best], strict=True)
                if costs[index] < np.inf
            ]
        return cls(candidates)

    def __add__(self, other: "CaseAccumulator") -> "CaseAccumulator":
        merged = {}
        for kind, candidates in self.candidates.items():
            by_hash: dict[int, _Candidate] = {}
            for candidate in sorted(
                candidates + other.candidates[kind], key=attrgetter("sort_key")
            ):
                by_hash.setdefault(candidate.row_hash, candidate)
            merged[kind] = list(by_hash.values())[: _CASE_KINDS[kind].candidate_count]
        return CaseAccumulator(merged)

    def remap_positions(self, to_position: Callable[[int], int]) -> "CaseAccumulator":
        """Return a copy with `to_position` applied to each candidate's position."""
        return CaseAccumulator(
            {
                kind: [case._replace(position=to_position(case.position)) for case in candidates]
                for kind, candidates in self.candidates.items()
            }
        )

    def build_summary(self, state: ExplainerState, show_values: bool) -> list[Record]:
        """Return a record per case. It includes the row's input values only if `show_values`."""
        typical = _select_typical_case(state, self.candidates["typical"])
        return [
            _describe_case(state, kind, case, show_values)
            for kind, cases in (self.candidates | {"typical": [typical]}).items()
            for case in cases
        ]


def _compute_costs(explanation: TriadExplanation) -> dict[str, Floats]:
    """Return each row's cost by kind of case, which is infinite if the row does not qualify."""
    state = explanation.state
    _, density, missingness = explanation.attribution.magnitudes
    costs = {
        "typical": np.zeros(len(explanation)),
        "most_guessed": np.where(density > 0, -density, np.inf),
        "most_missing": np.where(missingness > 0, -missingness, np.inf),
    }
    if state.cutoff is not None:
        link = state.model.output_transform.output_link
        cutoff = to_finite_score(link, np.array(state.cutoff))
        costs["closest_to_cutoff"] = np.abs(to_finite_score(link, explanation.output) - cutoff)
    return costs


def _select_typical_case(state: ExplainerState, candidates: Sequence[_Candidate]) -> _Candidate:
    """Return the candidate nearest to the median score and the median knowledge ratio."""
    explanation = TriadExplanation(
        state, Rows.from_parts([candidate.row for candidate in candidates])
    )
    distances = np.zeros(len(candidates))
    for values in (explanation.score, np.nan_to_num(explanation.attribution.knowledge_ratio)):
        distances += np.abs(values - np.median(values)) / (values.std() or 1.0)
    return candidates[int(distances.round(9).argmin())]


def _describe_case(state: ExplainerState, kind: str, case: _Candidate, show_values: bool) -> Record:
    explanation = TriadExplanation(state, case.row)
    (record,) = explanation.to_records(channels=True, stability=True)
    if show_values:
        columns = state.model.schema.columns
        for entry, column, value in zip(
            record["channels"], columns, explanation.x[:, 0], strict=True
        ):
            entry["value"] = column.format_encoded_value(value)
    else:
        for reason in record.get("reasons", ()):
            del reason["value"]
    title, _, channel = _CASE_KINDS[kind]
    return {
        "kind": kind,
        "title": title,
        "position": case.position,
        "name": f"Row {case.position}" if case.identifier is None else str(case.identifier),
        "combinations": explanation.combinations.drop(columns="instance").to_dict("records"),
        "waterfall": explanation.get_waterfall(0, channel=channel, show_values=show_values),
        **record,
    }
