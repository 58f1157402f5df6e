"""The structure of summary.json, and of the parts that monitor.json shares with it.

Every key is a stored name. A number that cannot be computed is NaN while a summary is being built,
and None once it has passed through `to_strict_json`.
"""

import math
from typing import Any, Literal, NotRequired, TypedDict, TypeVar, cast

import numpy as np

from triad_mlflow.core.statistics import Interval

Record = dict[str, Any]
"""A table row or a section whose keys depend on the model and the data."""

Json = TypeVar("Json")


class CheckRecord(TypedDict):
    """The stored form of a `Check`."""

    scope: str
    subject: str
    metric: str
    value: float | None
    limit: str
    passed: bool
    warning: str
    bounds: list[float]


class FindingRecord(TypedDict):
    """The stored form of a `Finding`."""

    tone: Literal["alert", "note"]
    text: str
    section: str


class DataSummary(TypedDict):
    """The identity of the evaluated data."""

    name: str | None
    digest: str
    is_training_data: bool
    overlap_limit: float


class SampleSummary(TypedDict):
    """Row counts without duplicates, and their effective sizes under weights."""

    rows: int
    labelled_rows: int
    effective_rows: int
    effective_labelled_rows: int
    rarer_outcome_rows: int | None


class VerificationSummary(TypedDict):
    """The result of verifying a model that was packaged without its training labels."""

    status: Literal["verified", "failed", "pending"]
    cause: str | None


class OutcomeSummary(TypedDict):
    """Discrimination and calibration on the labelled rows."""

    rows: int
    label: Any  # A classifier's adverse class.
    spread: float | None  # The standard deviation of a regression's outcome.
    overall: Record
    lacks_declines: bool
    by_decision: dict[str, Record] | None
    auc: dict[str, float] | None
    holdout_check: dict[str, Record]  # The calibration slopes.
    calibration: list[Record]  # By score band.
    by_kr: NotRequired[list[Record]]  # By band of the knowledge ratio; not in the monitor.


class SegmentSummary(TypedDict):
    """The fairness metrics of one segment column."""

    absorbing_groups: list[str]  # Those that include the rows of groups too small to report.
    column: str
    reference: str | None
    named_reference: str | None
    is_feature: bool
    predictors: list[Record]  # The features that are proxies for the column.
    groups: list[Record]
    suppressed_groups: int
    small_impact_ratio_high: float | None
    least_rows: int  # The `min_group_size` option.


class PortfolioSummary(TypedDict):
    """The metrics over all rows."""

    rows: int
    effective_rows: float
    adverse_rows: int
    no_adverse_factor_rows: int
    metrics: Record
    largest_score: float
    score_drift: Record | None
    outcomes: OutcomeSummary | None


class ConfigSummary(TypedDict):
    """The model, the columns and the policy of an evaluation."""

    model: Record
    target: str | None
    weight: str | None
    policy: Record | None
    policy_name: str | None
    policy_digest: str | None


class CommonSummary(PortfolioSummary, ConfigSummary):
    """What both the gate and the monitor compute from a set of rows."""

    data: DataSummary
    features: list[Record]
    combinations: Record
    reasons: list[Record] | None
    segments: list[SegmentSummary]
    baseline: Record | None


class GateMeasurements(CommonSummary):
    """Everything that the gate computes before it applies the policy."""

    sample: SampleSummary
    training_verification: VerificationSummary | None
    kr_histogram: Record
    evaluated_at: str
    card: Record | None
    directions: list[Record]
    cases: list[Record]
    shrinkage: list[Record]
    causes: list[Record]
    fragile_declines: list[Record]
    shapes: dict[str, list[Record]]
    pairs: list[Record]


class GateSummary(GateMeasurements):
    """The content of summary.json."""

    verdict: Literal["passed", "breached", "no policy"]
    findings: list[FindingRecord]
    checks: list[CheckRecord]
    standing_breaches: list[Record]  # The audit log's unresolved breaches.
    sign_offs: list[Record] | None
    run: Record | None


def to_interval_record(interval: Interval) -> dict[str, float]:
    """Return the stored form of a confidence interval."""
    return {"value": interval.value, "low": interval.low, "high": interval.high}


def to_strict_json(value: Json) -> Json:
    """Return a deep copy with built-in types only, and None for each non-finite float."""
    return cast(Json, _convert_value(value))


def _convert_value(value: object) -> object:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _convert_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
