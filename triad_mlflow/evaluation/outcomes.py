"""Discrimination and calibration on labelled rows. A classifier's event is its adverse class."""

from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple, Self

import numpy as np

from triad_mlflow.core.arrays import Floats, Ints, divide_or_nan, sum_by_group
from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT
from triad_mlflow.core.sketch import FINE_BIN_COUNT, Sketch
from triad_mlflow.core.statistics import (
    Interval,
    SampleSize,
    compute_auc_interval,
    compute_mean_interval,
    compute_rate_interval,
)
from triad_mlflow.data.levels import Level
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.summary_types import Record
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

_SCORE_BAND_COUNT = 10
_KR_STEP_COUNT = 40
_KR_BAND_COUNT = 4
_MAX_BINS_PER_KR_STEP = 1 << 13


def to_adverse_class(state: ExplainerState, values: Floats) -> Floats:
    """Return outputs or outcomes, as `1 - values` if the model predicts the favorable class."""
    return 1 - values if _has_favorable_positive_class(state) else values


def get_adverse_label(state: ExplainerState) -> Level | None:
    """Return the label of a classifier's adverse class, which is by default the positive one."""
    classes = state.model.target.classes
    if classes is None:
        return None
    return classes[0] if _has_favorable_positive_class(state) else classes[1]


def _has_favorable_positive_class(state: ExplainerState) -> bool:
    return bool(state.model.target.classes and state.policy and state.policy.adverse_sign < 0)


def to_odds(probabilities: Floats) -> Floats:
    """Return the odds. A sketch that is keyed by them is as fine near 1 as near 0."""
    with np.errstate(divide="ignore"):
        return probabilities / (1 - probabilities)


def pool_small_bands(row_counts: Floats) -> Ints:
    """Return the start index of each run of bands that is large enough to hide individuals."""
    start_indices = [0]
    pooled_count = 0.0
    for index, count in enumerate(row_counts):
        if (
            pooled_count >= MIN_ANONYMOUS_COUNT
            and count
            and row_counts[index:].sum() >= MIN_ANONYMOUS_COUNT
        ):
            start_indices.append(index)
            pooled_count = 0.0
        pooled_count += count
    return np.array(start_indices)


class OutcomeSums(NamedTuple):
    """Sums over labelled rows: each is a number, or an array with an entry per bin."""

    weight: Any
    predicted: Any  # Weighted, as are the next two.
    observed: Any
    observed_squared: Any
    row_count: Any
    squared_weight: Any

    @classmethod
    def from_rows(cls, predicted: Floats, observed: Floats, weights: Floats) -> Self:
        """Return the summands, with an entry per row."""
        return cls(
            weight=weights,
            predicted=weights * predicted,
            observed=weights * observed,
            observed_squared=weights * observed**2,
            row_count=np.ones(len(weights)),
            squared_weight=weights**2,
        )

    def sum_by_bin(self, bin_indices: Ints, bin_count: int) -> Floats:
        """Return an array of shape (fields, bin_count)."""
        return np.array([sum_by_group(bin_indices, values, bin_count) for values in self])

    @property
    def size(self) -> SampleSize:
        """The sample size of scalar sums."""
        return SampleSize(int(self.row_count), float(self.weight), float(self.squared_weight))


@dataclass(frozen=True)
class OutcomeAccumulator(Accumulator):
    """Predictions and outcomes of the labelled rows."""

    by_prediction: Sketch  # `OutcomeSums` in bins of the prediction.
    by_decision: Floats | None  # `OutcomeSums` of the approved and of the declined rows.
    decision_counts: Floats | None  # The same two row counts, including unlabelled rows.
    error_moments: Floats  # The weighted sums of |error|, error² and error⁴.
    class_sizes: list[SampleSize]  # A classifier's events and non-events; empty for a regression.

    @classmethod
    def from_outputs(
        cls,
        state: ExplainerState,
        output: Floats,
        y: Floats,
        weights: Floats,
        *,
        max_bin_count: int = FINE_BIN_COUNT,
        is_probability: bool = True,
    ) -> Self:
        """Accumulate one batch. Unless `is_probability`, a classifier's `output` has any scale."""
        is_labelled = ~np.isnan(y)
        predicted = to_adverse_class(state, output[is_labelled])
        observed = to_adverse_class(state, y[is_labelled])
        weights = weights[is_labelled]
        summands = OutcomeSums.from_rows(predicted, observed, weights)
        by_decision = None
        decision_counts = None
        if state.policy and state.policy.cutoff is not None:
            decisions = state.policy.is_adverse(output).astype(np.int64)
            by_decision = summands.sum_by_bin(decisions[is_labelled], 2)
            decision_counts = sum_by_group(decisions, None, 2)
        class_sizes = []
        if state.model.target.classes is not None:
            class_sizes = [SampleSize.from_weights(weights[observed == label]) for label in (1, 0)]
        sort_keys = to_odds(predicted) if class_sizes and is_probability else predicted
        squares = (predicted - observed) ** 2
        return cls(
            by_prediction=Sketch.from_values(sort_keys, summands[1:], max_bin_count, weights),
            by_decision=by_decision,
            decision_counts=decision_counts,
            error_moments=np.array([np.sqrt(squares), squares, squares**2]) @ weights,
            class_sizes=class_sizes,
        )

    @property
    def is_binary(self) -> bool:
        """Whether the outcomes are a classifier's."""
        return bool(self.class_sizes)

    @property
    def sums(self) -> OutcomeSums:
        """The sums over all labelled rows."""
        return OutcomeSums(*self.by_prediction.sums.sum(axis=1))

    @property
    def row_count(self) -> int:
        """The number of labelled rows."""
        return self.by_prediction.row_count

    @property
    def rarer_class_count(self) -> int | None:
        """The row count of a classifier's less frequent outcome."""
        return min((size.row_count for size in self.class_sizes), default=None)

    @property
    def variance(self) -> float:
        """The variance of the outcome."""
        sums = self.sums
        mean, mean_square = divide_or_nan(
            np.array([sums.observed, sums.observed_squared]), sums.weight
        )
        return float(np.maximum(mean_square - mean**2, 0))

    @property
    def has_unlabelled_declines(self) -> bool:
        """Whether declined rows have an outcome less than half as often as approved ones."""
        if self.by_decision is None or self.decision_counts is None:
            return False
        labelled_counts = OutcomeSums(*self.by_decision).row_count
        approved_fraction, declined_fraction = divide_or_nan(labelled_counts, self.decision_counts)
        return bool(declined_fraction < approved_fraction / 2)

    @property
    def class_counts(self) -> tuple[Floats, Floats]:
        """The effective counts of events and of non-events in each bin of the prediction."""
        sums = OutcomeSums(*self.by_prediction.sums)
        return self.to_class_counts(sums.observed, self.by_prediction.weights)

    def to_class_counts(self, event_weights: Floats, weights: Floats) -> tuple[Floats, Floats]:
        """Convert per-bin sums of weights into effective counts of events and of non-events."""
        events, non_events = self.class_sizes
        other_weights = np.maximum(weights - event_weights, 0)
        return event_weights * events.effective_scale, other_weights * non_events.effective_scale

    def sum_by_decile(self) -> tuple[OutcomeSums, Floats]:
        """Return the sums by decile of the prediction, and each decile's lower edge."""
        edges = self.by_prediction.compute_quantiles(
            np.arange(_SCORE_BAND_COUNT) / _SCORE_BAND_COUNT
        )
        band_indices = np.searchsorted(edges[1:], self.by_prediction.compute_means(), side="right")
        sums = OutcomeSums(*self.by_prediction.sums).sum_by_bin(band_indices, _SCORE_BAND_COUNT)
        return OutcomeSums(*sums), edges

    def compute_auc(self) -> Interval:
        """Return the AUC with its confidence interval."""
        return compute_auc_interval(*self.class_counts)

    def compute_discrimination(self) -> dict[str, float]:
        """Return the AUC and the KS statistic."""
        events, non_events = (
            divide_or_nan(np.cumsum(part), part.sum()) for part in self.class_counts
        )
        return {"roc_auc": self.compute_auc().value, "ks": float(np.abs(events - non_events).max())}

    def compute_performance(self) -> dict[str, float]:
        """Return a regression's errors, or a classifier's discrimination and calibration."""
        mae, mse, _ = (self.error_moments / self.sums.weight).tolist()
        if not self.is_binary:
            return {
                "rmse": mse**0.5,
                "mae": mae,
                "r2": 1 - float(divide_or_nan(mse, self.variance)),
            }
        deciles, _ = self.sum_by_decile()
        error = float(np.abs(deciles.predicted - deciles.observed).sum() / deciles.weight.sum())
        return self.compute_discrimination() | {"brier": mse, "calibration_error": error}

    def compute_metrics(self) -> dict[str, float]:
        """Return `compute_performance` and the calibration ratio."""
        # The ratio is the adverse class's: the common class's stays near 1 even for a bad model.
        sums = self.sums
        ratio = float(divide_or_nan(sums.predicted, sums.observed))
        return self.compute_performance() | {"calibration_ratio": ratio}

    def compute_error_rates(self) -> dict[str, Interval]:
        """Return the false positive and negative rates at the cutoff, if they can be computed."""
        if self.by_decision is None or not self.is_binary or self.has_unlabelled_declines:
            return {}
        sums = OutcomeSums(*self.by_decision)
        bads, goods = self.to_class_counts(sums.observed, sums.weight)
        return {
            "false_adverse_rate": compute_rate_interval(goods[1], goods.sum()),
            "false_pass_rate": compute_rate_interval(bads[0], bads.sum()),
        }

    def summarize_calibration(self, sums: OutcomeSums, *, is_hidden: bool = False) -> Record:
        """Return a subset's size and, unless `is_hidden`, its mean prediction and outcome."""
        size = sums.size
        row_count = size.effective_row_count
        total = sums.observed * size.effective_scale
        if self.is_binary:
            observed = compute_rate_interval(min(total, row_count), row_count)
        else:
            observed = compute_mean_interval(
                row_count, total, sums.observed_squared * size.effective_scale
            )
        counts = {
            "rows": size.row_count,
            "effective_rows": row_count,
            "weight_fraction": float(divide_or_nan(size.weight, self.sums.weight)),
        }
        values = {
            "events": round(total) if self.is_binary and not size.is_weighted else None,
            "predicted": float(divide_or_nan(sums.predicted, sums.weight)),
            "observed": observed.value,
            "low": observed.low,
            "high": observed.high,
        }
        return counts | (dict.fromkeys(values) if is_hidden else values)

    def summarize_partition(self, sums: Floats) -> list[Record]:
        """Summarize two parts of a reported total, hiding both if either identifies individuals."""
        parts = [OutcomeSums(*column) for column in sums.T]
        is_hidden = any(0 < part.row_count < MIN_ANONYMOUS_COUNT for part in parts)
        return [self.summarize_calibration(part, is_hidden=is_hidden) for part in parts]

    def summarize_score_bands(self) -> list[Record]:
        """Return the calibration by decile of the prediction, with small deciles pooled."""
        sums, lower_edges = self.sum_by_decile()
        start_indices = pool_small_bands(sums.row_count)
        # The outer edges would disclose two individual predictions.
        edges = [np.nan, *lower_edges[start_indices[1:]], np.nan]
        return [
            {"from": edges[index], "to": edges[index + 1]}
            | self.summarize_calibration(OutcomeSums(*column))
            for index, column in enumerate(np.add.reduceat(sums, start_indices, axis=1).T)
        ]

    def summarize_decisions(self) -> dict[str, Record] | None:
        """Return the calibration of the approved and the declined rows, if there is a cutoff."""
        if self.by_decision is None:
            return None
        approved, declined = self.summarize_partition(self.by_decision)
        return {"pass": approved, "adverse": declined}


@dataclass(frozen=True)
class KnowledgeRatioAccumulator(Accumulator):
    """Row counts and outcomes in equal steps of the knowledge ratio (KR)."""

    row_counts: Floats
    outcomes_by_step: dict[int, OutcomeAccumulator]  # A row without contributions is in step 0.

    @classmethod
    def from_explanation(cls, explanation: TriadExplanation, y: Floats, weights: Floats) -> Self:
        """Accumulate one batch."""
        ratios = explanation.attribution.knowledge_ratio
        steps = np.minimum(np.nan_to_num(ratios) * _KR_STEP_COUNT, _KR_STEP_COUNT - 1)
        step_indices = steps.astype(np.int64)
        outcomes_by_step = {}
        for step in np.unique(step_indices[~np.isnan(y)]).tolist():
            in_step = step_indices == step
            outcomes_by_step[step] = OutcomeAccumulator.from_outputs(
                explanation.state,
                explanation.output[in_step],
                y[in_step],
                weights[in_step],
                max_bin_count=_MAX_BINS_PER_KR_STEP,
            )
        return cls(
            sum_by_group(step_indices[~np.isnan(ratios)], None, _KR_STEP_COUNT), outcomes_by_step
        )

    def summarize_histogram(self) -> Record:
        """Return the edges and the row counts of the steps."""
        edges = np.linspace(0, 1, _KR_STEP_COUNT + 1)
        return {"edges": edges, "rows": self.row_counts.astype(np.int64)}

    def summarize_bands(self) -> list[Record]:
        """Return the performance in up to four bands, as equal in size as whole steps allow."""
        steps = np.array(sorted(self.outcomes_by_step))
        counts = np.array([self.outcomes_by_step[step].row_count for step in steps], np.float64)
        midpoints = np.cumsum(counts) - counts / 2
        quartiles = (_KR_BAND_COUNT * midpoints / counts.sum()).astype(np.int64)
        start_indices = np.searchsorted(
            quartiles, pool_small_bands(sum_by_group(quartiles, counts))
        )
        records = []
        for band in np.split(steps, start_indices[1:]):
            outcomes = reduce(add, [self.outcomes_by_step[step] for step in band])
            edges = {"kr_from": band[0] / _KR_STEP_COUNT, "kr_to": (band[-1] + 1) / _KR_STEP_COUNT}
            records.append({**edges, "rows": outcomes.row_count, **outcomes.compute_performance()})
        return records
