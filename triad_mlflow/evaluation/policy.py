"""The validation policy: limits on metrics.

The field names of these models are the keys of a policy file, and enter the policy's digest.
"""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, Self, cast

import pydantic
import yaml

from triad_mlflow.core.validation import suggest_choice
from triad_mlflow.data.schema import find_column
from triad_mlflow.data.yaml_config import ConfigModel, ConfigSource, parse_config, read_config
from triad_mlflow.evaluation.metric_registry import (
    Scope,
    get_metric,
    list_metric_names,
    needs_outcomes,
)

ALL_FEATURES = "*"


class Bounds(ConfigModel):
    """An inclusive range with at least one end."""

    min: float | None = None
    max: float | None = None

    @pydantic.model_validator(mode="after")
    def _validate_ends(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs min or max")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError(f"min ({self.min:g}) must not be above max ({self.max:g})")
        return self

    @property
    def ends(self) -> list[float]:
        """Those of `min` and `max` that are set."""
        return [end for end in (self.min, self.max) if end is not None]

    def compute_margin(self, value: float | None) -> float:
        """Return the distance to the nearer end, which is negative outside and -inf for None."""
        if value is None:
            return -math.inf
        above_min = math.inf if self.min is None else value - self.min
        below_max = math.inf if self.max is None else self.max - value
        return min(above_min, below_max)

    def has_overlap(self, low: float | None, high: float | None) -> bool:
        """Return whether some value from `low` to `high` is in bounds. None is unbounded."""
        is_below = self.min is not None and high is not None and high < self.min
        is_above = self.max is not None and low is not None and low > self.max
        return not is_below and not is_above

    def __str__(self) -> str:
        ends = (("at least", self.min), ("at most", self.max))
        return " and ".join(f"{prefix} {end:.12g}" for prefix, end in ends if end is not None)


class Limit(Bounds):
    """Bounds outside which a check fails, and optional tighter ones outside which it warns."""

    warn: float | Bounds | None = None

    @pydantic.model_validator(mode="after")
    def _validate_warning(self) -> Self:
        bounds = self.warning_bounds
        if bounds and any(self.compute_margin(end) < 0 for end in bounds.ends):
            raise ValueError(f"warn lies outside the limit ({self}), so it could never warn")
        if isinstance(self.warn, float) and self.min is not None and self.max is not None:
            raise ValueError("with both min and max, give warn its own min or max")
        return self

    @property
    def warning_bounds(self) -> Bounds | None:
        """`warn` as bounds. A single number is on the same side as the limit."""
        if not isinstance(self.warn, float):
            return self.warn
        return Bounds(min=self.warn) if self.max is None else Bounds(max=self.warn)

    def should_warn(self, value: float | None) -> bool:
        """Return whether `value` is within the limit but outside the warning bounds."""
        bounds = self.warning_bounds
        return bounds is not None and bounds.compute_margin(value) < 0 <= self.compute_margin(value)


class Policy(ConfigModel):
    """Limits on the overall, feature, segment and baseline metrics, and the approvals required."""

    name: Annotated[str, pydantic.StringConstraints(max_length=100)] = ""
    approvals: Annotated[int, pydantic.Field(ge=0, le=100)] = 0
    # Declares that the data is a holdout, for a model that cannot recognize its training rows.
    trust_holdout: bool = False
    limits: dict[str, Limit] = {}
    features: dict[str, dict[str, Limit]] = {}
    segments: dict[str, dict[str, Limit]] = {}
    baseline: dict[str, Limit] = {}
    # The reference group by segment column. A file has it under `segments.COLUMN.reference`.
    references: dict[str, str] = {}
    _file_stem: str | None = None
    _file_bytes: bytes | None = None

    @classmethod
    def from_source(cls, source: ConfigSource) -> "Policy":
        """Parse and validate a YAML file or a mapping."""
        policy = parse_config(cls, read_config(source, "policy"), "policy")
        if not isinstance(source, Mapping):
            policy._file_stem = Path(source).stem
            policy._file_bytes = Path(source).read_bytes()
        return policy

    @property
    def title(self) -> str:
        """`name`, or else the stem of the policy's file."""
        return self.name or self._file_stem or "unnamed"

    @property
    def content(self) -> dict[str, Any]:
        """The policy as a mapping in the layout of a file, without default values."""
        content = self.model_dump(exclude_defaults=True)
        for column, group in content.pop("references", {}).items():
            content["segments"][column]["reference"] = group
        return content

    @property
    def yaml_bytes(self) -> bytes:
        """The original file, or else `content` as YAML."""
        return self._file_bytes or yaml.safe_dump(self.content).encode()

    @property
    def digest(self) -> str:
        """The digest of `content`."""
        return compute_policy_digest(self.content)

    @property
    def has_outcome_limits(self) -> bool:
        """Whether any limit is on a metric that needs outcomes."""
        return any(map(needs_outcomes, chain(self.limits, self.baseline, *self.segments.values())))

    @pydantic.model_validator(mode="before")
    @classmethod
    def _extract_references(cls, content: Any) -> Any:
        """Move each segment's `reference` key into the `references` field."""
        if "references" in content:
            raise ValueError("references: unknown key")
        if not isinstance(content.get("segments"), Mapping):
            return content
        segments = dict(content["segments"])
        references = {}
        for column, limits in content["segments"].items():
            if isinstance(limits, Mapping) and "reference" in limits:
                segments[column] = dict(limits)
                references[column] = segments[column].pop("reference")
        return {**content, "segments": segments, "references": references}

    @pydantic.model_validator(mode="after")
    def _validate_sections(self) -> Self:
        _validate_limits("limits", self.limits, "overall")
        _validate_limits("baseline", self.baseline, "baseline")
        for feature, limits in self.features.items():
            _validate_limits(f"features.{feature}", limits, "feature")
        for column, limits in self.segments.items():
            _validate_limits(f"segments.{column}", limits, "segment")
        if not any([self.limits, self.baseline, *self.features.values(), *self.segments.values()]):
            raise ValueError(
                "It sets no limit. Add one under limits, features, segments or baseline."
            )
        return self

    def resolve_feature_limits(self, feature_names: Sequence[str]) -> dict[str, dict[str, Limit]]:
        """Return the limits on individual features, keyed by their spelling in `feature_names`."""
        limits_by_feature = {}
        for name, limits in self.features.items():
            if name == ALL_FEATURES:
                continue
            try:
                limits_by_feature[feature_names[find_column(name, feature_names)]] = limits
            except ValueError:
                raise ValueError(
                    f"The policy names {name!r}, which is not a feature of the model. Correct or "
                    f"remove features.{name}."
                ) from None
        return limits_by_feature


def is_policy(source: object) -> bool:
    """Return whether `source` is a mapping or a YAML file that has a section of limits."""
    try:
        content = read_config(cast(ConfigSource, source), "policy")
    except ValueError:
        return False
    sections = [content.get(name) for name in ("limits", "features", "segments", "baseline")]
    return any(
        isinstance(limit, Mapping)
        for section in sections
        if isinstance(section, Mapping)
        for limit in section.values()
    )


def compute_policy_digest(content: Mapping[str, Any]) -> str:
    """Return the SHA-256 of a policy's `content`, regardless of the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _validate_limits(section: str, limits: Mapping[str, Limit], scope: Scope) -> None:
    """Reject unknown metrics, and bounds that no value can cross, such as a percentage."""
    known_names = list_metric_names(scope)
    for name, limit in limits.items():
        if name not in known_names:
            hint = suggest_choice(name, known_names)
            raise ValueError(f"{section}: unknown metric {name!r}. {hint}")
        low, high = get_metric(name).value_range
        for bounds in filter(None, [limit, limit.warning_bounds]):
            is_too_low = bounds.min is not None and bounds.min < low
            is_too_high = bounds.max is not None and bounds.max > high
            if is_too_low or is_too_high:
                hint = " Write a percentage as a fraction, such as 0.35." if high == 1 else ""
                raise ValueError(
                    f"{section}.{name}: the bound {bounds.min if is_too_low else bounds.max:g} can "
                    f"never fail, since the metric ranges from {low:g} to {high:g}.{hint}"
                )
