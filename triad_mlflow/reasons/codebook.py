"""The lender's factors, reason codes and approved wording."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Self

import pydantic
import yaml

from triad_mlflow.data.text import format_values
from triad_mlflow.data.yaml_config import ConfigModel, ConfigSource, parse_config, read_config


def _strip_nonblank(text: str) -> str:
    if not text.strip():
        raise ValueError("is empty; fill it in")
    return text.strip()


Text = Annotated[str, pydantic.AfterValidator(_strip_nonblank)]


class _TextShorthand(ConfigModel):
    """A model that may be written as a plain string, which becomes its `text`."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_text(cls, value: object) -> object:
        return {"text": value} if isinstance(value, str) else value


class Wording(_TextShorthand):
    """One approved sentence. Without a `code`, it takes its factor's."""

    text: Text
    code: Text | None = None


class Factor(_TextShorthand):
    """One or more features with their wording. The field order is part of a code book's digest."""

    text: Text | None = None
    code: Text | None = None
    features: list[str] | None = pydantic.Field(None, min_length=1)  # Default: the factor's name.
    high: Wording | None = None
    low: Wording | None = None
    either: Wording | None = None
    derogatory: Wording | None = None
    insufficient_density: Wording | None = None
    unstable: Wording | None = None
    insufficient_missing: Wording | None = None
    missing_codes: dict[str, Wording] = {}
    always_cite: bool = False

    @pydantic.model_validator(mode="after")
    def _validate_wording(self) -> Self:
        if not (self.text or self.sides or self.either):
            raise ValueError("needs text, high, low or either")
        if self.derogatory and self.sides:
            raise ValueError("has derogatory beside high or low, which word the same reasons")
        return self

    @property
    def sides(self) -> dict[str, Wording]:
        """The wording of "low" and of "high", where present."""
        return {
            side: wording for side, wording in [("low", self.low), ("high", self.high)] if wording
        }

    @property
    def is_group(self) -> bool:
        """Whether it has several features."""
        return len(self.features or ()) > 1


class CodeBook(ConfigModel):
    """A versioned set of factors, by name."""

    version: Text
    factors: dict[str, Factor]

    @classmethod
    def from_source(cls, source: "ConfigSource | CodeBook") -> "CodeBook":
        """Read a YAML file, the same structure as a mapping, or a plain `{feature: text}`."""
        if isinstance(source, CodeBook):
            return source
        content = read_config(source, "code book")
        if all(isinstance(text, str) for text in content.values()):
            content = {"version": "unversioned", "factors": content}
        return parse_config(cls, content, "code book")

    @property
    def digest(self) -> str:
        """The SHA-256 of its content, independent of the file's formatting."""
        return hashlib.sha256(self.model_dump_json(exclude_defaults=True).encode()).hexdigest()

    def to_yaml(self) -> str:
        """Return YAML that `from_source` reads as an equal code book."""
        content = self.model_dump(exclude_defaults=True)
        return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=100)

    def get_members(self, feature_names: Sequence[str]) -> dict[str, list[int]]:
        """Return each factor's feature indices. Every feature must be in exactly one factor."""
        members = {name: factor.features or [name] for name, factor in self.factors.items()}
        counts = Counter(feature for group in members.values() for feature in group)
        for names, problem in [
            (
                [name for name in counts if name not in feature_names],
                "names {}, which the model does not have",
            ),
            ([name for name in feature_names if name not in counts], "has no factor for {}"),
            ([name for name in counts if counts[name] > 1], "lists {} more than once"),
        ]:
            if names:
                raise ValueError(
                    f"The code book {problem.format(format_values(names))}. Put each of the "
                    f"model's features ({format_values(feature_names)}) in exactly one factor."
                )
        indices = {feature: index for index, feature in enumerate(feature_names)}
        groups = {
            name: sorted(indices[feature] for feature in group) for name, group in members.items()
        }
        return dict(sorted(groups.items(), key=lambda item: item[1]))
