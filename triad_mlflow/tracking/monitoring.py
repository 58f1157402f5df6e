"""The monitor: evaluate a model period by period, and extend its version's history."""

import json
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import mlflow
import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Metric

from triad_mlflow.core.validation import validate_choice
from triad_mlflow.data.reading import FileFormat
from triad_mlflow.data.yaml_config import ConfigSource
from triad_mlflow.evaluation.batches import Data, get_data_name, is_spark_frame
from triad_mlflow.evaluation.config import EvaluationConfig
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.monitoring.accumulators import (
    DEFAULT_OUTCOME_MONTHS,
    MonitorAccumulator,
    MonitorConfig,
)
from triad_mlflow.monitoring.calendar import Calendar
from triad_mlflow.monitoring.delayed_labels import ID_CASES, DelayedLabels
from triad_mlflow.monitoring.history import History, build_detail_frame, build_period_frame
from triad_mlflow.monitoring.periods import evaluate_periods
from triad_mlflow.monitoring.summary_types import STATUSES, MonitorSummary
from triad_mlflow.registry.audit_log import AuditLog
from triad_mlflow.registry.entries import Entry, log_run_inputs, resolve_actor
from triad_mlflow.registry.versions import format_run_url
from triad_mlflow.reporting.artifacts import write_monitor_artifacts
from triad_mlflow.reporting.monitor_formatting import describe_breach_cause
from triad_mlflow.reporting.paths import (
    ARTIFACT_DIRECTORY,
    MONITOR_REPORT_PATH,
    MONITOR_SUMMARY_PATH,
)
from triad_mlflow.tracking.execution import ModelContext, ProgressCallback, RunResult
from triad_mlflow.tracking.flavor import TrustedTypes

_CHECKED_STATUSES = ("pass", "not assessed", "warn", "breach")


@dataclass(frozen=True, repr=False)
class MonitorResult(RunResult):
    """The result of `monitor`.

    The frames and `status` cover the whole history. `verdict` covers only this run's periods.

    Attributes:
        summary: Everything that the report shows, as in monitor.json.
        run_id: The run that contains the report.
        report_url: The report's address, if the tracking URI is a server's.
    """

    summary: MonitorSummary

    @property
    def status(self) -> str:
        """The version's monitoring status, which is that of its latest period."""
        return str(self.summary["status"]["status"])

    @cached_property
    def periods(self) -> pd.DataFrame:
        """A row per period, with its `status` and a column per metric."""
        return build_period_frame(self.summary)

    @cached_property
    def findings(self) -> pd.DataFrame:
        """A row per finding: `text`, its first and last period, and its `feature` and `channel`."""
        columns = ["text", "period", "last_period", "ongoing", "feature", "channel"]
        return pd.DataFrame(self.summary["findings"], columns=columns)

    @cached_property
    def features(self) -> pd.DataFrame:
        """A row per period and feature: the mean score's `shift`, also by channel, and drift."""
        return build_detail_frame(self.summary, "features")

    @cached_property
    def reasons(self) -> pd.DataFrame:
        """A row per period and factor, with `cited_rate` and `first_rate`."""
        return build_detail_frame(self.summary, "reasons")

    @cached_property
    def groups(self) -> pd.DataFrame:
        """A row per period and group of a segment column, with the group's metrics."""
        return build_detail_frame(self.summary, "groups")


def monitor(
    model_uri: str | PathLike[str],
    data: Data,
    *,
    time: str,
    period: str = "month",
    target: str | None = None,
    outcomes: Data | None = None,
    id_column: str | None = None,
    id_case: str | None = None,
    weight: str | None = None,
    policy: ConfigSource | None = None,
    segments: Sequence[str] | str = (),
    min_group_size: int = 30,
    mature: float = 0.9,
    outcome_months: float = DEFAULT_OUTCOME_MONTHS,
    date_order: str | None = None,
    timezone: str | None = None,
    on_conflict: str = "ask",
    trial: bool = False,
    by: str | None = None,
    data_name: str | None = None,
    file_format: FileFormat | None = None,
    trusted_types: TrustedTypes = (),
    progress: ProgressCallback | None = None,
) -> MonitorResult:
    """Evaluate a model on each period of `data`, and log a report of the trends.

    A registered version's history is extended. Its validation verdict and aliases do not change.

    Args:
        model_uri: A local path or any MLflow model URI.
        data: A frame, an iterable of frames, a Spark DataFrame, or a file's path.
        time: The column of dates.
        period: "day", "week", "month" or "quarter".
        target: The outcome column: of `outcomes` if they are provided, or else of `data`.
        outcomes: Delayed outcomes to join by `id_column`: a frame, a path or a Spark DataFrame.
        id_column: The column that identifies a row in `data` and in `outcomes`.
        id_case: "exact" or "ignore". By default ids match exactly, and ids that differ only in
            letter case are an error.
        weight: A column of row weights or exposure.
        policy: A YAML path or a mapping of limits.
        segments: Columns to group by. They need not be features.
        min_group_size: The row count below which a group is not shown separately.
        mature: The fraction of approved rows that need an outcome before a limit on outcomes can
            be breached. AUC and KS need at most 0.5.
        outcome_months: The age from which a period is mature, however few rows have an outcome.
        date_order: "dmy", "mdy" or "ymd", for ambiguous dates.
        timezone: The IANA time zone in which timestamps with a UTC offset are assigned to periods.
        on_conflict: What to do if the history has rows or outcomes of a period that `data` lacks.
            "ask" raises ValueError, "keep" keeps both results, and "replace" drops the earlier one.
        trial: Evaluate and report, but add nothing to the history.
        by: Who runs the monitor; by default the tracking server's user, or else the system's.
        data_name: The name of the data in the audit log; by default the file's name.
        file_format: How to read the data files.
        trusted_types: The custom classes and functions that the model may load.
        progress: Called with the number of processed rows, and the total if it is known.

    Returns:
        The result. A breach raises no exception, so check `passed`.

    Raises:
        ValueError: An option, the policy or the data is invalid, or conflicts with the history.
    """
    if (outcomes is None) != (id_column is None):
        raise ValueError(
            "Outcomes are joined by id. Pass both outcomes and id_column (--outcomes and --id), "
            "or neither."
        )
    if is_spark_frame(outcomes) and not is_spark_frame(data):
        raise ValueError("outcomes is a Spark DataFrame, so data must be one too.")
    if id_case is not None:
        validate_choice("id_case", id_case, ID_CASES)
    calendar = Calendar(time, period, date_order, timezone)
    actor = resolve_actor(by)
    parsed_policy = None if policy is None else Policy.from_source(policy)
    context = ModelContext.from_uri(model_uri, trusted_types)
    audit_log = None
    if context.version and (context.version.supports_tags or not trial):
        audit_log = AuditLog(context.version, context.digest)
    config = EvaluationConfig(
        context.state,
        context.uri,
        target,
        parsed_policy,
        segments=segments,
        min_group_size=min_group_size,
        id_column=id_column,
        weight=weight,
    )
    monitor_config = MonitorConfig(config, calendar, mature, outcome_months, on_conflict)

    labels: Any = outcomes
    if outcomes is not None and not is_spark_frame(outcomes):
        labels = DelayedLabels.from_source(outcomes, config, file_format or FileFormat(), id_case)
    executor = context.create_executor(data, file_format, progress)
    accumulator, outcome_count = executor.accumulate_periods(monitor_config, labels, id_case)
    earlier_summaries, lost_run_ids = _load_history(audit_log, calendar.unit)
    new_periods = evaluate_periods(monitor_config, accumulator)
    assert accumulator is not None
    run_record = {
        "data": data_name or get_data_name(data),
        "by": actor,
        "policy": parsed_policy and parsed_policy.title,
        "periods": [new_periods[0]["period"], new_periods[-1]["period"]],
        "outcomes": _describe_join(accumulator, outcomes, outcome_count),
        "assumed_utc": accumulator.dates.has_assumed_utc,
    }
    # This precedes the run, so that a conflict with the history leaves no entry.
    history = History.from_results(monitor_config, new_periods, earlier_summaries)
    entry = _build_entry(history, accumulator.compute_data_digest(config), run_record)

    client = MlflowClient()
    with (
        _open_run(entry, None if trial else audit_log) as run_id,
        tempfile.TemporaryDirectory() as directory,
    ):
        info = client.get_run(run_id).info
        url = format_run_url(info.experiment_id, run_id, MONITOR_REPORT_PATH)
        run_record |= {"id": run_id, "time": info.start_time, "url": url, "verdict": entry.verdict}
        summary = history.build_summary(run_record, lost_run_ids)
        write_monitor_artifacts(summary, parsed_policy, Path(directory, ARTIFACT_DIRECTORY))
        client.log_artifacts(run_id, directory)
        client.log_batch(run_id, list(_iter_metrics(summary)), synchronous=True)
    if mlflow.active_run():
        mlflow.set_tags({"triad.monitor_run": run_id})
    return MonitorResult(summary, run_id, url)


def _load_history(audit_log: AuditLog | None, unit: str) -> tuple[list[MonitorSummary], list[str]]:
    """Return the summaries that cover all earlier runs, and the ids of runs whose file is lost.

    A summary includes the runs before it, so there are several only after concurrent runs.
    """
    client = MlflowClient()
    summaries: list[MonitorSummary] = []
    lost_run_ids = []
    for entry in reversed(audit_log.read().monitor_entries if audit_log else []):
        covered_ids = {run["id"] for summary in summaries for run in summary["runs"]}
        if entry.page_values["unit"] != unit or entry.run_id in covered_ids:
            continue
        if MONITOR_SUMMARY_PATH in [
            file.path for file in client.list_artifacts(entry.run_id, ARTIFACT_DIRECTORY)
        ]:
            with tempfile.TemporaryDirectory() as directory:
                path = client.download_artifacts(entry.run_id, MONITOR_SUMMARY_PATH, directory)
                summaries.insert(0, json.loads(Path(path).read_bytes()))
        else:
            lost_run_ids.append(entry.run_id)
    return summaries, lost_run_ids


def _describe_join(
    accumulator: MonitorAccumulator, outcomes: Data | None, outcome_count: int
) -> dict[str, Any] | None:
    """Return how many of the delayed `outcomes` matched a row, or raise ValueError if none did."""
    if outcomes is None:
        return None
    matched_count = accumulator.labelled_row_count
    if outcome_count and not matched_count:
        raise ValueError(
            f"None of the {outcome_count:,} outcomes has the id of a row in the data. Check that "
            "both use the same ids, or omit the outcomes if these rows have none yet."
        )
    return {"name": get_data_name(outcomes), "known": outcome_count, "matched": matched_count}


def _build_entry(history: History, data_digest: str, run_record: Mapping[str, Any]) -> Entry:
    config = history.config.evaluation
    counts = Counter(result["status"] for result in history.results)
    period_range = " to ".join(dict.fromkeys(run_record["periods"]))
    status_counts = ", ".join(f"{counts[name]} {name}" for name in STATUSES if counts[name])
    page_values = {
        "unit": history.config.calendar.unit,
        **history.status,
        "cause": describe_breach_cause(history.periods, history.status),
    }
    return Entry(
        kind="monitor",
        verdict=history.verdict,
        actor=run_record["by"],
        model_digest=config.state.provenance["digest"],
        policy_name=config.policy.title if config.policy else "",
        policy_digest=config.policy.digest if config.policy else "",
        data_name=run_record["data"],
        data_digest=data_digest,
        note=f"{period_range}: {status_counts}",
        page_values={key: str(value) for key, value in page_values.items() if value},
    )


@contextmanager
def _open_run(entry: Entry, audit_log: AuditLog | None) -> Iterator[str]:
    """Yield the id of a new run. In the caller's run, the steps of two histories could mix."""
    if audit_log:
        with audit_log.add_entry(entry) as added:
            yield added.run_id
        audit_log.refresh_pages()
        return
    active_run = mlflow.active_run()
    with mlflow.start_run(
        experiment_id=active_run.info.experiment_id if active_run else None,
        run_name="monitor",
        nested=bool(active_run),
    ) as run:
        log_run_inputs(run.info.run_id, entry, model_id=None)
        yield run.info.run_id


def _iter_metrics(summary: MonitorSummary) -> Iterator[Metric]:
    """Yield each period's metrics, with its index as the step and its first day as the time."""
    for step, period in enumerate(summary["periods"]):
        timestamp = pd.Timestamp(period["start"]).value // 1_000_000
        metrics = dict(period["metrics"])
        if period["status"] in _CHECKED_STATUSES:
            metrics["breached"] = period["status"] == "breach"
        for name, value in metrics.items():
            if value is not None:
                yield Metric(f"triad/{name}", float(value), timestamp, step)
