"""The monitoring history: the periods of every run so far, its status, and its summary."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Literal, Self

import numpy as np
import pandas as pd

from triad_mlflow.evaluation.metric_registry import needs_outcomes
from triad_mlflow.evaluation.outcomes import get_adverse_label
from triad_mlflow.evaluation.summary import format_current_time
from triad_mlflow.evaluation.summary_types import Record, to_strict_json
from triad_mlflow.monitoring.accumulators import MonitorConfig
from triad_mlflow.monitoring.findings import collect_episodes
from triad_mlflow.monitoring.periods import MIN_PERIOD_ROWS
from triad_mlflow.monitoring.reruns import collect_earlier_results, merge_results
from triad_mlflow.monitoring.summary_types import (
    FEATURE_COLUMNS,
    MonitorStatus,
    MonitorSummary,
    PeriodResult,
)

# The history is merged before the MLflow run exists, so that a conflict leaves no run behind.
_PENDING_RUN_ID = "pending"


@dataclass(frozen=True)
class History:
    """The current run's results, merged with those of earlier runs."""

    config: MonitorConfig
    results: list[PeriodResult]  # Of the current run.
    periods: list[PeriodResult]  # From the first period of any run to the last.
    earlier_runs: list[Record]

    @classmethod
    def from_results(
        cls,
        config: MonitorConfig,
        results: Sequence[PeriodResult],
        earlier_summaries: Sequence[MonitorSummary],
    ) -> Self:
        """Merge `results` into the history. `earlier_summaries` come oldest first.

        Raises:
            ValueError: A result conflicts with an earlier one, and `on_conflict` is "ask".
        """
        current: list[PeriodResult] = [{**result, "run_id": _PENDING_RUN_ID} for result in results]
        by_number = collect_earlier_results(earlier_summaries)
        for result in current:
            number = result["number"]
            by_number[number] = merge_results(by_number.get(number), result, config.on_conflict)
        empty_result: PeriodResult = {
            "rows": 0,
            "status": "absent",
            "metrics": {"rows": 0},
            "checks": [],
            "run_id": None,
        }
        periods = [
            by_number.get(number) or config.calendar.describe_period(number) | empty_result
            for number in range(min(by_number), max(by_number) + 1)
        ]
        runs = {run["id"]: run for summary in earlier_summaries for run in summary["runs"]}
        return cls(config, current, periods, sorted(runs.values(), key=lambda run: run["time"]))

    @property
    def verdict(self) -> str:
        """The verdict on the current run's periods."""
        statuses = {result["status"] for result in self.results}
        if "breach" in statuses:
            return "breached"
        if "no policy" in statuses:
            return "no policy"
        # Thin and absent periods lack the key, and assess nothing.
        is_awaiting = all(result.get("awaits_outcomes", True) for result in self.results)
        return "not assessed" if is_awaiting else "passed"

    @property
    def status(self) -> MonitorStatus:
        """The latest period's status, or a breach in the latest assessment of performance."""
        evaluated = [
            period for period in self.periods if period["status"] not in ("thin", "absent")
        ]
        assessed = list(filter(_is_performance_assessed, evaluated))
        latest = evaluated[-1]
        breached = list(takewhile(lambda period: period["status"] == "breach", reversed(evaluated)))
        breached = breached or list(takewhile(_has_performance_breach, reversed(assessed)))
        return {
            "status": "breach" if breached else latest["status"],
            "period": latest["period"],
            "last_day": latest["days"][1] if latest["days"] else latest["start"],
            "assessed_period": assessed[-1]["period"] if assessed else None,
            "since": breached[-1]["period"] if breached else None,
            "breach_period": breached[0]["period"] if breached else None,
        }

    def build_summary(self, run: Record, lost_run_ids: Sequence[str] = ()) -> MonitorSummary:
        """Return the content of monitor.json. `run` describes the current run, and has its `id`."""
        config = self.config
        state = config.evaluation.state
        displayed = {item["number"] for item in self.periods if item["run_id"] == _PENDING_RUN_ID}
        summary: MonitorSummary = {
            "verdict": self.verdict,
            "status": self.status,
            "findings": collect_episodes(self.periods),
            **config.evaluation.build_summary(),
            "evaluated_at": format_current_time(),
            "unit": config.calendar.unit,
            "mature": config.mature,
            "outcome_months": config.outcome_months,
            "thin_rows": MIN_PERIOD_ROWS,
            "label": get_adverse_label(state),
            "training": {
                "mean_score": state.engine.intercept + config.training_channel_means.sum(),
                "estimated": state.profile.channel_means is None,
                "adverse_rate": state.profile.outputs and state.profile.outputs.adverse_rate,
            },
            "feature_figures": list(FEATURE_COLUMNS),
            "runs": [*self.earlier_runs, run],
            "periods": [],
            "set_aside": [],
            "lost_runs": list(lost_run_ids),
        }
        # The periods are strict JSON already, and are most of the summary.
        return {
            **to_strict_json(summary),
            "periods": [_assign_run_id(period, run["id"]) for period in self.periods],
            "set_aside": [
                _assign_run_id(result, run["id"])
                for result in self.results
                if result["rows"] and result["number"] not in displayed
            ],
        }


def _assign_run_id(period: PeriodResult, run_id: str) -> PeriodResult:
    """Return a copy with `run_id` in place of the pending one."""
    period = period.copy()
    if period["run_id"] == _PENDING_RUN_ID:
        period["run_id"] = run_id
    if "other_view" in period and period["other_view"]["run_id"] == _PENDING_RUN_ID:
        period["other_view"] = period["other_view"] | {"run_id": run_id}
    return period


def _is_performance_assessed(period: PeriodResult) -> bool:
    has_outcome_checks = any(needs_outcomes(check["metric"]) for check in period["checks"])
    return (has_outcome_checks and period.get("mature", False)) or _has_performance_breach(period)


def _has_performance_breach(period: PeriodResult) -> bool:
    return any(
        needs_outcomes(check["metric"]) and not check["passed"] for check in period["checks"]
    )


def build_period_frame(summary: MonitorSummary) -> pd.DataFrame:
    """Return a frame of each period's status and metrics, indexed by its label."""
    periods = summary["periods"]
    metrics = pd.DataFrame([period["metrics"] for period in periods], dtype=np.float64)
    frame = pd.DataFrame(
        {
            "start": pd.to_datetime([period["start"] for period in periods]),
            "status": [period["status"] for period in periods],
            "rows": [period["rows"] for period in periods],
            "mature": [period.get("mature", False) for period in periods],
        }
    )
    frame = frame.join(metrics.drop(columns="rows"))
    frame["run_id"] = [period["run_id"] for period in periods]
    return frame.set_axis(pd.Index([period["period"] for period in periods], name="period"))


def build_detail_frame(
    summary: MonitorSummary, subject: Literal["features", "reasons", "groups"]
) -> pd.DataFrame:
    """Return a frame with a row per period and feature, reason factor or group."""
    periods = [period for period in summary["periods"] if subject in period]
    if subject == "groups":
        return pd.DataFrame(
            [
                {"period": period["period"], **group}
                for period in periods
                for group in period[subject]
            ]
        )
    key = "feature" if subject == "features" else "factor"
    columns = FEATURE_COLUMNS if subject == "features" else ("cited_rate", "first_rate")
    rows = [
        [period["period"], name, *values]
        for period in periods
        for name, values in period[subject].items()
    ]
    frame = pd.DataFrame(rows, columns=["period", key, *columns])
    return frame.astype(dict.fromkeys(columns, np.float64))
