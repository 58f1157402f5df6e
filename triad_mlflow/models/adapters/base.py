"""What a library supplies for one fitted estimator. Everything else is shared by all libraries."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.engines import TableSource
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.links import SCORE_UNITS, Link
from triad_mlflow.core.terms import Shape
from triad_mlflow.data.levels import Level
from triad_mlflow.data.schema import Schema
from triad_mlflow.models.contracts import (
    ContributionProvider,
    FitFunction,
    Mode,
    ModelMetadata,
    NamedArrays,
    ReplicaInfo,
    SerializedModel,
)
from triad_mlflow.models.reference import ReferenceMatch
from triad_mlflow.models.split_counts import SplitCounts
from triad_mlflow.models.table import Layout, Native, Table
from triad_mlflow.models.training import Reference, TrainingSpec

ORIGINAL_SEED = -1  # Refit with the model's own seed, where that is known.
MULTICLASS_MESSAGE = (
    "Multiclass models are not supported. Train a binary model for the adverse class: one class's "
    "score in a multiclass model does not determine its probability."
)
MULTI_OUTPUT_MESSAGE = "A model of several targets is not supported. Train one model per target."


@dataclass(frozen=True)
class Sample:
    """An estimator's input with labels, to fit it on or to compare with its training counts."""

    table: Table
    y: Floats  # 1.0 for the positive class.
    weights: Floats | None
    duplicate_counts: Floats | None = None  # How many rows of a resample each row represents.

    def take(self, row_indices: Ints | slice) -> "Sample":
        """Return the selected rows."""
        weights = None if self.weights is None else self.weights[row_indices]
        counts = None if self.duplicate_counts is None else self.duplicate_counts[row_indices]
        return Sample(self.table.take(row_indices), self.y[row_indices], weights, counts)

    def weight_duplicates(self, weights: Floats | None) -> Floats | None:
        """Return `weights` multiplied by `duplicate_counts`. None means 1 for either."""
        if self.duplicate_counts is None:
            return weights
        return self.duplicate_counts if weights is None else self.duplicate_counts * weights


@dataclass(frozen=True)
class TrainingTraits:
    """The properties of an estimator's training that decide how it is refitted and validated."""

    is_sensitive_to_duplicates: bool = False  # One duplicate's label would predict another's.
    can_weight_duplicates: bool = False  # Its `RefitSpec` honors `Sample.duplicate_counts`.
    uses_openmp: bool = False  # It trains on OpenMP threads, without the GIL.
    has_random_fits: bool = False  # Two fits on the same rows differ much, as random forests do.
    can_hide_offset: bool = False  # A training offset would show only in its residuals.
    matches_label_mean: bool = False  # Its mean output on the training rows is the mean label.
    predicts_quantile: bool = False


@dataclass(frozen=True)
class RefitSpec:
    """How to train an estimator again with its own parameters."""

    fit: Callable[[Sample, int], ContributionProvider]  # Takes a seed, or `ORIGINAL_SEED`.
    params: Mapping[str, Any]  # JSON.
    is_inferred: bool = False  # The parameters were inferred from the trees.
    # For the true training rows: raises unless a refit grows the same first trees.
    validate_first_trees: Callable[[], None] | None = None
    # A faster alternative to `fit`, for resamples of the sample that this was created from.
    prepare_fit: FitFunction[ContributionProvider] | None = None


class EstimatorAdapter(ABC):
    """A private copy of a fitted estimator. The constructor rejects what cannot be explained."""

    library: ClassVar[str]  # Its key in the registry.
    packages: ClassVar[Sequence[str]]  # The top-level modules that `from_bytes` needs.
    suffix: ClassVar[str]  # Of the file that holds `to_bytes`.
    has_trees: ClassVar[bool] = True
    is_float32: ClassVar[bool] = False  # It computes its score and output in 32 bits.
    sparse_fill_value: ClassVar[float] = 0.0  # What it reads where a sparse matrix has no entry.
    loses_missing_value: ClassVar[bool] = False  # It needs `recover_missing_value`.

    description: str
    link: Link
    is_classifier: bool
    column_count: int
    feature_names: list[str] | None = None
    missing_value: float | None = None  # A number that it reads as missing.
    margin_scale: float | None = None  # Its score divided by its `decision_function`, if any.
    needs_calibrator = False  # It is a classifier whose score is not a function of a probability.
    traits = TrainingTraits()

    @abstractmethod
    def __init__(self, model: Any) -> None: ...

    @property
    def units(self) -> str:
        """The units of its score."""
        if self.needs_calibrator:
            return "units of the decision function"
        is_probability = self.is_classifier and self.link == "identity"
        return "probability" if is_probability else SCORE_UNITS[self.link]

    @property
    def recorded_levels(self) -> Mapping[int, Sequence[Level] | None]:
        """Its categorical columns by index, with their levels if it recorded them."""
        return {}

    def get_levels(self, native: Native) -> Mapping[int, Sequence[Level] | None]:
        """Return `recorded_levels`, completed from an example of its input."""
        return self.recorded_levels

    def as_predictor(self, model: Any) -> Any:
        """Return the user's `model`, or an object whose `predict` serves it as MLflow would."""
        return model

    @abstractmethod
    def compute_score(self, table: Table) -> Floats:
        """Return the library's own score of each row, on the link scale."""

    @abstractmethod
    def create_provider(self, layout: Layout) -> ContributionProvider:
        """Return the provider of its contributions, for tables with this `layout`."""

    @abstractmethod
    def create_refit_spec(self, sample: Sample, spec: TrainingSpec) -> RefitSpec:
        """Return how to refit it on rows like `sample`. `spec` may hold lost parameters."""

    def get_builtin_replicas(self, spec: TrainingSpec) -> ReplicaInfo | None:
        """Return the replicas that its own training produced, if there are usable ones."""
        return None

    def get_training_weights(self, sample: Sample) -> Floats | None:
        """Return the sample weights, multiplied by any class weights that it recorded."""
        return sample.weights

    def count_splits(self, sample: Sample) -> SplitCounts | None:
        """Compare `sample` with its training counts. Return None if it recorded none."""
        return None

    def validate_initial_score(self, training_sample: Sample | None) -> None:
        """Raise ValueError if its trees show an offset. The sample is None if unverified."""
        return

    def recover_missing_value(
        self, sample: Sample, candidates: Collection[float], spec: TrainingSpec
    ) -> bool:
        """Set `missing_value` from `spec` or from `candidates`. Return whether it changed."""
        raise NotImplementedError

    @abstractmethod
    def to_bytes(self) -> bytes:
        """Serialize it in the library's own format, or with skops."""

    @classmethod
    @abstractmethod
    def from_bytes(cls, content: bytes) -> Self:
        """Invert `to_bytes`."""

    def load_provider(self, arrays: NamedArrays) -> ContributionProvider:
        """Invert `ContributionProvider.to_arrays` for one of its replicas."""
        raise NotImplementedError


class StandaloneAdapter(EstimatorAdapter):
    """An adapter whose library records enough about its inputs to replace schema inference.

    That applies only to an estimator without steps. It then reads the encoded matrix directly, and
    is stored with its replicas in the library's own format.
    """

    schema: Schema  # Set by `bind_inputs` or `deserialize_with_replicas`.
    builtin_tables: TableSource | None = None
    distinct_value_counts: Sequence[int] | None = None  # See `Model`.

    @property
    def is_standalone(self) -> bool:
        """Whether it is bound to input columns, and not the last step of a pipeline."""
        return hasattr(self, "schema")

    @cached_property
    def layout(self) -> Layout:
        """The layout of the encoded matrix."""
        return Layout.from_schema(self.schema)

    def describe_model(self, mode: Mode) -> str:
        """Return the `Model.description`."""
        return self.description

    @abstractmethod
    def bind_inputs(self, source: Any, spec: TrainingSpec) -> pd.DataFrame:
        """Set `schema`, and return those columns of `spec.X`, or an empty frame if it is None."""

    @abstractmethod
    def restore_input_dtypes(self, frame: pd.DataFrame, x: Floats, spec: TrainingSpec) -> Native:
        """Return the result of `bind_inputs`, encoded as `x`, as the user's model takes it."""

    @abstractmethod
    def match_reference(self, reference: Reference, spec: TrainingSpec) -> ReferenceMatch:
        """Compare the reference with its training counts. Raise ValueError for a mismatch."""

    def get_missing_codes(self) -> Mapping[int, Collection[float]]:
        """Return the values that it reads as missing, by column index."""
        return {}

    def build_histograms(self) -> list[Histogram]:
        """Return each input's training histogram, if it records them."""
        raise NotImplementedError

    def load_replica(self, model: Any) -> ContributionProvider:
        """Return the provider of a replica that the user supplied."""
        raise NotImplementedError

    def validate_replicas(
        self,
        providers: Sequence[ContributionProvider],
        reference: Reference,
        frame: pd.DataFrame,
        spec: TrainingSpec,
    ) -> None:
        """Raise ValueError if refitted or supplied replicas were not trained as it was."""
        return

    @abstractmethod
    def serialize_with_replicas(self, replicas: Sequence[ContributionProvider]) -> SerializedModel:
        """Return the files of the estimator and its `replicas`."""

    @classmethod
    @abstractmethod
    def deserialize_with_replicas(
        cls, serialized: SerializedModel, metadata: ModelMetadata
    ) -> tuple[Self, ReplicaInfo]:
        """Invert `serialize_with_replicas`."""


def get_link(objective: str, links: Mapping[str, Link], parameter_name: str = "objective") -> Link:
    """Return the link of a library's `objective`, or raise ValueError if it is not in `links`."""
    if objective not in links:
        raise ValueError(
            f"The {parameter_name} {objective!r} has no supported link from score to prediction. "
            f"Train with one of: {', '.join(links)}."
        )
    return links[objective]


def get_scalar_params(estimator: Any) -> dict[str, Any]:
    """Return those parameters of a scikit-learn estimator that JSON can store."""
    params = estimator.get_params()
    return {name: value for name, value in params.items() if isinstance(value, str | int | float)}


def to_shape_arrays(shapes: Sequence[Shape]) -> NamedArrays:
    """Concatenate `shapes` into the flat arrays of the stored format."""

    def concatenate_parts(parts: Sequence[Floats | None]) -> Floats:
        return np.concatenate([np.empty(0), *(part for part in parts if part is not None)])

    all_cuts = [cuts for shape in shapes for cuts in shape.cuts]
    return {
        "axes": np.array([len(shape.features) for shape in shapes], np.int64),
        "features": np.array([feature for shape in shapes for feature in shape.features], np.int64),
        "cut_counts": np.array(list(map(len, all_cuts)), np.int64),
        "cuts": concatenate_parts(all_cuts),
        "sloped": np.array([shape.slope is not None for shape in shapes], bool),
        "f": concatenate_parts([shape.f for shape in shapes]),
        "at": concatenate_parts([shape.centers for shape in shapes]),
        "slope": concatenate_parts([shape.slope for shape in shapes]),
    }


def from_shape_arrays(arrays: NamedArrays) -> list[Shape]:
    """Invert `to_shape_arrays`."""
    offsets = dict.fromkeys(arrays, 0)

    def read_next(name: str, count: int) -> Any:
        offsets[name] += count
        return arrays[name][offsets[name] - count : offsets[name]]

    shapes = []
    for axis_count, has_slope in zip(arrays["axes"].tolist(), arrays["sloped"], strict=True):
        features = tuple(read_next("features", axis_count).tolist())
        cuts = tuple(read_next("cuts", count) for count in read_next("cut_counts", axis_count))
        bin_count = int(np.prod([len(axis_cuts) + 2 for axis_cuts in cuts]))
        centers = read_next("at", bin_count) if has_slope else None
        slope = read_next("slope", bin_count) if has_slope else None
        shapes.append(
            Shape(features, cuts, read_next("f", bin_count), centers=centers, slope=slope)
        )
    return shapes
