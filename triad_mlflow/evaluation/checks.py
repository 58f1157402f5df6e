"""Checks of a summary's metrics against a policy, and of the sample sizes behind them."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from triad_mlflow.core.overlap import OVERLAP_Z_THRESHOLD, OverlapEstimate
from triad_mlflow.data.text import normalize_text
from triad_mlflow.evaluation.metric_registry import Scope, get_metric, needs_outcomes
from triad_mlflow.evaluation.policy import ALL_FEATURES, Limit, Policy
from triad_mlflow.evaluation.summary_types import (
    CheckRecord,
    CommonSummary,
    GateMeasurements,
    GateSummary,
    SampleSummary,
    SegmentSummary,
)
from triad_mlflow.explain.explanation import RECONCILIATION_TOLERANCE

TRUST_HOLDOUT_HINT = (
    "if none of these rows trained the model, add trust_holdout: true to the policy"
)
_MAX_OVERLAP = 0.05
_MIN_ROW_COUNT = 100
_MIN_RARER_OUTCOME_COUNT = 20
_MIN_GROUP_RARER_OUTCOME_COUNT = 10
# These need no outcome values, but are computed on the labelled rows.
_LABELLED_ROW_METRICS = ("labelled_rows", "training_overlap", "training_mismatch")
_MAX_RECORDED_GROUPS = 20


@dataclass(frozen=True)
class Check:
    """The result of comparing one metric with its limit."""

    scope: Scope
    subject: str  # The feature or the group, if any.
    metric: str
    value: float | None
    limit: str
    passed: bool
    warning: str = ""  # Why a check that passed needs attention.
    bounds: Sequence[float] = ()  # `value` is formatted with enough digits to differ from these.

    def to_record(self) -> CheckRecord:
        """Return the stored form."""
        return {
            "scope": self.scope,
            "subject": self.subject,
            "metric": self.metric,
            "value": self.value,
            "limit": self.limit,
            "passed": self.passed,
            "warning": self.warning,
            "bounds": list(self.bounds),
        }


def run_checks(summary: CommonSummary, policy: Policy | None) -> list[Check]:
    """Return the policy's checks, and the reconciliation and overlap checks that always apply."""
    checks = [_check_reconciliation(summary)]
    if policy:
        checks += _evaluate_policy(policy, summary)
        if policy.has_outcome_limits and summary["outcomes"]:
            checks.append(_check_overlap(summary, policy.trust_holdout))
    return checks


def sort_checks(checks: Iterable[Check]) -> list[Check]:
    """Return the failures first, starting with those of features, and then the warnings."""

    def get_sort_key(check: Check) -> tuple[bool, bool, bool]:
        return check.passed, not check.warning, not check.passed and check.scope != "feature"

    return sorted(checks, key=get_sort_key)


def check_limit(
    scope: Scope, subject: str, metric: str, values: Mapping[str, Any], limit: Limit
) -> Check:
    """Compare `values[metric]` with `limit`.

    If `values["ranges"]` has a confidence interval for the metric, the check fails or warns only
    when the whole interval is outside the bounds.
    """
    value = values.get(metric)
    passed = limit.compute_margin(value) >= 0
    warning_bounds = limit.warning_bounds
    warning = f"should be {warning_bounds}" if limit.should_warn(value) else ""
    interval = values.get("ranges", {}).get(metric)
    if value is not None and interval:
        if not passed and limit.has_overlap(*interval):
            passed = True
            warning = "outside the limit, but within sampling error"
        elif warning_bounds and warning_bounds.has_overlap(*interval):
            warning = ""
    bounds = limit.ends + (warning_bounds.ends if warning_bounds else [])
    return Check(scope, subject, metric, value, str(limit), passed, warning, bounds)


def compute_overlap_limit(overlap: OverlapEstimate) -> float:
    """Return 5% or, if that is more, as much overlap as sampling error alone could show."""
    return float(
        np.ceil(np.clip(OVERLAP_Z_THRESHOLD * overlap.standard_error, _MAX_OVERLAP, 0.99) * 1000)
        / 1000
    )


def format_group_subject(column: str, group: str) -> str:
    """Return the `subject` of a check on one group."""
    return f"{column} = {group}"


def _evaluate_policy(policy: Policy, summary: CommonSummary) -> Iterator[Check]:
    for metric, limit in policy.limits.items():
        yield check_limit("overall", "", metric, summary["metrics"], limit)

    features = {record["feature"]: record for record in summary["features"]}
    limits_by_feature = policy.resolve_feature_limits(list(features))
    for name, limits in limits_by_feature.items():
        for metric, limit in limits.items():
            yield check_limit("feature", name, metric, features[name], limit)
    for metric, limit in policy.features.get(ALL_FEATURES, {}).items():
        remaining = [
            (name, record)
            for name, record in features.items()
            if metric not in limits_by_feature.get(name, {})
        ]
        if remaining:
            yield from _check_subjects("feature", remaining, metric, limit)

    for segment in summary["segments"]:
        for metric, limit in policy.segments.get(segment["column"], {}).items():
            yield from _check_segment(segment, metric, limit)

    baseline_metrics = summary["baseline"]["metrics"] if summary["baseline"] else {}
    for metric, limit in policy.baseline.items():
        yield check_limit("baseline", "", metric, baseline_metrics, limit)


def _check_subjects(
    scope: Scope, subjects: Iterable[tuple[str, Mapping[str, Any]]], metric: str, limit: Limit
) -> list[Check]:
    """Return a check for each subject that fails or warns, or else for the closest to the limit."""
    ranked = sorted(subjects, key=lambda subject: limit.compute_margin(subject[1].get(metric)))
    checks = [check_limit(scope, name, metric, values, limit) for name, values in ranked]
    flagged = [check for check in checks if not check.passed or check.warning]
    closest = checks[0]
    return flagged or [replace(closest, subject=f"{closest.subject} (closest of {len(checks)})")]


def _check_segment(segment: SegmentSummary, metric: str, limit: Limit) -> Iterator[Check]:
    column = segment["column"]
    groups = [
        (format_group_subject(column, group["group"]), group)
        for group in segment["groups"]
        if metric != "impact_ratio" or group["group"] != segment["reference"]
    ]
    small_count = segment["suppressed_groups"]
    for check in _check_subjects("segment", groups or [(column, {})], metric, limit):
        if small_count and check.passed and not check.warning:
            subject = "1 group is" if small_count == 1 else f"{small_count} groups are"
            yield replace(check, warning=f"{subject} too small to be assessed separately")
        else:
            yield check

    # A group that is too small to report still fails if even its upper bound is below the limit.
    max_ratio = segment["small_impact_ratio_high"]
    if metric == "impact_ratio" and not limit.has_overlap(None, max_ratio):
        subject = f"{column}, a group too small to show, at best"
        yield check_limit("segment", subject, metric, {metric: max_ratio}, limit)


def _check_reconciliation(summary: CommonSummary) -> Check:
    """Check that contributions add up to the score, within a tolerance scaled to its magnitude."""
    magnitude = 10 ** int(math.log10(max(1.0, summary["largest_score"])))
    max_error = RECONCILIATION_TOLERANCE * magnitude + summary["model"]["rounding"]
    limit = Limit(max=max_error)
    check = check_limit("overall", "", "reconciliation_error", summary["metrics"], limit)
    return replace(check, limit=f"at most {max_error:.3g}")


def _check_overlap(summary: CommonSummary, trust_holdout: bool) -> Check:
    """Check for training rows. `trust_holdout` applies only if the overlap cannot be estimated."""
    limit = Limit(max=summary["data"]["overlap_limit"] or _MAX_OVERLAP)
    check = check_limit("overall", "", "training_overlap", summary["metrics"], limit)
    if check.value is None and not trust_holdout:
        return replace(check, limit=f"{limit}; {TRUST_HOLDOUT_HINT}")
    if check.value is None:
        return replace(check, passed=True, warning="only the exact training set would be detected")
    if check.passed and summary["model"]["reference"] == "stand-in":
        return replace(check, warning="only rows of the proxy sample would be detected")
    return check


def fail_untestable_checks(
    checks: Sequence[Check], summary: GateMeasurements, policy: Policy
) -> Iterator[Check]:
    """Yield `checks`, failing those that pass on a sample which is too small to test them."""
    for check in checks:
        requirement = check.passed and _find_unmet_requirement(check.metric, summary["sample"])
        yield _fail_check(check, requirement) if requirement else check
    failed = {(check.subject, check.metric) for check in checks if not check.passed}
    for check in _fail_untestable_groups(summary, policy):
        if (check.subject, check.metric) not in failed:
            yield check


def _find_unmet_requirement(metric: str, sample: SampleSummary) -> str | None:
    """Return the sample size that a limit on `metric` requires, if `sample` falls short of it."""
    if not get_metric(metric).needs_min_sample:
        return None
    if not needs_outcomes(metric):
        return f"{_MIN_ROW_COUNT} rows" if sample["effective_rows"] < _MIN_ROW_COUNT else None
    if sample["effective_labelled_rows"] < _MIN_ROW_COUNT:
        return f"{_MIN_ROW_COUNT} rows with an outcome"
    rarer_count = sample["rarer_outcome_rows"]
    if rarer_count is not None and rarer_count < _MIN_RARER_OUTCOME_COUNT:
        return f"{_MIN_RARER_OUTCOME_COUNT} rows of each outcome"
    return None


def _fail_untestable_groups(summary: CommonSummary, policy: Policy) -> Iterator[Check]:
    """Yield a failed check for each outcome limit on a group with too few of either outcome."""
    requirement = f"{_MIN_GROUP_RARER_OUTCOME_COUNT} rows of each outcome in the group"
    for segment in summary["segments"]:
        limits = policy.segments.get(segment["column"], {})
        for group in segment["groups"]:
            rarer_count = group.get("rarer_outcome_rows")
            if rarer_count is None or rarer_count >= _MIN_GROUP_RARER_OUTCOME_COUNT:
                continue
            subject = format_group_subject(segment["column"], group["group"])
            for metric in filter(needs_outcomes, limits):
                limit = str(limits[metric])
                check = Check("segment", subject, metric, group.get(metric), limit, passed=True)
                yield _fail_check(check, requirement)


def _fail_check(check: Check, requirement: str) -> Check:
    limit = f"{check.limit}; the test requires {requirement}"
    return replace(check, passed=False, warning="", limit=limit)


def get_sample_sizes(summary: GateSummary) -> dict[str, int]:
    """Return the effective sizes of the sample and of its groups, keyed for the audit log."""
    sample = summary["sample"]
    sizes = {"rows": sample["effective_rows"], "labelled_rows": sample["effective_labelled_rows"]}
    independent_fraction = sample["rows"] / summary["rows"]
    for segment in summary["segments"]:
        for group in segment["groups"]:
            subject = format_group_subject(segment["column"], group["group"])
            for key in ("rows", "labelled_rows"):
                size = group.get(f"effective_{key}", 0) * independent_fraction
                sizes[_format_group_key(key, subject)] = round(size)
    return sizes


def get_failed_sample_sizes(summary: GateSummary) -> dict[str, int]:
    """Return those entries of `get_sample_sizes` on which the failed checks were computed."""
    sizes = get_sample_sizes(summary)
    overlap = summary["metrics"]["training_overlap"]
    max_overlap = summary["data"]["overlap_limit"]
    if overlap is not None and overlap > max_overlap:
        # Training rows are not evidence. `max_overlap` allows for the error of their estimate.
        holdout_fraction = max(0.0, 1 - overlap - max_overlap)
        sizes = {key: int(size * holdout_fraction) for key, size in sizes.items()}
    overall_keys = []
    group_keys = []
    for check in summary["checks"]:
        if not check["passed"]:
            metric = check["metric"]
            uses_labels = needs_outcomes(metric) or metric in _LABELLED_ROW_METRICS
            key = "labelled_rows" if uses_labels else "rows"
            overall_keys.append(key)
            group_keys.append(_format_group_key(key, check["subject"]))
    keys = overall_keys + [key for key in group_keys if key in sizes][:_MAX_RECORDED_GROUPS]
    return {key: sizes[key] for key in keys}


def _format_group_key(key: str, subject: str) -> str:
    return f"{key} in {normalize_text(subject)[:100]}"
