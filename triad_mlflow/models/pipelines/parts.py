"""The parts of a served model: steps, estimators, and the transform of their scores."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special
from typing_extensions import override

from triad_mlflow.core.arrays import Floats
from triad_mlflow.core.links import Link, OutputTransform, to_output
from triad_mlflow.models.adapters.base import EstimatorAdapter, StandaloneAdapter
from triad_mlflow.models.pipelines.steps import Step, is_sampler

_BISECTION_STEPS = 60


@dataclass(frozen=True)
class Member:
    """One estimator, with the steps that it does not share with the other members."""

    steps: Sequence[Step]
    adapter: EstimatorAdapter


@dataclass(frozen=True)
class PipelineParts:
    """Private copies of a model's parts. Only a calibrator that averages has several members."""

    shared_steps: Sequence[Step]
    members: Sequence[Member]
    calibrators: Sequence[Any] = ()
    margin_scale: float | None = None  # See `_CalibratedOutput`.
    target_transformer: Any = None
    cv: Any = None  # The splitter that chose each member's training rows.
    source_estimator: Any = None  # The user's own estimator object.

    @property
    def adapter(self) -> EstimatorAdapter:
        """The first member's adapter. All members are of one library."""
        return self.members[0].adapter

    @property
    def is_bare(self) -> bool:
        """Whether the model is one estimator, with no steps and no output transform."""
        return not (self.get_steps(0) or self.calibrators) and self.target_transformer is None

    @property
    def standalone(self) -> StandaloneAdapter | None:
        """The adapter, if it reads the input columns itself."""
        adapter = self.adapter
        return adapter if isinstance(adapter, StandaloneAdapter) and adapter.is_standalone else None

    @property
    def has_sampler(self) -> bool:
        """Whether a step resamples the training rows."""
        return any(map(is_sampler, self.get_steps(0)))

    @property
    def prediction_steps(self) -> list[Step]:
        """The first member's steps, without samplers."""
        return [step for step in self.get_steps(0) if not is_sampler(step)]

    @property
    def input_names(self) -> Sequence[Any] | None:
        """The input column names that the first step or the estimator recorded, if any."""
        if not self.prediction_steps:
            return self.adapter.feature_names
        step = self.prediction_steps[0]
        return getattr(step, "feature_names_in_", getattr(step, "variable_names", None))

    @property
    def output_transform(self) -> OutputTransform:
        """The function from the members' scores to the served output."""
        adapter = self.adapter
        if self.calibrators:
            return _CalibratedOutput(adapter.link, adapter, self.calibrators, self.margin_scale)
        if self.target_transformer is not None:
            return _TransformedTargetOutput(adapter.link, adapter, self.target_transformer)
        return _EstimatorOutput(adapter.link, adapter)

    @property
    def description(self) -> str:
        """The kind of model, such as "Calibrated LightGBM in a pipeline"."""
        text = self.adapter.description
        if self.calibrators:
            text = f"Calibrated {text}"
        if self.prediction_steps:
            text += " in a pipeline"
        if self.target_transformer is not None:
            text += " on a transformed target"
        return text

    def get_steps(self, member_index: int) -> list[Step]:
        """Return all steps before a member's estimator."""
        return [*self.shared_steps, *self.members[member_index].steps]

    def get_storable_steps(self) -> dict[str, Any]:
        """Return all but the estimators, with None for samplers, which hold training rows."""

        def drop_samplers(steps: Sequence[Step]) -> list[Step]:
            return [None if is_sampler(step) else step for step in steps]

        return {
            "shared": drop_samplers(self.shared_steps),
            "members": [drop_samplers(member.steps) for member in self.members],
            "calibrators": list(self.calibrators),
            "target_transformer": self.target_transformer,
        }

    def with_steps(self, stored: Mapping[str, Any]) -> "PipelineParts":
        """Return a copy with the steps from `get_storable_steps`."""
        pairs = zip(stored["members"], self.members, strict=True)
        return replace(
            self,
            shared_steps=stored["shared"],
            members=[Member(steps, member.adapter) for steps, member in pairs],
            calibrators=stored["calibrators"],
            target_transformer=stored["target_transformer"],
        )


@dataclass(frozen=True)
class _EstimatorOutput(OutputTransform):
    """The estimator's own output, in the precision in which its library computes it."""

    adapter: EstimatorAdapter

    @property
    @override
    def output_link(self) -> Link:
        return "logit" if self.adapter.is_classifier else self.link

    @property
    @override
    def units(self) -> str:
        return self.adapter.units

    @override
    def compute_output(self, scores: Floats) -> Floats:
        return np.asarray(self._apply_inverse_link(scores[0]), np.float64)

    def _apply_inverse_link(self, score: Floats) -> Any:
        if not self.adapter.is_float32:
            return to_output(self.link, score)
        if self.link == "logit":
            return special.expit(score.astype(np.float32))
        return to_output(self.link, score).astype(np.float32)


@dataclass(frozen=True)
class _NumericallyInvertedOutput(_EstimatorOutput):
    """An output that is inverted by bisection, on an equal shift of every member's score."""

    @override
    def invert_output(self, output: float, scores: Floats) -> float:
        max_shift = 2 * (np.abs(scores).max() + (40 if self.output_link == "logit" else 1))
        low = -max_shift
        high = max_shift
        with np.errstate(all="ignore"):
            for _ in range(_BISECTION_STEPS):
                middle = (low + high) / 2
                if self.compute_output(scores + middle)[0] >= output:
                    high = middle
                else:
                    low = middle
        return float(scores.mean() + high) if abs(high) < 0.995 * max_shift else np.nan


@dataclass(frozen=True)
class _CalibratedOutput(_NumericallyInvertedOutput):
    """The mean of each member's calibrator, as `CalibratedClassifierCV` computes it."""

    calibrators: Sequence[Any]
    margin_scale: float | None  # None if the calibrators were fitted on probabilities.

    @property
    @override
    def units(self) -> str:
        units = f"{self.adapter.units} before calibration"
        return f"{units}, mean of {self.member_count} models" if self.member_count > 1 else units

    @property
    @override
    def member_count(self) -> int:
        return len(self.calibrators)

    @override
    def compute_output(self, scores: Floats) -> Floats:
        total = np.zeros(scores.shape[1])
        if not len(total):
            return total
        for calibrator, score in zip(self.calibrators, scores, strict=True):
            is_temperature_scaling = hasattr(calibrator, "beta_")
            if self.margin_scale is not None:
                response = score / self.margin_scale
            else:
                response = np.clip(self._apply_inverse_link(score), 0, 1)
                if is_temperature_scaling:
                    response = np.column_stack([1 - response, response])
            calibrated = calibrator.predict(response)
            total += calibrated[:, 1] if is_temperature_scaling else calibrated
        return np.minimum(total / len(self.calibrators), 1.0)


@dataclass(frozen=True)
class _TransformedTargetOutput(_NumericallyInvertedOutput):
    """The inverse of the transform that `TransformedTargetRegressor` applied to the target."""

    transformer: Any

    @property
    @override
    def output_link(self) -> Link:
        return "identity"

    @property
    @override
    def units(self) -> str:
        function = getattr(self.transformer, "func", None) or type(self.transformer)
        target = f"the target after {getattr(function, '__name__', 'its transform')}"
        return f"units of {target}" if self.link == "identity" else f"log of {target}"

    @override
    def compute_output(self, scores: Floats) -> Floats:
        return _apply_to_column(
            self.transformer.inverse_transform, self._apply_inverse_link(scores[0])
        )

    @override
    def transform_target(self, y: Floats) -> Floats:
        with np.errstate(all="ignore"):
            return _apply_to_column(self.transformer.transform, y)


def _apply_to_column(function: Callable[[Any], Any], values: Any) -> Floats:
    """Apply a transformer's method, which takes a column vector, to a one-dimensional array."""
    return np.ravel(function(values[:, None].copy()) if len(values) else values).astype(np.float64)
