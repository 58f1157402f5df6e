"""The options of an evaluation, and the parsing of rows according to them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pandas as pd
import pydantic

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.data.columns import Column
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import find_column
from triad_mlflow.data.yaml_config import ConfigModel, ConfigSource, parse_config, read_config
from triad_mlflow.evaluation.baseline_model import ExternalBaseline
from triad_mlflow.evaluation.checks import TRUST_HOLDOUT_HINT
from triad_mlflow.evaluation.features import DriftBins, build_drift_bins
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.evaluation.segments import GroupNames, parse_group_names
from triad_mlflow.evaluation.summary_types import ConfigSummary, Record
from triad_mlflow.explain.scorecard import NoScorecardError, create_scorecard
from triad_mlflow.explain.state import ExplainerState

_CardText = Annotated[str, pydantic.StringConstraints(strip_whitespace=True, max_length=10_000)]


class ModelCard(ConfigModel):
    """The owner's documentation of a model. Field names are keys of its file and of the summary."""

    intended_use: _CardText = ""
    owner: _CardText = ""
    limitations: list[_CardText] = pydantic.Field([], max_length=100)
    data_period: _CardText = ""

    @pydantic.field_validator("limitations", mode="before")
    @classmethod
    def _wrap_single_limitation(cls, value: object) -> object:
        if isinstance(value, str):
            return [value] if value else []
        return value

    @classmethod
    def from_source(cls, source: ConfigSource) -> "ModelCard":
        """Parse and validate a YAML file or a mapping."""
        return parse_config(cls, read_config(source, "card"), "card")


@dataclass(frozen=True)
class ParsedBatch:
    """Encoded rows with their outcomes, weights and group names."""

    rows: Rows
    y: Floats  # NaN for a row without an outcome.
    weights: Floats  # Rows of weight 0 must be dropped before they are accumulated.
    group_names: dict[str, GroupNames]  # By segment column.

    def __len__(self) -> int:
        return len(self.y)

    @classmethod
    def from_parts(cls, parts: Sequence["ParsedBatch"]) -> "ParsedBatch":
        """Concatenate batches."""
        if len(parts) == 1:
            return parts[0]
        return cls(
            rows=Rows.from_parts([part.rows for part in parts]),
            y=np.hstack([part.y for part in parts]),
            weights=np.hstack([part.weights for part in parts]),
            group_names={
                column: np.concatenate([part.group_names[column] for part in parts])
                for column in parts[0].group_names
            },
        )

    def take(self, row_indices: Ints) -> "ParsedBatch":
        """Return the rows with these indices."""
        return ParsedBatch(
            rows=self.rows.take(row_indices),
            y=self.y[row_indices],
            weights=self.weights[row_indices],
            group_names={column: names[row_indices] for column, names in self.group_names.items()},
        )


@dataclass(frozen=True)
class EvaluationConfig:
    """The model to evaluate, the columns to use, and what the report may disclose."""

    state: ExplainerState
    model_name: str
    target: str | None = None
    policy: Policy | None = None
    baseline: ExplainerState | ExternalBaseline | None = None
    baseline_name: str | None = None
    segments: Sequence[str] = ()
    min_group_size: int = 30
    id_column: str | None = None
    show_values: bool = False
    baseline_cutoff: float | None = None
    card: ModelCard | None = None
    weight: str | None = None  # The column of row weights.

    def __post_init__(self) -> None:
        if self.policy:
            self.policy.resolve_feature_limits(self.state.model.schema.names)
        if self.min_group_size < 1:
            raise ValueError(f"min_group_size must be at least 1; got {self.min_group_size}.")

    @property
    def segment_columns(self) -> list[str]:
        """The columns in `segments`, followed by those that the policy limits."""
        columns = [self.segments] if isinstance(self.segments, str) else list(self.segments)
        if self.policy:
            columns += self.policy.segments
        return list(dict.fromkeys(columns))

    @cached_property
    def drift_bins(self) -> list[DriftBins]:
        """The drift bins of each feature."""
        return build_drift_bins(self.state)

    def validate_overlap_detection(self) -> None:
        """Raise ValueError if outcome limits could pass on undetectable training rows."""
        profile = self.state.profile
        if profile.overlap_filter is not None and profile.reference_kind != "stand-in":
            return
        if self.policy and self.policy.has_outcome_limits and not self.policy.trust_holdout:
            raise ValueError(
                "The policy has limits on outcomes, but this model cannot tell its training rows "
                "from a holdout, because it was not built on verified training data. Rebuild it "
                f"with the training data or, {TRUST_HOLDOUT_HINT}."
            )

    def build_no_rows_error(self, action: str) -> ValueError:
        """Return the error for data without rows, in which those of weight 0 do not count."""
        condition = "" if self.weight is None else f" with {self.weight!r} above 0"
        return ValueError(f"The data has no rows{condition} to {action}.")

    def parse_outcomes(self, frame: pd.DataFrame) -> Floats:
        """Return the encoded `target` column, with NaN for each row without an outcome."""
        if self.target is None:
            return np.full(len(frame), np.nan)
        values = get_column(frame, self.target)
        return self.state.model.target.encode_labels(values, len(frame), allow_missing=True)

    def parse_weights(self, frame: pd.DataFrame) -> Floats:
        """Return the row weights, which are all 1 without a `weight` column."""
        if self.weight is None:
            return np.ones(len(frame))
        weights = Column(self.weight).encode_values(get_column(frame, self.weight))
        is_invalid = ~(np.isfinite(weights) & (weights >= 0))
        if is_invalid.any():
            value = Column(self.weight).format_encoded_value(weights[is_invalid][0])
            raise ValueError(
                f"The weight column {self.weight!r} must hold a finite number of at least 0 in "
                f"every row; one value is {value}."
            )
        return weights

    def parse_batch(self, frame: pd.DataFrame) -> ParsedBatch:
        """Encode the columns of `frame` that the evaluation uses."""
        y = self.parse_outcomes(frame)
        names = {name: parse_group_names(get_column(frame, name)) for name in self.segment_columns}
        return ParsedBatch(self.state.model.encode_rows(frame), y, self.parse_weights(frame), names)

    def build_summary(self) -> ConfigSummary:
        """Return the description of the model and the policy that every summary includes."""
        policy = self.policy
        return {
            "model": _describe_model(self.state, self.model_name),
            "target": self.target,
            "weight": self.weight,
            "policy": policy.content if policy else None,
            "policy_name": policy.title if policy else None,
            "policy_digest": policy.digest if policy else None,
        }


def get_column(frame: pd.DataFrame, name: str) -> "pd.Series[Any]":
    """Return the column that matches `name`, whose spelling may differ as a feature's may."""
    return frame.iloc[:, find_column(name, list(frame.columns))].rename(name)


def _describe_model(state: ExplainerState, name: str) -> Record:
    model = state.model
    profile = state.profile
    settings = state.statistics.settings
    codebook = state.codebook
    return {
        "name": name,
        "description": model.description,
        "approximate": state.is_approximate,
        "link": model.target.link,
        "units": model.output_transform.units,
        "rounding": model.predictor.rounding_error,
        "plain_score": model.output_transform.is_canonical,
        "tabulated": state.statistics.terms is not None,
        "derived": {
            feature.column.name: [model.inputs.names[index] for index in feature.source_indices]
            for feature in model.features.derived
        },
        "classes": model.target.classes,
        "score_sd": profile.score_sd,
        "training_fit": profile.outputs and profile.outputs.performance,
        "training_events": profile.outputs and profile.outputs.event_count,
        "intercept": state.engine.intercept,
        "replicas": model.replicas.count,
        "recipe": model.replicas.training_config,
        "settings": {
            "weights": settings.weights,
            "tau_method": settings.tau_method,
            "pair_split": settings.pair_split,
            "lam": settings.lam,
        },
        "reason_policy": state.policy and state.policy.settings,
        "codebook": codebook and {"version": codebook.version, "digest": codebook.digest},
        "always_cites": bool(
            codebook and any(factor.always_cite for factor in codebook.factors.values())
        ),
        "sides_checked": profile.reason_statistics is not None,
        "least_shortfall": state.min_shortfall,
        "no_scorecard": _find_scorecard_error(state),
        "training_rows": profile.row_count,
        "weighted": profile.weighted_counts is not None,
        "reference_rows": profile.reference_row_count,
        "training_digest": profile.data_digest,
        **{key: state.provenance.get(key) for key in ("digest", "versions", "source", "reference")},
    }


def _find_scorecard_error(state: ExplainerState) -> str | None:
    """Return why the model has no scorecard, or None if it has one."""
    try:
        create_scorecard(state)
    except NoScorecardError as error:
        return str(error)
    return None
