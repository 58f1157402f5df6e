"""Policy checks of one period, which allow for sampling error and for incomplete outcomes."""

from dataclasses import replace
from itertools import chain

import numpy as np

from triad_mlflow.core.arrays import divide_or_nan
from triad_mlflow.core.statistics import (
    Z_95,
    Interval,
    compute_mean_interval,
    compute_rate_interval,
)
from triad_mlflow.evaluation.checks import (
    Check,
    check_limit,
    format_group_subject,
    run_checks,
    sort_checks,
)
from triad_mlflow.evaluation.metric_registry import METRICS, get_metric, get_ratios, needs_outcomes
from triad_mlflow.evaluation.outcomes import OutcomeAccumulator
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.evaluation.summary_types import CommonSummary, Record, SegmentSummary
from triad_mlflow.monitoring.accumulators import PeriodAccumulator
from triad_mlflow.monitoring.summary_types import PoolSummary, get_outcome_metric_names

_Range = tuple[float, float]  # The ends of a 95% confidence interval; NaN is unbounded.

_MIN_EXPECTED_EVENT_COUNT = 10
_MIN_RANKING_MATURITY = 0.5
_KOLMOGOROV_95 = 1.36
_TOO_FEW_ROWS = "this period has too few such rows"
_UNLABELLED_DECLINES = "declined rows have no outcome"


def check_period(summary: PoolSummary, policy: Policy | None) -> tuple[str, list[Check]]:
    """Return the status and the checks of a summary that has its confidence intervals."""
    # Small groups come and go with a period's size, which says nothing about the model.
    segments: list[SegmentSummary] = [
        {**segment, "suppressed_groups": 0} for segment in summary["segments"]
    ]
    checked_summary: PoolSummary = {**summary, "segments": segments}
    # Production rows are a holdout by nature.
    policy = policy and policy.model_copy(update={"trust_holdout": True})
    strict_checks = sort_checks(run_checks(checked_summary, policy))
    checks = [relaxed for check in strict_checks if (relaxed := _relax_check(check, summary))]
    checks.sort(key=lambda check: (check.passed, not check.warning))
    if not checks[0].passed:
        return "breach", checks
    if checks[0].warning:
        return "warn", checks
    if is_awaiting_outcomes(policy, summary["mature"]):
        return "not assessed", checks
    return "pass" if policy else "no policy", checks


def is_awaiting_outcomes(policy: Policy | None, is_mature: bool) -> bool:
    """Return whether the policy limits a metric that the period's outcomes cannot settle yet."""
    if policy is None or is_mature:
        return False
    return any(map(needs_outcomes, chain(policy.limits, *policy.segments.values())))


def check_row_count(row_count: int, policy: Policy | None) -> list[Check]:
    """Return the check of a limit on `rows`: the only one that applies to a period of any size."""
    if policy is None or "rows" not in policy.limits:
        return []
    return [check_limit("overall", "", "rows", {"rows": row_count}, policy.limits["rows"])]


def _relax_check(check: Check, summary: PoolSummary) -> Check | None:
    """Turn a failure that is not evidence against the model into a warning.

    Returns None for a check that does not apply to a period, or that is waiting for outcomes.
    """
    is_mature = summary["mature"]
    if check.scope == "baseline" or (check.metric == "labelled_rows" and not is_mature):
        return None
    if check.metric == "training_overlap" and check.passed:
        return None if check.value is None else replace(check, warning="")
    is_early = needs_outcomes(check.metric) and not is_mature
    if is_early and check.value is None:
        return None
    if check.passed:
        return check

    # Bad outcomes arrive first, which inflates a rate but hardly affects discrimination.
    has_enough_to_rank = summary["metrics"]["maturity"] >= _MIN_RANKING_MATURITY
    exemption: str | None
    if is_early and not (get_metric(check.metric).is_rank_based and has_enough_to_rank):
        exemption = "outside the limit, but outcomes are still incomplete"
    elif check.value is None:
        exemption = _find_missing_value_exemption(check, summary)
    else:
        exemption = _find_failure_exemption(check, summary)
    return replace(check, passed=True, warning=exemption) if exemption else check


def _find_failure_exemption(check: Check, summary: PoolSummary) -> str | None:
    """Return why a value outside its limit is due to the period's rows, if it is."""
    if check.metric == "labelled_rows":
        return _TOO_FEW_ROWS
    outcomes = summary["outcomes"]
    if get_metric(check.metric).is_rank_based and outcomes and outcomes["lacks_declines"]:
        predicted_auc = summary["metrics"].get("predicted_roc_auc") or 1
        if outcomes["auc"] and (outcomes["auc"]["high"] or 0) >= predicted_auc:
            return (
                f"outside the limit, but {_UNLABELLED_DECLINES}, and the AUC of the approved rows "
                "is as predicted"
            )
    return None


def _find_missing_value_exemption(check: Check, summary: PoolSummary) -> str | None:
    """Return why the period's rows leave a metric undefined, unless the model or policy does."""
    outcomes = summary["outcomes"]
    metric = check.metric
    is_error_rate = metric in ("false_adverse_rate", "false_pass_rate")
    if is_error_rate and outcomes and outcomes["lacks_declines"]:
        return _UNLABELLED_DECLINES
    is_supported = metric in summary["metrics"]
    # For example, a fraction of the declines in a period without any.
    is_ratio = metric in get_ratios("overall") or metric == "reason_stability"
    if is_supported and is_ratio and check.scope != "feature":
        return _TOO_FEW_ROWS

    samples = []  # The labelled row count and the mean prediction of the check's subject.
    if check.scope == "overall" and is_supported and outcomes:
        samples.append((outcomes["overall"]["rows"], outcomes["overall"]["predicted"]))
    elif check.scope == "segment":
        for segment in summary["segments"]:
            if check.subject.startswith(segment["column"]) and segment["suppressed_groups"]:
                return _TOO_FEW_ROWS
            samples += [
                (group["labelled_rows"], group.get("predicted", 0))
                for group in segment["groups"]
                if check.subject == format_group_subject(segment["column"], group["group"])
            ]
    is_classifier = summary["model"]["classes"] is not None
    if needs_outcomes(metric) and any(_has_few_events(*item, is_classifier) for item in samples):
        return _TOO_FEW_ROWS
    return None


def _has_few_events(row_count: int, predicted: float, is_classifier: bool) -> bool:
    """Return whether sampling alone could leave these rows without one of the two outcomes."""
    rate = min(predicted, 1 - predicted) if is_classifier else abs(predicted)
    return row_count * rate < _MIN_EXPECTED_EVENT_COUNT


def attach_intervals(summary: PoolSummary, period: PeriodAccumulator) -> PoolSummary:
    """Return a copy in which the metrics, each feature and each group have `ranges`."""
    metrics = summary["metrics"]
    row_count = summary["effective_rows"]
    ranges = _compute_overall_ranges(summary, period)
    # The margin of a mean epistemic score, scaled to a single row.
    unit_margin = float(divide_or_nan(ranges["es_mean"][1] - metrics["es_mean"], row_count**-0.5))
    features = [
        feature | {"ranges": _compute_feature_ranges(feature, row_count)}
        for feature in summary["features"]
    ]
    segments: list[SegmentSummary] = []
    for segment in summary["segments"]:
        groups = [
            group | {"ranges": _compute_group_ranges(group, metrics, unit_margin)}
            for group in segment["groups"]
        ]
        segments.append({**segment, "groups": groups})
    metrics = metrics | {"ranges": ranges}
    return {**summary, "metrics": metrics, "features": features, "segments": segments}


def _compute_overall_ranges(summary: CommonSummary, period: PeriodAccumulator) -> dict[str, _Range]:
    """Return the range of each overall metric that sampling error allows, by metric name."""
    portfolio = period.common.portfolio
    metrics = summary["metrics"]
    row_count = summary["effective_rows"]
    scale = portfolio.size.effective_scale
    cited_count = portfolio.sums.get("has_reasons", 0) * scale
    ranges = _compute_ratio_ranges(metrics, row_count, cited_count)

    epistemic_sums = (portfolio.sums["ES"] * scale, period.squared_epistemic_sum * scale)
    ranges["es_mean"] = _to_log_scale_range(compute_mean_interval(row_count, *epistemic_sums))
    quantile_range = _compute_proportion_range(0.05, portfolio.sums["has_KR"] * scale or 1)
    low, high = portfolio.knowledge_ratios.compute_quantiles(quantile_range)
    ranges["kr_p05"] = low, high
    min_psi = max(feature["psi_sure"] for feature in summary["features"])
    ranges["psi_max"] = min_psi, metrics["psi_max"]
    if drift := summary["score_drift"]:
        ranges["score_psi"] = drift["psi_sure"], drift["psi"]
    if "reason_stability" in metrics:
        stability = metrics["reason_stability"]
        ranges["reason_stability"] = _compute_proportion_range(stability, cited_count)
    if outcomes := summary["outcomes"]:
        overall = outcomes["overall"]
        observed = Interval(overall["observed"], overall["low"], overall["high"])
        ranges |= _compute_performance_ranges(portfolio.outcomes, metrics)
        ranges["calibration_ratio"] = _compute_calibration_range(overall["predicted"], observed)
        for part, fit in outcomes["holdout_check"].items():
            ranges[f"slope_{part}"] = fit["low"], fit["high"]
        *_, observed_name = get_outcome_metric_names(portfolio.outcomes.is_binary)
        ranges[observed_name] = observed.low, observed.high
    return ranges


def _compute_feature_ranges(feature: Record, row_count: float) -> dict[str, _Range]:
    """Return the range of each metric of one feature that sampling error allows."""
    ranges = {"psi": (feature["psi_sure"], feature["psi"])}
    for name, metric in METRICS.items():
        if "feature" in metric.scopes and metric.has_proportion_interval:
            ranges[name] = _compute_proportion_range(feature[name], row_count)
            if "feature" in metric.change_scopes:
                ranges[f"{name}_change"] = _shift_range(ranges[name], -feature[f"training_{name}"])
    return ranges


def _compute_group_ranges(group: Record, overall: Record, unit_margin: float) -> dict[str, _Range]:
    """Return the range of each metric of one group that sampling error allows."""
    row_count = group["effective_rows"]
    ranges = _compute_ratio_ranges(group, row_count, group.get("adverse_rate", 1) * row_count)
    margin = unit_margin / row_count**0.5
    ranges["es_mean"] = group["es_mean"] - margin, group["es_mean"] + margin
    ranges |= {f"{name}_gap": _shift_range(ends, -overall[name]) for name, ends in ranges.items()}
    for name in group:
        if f"{name}_low" in group:
            ranges[name] = group[f"{name}_low"], group[f"{name}_high"]
    if "observed" in ranges:
        observed = Interval(group["observed"], *ranges["observed"])
        ranges["calibration_ratio"] = _compute_calibration_range(group["predicted"], observed)
    return ranges


def _compute_ratio_ranges(
    values: Record, row_count: float, cited_count: float
) -> dict[str, _Range]:
    """Give each ratio a proportion's interval, since a mean of fractions varies no more."""
    decline_count = values.get("adverse_rate", 0) * row_count
    counts = {"adverse": decline_count, "reasons": cited_count, "has_reasons": cited_count}
    return {
        name: _compute_proportion_range(values[name], counts.get(denominator, row_count))
        for name, (_, denominator) in get_ratios("overall").items()
        if name in values and METRICS[name].has_proportion_interval
    }


def _compute_performance_ranges(outcomes: OutcomeAccumulator, metrics: Record) -> dict[str, _Range]:
    """Return the range of each error metric that sampling error allows."""
    size = outcomes.sums.size
    row_count = size.effective_row_count
    abs_sum, squared_sum, fourth_power_sum = outcomes.error_moments * size.effective_scale
    min_mse, max_mse = _to_log_scale_range(
        compute_mean_interval(row_count, squared_sum, fourth_power_sum)
    )
    if not outcomes.is_binary:
        min_r2, max_r2 = 1 - divide_or_nan(np.array([max_mse, min_mse]), outcomes.variance)
        return {
            "rmse": (min_mse**0.5, max_mse**0.5),
            "mae": _to_log_scale_range(compute_mean_interval(row_count, abs_sum, squared_sum)),
            "r2": (min_r2, max_r2),
        }
    inverse_counts = sum(divide_or_nan(1, counts.sum()) for counts in outcomes.class_counts)
    ks_margin = _KOLMOGOROV_95 * float(np.sqrt(inverse_counts))
    deciles, _ = outcomes.sum_by_decile()
    counts, predicted, observed = np.array(deciles[:3]) * size.effective_scale
    gaps = np.abs(predicted - observed)
    margins = Z_95 * np.sqrt(np.maximum(predicted * (1 - predicted / counts.clip(1)), 0))
    return {
        "roc_auc": outcomes.compute_auc()[1:],
        "ks": (metrics["ks"] - ks_margin, metrics["ks"] + ks_margin),
        "brier": (min_mse, max_mse),
        "calibration_error": (
            np.maximum(gaps - margins, 0).sum() / row_count,
            (gaps + margins).sum() / row_count,
        ),
    }


def _compute_proportion_range(proportion: float, row_count: float) -> _Range:
    return compute_rate_interval(float(np.clip(proportion, 0, 1)) * row_count, row_count)[1:]


def _shift_range(ends: _Range, offset: float) -> _Range:
    return ends[0] + offset, ends[1] + offset


def _to_log_scale_range(mean: Interval) -> _Range:
    """Make a positive mean's interval multiplicative, so that one outlier cannot extend it to 0."""
    factor = float(np.exp(np.nan_to_num(divide_or_nan(mean.high - mean.value, mean.value))))
    return mean.value / factor, mean.value * factor


def _compute_calibration_range(predicted: float, observed: Interval) -> _Range:
    """Return the interval of `predicted / observed`, unbounded if `observed` could be 0."""
    low, high = _to_log_scale_range(observed) if observed.low < 0 < observed.value else observed[1:]
    if low <= 0 <= high:
        return np.nan, np.nan
    ends = predicted / high, predicted / low
    return min(ends), max(ends)
