"""Numeric features whose effect is not monotonic, and the reasons that cite them."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from triad_mlflow.core.arrays import Floats, divide_or_nan, sum_by_group
from triad_mlflow.core.binning import assign_bins, count_bins
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.ranking import HIGH, LOW, SIDE_COUNT
from triad_mlflow.core.terms import Term
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

_QUANTILES = np.array([0.01, *np.arange(1, 20) / 20, 0.99])
_MIN_BIN_ROW_COUNT = 30
_MARGIN_IN_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class MonotonicityAccumulator(Accumulator):
    """Contributions by quantile of each numeric feature, and the sides that reasons cite."""

    # By feature index, (3, bins): the row count and the sums of f and f². Empty in exact mode.
    moments: dict[int, Floats]
    cited_counts: Floats  # (features, sides)

    @classmethod
    def from_explanation(cls, explanation: TriadExplanation) -> Self:
        """Accumulate one batch."""
        state = explanation.state
        histograms = state.statistics.histograms
        moments = {}
        if state.statistics.terms is None:
            moments = {
                index: _sum_moments(explanation, index, histogram)
                for index, histogram in enumerate(histograms)
                if histogram.n_levels is None
            }
        cited_counts = np.zeros((len(histograms), SIDE_COUNT))
        if state.policy:
            table = explanation.get_reason_table()
            _, entries, feature_indices = table.flat_indices
            np.add.at(cited_counts, (feature_indices, table.catalog.sides[entries]), 1)
        return cls(moments, cited_counts)

    def build_summary(self, state: ExplainerState) -> list[Record]:
        """Return the non-monotonic features, those most cited from their rarer side first."""
        effects = {index: _estimate_effects(*sums) for index, sums in self.moments.items()}
        for term in state.statistics.terms or ():
            histogram = state.statistics.histograms[term.features[0]]
            if len(term.features) == 1 and histogram.n_levels is None:
                values = _get_table_effects(term, histogram)
                effects[term.features[0]] = values, np.zeros(len(values))

        records: list[Record] = []
        for index, (values, margins) in effects.items():
            rise = _compute_max_rise(values, margins)
            fall = _compute_max_rise(-values, margins)
            if min(rise, fall) >= max(state.min_shortfall, np.finfo(float).tiny):
                records.append(
                    {
                        "feature": state.model.schema.names[index],
                        "rise": rise,
                        "fall": fall,
                        "cited_low": int(self.cited_counts[index, LOW]),
                        "cited_high": int(self.cited_counts[index, HIGH]),
                    }
                )

        def get_sort_key(record: Record) -> tuple[int, float]:
            rarer_side_count = min(record["cited_low"], record["cited_high"])
            return -rarer_side_count, -min(record["rise"], record["fall"])

        return sorted(records, key=get_sort_key)


def _sum_moments(explanation: TriadExplanation, index: int, histogram: Histogram) -> Floats:
    cuts = histogram.upper[histogram.find_quantile_bins(_QUANTILES)]
    f = explanation.attribution.f[index]
    # Bin 0 holds the missing values, and is dropped.
    bins = np.where(
        explanation.attribution.is_missing[index], 0, assign_bins(cuts, explanation.x[index])
    )
    return np.array(
        [sum_by_group(bins, values, count_bins(cuts))[1:] for values in (None, f, f * f)]
    )


def _get_table_effects(term: Term, histogram: Histogram) -> Floats:
    """Return the term's value in each bin that has training rows other than missing codes."""
    code_bins = assign_bins(term.cuts[0], histogram.codes)
    row_counts = term.n - sum_by_group(code_bins, histogram.code_counts, len(term.n))
    return np.asarray(term.f[1:][row_counts[1:] > 1e-9 * row_counts.sum()])


def _estimate_effects(row_counts: Floats, sums: Floats, squares: Floats) -> tuple[Floats, Floats]:
    """Return the mean contribution and its error margin in each bin that has enough rows."""
    has_enough_rows = row_counts >= _MIN_BIN_ROW_COUNT
    means = divide_or_nan(sums, row_counts)
    variances = np.maximum(divide_or_nan(squares, row_counts) - means**2, 0)
    errors = np.sqrt(divide_or_nan(variances, row_counts))
    return means[has_enough_rows], _MARGIN_IN_STANDARD_ERRORS * errors[has_enough_rows]


def _compute_max_rise(values: Floats, margins: Floats) -> float:
    """Return the largest increase from any value to a later one, beyond both their margins."""
    return float(np.max(values - margins - np.minimum.accumulate(values + margins), initial=0.0))
