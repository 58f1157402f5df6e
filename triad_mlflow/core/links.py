"""Link functions, and the transform from a model's additive score to its served output."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy import special

from triad_mlflow.core.arrays import Floats

Link: TypeAlias = Literal["logit", "log", "identity"]

SCORE_UNITS: dict[Link, str] = {
    "logit": "log-odds",
    "log": "log of the prediction",
    "identity": "units of the target",
}
_MIN_PROBABILITY = 1e-6


def to_output(link: Link, score: Floats) -> Floats:
    """Apply the inverse of `link` to a score."""
    if link == "identity":
        return score
    return np.asarray(special.expit(score) if link == "logit" else np.exp(score))


def to_score(link: Link, output: Floats) -> Floats:
    """Apply `link` to an output."""
    if link == "identity":
        return output
    return np.asarray(special.logit(output) if link == "logit" else np.log(output))


def to_finite_score(link: Link, output: Floats) -> Floats:
    """Apply `link` to an output, first clipping a probability away from 0 and 1."""
    if link == "logit":
        output = np.clip(output, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
    return to_score(link, output)


def compute_glm_variance(link: Link, mean: Floats) -> Floats | float:
    """Return the variance of an outcome with this `mean`, up to the dispersion factor."""
    if link == "logit":
        return mean * (1 - mean)
    return mean if link == "log" else 1.0


@dataclass(frozen=True)
class OutputTransform:
    """Maps scores of shape (members, rows) to outputs, and increases with every member's score.

    A model has one member, unless a calibrator averages several estimators.
    """

    link: Link

    @property
    def output_link(self) -> Link:
        """The link that suits the output, which is the logit for any probability."""
        return self.link

    @property
    def member_count(self) -> int:
        """The number of estimators whose scores are combined."""
        return 1

    @property
    def units(self) -> str:
        """The units of the score, such as "log-odds"."""
        return SCORE_UNITS[self.link]

    @property
    def is_canonical(self) -> bool:
        """Whether the score is simply `output_link` applied to the output."""
        return self.units == SCORE_UNITS[self.output_link]

    def compute_output(self, scores: Floats) -> Floats:
        """Return the served output of each row."""
        return to_output(self.link, scores[0])

    def invert_output(self, output: float, scores: Floats) -> float:
        """Return the mean score at which the row with these `scores` has `output`; NaN if none."""
        return float(to_score(self.link, np.array(output)))

    def transform_target(self, y: Floats) -> Floats:
        """Return the outcomes on the scale on which the estimator was fitted."""
        return y
