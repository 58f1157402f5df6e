"""Fairness: metrics by group, disparities from a reference group, and proxy analysis."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import add
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy import sparse, special

from triad_mlflow.core.arrays import Floats, divide_or_nan, get_group_indices, sum_by_group
from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT
from triad_mlflow.core.statistics import Z_95, Interval, SampleSize, compute_rate_ratio_interval
from triad_mlflow.data.columns import factorize_values
from triad_mlflow.data.schema import normalize_name
from triad_mlflow.data.text import normalize_text
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.features import BinnedValues, label_channels
from triad_mlflow.evaluation.outcomes import OutcomeAccumulator
from triad_mlflow.evaluation.portfolio import Quantities, compute_ratios
from triad_mlflow.evaluation.summary_types import Record, SegmentSummary
from triad_mlflow.explain.explanation import TriadExplanation

GroupNames = NDArray[np.object_]

_MAX_GROUP_COUNT = 500
_MAX_LISTED_FEATURES = 6
_PROXY_SIGNIFICANCE = 0.01
_RATE_DECIMALS = 12  # Rounding error must not choose the reference group.
_MISSING_GROUP = "(missing)"
_POOLED_GROUP = "(small groups)"


@dataclass(frozen=True)
class GroupAccumulator(Accumulator):
    """The statistics of one group."""

    size: SampleSize
    declined_count: int | None  # Unweighted; None without a cutoff.
    sums: dict[str, float]  # Of the row quantities, weighted.
    squared_contribution_sum: float  # Of each row's total contribution, weighted.
    channel_sums: Floats  # (3, features)
    bin_weights: list[Floats]  # By feature and drift bin.
    outcomes: OutcomeAccumulator

    @property
    def row_count(self) -> int:
        """The number of rows, labelled or not."""
        return self.size.row_count

    @property
    def approval_rate(self) -> float:
        """The weighted fraction of rows that are approved."""
        return max(0.0, 1 - self.sums["adverse"] / self.size.weight)

    @property
    def approval_counts(self) -> tuple[float, float]:
        """The effective counts of the approved rows and of all rows."""
        row_count = self.size.effective_row_count
        return self.approval_rate * row_count, row_count

    def summarize_outcomes(self, min_group_size: int) -> Record:
        """Return the outcome metrics, or only the count if so few would identify individuals."""
        outcomes = self.outcomes
        if outcomes.row_count < min_group_size:
            return {"labelled_rows": outcomes.row_count}
        overall = outcomes.summarize_calibration(outcomes.sums)
        intervals = {"observed": Interval(overall["observed"], overall["low"], overall["high"])}
        intervals |= outcomes.compute_error_rates()
        if outcomes.is_binary:
            intervals["roc_auc"] = outcomes.compute_auc()
        return {
            "labelled_rows": outcomes.row_count,
            "effective_labelled_rows": overall["effective_rows"],
            "rarer_outcome_rows": outcomes.rarer_class_count,
            "predicted": overall["predicted"],
            "calibration_ratio": float(divide_or_nan(overall["predicted"], overall["observed"])),
            **_flatten_intervals(intervals),
        }

    def compare_with(self, reference: "GroupAccumulator", feature_names: Sequence[str]) -> Record:
        """Return the score gap to `reference`, its drivers, and the adverse impact ratio."""
        gaps = self.channel_sums / self.size.weight - reference.channel_sums / reference.size.weight
        gap = float(gaps.sum())
        error = np.sqrt(self._compute_mean_variance() + reference._compute_mean_variance())
        intervals = {"score_gap": Interval(gap, gap - Z_95 * error, gap + Z_95 * error)}
        z_scores = {"score_gap_z": float(divide_or_nan(gap, error))}
        if "adverse" in self.sums:
            counts = (*self.approval_counts, *reference.approval_counts)
            intervals["impact_ratio"] = compute_rate_ratio_interval(*counts)
            z_scores["impact_z"] = _compute_two_proportion_z(*counts)
        driver_indices = np.argsort(-np.abs(gaps.sum(axis=0)), kind="stable")[:_MAX_LISTED_FEATURES]
        return {
            **_flatten_intervals(intervals),
            **z_scores,
            **label_channels("score_gap_", gaps.sum(axis=1)),
            "gap_by_feature": [
                {"feature": feature_names[index], "gap": gaps[:, index].sum()}
                | label_channels("", gaps[:, index])
                for index in driver_indices
                if gaps[:, index].any()
            ],
        }

    def _compute_mean_variance(self) -> float:
        """Return the sampling variance of the group's mean score."""
        mean = self.channel_sums.sum() / self.size.weight
        variance = self.squared_contribution_sum / self.size.weight - mean**2
        return float(divide_or_nan(max(variance, 0.0), self.size.effective_row_count - 1))


@dataclass(frozen=True)
class SegmentAccumulator(Accumulator):
    """The groups of one segment column. Names that differ in case or spacing are one group."""

    groups: dict[str, GroupAccumulator]  # By normalized name.
    spelling_counts: dict[str, float]

    @classmethod
    def from_explanation(
        cls,
        explanation: TriadExplanation,
        group_names: GroupNames,
        quantities: Quantities,
        binned: Sequence[BinnedValues],
        y: Floats,
        weights: Floats,
    ) -> Self:
        """Accumulate one batch."""
        spelling_indices, spellings = pd.factorize(group_names)
        key_indices, keys = pd.factorize(np.array(list(map(normalize_text, spellings)), object))
        group_indices = key_indices[spelling_indices]
        group_count = len(keys)
        row_count = len(group_names)

        attribution = explanation.attribution
        sums = {
            name: sum_by_group(group_indices, values * weights)
            for name, values in quantities.items()
        }
        squared_sums = sum_by_group(group_indices, attribution.totals.sum(axis=0) ** 2 * weights)
        membership = sparse.csr_array(
            (weights, (np.arange(row_count), group_indices)), (row_count, group_count)
        )
        channel_sums = np.array([channel @ membership for channel in attribution.channels])
        bin_weights = []
        for bin_indices, bin_count in binned:
            flat = sum_by_group(
                group_indices * bin_count + bin_indices, weights, group_count * bin_count
            )
            bin_weights.append(flat.reshape(group_count, bin_count))

        is_declined = explanation.decisions.get("adverse")
        groups = {}
        for index, row_indices in enumerate(get_group_indices(group_indices)):
            groups[keys[index]] = GroupAccumulator(
                size=SampleSize.from_weights(weights[row_indices]),
                declined_count=None if is_declined is None else int(is_declined[row_indices].sum()),
                sums={name: float(values[index]) for name, values in sums.items()},
                squared_contribution_sum=float(squared_sums[index]),
                channel_sums=channel_sums[:, :, index],
                bin_weights=[table[index] for table in bin_weights],
                outcomes=OutcomeAccumulator.from_outputs(
                    explanation.state,
                    explanation.output[row_indices],
                    y[row_indices],
                    weights[row_indices],
                ),
            )
        return cls(
            groups, dict(zip(spellings, sum_by_group(spelling_indices).tolist(), strict=True))
        )

    def build_summary(
        self,
        column: str,
        feature_names: Sequence[str],
        reference_name: str | None,
        min_group_size: int,
        overall_metrics: Mapping[str, float],
    ) -> SegmentSummary:
        """Return the metrics by group. Small groups are unnamed, and pooled if that is enough."""
        _validate_group_count(column, set(self.groups))
        spellings = sorted(
            self.spelling_counts, key=lambda name: (self.spelling_counts[name], name)
        )
        # The most frequent spelling comes last, and so names the group.
        names = {normalize_text(spelling): spelling for spelling in spellings} | {
            "": _MISSING_GROUP
        }
        keys = sorted(self.groups, key=lambda key: (-self.groups[key].row_count, key))
        large_keys = [key for key in keys if self.groups[key].row_count >= min_group_size]
        small_groups = [self.groups[key] for key in keys[len(large_keys) :]]

        reported = {names[key]: self.groups[key] for key in large_keys}
        hidden = small_groups
        if reported and sum(group.row_count for group in small_groups) >= min_group_size:
            reported[_POOLED_GROUP] = reduce(add, small_groups)
            hidden = []
        reported, absorbing_names = _merge_identifiable_rows(reported, hidden, min_group_size)
        candidates = {names[key]: reported[names[key]] for key in large_keys if key}
        reference = _select_reference(candidates, reference_name)

        records = []
        for name, group in reported.items():
            rates = compute_ratios(group.sums)
            record: Record = {
                "group": name,
                "rows": group.row_count,
                "effective_rows": group.size.effective_row_count,
                "adverse_rows": group.declined_count,
                **rates,
            }
            # A single group has a gap of 0, which would be no evidence of equal treatment.
            if len(reported) > 1:
                record |= {f"{key}_gap": rate - overall_metrics[key] for key, rate in rates.items()}
            if reference is not None and name != reference:
                record |= group.compare_with(reported[reference], feature_names)
            records.append(record | group.summarize_outcomes(min_group_size))
        return {
            "absorbing_groups": absorbing_names,
            "column": column,
            "reference": reference,
            "named_reference": reference_name,
            "is_feature": normalize_name(column) in map(normalize_name, feature_names),
            "predictors": _find_proxy_features(list(reported.values()), feature_names),
            "groups": records,
            "suppressed_groups": len(small_groups),
            "small_impact_ratio_high": (
                _compute_small_group_bound(small_groups, reported[reference]) if reference else None
            ),
            "least_rows": min_group_size,
        }


def parse_group_names(values: "pd.Series[Any]") -> GroupNames:
    """Return each value as text, with 1.0 as "1" and a missing value as ""."""
    try:
        indices, distinct_values = factorize_values(values)
    except ValueError as error:
        raise ValueError(f"The segment column {values.name!r} {error}") from None
    names = list(map(_format_group_name, distinct_values))
    if len(names) > _MAX_GROUP_COUNT:
        _validate_group_count(str(values.name), set(map(normalize_text, names)))
    return np.asarray(np.array([*names, ""], object)[indices])


def _format_group_name(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return "" if value is None else str(value).strip()


def _validate_group_count(column: str, keys: set[str]) -> None:
    if len(keys - {""}) > _MAX_GROUP_COUNT:
        raise ValueError(
            f"The segment column {column!r} has more than {_MAX_GROUP_COUNT} groups. Put its "
            "values into bands first."
        )


def _select_reference(
    candidates: Mapping[str, GroupAccumulator], reference_name: str | None
) -> str | None:
    """Return the group called `reference_name`, or else the one with the highest approval rate.

    `candidates` come largest first, which settles a tie, and the choice without a cutoff.
    """
    if reference_name is not None:
        return next(
            (name for name in candidates if normalize_text(name) == normalize_text(reference_name)),
            None,
        )

    def get_approval_rate(name: str) -> float:
        group = candidates[name]
        return 0.0 if group.declined_count is None else round(group.approval_rate, _RATE_DECIMALS)

    return max(candidates, key=get_approval_rate, default=None)


def _merge_identifiable_rows(
    reported: Mapping[str, GroupAccumulator],
    hidden: Sequence[GroupAccumulator],
    min_group_size: int,
) -> tuple[dict[str, GroupAccumulator], list[str]]:
    """Add rows to the largest group where subtraction from the totals would identify them.

    Decisions and outcomes are treated separately, since a group can be reported without outcomes.
    Returns the groups, and the names of those that absorbed rows.
    """
    groups = dict(reported)
    absorbing_names = set[str]()
    min_row_count = min(MIN_ANONYMOUS_COUNT, min_group_size)
    if groups and 0 < sum(group.row_count for group in hidden) < min_row_count:
        largest = max(groups, key=lambda name: groups[name].row_count)
        groups[largest] = reduce(add, hidden, groups[largest])
        absorbing_names.add(largest)
        hidden = []

    hidden_outcomes = [
        group.outcomes
        for group in (*hidden, *groups.values())
        if group.outcomes.row_count < min_group_size
    ]
    names = [name for name, group in groups.items() if group.outcomes.row_count >= min_group_size]
    if names and 0 < sum(part.row_count for part in hidden_outcomes) < min_row_count:
        largest = max(names, key=lambda name: groups[name].outcomes.row_count)
        outcomes = groups[largest].outcomes
        # `decision_counts` includes unlabelled rows, which stay in their groups.
        combined = replace(
            reduce(add, hidden_outcomes, outcomes), decision_counts=outcomes.decision_counts
        )
        groups[largest] = replace(groups[largest], outcomes=combined)
        absorbing_names.add(largest)
    return groups, sorted(absorbing_names)


def _compute_small_group_bound(
    small_groups: Sequence[GroupAccumulator], reference: GroupAccumulator
) -> float | None:
    """Return the lowest upper confidence bound on the groups' impact ratios, if it is below 1.

    It has a Bonferroni correction. To disclose no individual's decision, it is rounded up to a
    multiple of 0.05, and groups under five rows are excluded.
    """
    groups = [group for group in small_groups if group.row_count >= MIN_ANONYMOUS_COUNT]
    counts = [group.approval_counts for group in groups if group.declined_count]
    if not counts or not reference.approval_rate:
        return None
    approved, total = np.array(counts).T
    upper_bounds = special.betaincinv(approved + 1, total - approved, 1 - 0.025 / len(groups))
    ratio = upper_bounds.min() / reference.approval_rate
    return float(np.ceil(ratio * 20) / 20) if ratio < 1 else None


def _find_proxy_features(
    groups: Sequence[GroupAccumulator], feature_names: Sequence[str]
) -> list[Record]:
    """Return the features significantly associated with the groups, by corrected Cramér's V."""
    if len(groups) < 2:
        return []
    records: list[Record] = []
    for index, name in enumerate(feature_names):
        table = np.array(
            [group.bin_weights[index] * group.size.effective_scale for group in groups]
        )
        row_count = table.sum()
        table = table[:, table.any(axis=0)]
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / row_count
        chi_squared = np.sum((table - expected) ** 2 / expected)
        degrees = np.array(table.shape) - 1
        max_p_value = _PROXY_SIGNIFICANCE / len(feature_names)
        if degrees.all() and special.chdtrc(degrees.prod(), chi_squared) < max_p_value:
            # Bergsma's bias correction.
            phi_squared = chi_squared / row_count - degrees.prod() / (row_count - 1)
            cramers_v = np.sqrt(phi_squared / np.min(degrees - degrees**2 / (row_count - 1)))
            records.append({"feature": name, "v": min(float(cramers_v), 1.0)})
    return sorted(records, key=lambda record: -record["v"])[:_MAX_LISTED_FEATURES]


def _compute_two_proportion_z(
    count: float, total: float, reference_count: float, reference_total: float
) -> float:
    pooled = (count + reference_count) / (total + reference_total)
    error = np.sqrt(pooled * (1 - pooled) * (1 / total + 1 / reference_total))
    return float(divide_or_nan(count / total - reference_count / reference_total, error))


def _flatten_intervals(intervals: Mapping[str, Interval]) -> dict[str, float]:
    """Return each interval under the keys `{name}`, `{name}_low` and `{name}_high`."""
    return {
        name + suffix: value
        for name, interval in intervals.items()
        for suffix, value in zip(("", "_low", "_high"), interval, strict=True)
    }
