"""An entry of the audit log, and its storage as an MLflow run.

MLflow searches runs only within given experiments. So before an entry is written, its experiment
is tagged with the model's digest and with the registered model's key. These tags are the index
through which a search finds the relevant experiments without listing the others.
"""

import json
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from typing import Any, Literal, Self

from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, LoggedModelInput, Run, ViewType

from triad_mlflow import mlflow_compat
from triad_mlflow.evaluation.summary_types import GateSummary
from triad_mlflow.registry.versions import iter_search_results
from triad_mlflow.reporting.formatting import format_channel_mass, format_failed_checks

Kind = Literal["gate", "approval", "rejection", "withdrawal", "promotion", "monitor"]
REVIEW_KINDS = ("approval", "rejection", "withdrawal")
HEADLINE_METRICS = (
    "mass_I", "mass_D", "mass_M", "fragile_rate", "guess_decided_rate", "roc_auc", "rmse", "rows",
)  # fmt: skip

# The run tag of each field of `Entry`. Existing audit logs depend on these keys.
_TAG_KEYS = {
    "kind": "triad.kind",
    "verdict": "triad.verdict",
    "actor": "triad.actor",
    "model_digest": "triad.model_digest",
    "version_id": "triad.version_id",
    "model_uri": "triad.model",
    "version_number": "triad.version",
    "policy_name": "triad.policy",
    "policy_digest": "triad.policy_digest",
    "data_name": "triad.data",
    "data_digest": "triad.data_digest",
    "note": "triad.note",
    "sequence": "triad.sequence",
    "resolved_ids": "triad.lifts",
    "required_approvals": "triad.approvals",
    "is_override": "triad.override",
    "is_inconclusive": "triad.inconclusive",
    "conditions": "triad.conditions",
    "sample_sizes": "triad.sample_sizes",
    "baseline_alias": "triad.baseline_alias",
    "training_verification": "triad.training_verification",
    "failed_limits": "triad.failed",
    "highlights": "triad.points",
    "page_values": "triad.figures",
    "recovered_run_id": "triad.report_run",
    "gate_run_id": "triad.gate_run",
    "alias": "triad.alias",
    "replaced_version": "triad.replaced",
}
_INDEX_KEY_LENGTH = 16
_MAX_NOTE_LENGTH = 2000
_MAX_NAME_LENGTH = 200
_MAX_LINE_LENGTH = 300
_MAX_DATASET_DIGEST_LENGTH = 32
_MAX_ALERTS = 3
_MAX_EXPERIMENTS_PER_SEARCH = 100


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One immutable decision. A later entry lists those that it resolves in `resolved_ids`.

    Because entries are resolved by id and not by time, neither a concurrent command nor a wrong
    clock can resolve an entry that its author had not read.
    """

    kind: Kind
    verdict: str
    actor: str
    model_digest: str = ""
    version_id: str = ""  # See `Version.fetch_version_id`.
    model_uri: str = ""  # The version's URI when the entry was written.
    version_number: str = ""
    policy_name: str = ""
    policy_digest: str = ""
    data_name: str = ""
    data_digest: str = ""
    note: str = ""
    sequence: int = 0
    resolved_ids: list[str] = field(default_factory=list)
    page_values: dict[str, str] = field(default_factory=dict)  # Shown in the version's tags.
    recovered_run_id: str = ""  # The original run of an entry that was recovered from tags.

    # Gates only.
    required_approvals: int = 0
    is_override: bool = False
    # Written by release 0.2 only: a breach for lack of outcomes, which no later pass lists.
    is_inconclusive: bool = False
    # The options besides the policy that affected the checks (of a breach: the failed checks).
    conditions: dict[str, str] = field(default_factory=dict)
    # The effective row counts on which a breach failed, overall and by group.
    sample_sizes: dict[str, int] = field(default_factory=dict)
    # The alias or stage of a baseline that the policy limits. See `versions.describe_alias`.
    baseline_alias: dict[str, str] = field(default_factory=dict)
    # For a model that was packaged without its labels: "pending", "failed" or "verified".
    training_verification: str = ""
    failed_limits: list[str] = field(default_factory=list)
    highlights: list[str] = field(default_factory=list)

    # Reviews and promotions only.
    gate_run_id: str = ""
    alias: str = ""
    replaced_version: str = ""

    # Attributes of the run.
    run_id: str = ""
    experiment_id: str = ""
    timestamp: int = 0  # Milliseconds since 1970.
    run_status: str = "FINISHED"

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Return the entry that `run` stores."""
        values: dict[str, Any] = {}
        for entry_field in fields(cls):
            if (key := _TAG_KEYS.get(entry_field.name)) and key in run.data.tags:
                text = run.data.tags[key]
                is_text = entry_field.type in (str, Kind)
                values[entry_field.name] = text if is_text else json.loads(text)
        entry = cls(
            **values,
            run_id=run.info.run_id,
            experiment_id=run.info.experiment_id,
            timestamp=run.info.start_time,
            run_status=run.info.status,
        )
        if not entry.is_breach or entry.sample_sizes:
            return entry
        # Release 0.2 logged the sample sizes only as metrics.
        keys = ["labelled_rows"] if entry.is_inconclusive else ["rows", "labelled_rows"]
        metrics = run.data.metrics
        holdout_fraction = 1 - metrics.get("triad/training_overlap", 0)
        sizes = {key: int(metrics.get(f"triad/{key}", 0) * holdout_fraction) for key in keys}
        return replace(entry, sample_sizes=sizes)

    @classmethod
    def from_gate_summary(cls, summary: GateSummary, actor: str) -> Self:
        """Return a gate's entry, with everything that the version page shows of its summary."""
        metrics = summary["metrics"]
        page_values = {
            name: str(round(metrics[name], 4))
            for name in HEADLINE_METRICS
            if metrics.get(name) is not None
        }
        page_values["mode"] = "approximate" if summary["model"]["approximate"] else "exact"
        highlights = [f"{summary['rows']:,} rows: {format_channel_mass(summary)}"]
        if summary["model"]["reference"] == "stand-in":
            highlights.append("Built on a proxy sample of the training data.")
        alerts = [finding["text"] for finding in summary["findings"] if finding["tone"] == "alert"]
        highlights += alerts[:_MAX_ALERTS]
        return cls(
            kind="gate",
            verdict=summary["verdict"],
            actor=actor,
            model_digest=summary["model"]["digest"],
            data_digest=summary["data"]["digest"],
            page_values=page_values,
            failed_limits=[
                line[:_MAX_LINE_LENGTH] for line in format_failed_checks(summary["checks"])
            ],
            highlights=[line[:_MAX_LINE_LENGTH] for line in highlights],
        )

    def to_tags(self) -> dict[str, str]:
        """Return the run tags that store this entry. Empty fields are omitted."""
        return {
            key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            for name, key in _TAG_KEYS.items()
            if (value := getattr(self, name))
        }

    @property
    def entry_id(self) -> str:
        """The run id by which tags and other entries refer to this entry."""
        return self.recovered_run_id or self.run_id

    @property
    def date(self) -> str:
        """The entry's UTC date, in ISO format."""
        return datetime.fromtimestamp(self.timestamp / 1000, UTC).strftime("%Y-%m-%d")

    @property
    def is_finished(self) -> bool:
        """Whether the entry's run ended successfully."""
        return self.run_status == "FINISHED"

    @property
    def is_breach(self) -> bool:
        """Whether the entry is a gate that breached its policy."""
        return self.kind == "gate" and self.verdict == "breached"

    @property
    def is_blocking(self) -> bool:
        """Whether the entry prevents promotion until it is resolved."""
        return self.is_breach or self.kind == "rejection"

    @property
    def is_effective(self) -> bool:
        """Whether the entry counts: a blocking one at once, any other once its run has finished."""
        return self.is_finished or self.is_blocking or bool(self.recovered_run_id)

    @property
    def effective_verdict(self) -> str:
        """The verdict, or "incomplete" if the entry is not effective."""
        return self.verdict if self.is_effective else "incomplete"


def is_entry(run: Run) -> bool:
    """Return whether `run` stores an entry."""
    return _TAG_KEYS["version_id"] in run.data.tags


def format_entry_filter(**patterns: str) -> str:
    """Return a run filter on fields of `Entry`. In a pattern, "%" matches any text."""
    return " AND ".join(
        f"tags.`{_TAG_KEYS[name]}` {'LIKE' if '%' in pattern else '='} '{pattern}'"
        for name, pattern in patterns.items()
    )


def add_to_index(experiment_id: str, index_keys: Iterable[str]) -> None:
    """Tag an experiment as containing entries for these model digests and model keys."""
    client = MlflowClient()
    existing_tags = client.get_experiment(experiment_id).tags
    for tag_key in map(_format_index_tag, index_keys):
        if existing_tags.get(tag_key) != "true":
            client.set_experiment_tag(experiment_id, tag_key, "true")


def _format_index_tag(index_key: str) -> str:
    return f"triad.audit_log.{index_key[:_INDEX_KEY_LENGTH]}"


def search_entries(filters: Iterable[str], index_keys: Collection[str] | None) -> list[Entry]:
    """Return the entries that match any of the run `filters`. Deleted runs are included.

    Only the experiments indexed under one of `index_keys` are searched, or all if it is None.
    """
    client = MlflowClient()
    experiment_filters: list[str | None] = [None]
    if index_keys is not None:
        experiment_filters = [f"tags.`{_format_index_tag(key)}` = 'true'" for key in index_keys]
    experiment_ids = sorted(
        {
            experiment.experiment_id
            for experiment_filter in experiment_filters
            for experiment in iter_search_results(
                client.search_experiments, ViewType.ALL, filter_string=experiment_filter
            )
        }
    )
    runs: dict[str, Run] = {}
    for run_filter in filters:
        for start in range(0, len(experiment_ids), _MAX_EXPERIMENTS_PER_SEARCH):
            batch = experiment_ids[start : start + _MAX_EXPERIMENTS_PER_SEARCH]
            matches = iter_search_results(client.search_runs, batch, run_filter, ViewType.ALL)
            runs |= {run.info.run_id: run for run in matches if is_entry(run)}
    return [Entry.from_run(run) for run in runs.values()]


def resolve_actor(by: str | None) -> str:
    """Return `by`, or else the tracking server's user, or else the operating system's user."""
    if by is None:
        by = mlflow_compat.resolve_run_tags().get("mlflow.user", "unknown")
    return validate_text("by", by, _MAX_NAME_LENGTH)


def validate_text(parameter: str, text: object, max_length: int = _MAX_NOTE_LENGTH) -> str:
    """Return `text` stripped, or raise ValueError if it is not a string of an allowed length."""
    if not isinstance(text, str) or not 0 < len(text.strip()) <= max_length:
        raise ValueError(
            f"{parameter} is stored in the audit log, and must be text of 1 to {max_length:,} "
            f"characters; got {text!r:.40}."
        )
    return text.strip()


def build_dataset(entry: Entry) -> Dataset:
    """Return MLflow's description of the data that `entry` is based on."""
    return Dataset(
        name=entry.data_name[:_MAX_NAME_LENGTH],
        digest=entry.data_digest[:_MAX_DATASET_DIGEST_LENGTH],
        source_type="code",
        source=json.dumps({"tags": {"sha256": entry.data_digest}}),
    )


def log_run_inputs(run_id: str, entry: Entry, model_id: str | None) -> None:
    """Log the entry's data and the logged model, where known, as the inputs of a run."""
    datasets = [DatasetInput(build_dataset(entry))] if entry.data_name else []
    models = [LoggedModelInput(model_id)] if model_id else None
    if datasets or models:
        MlflowClient().log_inputs(run_id, datasets, models)
