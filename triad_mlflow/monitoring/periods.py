"""Each period's result: aggregate metrics and checks, which are stored in place of its rows."""

from collections.abc import Mapping, Sequence
from functools import reduce
from itertools import groupby
from operator import add

import numpy as np

from triad_mlflow.core.binning import MIN_ANONYMOUS_COUNT
from triad_mlflow.core.sketch import Sketch
from triad_mlflow.core.statistics import compute_auc_interval
from triad_mlflow.data.dates import format_day
from triad_mlflow.data.text import normalize_text
from triad_mlflow.evaluation.accumulator import merge_values
from triad_mlflow.evaluation.checks import Check
from triad_mlflow.evaluation.metric_registry import needs_outcomes
from triad_mlflow.evaluation.outcomes import OutcomeSums, to_adverse_class
from triad_mlflow.evaluation.summary_types import ConfigSummary, Record, to_strict_json
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.monitoring.accumulators import (
    MonitorAccumulator,
    MonitorConfig,
    PeriodAccumulator,
)
from triad_mlflow.monitoring.calendar import DaySpan
from triad_mlflow.monitoring.findings import attach_score_shifts, collect_signals
from triad_mlflow.monitoring.period_checks import (
    attach_intervals,
    check_period,
    check_row_count,
    is_awaiting_outcomes,
)
from triad_mlflow.monitoring.reruns import compute_coverage
from triad_mlflow.monitoring.summary_types import (
    FEATURE_COLUMNS,
    PeriodResult,
    PoolSummary,
    get_outcome_metric_names,
)

MIN_PERIOD_ROWS = 100
_MIN_OUTCOME_COUNT = 30
_MAX_GAP_DAYS = 366


def evaluate_periods(
    config: MonitorConfig, accumulator: MonitorAccumulator | None
) -> list[PeriodResult]:
    """Return a result for every period from the first that has rows to the last.

    Raises:
        ValueError: There are too few rows, or the dates or rows are invalid.
    """
    calendar = config.calendar
    if accumulator is None:
        raise config.evaluation.build_no_rows_error("monitor")
    order_index = calendar.resolve_order(accumulator.dates)
    periods: dict[int, PeriodAccumulator] = {}
    spans: dict[int, DaySpan] = {}
    for key, period in accumulator.periods.items():
        number = key[order_index]
        assert number is not None
        periods[number] = merge_values(periods.get(number), period)
        spans[number] = merge_values(spans.get(number), accumulator.dates.spans[key][order_index])
    _validate_no_duplicates(config, periods)
    _validate_end_dates(calendar.column, periods, spans)
    _validate_reference_groups(config, periods)

    row_counts = {number: period.row_count for number, period in periods.items()}
    config_summary = config.evaluation.build_summary()
    results: dict[int, PeriodResult] = {}
    for pool in pool_periods(row_counts):
        pooled = reduce(add, [periods[number] for number in pool])
        summary = _summarize_pool(config, config_summary, pooled, pool[-1])
        for number in pool:
            result = _evaluate_period(config, summary, periods[number])
            if len(pool) > 1:
                result["metrics"]["pooled_rows"] = pooled.row_count
                result["pool"] = [calendar.describe_period(member)["period"] for member in pool]
            result["days"] = [format_day(spans[number].first), format_day(spans[number].last)]
            results[number] = result
    if all(result["status"] == "thin" for result in results.values()):
        raise ValueError(
            f"The data has {sum(row_counts.values())} rows. They show no breach, but a pass "
            f"requires {MIN_PERIOD_ROWS}. Run them again together with later rows."
        )

    empty_result = _build_small_result(check_row_count(0, config.evaluation.policy), 0)
    empty_result["days"] = None
    return [
        calendar.describe_period(number) | results.get(number, empty_result)
        for number in range(min(results), max(results) + 1)
    ]


def pool_periods(row_counts: Mapping[int, int]) -> list[list[int]]:
    """Partition periods into the pools in which they are evaluated.

    A period of MIN_PERIOD_ROWS rows or more stands alone. Smaller ones are pooled with their small
    neighbors until a pool has that many rows, or failing that with the other small periods. At
    most one pool stays below that size.

    Args:
        row_counts: The row count of each period that has rows, by its number.
    """
    pools: list[list[int]] = []
    isolated: list[int] = []
    runs = groupby(sorted(row_counts), lambda number: row_counts[number] < MIN_PERIOD_ROWS)
    for is_small, run in runs:
        numbers = list(run)
        if not is_small:
            pools += [[number] for number in numbers]
        elif sum(row_counts[number] for number in numbers) >= MIN_PERIOD_ROWS:
            pools += _split_into_pools(numbers, row_counts)
        else:
            isolated += numbers
    return pools + _split_into_pools(isolated, row_counts)


def _split_into_pools(numbers: Sequence[int], row_counts: Mapping[int, int]) -> list[list[int]]:
    """Cut from the latest period backwards, so that its pool holds the most recent rows."""
    pools: list[list[int]] = []
    pending: list[int] = []
    for number in reversed(numbers):
        pending.insert(0, number)
        if sum(row_counts[member] for member in pending) >= MIN_PERIOD_ROWS:
            pools.insert(0, pending)
            pending = []
    if pending and pools:
        pools[0] = pending + pools[0]
    elif pending:
        pools.append(pending)
    return pools


def _validate_no_duplicates(
    config: MonitorConfig, periods: Mapping[int, PeriodAccumulator]
) -> None:
    for number, period in sorted(periods.items()):
        if (factor := period.common.all_rows.find_repetition_factor()) > 1:
            raise ValueError(
                f"The rows of {config.calendar.describe_period(number)['period']} occur {factor} "
                "times each, as when a file is loaded more than once. Remove the duplicates."
            )


def _validate_end_dates(
    column: str, periods: Mapping[int, PeriodAccumulator], spans: Mapping[int, DaySpan]
) -> None:
    """Raise ValueError if the first or last period is a few rows with a mistyped date."""
    numbers = sorted(periods)
    if len(numbers) < 2:
        return
    for end, neighbor in ((numbers[0], numbers[1]), (numbers[-1], numbers[-2])):
        gap = max(spans[neighbor].first - spans[end].last, spans[end].first - spans[neighbor].last)
        if gap > _MAX_GAP_DAYS and periods[end].row_count < MIN_ANONYMOUS_COUNT:
            raise ValueError(
                f"The time column {column!r} holds {format_day(spans[end].first)}, which is over a "
                "year from every other period's rows. Correct that date, or remove the row."
            )


def _validate_reference_groups(
    config: MonitorConfig, periods: Mapping[int, PeriodAccumulator]
) -> None:
    if config.evaluation.policy is None:
        return
    for column, name in config.evaluation.policy.references.items():
        segments = [period.common.segments[column] for period in periods.values()]
        if not any(normalize_text(name) in segment.groups for segment in segments):
            raise ValueError(
                f"The policy's reference group {name!r} is not in {column!r}. Correct "
                f"segments.{column}.reference."
            )


def _summarize_pool(
    config: MonitorConfig, config_summary: ConfigSummary, pool: PeriodAccumulator, last_number: int
) -> PoolSummary | None:
    """Return the metrics of one period or several, or None if they would identify individuals."""
    if pool.row_count < MIN_ANONYMOUS_COUNT:
        return None
    common = pool.common.build_summary(config.evaluation, config_summary)
    features = attach_score_shifts(common["features"], pool.common.features, config)
    metrics = common["metrics"] | _compute_period_metrics(config.evaluation.state, pool, features)
    outcomes = common["outcomes"]
    if outcomes and outcomes["rows"] >= _MIN_OUTCOME_COUNT:
        labelled = pool.common.portfolio.outcomes
        _, predicted_name, observed_name = get_outcome_metric_names(labelled.is_binary)
        metrics[predicted_name] = outcomes["overall"]["predicted"]
        metrics[observed_name] = outcomes["overall"]["observed"]
        if labelled.is_binary:
            metrics["predicted_roc_auc"] = _compute_predicted_auc(labelled.by_prediction)
    else:
        outcomes = None
        for name in filter(needs_outcomes, common["metrics"]):
            del metrics[name]
    is_old = config.calendar.get_age_in_months(last_number) >= config.outcome_months
    summary: PoolSummary = {
        **common,
        "metrics": metrics,
        "features": features,
        "outcomes": outcomes,
        "mature": bool(outcomes) and (is_old or metrics["maturity"] >= config.mature),
    }
    return to_strict_json(attach_intervals(summary, pool))


def _compute_period_metrics(
    state: ExplainerState, pool: PeriodAccumulator, features: Sequence[Record]
) -> Record:
    """Return the shift of the mean score, the predicted outcomes, and the maturity."""
    portfolio = pool.common.portfolio
    weight = portfolio.size.weight
    metrics = {
        f"score_{name}": sum(feature[name] for feature in features)
        for name in ("shift", "shift_I", "shift_D", "shift_M")
    }
    metrics["mean_score"] = (
        state.engine.intercept + pool.common.features.channel_sums.sum() / weight
    )
    expected_name, _, _ = get_outcome_metric_names(portfolio.outcomes.is_binary)
    mean_output = np.array(portfolio.sums["output"] / weight)
    metrics[expected_name] = float(to_adverse_class(state, mean_output))
    if pool.probabilities:
        metrics["expected_roc_auc"] = _compute_predicted_auc(pool.probabilities)

    # Maturity is measured on the approved rows, since declined ones may never have an outcome.
    outcomes = portfolio.outcomes
    approved_count = pool.row_count - portfolio.decision_counts.get("adverse", 0)
    if outcomes.by_decision is not None and approved_count:
        metrics["maturity"] = OutcomeSums(*outcomes.by_decision).row_count[0] / approved_count
    else:
        metrics["maturity"] = outcomes.row_count / pool.row_count
    return metrics


def _compute_predicted_auc(probabilities: Sketch) -> float:
    """Return the AUC that would result if the probabilities were perfectly calibrated."""
    event_counts = probabilities.sums[1]
    return compute_auc_interval(event_counts, probabilities.weights - event_counts).value


def _evaluate_period(
    config: MonitorConfig, summary: PoolSummary | None, period: PeriodAccumulator
) -> PeriodResult:
    """Check a period against the policy, using its pool's `summary` but its own row count."""
    policy = config.evaluation.policy
    row_count = period.row_count
    result: PeriodResult = {
        "rows": row_count,
        "coverage": {
            "rows": compute_coverage(period.common.all_rows),
            "labelled_rows": compute_coverage(period.common.labelled_rows),
        },
        "settings": {
            "policy_digest": policy and policy.digest,
            "is_weighted": config.evaluation.weight is not None,
            "min_group_size": config.evaluation.min_group_size,
            "mature": config.mature,
            "outcome_months": config.outcome_months,
        },
    }
    if summary is None:
        return result | _build_small_result(check_row_count(row_count, policy), row_count)
    summary = {**summary, "metrics": summary["metrics"] | {"rows": row_count}}
    status, checks = check_period(summary, policy)
    if summary["rows"] < MIN_PERIOD_ROWS:
        # So few rows can show a breach, but not its absence.
        measured_checks = [check for check in checks if check.value is not None]
        return result | _build_small_result(measured_checks, row_count)

    metrics: Record = summary["metrics"] | {
        "labelled_rows": period.common.portfolio.outcomes.row_count
    }
    ranges = metrics.pop("ranges")
    return {
        **result,
        "status": status,
        "mature": summary["mature"],
        "awaits_outcomes": is_awaiting_outcomes(policy, summary["mature"]),
        "ranges": ranges,
        "metrics": metrics,
        "checks": [check.to_record() for check in checks],
        "signals": collect_signals(summary),
        "features": {
            feature["feature"]: [feature[column] for column in FEATURE_COLUMNS]
            for feature in summary["features"]
        },
        "reasons": {
            reason["factor"]: [reason["cited_rate"], reason["first_rate"]]
            for reason in summary["reasons"] or ()
        },
        "groups": [
            {"column": segment["column"], "reference": segment["reference"]}
            | {key: group[key] for key in group if key not in ("ranges", "gap_by_feature")}
            for segment in summary["segments"]
            for group in segment["groups"]
        ],
        "data_digest": summary["data"]["digest"],
    }


def _build_small_result(checks: Sequence[Check], row_count: int) -> PeriodResult:
    """Return the result of a period that is too small to pass, with only its failed checks."""
    failed = [check.to_record() for check in checks if not check.passed]
    return {
        "rows": row_count,
        "status": "breach" if failed else "thin" if row_count else "absent",
        "metrics": {"rows": row_count},
        "checks": failed,
    }
