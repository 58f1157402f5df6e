"""One row's path from the intercept to its score, as plain data for any renderer."""

from typing import Any

import numpy as np

from triad_mlflow.core.arrays import Floats, Ints
from triad_mlflow.core.attribution import CHANNELS, Attribution
from triad_mlflow.core.validation import validate_choice
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.models.contracts import ScoredRows


def compute_waterfall(
    state: ExplainerState,
    scored: ScoredRows,
    attribution: Attribution,
    row: int,
    max_features: int,
    channel: str | None,
    show_values: bool,
) -> dict[str, Any]:
    """Return the axis and the steps: the largest features, all others, and any calibration."""
    channels = np.array([values[:, row] for values in attribution.channels]).T
    selected, others = _select_features(attribution.f[:, row], channels, max_features, channel)
    transform = state.model.output_transform
    scores = scored.scores[:, [row]]
    output = transform.compute_output(scores)
    scale = state.point_scale
    points = float(scale.convert_rows(scored.score[[row]], output)[0]) if scale else None
    rate = scale.points_per_unit if scale else None
    if scale and rate:  # The axis is in points if the score converts to them.
        start = float(scale.convert_score(np.array(state.engine.intercept)))
        cutoff = float(scale.convert_output(np.array(state.cutoff, float)))
    else:
        start = float(state.engine.intercept)
        cutoff = (
            np.nan if state.cutoff is None else float(transform.invert_output(state.cutoff, scores))
        )
    steps: list[dict[str, Any]] = []

    def add_step(kind: str, name: str, features: Any, value: str | None = None) -> None:
        amounts = channels[features].sum(axis=0) * (rate or 1.0)
        step_start = steps[-1]["end"] if steps else start
        end = points if kind == "calibration" else step_start + amounts.sum()
        is_unseen = bool(attribution.is_oov[features, row].any())
        step = {"kind": kind, "name": name, "value": value, "unseen": is_unseen}
        steps.append(step | dict(zip(CHANNELS, amounts, strict=True), start=step_start, end=end))

    for j in selected.tolist():
        column = state.model.schema.columns[j]
        value = column.format_encoded_value(scored.batch.x[j, row]) if show_values else None
        add_step("feature", column.name, [j], value)
    if len(others):
        add_step("others", f"other ({len(others)})", others)
    if scale and rate and scale.affine_map is None:
        add_step("calibration", "calibration", [])
    classes = state.model.target.classes
    return {
        "start": start,
        "end": points if rate else float(scores.mean()),
        "cutoff": None if np.isnan(cutoff) else cutoff,
        "units": "points" if rate else transform.units,
        "steps": steps,
        "right_is_worse": state.policy and state.policy.adverse_sign * (rate or 1.0) > 0,
        "output": output[0],
        "output_cutoff": state.cutoff,
        "label": classes and str(classes[1]),
        "points": points,
        "approximate": state.is_approximate,
    }


def _select_features(
    f: Floats, channels: Floats, max_features: int, channel: str | None
) -> tuple[Ints, Ints]:
    """Return the features that get their own step and the others, each by descending |f|."""
    if max_features < 1:
        raise ValueError(f"max_features must be at least 1; got {max_features}.")
    order = np.argsort(-np.abs(f), kind="stable")
    preferred = order[:0]
    if channel is not None:
        validate_choice("channel", channel, CHANNELS)
        sizes = np.abs(channels[:, CHANNELS.index(channel)])
        preferred = np.argsort(-sizes, kind="stable")[
            : min(np.count_nonzero(sizes), (max_features + 1) // 2)
        ]
    is_selected = np.isin(order, list(dict.fromkeys([*preferred, *order]))[:max_features])
    return order[is_selected], order[~is_selected]
