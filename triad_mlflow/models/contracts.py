"""The `Model` that the explainer works with, and the four interfaces from which it is built.

- A `Predictor` gives the served output and the additive score.
- A `ContributionProvider` splits one estimator's score among its columns.
- A `FitFunction` fits one replica.
- A `ModelSerializer` converts a model to bytes and back.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from triad_mlflow.core.arrays import Batch, Floats, Ints, sum_by_feature
from triad_mlflow.core.engines import RowwiseSource, TableSource
from triad_mlflow.core.links import OutputTransform
from triad_mlflow.core.runtime import Result
from triad_mlflow.core.sweeps import Probes, Sweeper
from triad_mlflow.core.terms import Shape
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.schema import FeatureMap, Schema
from triad_mlflow.data.target import Target
from triad_mlflow.models.table import Layout, Table

Mode: TypeAlias = Literal["exact", "shap"]
NamedArrays: TypeAlias = Mapping[str, NDArray[Any]]

FitFunction: TypeAlias = Callable[[Ints, int], Callable[[], Result]]
"""Takes row indices and a seed, and returns the job that fits one replica on those rows.

The function itself is called serially, and its jobs may run in parallel.
"""


@dataclass(frozen=True)
class ScoredRows:
    """Rows with the library's own scores, of shape (members, rows)."""

    batch: Batch
    scores: Floats
    # Raises if a row's contributions would go to the wrong feature. Predictions do not need it.
    validate_lineage: Callable[[], None] | None = None

    @cached_property
    def score(self) -> Floats:
        """The mean of the members' scores."""
        return np.asarray(self.scores[0] if len(self.scores) == 1 else self.scores.mean(axis=0))


class Predictor(Protocol):
    """Computes the deployed model's scores with its own library."""

    @property
    def features(self) -> FeatureMap:
        """The input columns and the derived features."""

    @property
    def output_transform(self) -> OutputTransform:
        """The function from scores to the served output."""

    @property
    def rounding_error(self) -> float:
        """A bound on the error of a score that is summed in 32 bits; 0 for 64 bits."""

    @property
    def examples(self) -> Rows:
        """Synthetic rows that the model can score."""

    def encode_rows(self, data: Any, enforce_limit: bool = False) -> Rows:
        """Encode any form of table. `enforce_limit` caps the rows per call."""

    def score_rows(self, rows: Rows) -> ScoredRows:
        """Score `rows`, or raise a ValueError that names the first row that fails."""

    def score_probe_rows(self, rows: Rows) -> ScoredRows:
        """Score synthetic `rows`, letting any exception of the model propagate."""

    def predict_output(self, rows: Rows) -> Floats:
        """Return the served probability or value of each row."""


class ContributionProvider(ABC):
    """Splits one fitted estimator's score among its input columns.

    `feature_indices` gives the feature of each column, or -1 for a column of no feature.
    """

    intercept: float
    needs_native_input = False  # It cannot read categories from `Table.matrix`.

    @abstractmethod
    def compute_by_column(self, table: Table) -> Floats:
        """Return contributions of shape (columns, rows)."""

    @abstractmethod
    def is_additive(self, feature_indices: Ints) -> bool:
        """Return whether no part of the score depends on two different features."""

    def compute_by_feature(self, table: Table, feature_indices: Ints, x: Floats) -> Floats:
        """Return contributions of shape (features + 1, rows). The last row is for index -1."""
        coefficients = np.ones(len(feature_indices))
        return sum_by_feature(self.compute_by_column(table), coefficients, feature_indices, len(x))

    def compute_shapes(self, layout: Layout) -> tuple[float, list[Shape]]:
        """Return a constant and exact bin tables that add up to an additive estimator's score."""
        raise NotImplementedError

    def create_sweeper(self, probes: Probes, table: Table, feature_indices: Ints) -> Sweeper:
        """Return a function that computes how the score changes as a feature moves over a grid."""
        raise NotImplementedError

    def estimate_float32_error(self) -> float:
        """Return a bound on the error of the score when it is summed in 32 bits."""
        raise NotImplementedError

    def to_arrays(self) -> NamedArrays:
        """Return what `EstimatorAdapter.load_provider` needs. Only used in approximate mode."""
        raise NotImplementedError


@dataclass(frozen=True)
class ReplicaInfo:
    """How a model's replicas were made."""

    count: int
    training_config: dict[str, Any]  # JSON.
    variance_scale: float = 1.0  # The factor by which they understate the sampling variance.
    has_random_fits: bool = False  # See `TrainingTraits`. It is not stored.
    providers: Sequence[ContributionProvider] = ()  # Where they are stored in a native format.

    def get_variance_scale(self, is_calibrated: bool) -> float:
        """Return `variance_scale` for calibrated weights, and 1 for plain ones."""
        return self.variance_scale if is_calibrated else 1.0


@dataclass(frozen=True)
class Model:
    """A deployed model with its replicas, independent of the library that trained it."""

    serializer_name: str
    description: str
    features: FeatureMap
    target: Target
    mode: Mode
    predictor: Predictor
    contributions: TableSource | RowwiseSource
    replicas: ReplicaInfo
    # For a model that can be built without labels: each input's number of distinct training values.
    distinct_value_counts: Sequence[int] | None = None

    @property
    def inputs(self) -> Schema:
        """The columns that a caller sends."""
        return self.features.inputs

    @property
    def schema(self) -> Schema:
        """The features that are explained."""
        return self.features.schema

    @property
    def output_transform(self) -> OutputTransform:
        """The function from scores to the served output."""
        return self.predictor.output_transform

    def encode_rows(self, data: Any, *, enforce_limit: bool = False) -> Rows:
        """Encode any form of table. `enforce_limit` caps the rows per call."""
        return self.predictor.encode_rows(data, enforce_limit)


class SerializedModel(NamedTuple):
    """A model and its replicas as files."""

    files: Mapping[str, bytes]
    details: Mapping[str, Any]  # JSON that is stored in the manifest.
    packages: Collection[str] = ()  # The top-level modules that loading needs.
    custom_types: Collection[str] = ()  # The full names of the user's classes and functions.


@dataclass(frozen=True)
class ModelMetadata:
    """What the manifest records about every model, whichever serializer wrote it."""

    features: FeatureMap
    target: Target
    mode: Mode
    training_config: dict[str, Any]


class ModelSerializer(Protocol):
    """Converts a model to files and back, without pickle."""

    def serialize_model(self, model: Model) -> SerializedModel:
        """Return the files of `model` and its replicas."""

    def deserialize_model(
        self, serialized: SerializedModel, metadata: ModelMetadata, trusted_types: Collection[str]
    ) -> Model:
        """Load a model, running custom code only if its full name is in `trusted_types`."""
