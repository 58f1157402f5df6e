"""Sources of uncertainty: the causes of D, unseen combinations, and decision stability."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from triad_mlflow.core.arrays import Floats, divide_or_nan, sum_by_group
from triad_mlflow.core.attribution import CAUSES
from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.outcomes import pool_small_bands, to_adverse_class
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.explain.audit import create_combination_table
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

_FLIP_BAND_EDGES = np.array([0, 0.1, 0.3, 0.5, 1])
_MAX_LISTED_COMBINATIONS = 15


@dataclass(frozen=True)
class CombinationAccumulator(Accumulator):
    """The row count in each sparse region of the training data."""

    row_counts: Floats

    @classmethod
    def from_explanation(cls, explanation: TriadExplanation) -> Self:
        """Accumulate one batch."""
        region_count = len(explanation.state.statistics.sparse_regions or ())
        return cls(sum_by_group(explanation.region_matches[:, 1], None, region_count))

    def build_summary(self, state: ExplainerState) -> Record:
        """Return how many sparse regions contain rows, and the most frequent ones."""
        table = create_combination_table(state).assign(found=self.row_counts.astype(np.int64))
        occupied = table[table["found"] > 0].sort_values("found", ascending=False, kind="stable")
        return {
            "searched": state.statistics.sparse_regions is not None,
            "stored": len(table),
            "met": len(occupied),
            "most_met": occupied[:_MAX_LISTED_COMBINATIONS].to_dict("records"),
        }


@dataclass(frozen=True)
class UncertaintyAccumulator(Accumulator):
    """D by cause, and the outcomes of declined rows by their flip probability."""

    abs_density_sums: Floats  # (features, causes): the weighted sum of |D|.
    # (5, bands), of labelled declines: the count, the weight, and the weighted sums of the flip
    # probability, the output and the outcome.
    decline_sums: Floats | None

    @classmethod
    def from_explanation(cls, explanation: TriadExplanation, y: Floats, weights: Floats) -> Self:
        """Accumulate one batch."""
        abs_density = np.abs(explanation.attribution.channels.D) * weights
        sums = [
            sum_by_group(causes, values, len(CAUSES))
            for causes, values in zip(explanation.causes, abs_density, strict=True)
        ]
        return cls(np.array(sums), _sum_declines_by_band(explanation, y, weights))

    def summarize_causes(self, state: ExplainerState) -> list[Record]:
        """Return each cause's fraction of |D|, and the feature that contributes most to it."""
        names = state.model.schema.names
        totals = self.abs_density_sums.sum(axis=0)
        top_indices = self.abs_density_sums.argmax(axis=0)
        return [
            {
                "cause": cause,
                "share": np.nan_to_num(divide_or_nan(total, totals.sum())),
                "feature": names[top_index] if total else None,
            }
            for cause, total, top_index in zip(CAUSES, totals, top_indices, strict=True)
        ]

    def summarize_declines(self) -> list[Record]:
        """Return the predicted and observed outcome of declines, by band of flip probability."""
        sums = self.decline_sums
        if sums is None or sums[0].sum() < MIN_ANONYMOUS_COUNT:
            return []
        start_indices = pool_small_bands(sums[0])
        edges = _FLIP_BAND_EDGES[[*start_indices, -1]]
        bands = np.add.reduceat(sums, start_indices, axis=1).T
        return [
            {
                "from": edges[index],
                "to": edges[index + 1],
                "rows": int(row_count),
                "flip_chance": flip_sum / weight,
                "predicted": predicted / weight,
                "observed": observed / weight,
            }
            for index, (row_count, weight, flip_sum, predicted, observed) in enumerate(bands)
        ]


def _sum_declines_by_band(
    explanation: TriadExplanation, y: Floats, weights: Floats
) -> Floats | None:
    if explanation.adverse_flip_chance is None:
        return None
    is_declined = explanation.decisions["adverse"]
    is_labelled = ~np.isnan(y)
    is_selected = is_declined & is_labelled
    probabilities = explanation.adverse_flip_chance[is_labelled[is_declined]]
    predicted = to_adverse_class(explanation.state, explanation.output[is_selected])
    observed = to_adverse_class(explanation.state, y[is_selected])
    weights = weights[is_selected]
    summands = [None, weights, weights * probabilities, weights * predicted, weights * observed]
    bands = np.searchsorted(_FLIP_BAND_EDGES[1:-1], probabilities, side="right")
    return np.array([sum_by_group(bands, values, len(_FLIP_BAND_EDGES) - 1) for values in summands])
