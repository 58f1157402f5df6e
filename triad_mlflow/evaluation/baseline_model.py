"""The baseline (champion) model, with its predictions oriented like the candidate's.

Two models can use opposite labels for the same outcome. Such a baseline is called *inverted*.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Bools, Floats, divide_or_nan
from triad_mlflow.core.statistics import Z_95, Interval
from triad_mlflow.data.levels import Level, Levels
from triad_mlflow.data.text import format_value
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.reasons.policy import ReasonPolicy

# "outputs" are on the candidate's scale, whereas "scores" only rank the rows. These are stored.
PredictionKind = Literal["outputs", "labels", "scores"]
Classes = tuple[Level, Level]

_MIN_INFERENCE_ROW_COUNT = 30
_SIGNIFICANT_Z = 3
_NO_CUTOFF = "baseline_cutoff cannot apply, since the evaluated model has no cutoff. Omit it."


@dataclass
class ExternalBaseline:
    """An MLflow model of another flavor, which has no channels or reasons.

    `prediction_kind` and `is_inverted` are inferred from the first batch of predictions.
    """

    description: str
    digest: str
    column_types: Mapping[str, str]  # By input column; "" if the type is unknown.
    predict: Callable[[pd.DataFrame], Any]  # Returns one value or label per row.
    classes: Classes | None = None  # Set if it is known to predict the second one's probability.
    cutoff: float | None = None
    notes: list[str] = field(default_factory=list)  # Assumptions to show in the report.
    prediction_kind: PredictionKind | None = None
    is_inverted: bool = False

    def predict_batch(
        self, frame: pd.DataFrame, candidate: TriadExplanation, y: Floats
    ) -> tuple[Floats, Bools | None]:
        """Return values oriented like the candidate's output, and which rows are declined."""
        state = candidate.state
        predictions = pd.Series(self.predict(frame)).infer_objects()
        if len(predictions) != len(frame) or predictions.isna().any():
            raise ValueError(
                f"The baseline must return one value for each row; got {predictions.count()} "
                f"non-missing values for {len(frame)} rows."
            )
        if self.prediction_kind is None:
            self._infer_prediction_kind(predictions, state.model.target.classes)
            self._validate_cutoff(state)
            if state.model.target.classes:
                self._infer_orientation(self._to_values(predictions, state), candidate.output, y)
        values = self._to_values(predictions, state)
        return values, self._find_declined_rows(values, state)

    def _to_values(self, predictions: "pd.Series[Any]", state: ExplainerState) -> Floats:
        if self.prediction_kind == "labels":
            values = state.model.target.encode_labels(predictions, len(predictions))
        else:
            values = predictions.to_numpy(np.float64)
        if not self.is_inverted:
            return values
        return -values if self.prediction_kind == "scores" else 1 - values

    def _infer_prediction_kind(
        self, predictions: "pd.Series[Any]", candidate_classes: Classes | None
    ) -> None:
        """Set `prediction_kind` and `is_inverted` from a batch of the baseline's predictions."""
        if self.classes is not None:
            self.is_inverted = _has_swapped_classes(candidate_classes, self.classes)
            self.prediction_kind = "outputs"
        elif candidate_classes and all(
            map(Levels(candidate_classes).has_match, predictions.unique().tolist())
        ):
            self.prediction_kind = "labels"
        elif predictions.dtype.kind not in "fiu":
            raise ValueError(
                f"The baseline predicts {format_value(predictions.iloc[0])}, which is neither a "
                "number nor one of the model's labels. Use a baseline with the same target."
            )
        elif not candidate_classes:
            self.prediction_kind = "outputs"
        elif len(predictions) < _MIN_INFERENCE_ROW_COUNT:
            raise ValueError(
                "The baseline does not declare which class it scores, and inferring that requires "
                f"a batch of {_MIN_INFERENCE_ROW_COUNT} rows; got {len(predictions)}. Pass more "
                "rows."
            )
        else:
            self.prediction_kind = "outputs" if predictions.between(0, 1).all() else "scores"

    def _validate_cutoff(self, state: ExplainerState) -> None:
        if self.cutoff is None:
            return
        if state.cutoff is None:
            raise ValueError(_NO_CUTOFF)
        if self.prediction_kind == "labels":
            raise ValueError(
                "baseline_cutoff cannot apply, since the baseline gives only labels. Omit it."
            )
        if state.model.target.classes and self.prediction_kind == "outputs":
            _validate_probability_cutoff(self.cutoff)

    def _infer_orientation(self, values: Floats, candidate_output: Floats, y: Floats) -> None:
        """Set `is_inverted`. Outcomes take precedence, since the candidate may be the wrong one."""
        outcome_z = _compute_rank_correlation_z(values, y)
        candidate_z = _compute_rank_correlation_z(values, candidate_output)
        if self.classes is None and self.prediction_kind != "labels":
            self.is_inverted = (outcome_z if abs(outcome_z) > _SIGNIFICANT_Z else candidate_z) < 0
        elif outcome_z < -_SIGNIFICANT_Z:
            self.is_inverted = not self.is_inverted
            self.notes.append(
                "The outcomes show that its labels mean the opposite of this model's, so its "
                "predictions were inverted."
            )
        elif candidate_z < -_SIGNIFICANT_Z and outcome_z <= _SIGNIFICANT_Z:
            raise ValueError(
                "The baseline ranks the rows in the opposite order to the model, so its labels may "
                "be inverted. Pass rows with outcomes (target) to determine its orientation."
            )

    def _find_declined_rows(self, values: Floats, state: ExplainerState) -> Bools | None:
        policy = state.policy
        if policy is None or policy.cutoff is None:
            return None
        if self.prediction_kind == "scores":
            if self.cutoff is None:
                return None
            scores = -values if self.is_inverted else values
            is_high_adverse = (policy.adverse_sign > 0) != self.is_inverted
            return np.asarray((scores >= self.cutoff) == is_high_adverse)
        if self.cutoff is not None:
            policy = replace(policy, cutoff=convert_cutoff(self.cutoff, state, policy.adverse_sign))
        return policy.is_adverse(values)


def apply_baseline_cutoff(
    baseline: ExplainerState, cutoff: float, candidate: ExplainerState
) -> ExplainerState:
    """Return `baseline` with a new cutoff: for a classifier, the adverse class's probability."""
    target = baseline.model.target
    if candidate.policy is None or candidate.cutoff is None:
        raise ValueError(_NO_CUTOFF)
    if target.classes:
        _validate_probability_cutoff(cutoff)
    is_swapped = _has_swapped_classes(candidate.model.target.classes, target.classes)
    is_high_adverse = (candidate.policy.adverse_sign > 0) != is_swapped
    policy = baseline.policy or ReasonPolicy(
        "lower_is_better" if is_high_adverse else "higher_is_better"
    )
    # The reason baseline of marginal approvals is stored only for the original cutoff.
    cutoff = convert_cutoff(cutoff, baseline, policy.adverse_sign)
    policy = replace(policy, cutoff=cutoff, baseline="population")
    model = replace(baseline.model, target=replace(target, is_pos_label_guessed=False))
    return replace(baseline, model=model, policy=policy)


def convert_cutoff(cutoff: float, state: ExplainerState, adverse_sign: float) -> float:
    """Convert between the probability of the adverse class and of the model's class, either way."""
    return round(1 - cutoff, 15) if state.model.target.classes and adverse_sign < 0 else cutoff


def is_baseline_inverted(candidate: ExplainerState, baseline: ExplainerState) -> bool:
    """Return whether the models predict opposite outcomes, by reason policies or else by labels."""
    is_swapped = _has_swapped_classes(candidate.model.target.classes, baseline.model.target.classes)
    if candidate.model.target.classes and candidate.policy and baseline.policy:
        return candidate.policy.adverse_sign != baseline.policy.adverse_sign
    return is_swapped


def validate_baseline_orientation(baseline_auc: Interval, correlation_z: float) -> None:
    """Raise ValueError if the baseline's ranking opposes the outcomes, or else the candidate."""
    margin = (baseline_auc.high - baseline_auc.low) / 2
    auc_z = Z_95 * float(divide_or_nan(baseline_auc.value - 0.5, margin + 1e-12))
    opposes_outcomes = auc_z < -_SIGNIFICANT_Z
    matches_outcomes = auc_z > _SIGNIFICANT_Z
    if opposes_outcomes or (correlation_z < -_SIGNIFICANT_Z and not matches_outcomes):
        raise ValueError(
            "The baseline ranks the rows in the opposite order to the "
            f"{'outcomes' if opposes_outcomes else 'model'}, so its labels may be inverted. Give "
            "both models a reason policy with the correct orientation, and pass outcomes."
        )


def _has_swapped_classes(candidate: Classes | None, baseline: Classes | None) -> bool:
    """Return whether the classes are in opposite order. Raise ValueError if they differ."""
    indices = [Levels(candidate or ()).find_index(label) for label in baseline or ()]
    if indices not in ([[0, 1], [1, 0]] if candidate else [[]]):
        raise ValueError(
            f"The baseline predicts a different target (classes {baseline}) from the model "
            f"(classes {candidate}). Use a baseline with the same target."
        )
    return indices == [1, 0]


def _compute_rank_correlation_z(first: Floats, second: Floats) -> float:
    """Return Spearman's correlation in standard errors, over the rows without NaN."""
    ranks = pd.DataFrame({"first": first, "second": second}).dropna().rank()
    return float(np.nan_to_num(ranks.corr().to_numpy()[0, 1]) * np.sqrt(len(ranks)))


def _validate_probability_cutoff(cutoff: float) -> None:
    if not 0 < cutoff < 1:
        raise ValueError(f"baseline_cutoff must be a probability between 0 and 1; got {cutoff}.")
