"""What the gate and the monitor share: the model's context, the executors and the result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from os import PathLike
from typing import Any, Self

import mlflow
from mlflow.models import Model

from triad_mlflow.data.reading import FileFormat
from triad_mlflow.evaluation.batches import Data, is_spark_frame, iter_batches
from triad_mlflow.evaluation.config import EvaluationConfig
from triad_mlflow.evaluation.summary import GateAccumulator, accumulate_batches
from triad_mlflow.explain.explainer import TriadExplainer
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.monitoring.accumulators import (
    MonitorAccumulator,
    MonitorConfig,
    accumulate_periods,
)
from triad_mlflow.monitoring.delayed_labels import DelayedLabels
from triad_mlflow.registry.versions import Version, resolve_model_uri
from triad_mlflow.tracking.flavor import TrustedTypes, load_model
from triad_mlflow.tracking.spark import SparkExecutor

ProgressCallback = Callable[[int, int | None], object]
"""Receives the number of processed rows, and the total if it is known."""


@dataclass(frozen=True)
class ModelContext:
    """A loaded model, and where it is logged and registered."""

    explainer: TriadExplainer
    uri: str  # With any alias resolved.
    version: Version | None  # The version that the caller named.
    model_id: str | None
    trusted_types: TrustedTypes
    directory: str | None = None  # The downloaded files, unless MLflow loaded the model.

    @classmethod
    def from_uri(cls, model_uri: str | PathLike[str], trusted_types: TrustedTypes) -> Self:
        """Resolve `model_uri`, and download and load the model."""
        uri, version = resolve_model_uri(model_uri)
        directory = mlflow.artifacts.download_artifacts(uri)
        explainer = load_model(directory, trusted_types=trusted_types)
        return cls(
            explainer, uri, version, Model.load(directory).model_id, trusted_types, directory
        )

    @property
    def state(self) -> ExplainerState:
        """The explainer's state."""
        return self.explainer.state

    @property
    def digest(self) -> str:
        """The model's digest."""
        return str(self.state.provenance["digest"])

    def create_executor(
        self, data: Data, file_format: FileFormat | None, progress: ProgressCallback | None
    ) -> "Executor":
        """Return the executor for the type of `data`."""
        if is_spark_frame(data):
            assert self.directory is not None
            return SparkExecutor(data, self.directory, self.trusted_types)
        return LocalExecutor(data, file_format or FileFormat(), progress)


@dataclass(frozen=True)
class LocalExecutor:
    """Accumulates frames or a file in this process, in batches."""

    data: Data
    file_format: FileFormat = field(default_factory=FileFormat)
    progress: ProgressCallback | None = None

    def accumulate_evaluation(self, config: EvaluationConfig) -> GateAccumulator | None:
        """Return the gate's accumulator, or None if there are no rows."""
        batches = iter_batches(config, self.data, self.file_format, self.progress)
        return accumulate_batches(config, batches)

    def accumulate_periods(
        self, monitor_config: MonitorConfig, outcomes: DelayedLabels | None, id_case: str | None
    ) -> tuple[MonitorAccumulator | None, int]:
        """Return the monitor's accumulator, and the number of `outcomes`, which apply `id_case`."""
        config = (
            replace(monitor_config.evaluation, target=None)
            if outcomes
            else monitor_config.evaluation
        )
        time_column = monitor_config.calendar.column
        batches = iter_batches(config, self.data, self.file_format, self.progress, [time_column])
        if outcomes is None:
            return accumulate_periods(monitor_config, batches), 0
        accumulator = accumulate_periods(monitor_config, batches, outcomes.match_rows)
        outcomes.validate_matches()
        return accumulator, len(outcomes.keys)


Executor = LocalExecutor | SparkExecutor


@dataclass(frozen=True)
class RunResult:
    """The result of a gate or a monitor."""

    summary: Mapping[str, Any]
    run_id: str
    report_url: str | None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.verdict!r}, run_id={self.run_id!r})"

    @property
    def verdict(self) -> str:
        """One of "passed", "breached" and "no policy"; for a monitor also "not assessed"."""
        return str(self.summary["verdict"])

    @property
    def passed(self) -> bool:
        """Whether no limit was breached."""
        return self.verdict != "breached"
