"""The gate: evaluate a model, add the verdict to the audit log, and promote if that is allowed."""

import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from math import isfinite
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

import mlflow
from mlflow import MlflowClient
from mlflow.entities import Metric

from triad_mlflow.data.reading import FileFormat
from triad_mlflow.data.writing import remove_stale_outputs, write_text
from triad_mlflow.data.yaml_config import ConfigSource
from triad_mlflow.evaluation.batches import Data, get_data_name
from triad_mlflow.evaluation.checks import get_failed_sample_sizes, get_sample_sizes
from triad_mlflow.evaluation.config import EvaluationConfig, ModelCard
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.evaluation.summary import Evaluation, build_evaluation
from triad_mlflow.evaluation.summary_types import GateSummary
from triad_mlflow.registry import entries, versions
from triad_mlflow.registry.approval import NotAllowedError
from triad_mlflow.registry.audit_log import AuditLog
from triad_mlflow.registry.entries import Entry
from triad_mlflow.registry.promotion import Promotion, validate_alias
from triad_mlflow.registry.version_status import VersionStatus
from triad_mlflow.reporting.artifacts import write_gate_evidence, write_gate_report
from triad_mlflow.reporting.ci_formats import render_junit, render_markdown
from triad_mlflow.reporting.paths import ARTIFACT_DIRECTORY, REPORT_PATH
from triad_mlflow.tracking.execution import Executor, ModelContext, ProgressCallback, RunResult
from triad_mlflow.tracking.external_model import load_baseline
from triad_mlflow.tracking.flavor import TrustedTypes

OutputPath = str | PathLike[str] | None

# MLflow copies a run's metrics at step 0 to any model that is logged in that run later.
_CALLER_RUN_STEP = -1


@dataclass(frozen=True, repr=False)
class GateResult(RunResult):
    """The result of `evaluate`.

    Attributes:
        summary: Everything that the report shows, as in summary.json.
        run_id: The run that contains the report.
        report_url: The report's address, if the tracking URI is a server's.
        artifacts: The paths of the report's files in the run.
        promoted: The alias that was moved, if any.
        recorded: Whether the run is an entry of a version's audit log.
        obstacles: The reasons why the audit log does not allow a promotion.
        aliases: The aliases that the version had before any promotion.
    """

    summary: GateSummary
    artifacts: list[str]
    promoted: str | None = None
    recorded: bool = False
    obstacles: Sequence[str] = ()
    aliases: Sequence[str] = ()

    @property
    def metrics(self) -> dict[str, float]:
        """The logged metrics, such as `triad/roc_auc`."""
        return _get_logged_metrics(self.summary)


@dataclass(frozen=True, kw_only=True)
class GateOptions:
    """The options that `evaluate` and `evaluator_config` share. See `evaluate`."""

    policy: ConfigSource | None = None
    card: ConfigSource | None = None
    baseline: str | None = None
    baseline_cutoff: float | None = None
    weight: str | None = None
    segments: Sequence[str] | str = ()
    min_group_size: int = 30
    promote: str | None = None
    trial: bool = False
    override: str | None = None
    by: str | None = None
    junit: OutputPath = None
    markdown: OutputPath = None
    id_column: str | None = None
    show_values: bool = False

    @property
    def output_paths(self) -> list[OutputPath]:
        """The files that the verdict is written to."""
        return [self.junit, self.markdown]

    @property
    def input_paths(self) -> list[object]:
        """The options that may be paths of input files."""
        return [self.policy, self.card, self.baseline]

    def validate_values(self) -> None:
        """Raise ValueError for an invalid value or combination."""
        if not isinstance(self.trial, bool):
            raise ValueError(f"trial must be True or False; got {self.trial!r}.")
        for name, value in (("promote", self.promote), ("override", self.override)):
            if value is not None and (self.policy is None or self.trial):
                raise ValueError(f"{name}={value!r} requires a policy and trial=False.")
        if (cutoff := self.baseline_cutoff) is not None:
            if not isinstance(cutoff, Real) or not isfinite(cutoff):
                raise ValueError(f"baseline_cutoff must be a finite number; got {cutoff!r}.")
            if self.baseline is None:
                raise ValueError(f"baseline_cutoff={cutoff!r} requires a baseline.")
        if self.promote is not None:
            validate_alias(self.promote)
        if self.override is not None:
            entries.validate_text("override", self.override)


def evaluate(
    model_uri: str | PathLike[str],
    data: Data,
    *,
    target: str | None = None,
    policy: ConfigSource | None = None,
    card: ConfigSource | None = None,
    baseline: str | None = None,
    baseline_cutoff: float | None = None,
    weight: str | None = None,
    segments: Sequence[str] | str = (),
    min_group_size: int = 30,
    promote: str | None = None,
    trial: bool = False,
    override: str | None = None,
    by: str | None = None,
    junit: OutputPath = None,
    markdown: OutputPath = None,
    id_column: str | None = None,
    show_values: bool = False,
    data_name: str | None = None,
    file_format: FileFormat | None = None,
    trusted_types: TrustedTypes = (),
    progress: ProgressCallback | None = None,
) -> GateResult:
    """Evaluate a model on `data`, check it against a policy, and log the report.

    For a registered version, the result is added to its audit log as a separate run.

    Args:
        model_uri: A local path or any MLflow model URI.
        data: A frame or an Arrow table, an iterable of them, a Spark DataFrame, or a file's path.
        target: The outcome column.
        policy: A YAML path or a mapping of limits. Without one, only reconciliation is checked.
        card: A YAML path or a mapping with intended_use, owner, limitations and data_period.
        baseline: The URI of any MLflow model to compare with, on the same rows.
        baseline_cutoff: The probability of the adverse outcome from which the baseline declines.
            By default its own cutoff, or for a model of another flavor the evaluated model's.
        weight: A column of row weights or exposure.
        segments: Columns to group by. They need not be features.
        min_group_size: The row count below which a group is not shown separately.
        promote: An alias to move to the version, if it passes and its audit log allows it.
        trial: Evaluate and report, but leave the audit log and the registry unchanged.
        override: A reason for letting a pass resolve all breaches and outdated comparisons.
        by: Who runs the gate; by default the tracking server's user, or else the system's.
        junit: A path to write the checks to, as JUnit XML.
        markdown: A path to write the verdict to, as Markdown.
        id_column: A column that identifies the report's example cases. Their ids are logged.
        show_values: Show the example cases' feature values in the report.
        data_name: The name of the data in the audit log; by default the file's name.
        file_format: How to read a data file.
        trusted_types: The custom classes and functions that the models may load.
        progress: Called with the number of processed rows, and the total if it is known.

    Returns:
        The result. A breach or a denied promotion raises no exception, so check `passed` and
        `promoted`.

    Raises:
        ValueError: An option, the policy or the data is invalid.
    """
    options = GateOptions(
        policy=policy,
        card=card,
        baseline=baseline,
        baseline_cutoff=baseline_cutoff,
        weight=weight,
        segments=segments,
        min_group_size=min_group_size,
        promote=promote,
        trial=trial,
        override=override,
        by=by,
        junit=junit,
        markdown=markdown,
        id_column=id_column,
        show_values=show_values,
    )
    with guard_output_files(options.output_paths, [data, model_uri, *options.input_paths]):
        options.validate_values()
        context = ModelContext.from_uri(model_uri, trusted_types)
        if context.version is None and promote is None and override is None:
            options = replace(options, trial=True)  # Only a version has an audit log.
        gate = Gate(context, target, options)
        executor = context.create_executor(data, file_format, progress)
        return gate.run(executor, data_name or get_data_name(data))


@contextmanager
def guard_output_files(outputs: Sequence[OutputPath], inputs: Sequence[object]) -> Iterator[None]:
    """Remove `outputs` before the block and if it fails, so that CI reads no stale verdict."""
    remove_stale_outputs(outputs, inputs)
    try:
        yield
    except BaseException:
        remove_stale_outputs(outputs, inputs)
        raise


class Gate:
    """One evaluation. It validates its inputs at once, and writes nothing before it has a verdict.

    It reads the audit log three times: before evaluating, after adding its entry, and after
    writing the version page and moving the alias. Only a concurrent command causes more reads.
    """

    def __init__(self, context: ModelContext, target: str | None, options: GateOptions) -> None:
        self._options = options
        self._actor = entries.resolve_actor(options.by)
        self._model_id = versions.find_logged_model_id(context.model_id)
        policy = None if options.policy is None else Policy.from_source(options.policy)
        audit_log = self._open_audit_log(context)
        self._audit_log = None if options.trial else audit_log
        # A pass may resolve only the breaches that existed before it started.
        self._initial_status = audit_log.read() if audit_log else VersionStatus()
        self._baseline_alias: dict[str, str] = {}
        baseline = None
        baseline_uri = None
        if options.baseline is not None:
            baseline_uri, baseline_version = versions.resolve_model_uri(options.baseline)
            if policy and policy.baseline:
                self._baseline_alias = versions.describe_alias(options.baseline, baseline_version)
            baseline = load_baseline(
                baseline_uri, options.baseline_cutoff, context.state, context.trusted_types
            )
        self._config = EvaluationConfig(
            context.state,
            self._audit_log.version.uri if self._audit_log else context.uri,
            target,
            policy,
            baseline=baseline,
            baseline_name=baseline_uri,
            baseline_cutoff=options.baseline_cutoff,
            segments=options.segments,
            min_group_size=options.min_group_size,
            id_column=options.id_column,
            weight=options.weight,
            show_values=options.show_values,
            card=None if options.card is None else ModelCard.from_source(options.card),
        )
        self._config.validate_overlap_detection()

    def run(self, executor: Executor, data_name: str) -> GateResult:
        """Evaluate the executor's data, log the result, and promote if requested and allowed."""
        evaluation = build_evaluation(self._config, executor.accumulate_evaluation(self._config))
        entry = self._build_entry(evaluation.summary, data_name)
        evaluation = evaluation.attach_audit_details(
            data_name=data_name,
            unresolved_breaches=self._describe_unresolved_breaches(entry),
            sign_offs=self._describe_reviews(),
        )
        with tempfile.TemporaryDirectory() as directory:
            write_gate_evidence(evaluation, Path(directory, ARTIFACT_DIRECTORY))
            result = self._log_result(evaluation, entry, Path(directory))
        if self._audit_log:
            return self._update_registry(self._audit_log, result)
        self._write_output_files(result)
        return result

    def _open_audit_log(self, context: ModelContext) -> AuditLog | None:
        """Return the log of the named version, or with a policy of the model's only version."""
        options = self._options
        candidates = [context.version] if context.version else []
        if not candidates and options.policy is not None and self._model_id:
            candidates = versions.find_versions_of_model(self._model_id, context.digest)
        if options.trial and (len(candidates) != 1 or not candidates[0].supports_tags):
            return None  # A trial reads the log only to mention unresolved breaches.
        if len(candidates) > 1 or (not candidates and (options.promote or options.override)):
            raise ValueError(
                f"{context.uri} matches {len(candidates)} registered versions, and the gate needs "
                "exactly one. Name it as models:/NAME/VERSION (in evaluator_config, under the key "
                "'version'), or run a trial."
            )
        return AuditLog(candidates[0], context.digest, options.promote) if candidates else None

    def _build_entry(self, summary: GateSummary, data_name: str) -> Entry:
        entry = replace(Entry.from_gate_summary(summary, self._actor), data_name=data_name)
        policy = self._config.policy
        if policy is None:
            return entry
        verification = summary["training_verification"]
        is_override = self._options.override is not None and entry.verdict == "passed"
        entry = replace(
            entry,
            policy_name=policy.title,
            policy_digest=policy.digest,
            required_approvals=policy.approvals,
            conditions=_get_conditions(summary, self._baseline_alias),
            baseline_alias=self._baseline_alias,
            training_verification=verification["status"] if verification else "",
            is_override=is_override,
            note=f"override: {self._options.override}" if is_override else "",
            sample_sizes=get_failed_sample_sizes(summary),
        )
        sample_sizes = entry.sample_sizes if entry.is_breach else get_sample_sizes(summary)
        resolved_ids = self._initial_status.find_resolved_ids(entry, sample_sizes)
        return replace(entry, resolved_ids=resolved_ids)

    def _describe_unresolved_breaches(self, entry: Entry) -> list[dict[str, Any]]:
        resolved_ids = entry.resolved_ids if self._audit_log else []
        return [
            {
                "policy": breach.policy_name,
                "run_id": breach.entry_id,
                "failed": breach.failed_limits,
            }
            for breach in self._initial_status.breaches
            if breach.entry_id not in resolved_ids
        ]

    def _describe_reviews(self) -> list[dict[str, Any]] | None:
        """Return the earlier reviews for the report, or None if there is no audit log."""
        status = self._initial_status
        if not status.version_id:
            return None
        return [
            {
                "verdict": review.verdict,
                "by": review.actor,
                "day": review.date,
                "note": review.note,
                "of_run": review.gate_run_id,
            }
            for review in status.select_entries(*entries.REVIEW_KINDS)
            if review.kind != "approval" or review.version_id == status.version_id
        ]

    def _log_result(self, evaluation: Evaluation, entry: Entry, directory: Path) -> GateResult:
        """Log to the entry's run, and to the caller's active run. Without either, start a run."""
        tags = {"triad.model": self._config.model_name, "triad.verdict": entry.verdict}
        if self._audit_log:
            with self._audit_log.add_entry(entry) as added:
                evaluation = self._log_report(added.run_id, 0, evaluation, entry, directory)
            tags["triad.gate_run"] = added.run_id
        active_run = mlflow.active_run()
        if active_run or not self._audit_log:
            with nullcontext(active_run) if active_run else mlflow.start_run() as run:
                entries.log_run_inputs(run.info.run_id, entry, self._model_id)
                step = _CALLER_RUN_STEP if active_run else 0
                evaluation = self._log_report(run.info.run_id, step, evaluation, entry, directory)
                mlflow.set_tags(tags)
        paths = [path.relative_to(directory).as_posix() for path in sorted(directory.rglob("*.*"))]
        report_run = evaluation.summary["run"]
        assert report_run is not None
        return GateResult(evaluation.summary, report_run["id"], report_run["url"], artifacts=paths)

    def _log_report(
        self, run_id: str, step: int, evaluation: Evaluation, entry: Entry, directory: Path
    ) -> Evaluation:
        """Log files and metrics, and return `evaluation` with the first run it was logged to."""
        client = MlflowClient()
        if evaluation.summary["run"] is None:
            experiment_id = client.get_run(run_id).info.experiment_id
            url = versions.format_run_url(experiment_id, run_id, REPORT_PATH)
            evaluation = evaluation.attach_run(run_id=run_id, url=url, actor=self._actor)
            write_gate_report(evaluation.summary, directory / ARTIFACT_DIRECTORY)
        client.log_artifacts(run_id, str(directory))
        dataset = entries.build_dataset(entry)
        timestamp = time.time_ns() // 1_000_000
        metrics = [
            Metric(
                key=name,
                value=value,
                timestamp=timestamp,
                step=step,
                model_id=self._model_id,
                dataset_name=dataset.name,
                dataset_digest=dataset.digest,
                run_id=run_id,
            )
            for name, value in _get_logged_metrics(evaluation.summary).items()
        ]
        client.log_batch(run_id, metrics, synchronous=True)
        return evaluation

    def _update_registry(self, audit_log: AuditLog, result: GateResult) -> GateResult:
        """Write the version page and the output files, and promote if requested and allowed."""
        obstacles = audit_log.read().obstacles
        can_promote = self._options.promote and result.passed and not obstacles
        promotion = Promotion(audit_log) if can_promote else None
        audit_log.write_pages()
        if promotion is None:  # Otherwise the promotion's read confirms the pages.
            obstacles = audit_log.confirm_pages().obstacles or obstacles
        aliases = list(audit_log.version.fetch_entity().aliases)
        result = replace(result, recorded=True, obstacles=obstacles, aliases=aliases)
        self._write_output_files(result)
        if promotion is None:
            return result
        try:
            promotion.run(self._actor)
        except NotAllowedError as error:
            result = replace(result, obstacles=error.obstacles)
            self._write_output_files(result)
            return result
        return replace(result, promoted=self._options.promote)

    def _write_output_files(self, result: GateResult) -> None:
        options = self._options
        obstacles = result.obstacles if options.promote and result.passed else ()
        if options.junit:
            write_text(options.junit, render_junit(result.summary, obstacles))
        if options.markdown:
            text = render_markdown(result.summary, result.report_url, obstacles)
            write_text(options.markdown, text)


def _get_conditions(summary: GateSummary, baseline_alias: Mapping[str, str]) -> dict[str, str]:
    """Return the options whose change could let the same policy pass on the same rows.

    The keys and values are stored, and compared with those of earlier breaches.
    """
    is_pass = summary["verdict"] == "passed"
    scopes = {
        check["scope"]
        for check in summary["checks"]
        if check["value"] is not None and (is_pass or not check["passed"])
    }
    conditions = {"weight": "given"} if summary["weight"] else {}
    if "baseline" in scopes and (baseline := summary["baseline"]):
        cutoff = baseline["given_cutoff"]
        suffix = "" if cutoff is None else f" at {cutoff}"
        # A breach against an alias is resolved against whichever version has the alias by then.
        if is_pass or not baseline_alias:
            conditions["baseline"] = f"{baseline['digest']}{suffix}"
        if baseline_alias:
            alias = baseline_alias["model_key"] + baseline_alias["selector"]
            conditions["baseline alias"] = alias + suffix
    if "segment" in scopes:
        conditions["min_group_size"] = str(summary["segments"][0]["least_rows"])
    return conditions


def _get_logged_metrics(summary: GateSummary) -> dict[str, float]:
    """Return the metrics that could be computed. NaN would pass some of MLflow's thresholds."""
    metrics = dict(summary["metrics"])
    if baseline := summary["baseline"]:
        metrics |= {f"baseline/{name}": value for name, value in baseline["metrics"].items()}
    if summary["policy"]:
        metrics["gate_passed"] = summary["verdict"] == "passed"
    return {f"triad/{name}": float(value) for name, value in metrics.items() if value is not None}
