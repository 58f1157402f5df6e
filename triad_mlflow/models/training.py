"""What the user states about a model's training, and the reference rows that represent it."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import Schema, find_column
from triad_mlflow.data.target import Classes, Target, encode_weights
from triad_mlflow.models.contracts import Mode, ScoredRows

DEFAULT_REPLICA_COUNT = 8

Progress: TypeAlias = Callable[[int, int], object]
"""A callback that receives the completed and the total number of steps."""


@dataclass(frozen=True)
class TrainingSpec:
    """The user's unvalidated inputs. Most fields are arguments of `TriadExplainer`."""

    X: Any = None
    y: Any = None
    sample_weight: Any = None
    replicas: Sequence[Any] | None = None
    pos_label: Any = None
    n_bags: int | None = None
    seed: int | None = None
    missing_markers: Sequence[str] = ()
    progress: Progress | None = None
    missing_codes: Mapping[Any, Any] = field(default_factory=dict)
    training_rows: int | None = None
    mode: Mode | None = None
    # How the replicas were made, if one of this package's fit functions made them.
    training_config: dict[str, Any] = field(default_factory=dict)
    # Where `X` came from. "fitted": this package trained the model on it. "fit_function": it was
    # passed to the user's fit function. "file": its dtypes are unknown. "user": an argument.
    origin: Literal["fitted", "fit_function", "file", "user"] = "user"
    classes: Classes | None = None  # Of a Booster that this package fitted.
    units: Mapping[str, str] = field(default_factory=dict)
    # The types in the model's logged signature: "float", "integer", "boolean" or "text".
    column_types: Mapping[str, str] = field(default_factory=dict)
    # Training parameters that the model's file lacks: from the user, and from its MLflow run.
    params: Mapping[str, Any] = field(default_factory=dict)
    logged_params: Mapping[str, Any] = field(default_factory=dict)
    trusted_types: Collection[str] | None = None  # None until the model is saved.

    @property
    def replica_count(self) -> int:
        """The number of supplied replicas, or else the number to fit."""
        if self.replicas is not None:
            return len(self.replicas)
        return DEFAULT_REPLICA_COUNT if self.n_bags is None else self.n_bags

    def validate_replica_options(self, training_config: Mapping[str, Any]) -> None:
        """Raise ValueError if `n_bags` or `seed` contradicts how the replicas were made."""
        for name, value in [("n_bags", self.n_bags), ("seed", self.seed)]:
            if value is not None and value != training_config.get(name, 0):
                raise ValueError(
                    f"{name}={value} cannot be applied, because {training_config['n_bags']} "
                    f"replicas already exist ({training_config['replicas']}). Omit {name}, or "
                    "pass it when you fit them."
                )

    def resolve_mode(self, is_additive: bool, has_trees: bool) -> Mode:
        """Return the requested or the default mode. Raise ValueError if it cannot apply."""
        if self.mode == "exact" and not is_additive:
            raise ValueError(
                "mode='exact' needs a model and replicas whose trees each split on one feature "
                "(see fit_lgbm_gam). Omit mode, or use 'shap'."
            )
        if self.mode == "shap" and not has_trees:
            raise ValueError(
                "mode='shap' is for tree models; a linear model or an EBM is explained exactly. "
                "Omit mode, or use 'exact'."
            )
        return self.mode or ("exact" if is_additive else "shap")

    def encode_missing_codes(self, schema: Schema) -> dict[int, set[float]]:
        """Return the encoded `missing_codes`, by the index of each column that is named."""
        codes: dict[int, set[float]] = {}
        for name, values in self.missing_codes.items():
            try:
                index = find_column(str(name), schema.names)
            except ValueError:
                raise ValueError(
                    f"missing_codes names {name!r}, which is not a feature of the model."
                ) from None
            column = schema.columns[index]
            encoded = column.encode_values(
                np.array(values if np.ndim(values) else [values], object)
            )
            if not np.isfinite(encoded).all() or np.any(encoded == column.n_levels):
                raise ValueError(
                    f"missing_codes for {name!r} must be finite numbers, or categories of that "
                    f"column; got {values!r}."
                )
            codes.setdefault(index, set()).update(encoded.tolist())
        return codes


@dataclass(frozen=True)
class Reference:
    """The encoded training rows, or a proxy sample of them. An explainer never stores them."""

    rows: Rows
    scored: ScoredRows
    y: Floats | None
    weights: Floats | None
    missing_codes: Sequence[Collection[float]]  # Per column, the encoded values that are missing.
    is_verified: bool = True  # The model's own statistics show that it was trained on these rows.
    scale: float = 1.0  # Training rows per reference row.
    is_suspect: bool = False  # The rows differ slightly from the model's split counts.

    @classmethod
    def from_spec(
        cls, spec: TrainingSpec, schema: Schema, target: Target, rows: Rows, scored: ScoredRows
    ) -> Self:
        """Encode the labels, weights and missing codes that belong to `rows`."""
        y = None if spec.y is None else target.encode_labels(spec.y, len(rows))
        weights = encode_weights(spec.sample_weight, len(rows))
        reference = cls(rows, scored, y, weights, [()] * len(schema.columns))
        return reference.with_missing_codes(spec.encode_missing_codes(schema))

    @property
    def x(self) -> Floats:
        """The encoded input columns, of shape (columns, rows)."""
        return self.rows.x

    @property
    def training_row_count(self) -> int:
        """The number of rows on which the model was trained."""
        return round(self.scale * len(self.rows))

    @property
    def training_weights(self) -> Floats:
        """The training weight that each row represents."""
        return self.scale * (np.ones(len(self.rows)) if self.weights is None else self.weights)

    @property
    def normalized_weights(self) -> Floats:
        """The row weights, scaled to sum to 1."""
        weights = np.ones(len(self.rows)) if self.weights is None else self.weights
        return np.asarray(weights / weights.sum())

    def drop_unweighted(self, x: Floats) -> Floats:
        """Return a matrix of these rows without those whose weight is 0."""
        if self.weights is None or self.weights.all():
            return x
        return x.compress(self.weights > 0, axis=-1)

    def with_missing_codes(self, codes: Mapping[int, Iterable[float]]) -> Self:
        """Return a copy with additional missing codes, by column index."""
        merged = [{*known, *codes.get(i, ())} for i, known in enumerate(self.missing_codes)]
        return replace(self, missing_codes=merged)


@dataclass(frozen=True)
class HistogramReference:
    """Replaces the reference rows for a model that stores its own training counts."""

    histograms: list[Histogram]
