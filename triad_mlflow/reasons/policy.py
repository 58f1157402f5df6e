"""Which decisions are adverse, how their reasons are selected, and the scale of points."""

import math
from dataclasses import KW_ONLY, asdict, dataclass
from functools import cached_property
from numbers import Integral, Real
from typing import Any, Literal, get_args

import numpy as np

from triad_mlflow.core.arrays import Bools, Floats, Ints
from triad_mlflow.core.links import Link, OutputTransform, to_finite_score
from triad_mlflow.core.validation import validate_choice
from triad_mlflow.data.yaml_config import ConfigSource
from triad_mlflow.reasons.codebook import CodeBook

Orientation = Literal["higher_is_better", "lower_is_better"]
Baseline = Literal["population", "near_cutoff"]
_PROBE_SCORES = np.linspace(-3, 3, 25)


@dataclass(frozen=True)
class Points:
    """The scale of a scorecard.

    Args:
        score: The number of points at the reference odds.
        odds: The reference odds, as good outcomes per bad one.
        pdo: The points that are added each time that the odds double.

    Raises:
        ValueError: A value is not finite, or `odds` or `pdo` is not positive.
    """

    score: float
    odds: float
    pdo: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            is_finite = isinstance(value, Real) and math.isfinite(value)
            if not is_finite or (name != "score" and value <= 0):
                kind = "finite" if name == "score" else "positive"
                raise ValueError(f"The {name} of Points must be a {kind} number; got {value!r}.")
            object.__setattr__(self, name, float(value))


@dataclass(frozen=True)
class ReasonPolicy:
    """How adverse-action reasons are selected.

    Args:
        orientation: Whether a higher or a lower output is better for the applicant. For the
            probability of default it is "lower_is_better".
        cutoff: On the output scale. An output at or above it counts as high. With a cutoff, only
            adverse decisions get reasons.
        baseline: Whom an applicant is compared with: "population" for all training rows, or
            "near_cutoff" for those who just passed.
        codebook: A YAML path, the same structure as a mapping, or `{feature: text}`.
        k: The maximum number of reasons per row.
        theta_abs: The smallest shortfall that is cited, on the score's scale. By default 0.05, or
            5% of the score's standard deviation under the identity link.
        theta_rel: The fraction of D and M from which a reason belongs to group B.
        points: A scale of points, for a model that predicts a probability.

    Raises:
        ValueError: An argument is out of range, or the code book is invalid.
    """

    orientation: Orientation
    _: KW_ONLY
    cutoff: float | None = None
    baseline: Baseline = "population"
    codebook: ConfigSource | CodeBook | None = None
    k: int = 4
    theta_abs: float | None = None
    theta_rel: float = 0.5
    points: Points | None = None

    def __post_init__(self) -> None:
        validate_choice("orientation", self.orientation, get_args(Orientation))
        validate_choice("baseline", self.baseline, get_args(Baseline))
        if not isinstance(self.k, Integral) or self.k < 1:
            raise ValueError(f"k must be an integer of at least 1; got {self.k!r}.")
        object.__setattr__(self, "k", int(self.k))
        for name, low, high in [
            ("cutoff", -np.inf, np.inf),
            ("theta_abs", 0, np.inf),
            ("theta_rel", 0, 1),
        ]:
            value = getattr(self, name)
            if value is None and name != "theta_rel":
                continue
            if not (
                isinstance(value, Real) and math.isfinite(value) and low <= float(value) <= high
            ):
                raise ValueError(
                    f"{name} must be a finite number in [{low}, {high}]; got {value!r}."
                )
            object.__setattr__(self, name, float(value))
        if self.baseline == "near_cutoff" and self.cutoff is None:
            raise ValueError("baseline='near_cutoff' needs a cutoff.")
        if not isinstance(self.points, Points | None):
            raise ValueError(f"points must be Points(score, odds, pdo); got {self.points!r}.")
        if self.codebook is not None:
            object.__setattr__(self, "codebook", CodeBook.from_source(self.codebook))

    @property
    def parsed_codebook(self) -> CodeBook | None:
        """The `codebook`, with the type that it has after construction."""
        return self.codebook if isinstance(self.codebook, CodeBook) else None

    @property
    def settings(self) -> dict[str, Any]:
        """All fields except the code book, as JSON."""
        settings = {name: value for name, value in vars(self).items() if name != "codebook"}
        return settings | {"points": self.points and asdict(self.points)}

    @property
    def adverse_sign(self) -> float:
        """1 if a higher score is worse for the applicant, and otherwise -1."""
        return 1.0 if self.orientation == "lower_is_better" else -1.0

    def validate_link(self, output_link: Link) -> None:
        """Raise ValueError if the cutoff or the points do not suit a model's output scale."""
        if self.points and output_link != "logit":
            raise ValueError(
                "Points represent odds, so they need a model of a probability. Omit points."
            )
        if self.cutoff is None or output_link == "identity":
            return
        if self.cutoff <= 0 or (output_link == "logit" and self.cutoff >= 1):
            scale = (
                "a probability between 0 and 1" if output_link == "logit" else "a positive amount"
            )
            raise ValueError(
                f"The cutoff is on the model's output scale, {scale}; got {self.cutoff}."
            )

    def is_adverse(self, output: Floats) -> Bools:
        """Return whether each output is on the adverse side of the cutoff."""
        assert self.cutoff is not None
        return np.asarray((output >= self.cutoff) == (self.adverse_sign > 0))

    def select_rows(self, output: Floats) -> Ints:
        """Return the indices of the rows that get reasons."""
        if self.cutoff is None:
            return np.arange(len(output))
        return np.flatnonzero(self.is_adverse(output))


@dataclass(frozen=True)
class PointScale:
    """Converts one model's results to points, which follow the served probability."""

    points: Points
    adverse_sign: float
    output_transform: OutputTransform

    def convert_rows(self, score: Floats, output: Floats) -> Floats:
        """Return each row's points, from its score where that is more precise."""
        return self.convert_output(output) if self.affine_map is None else self.convert_score(score)

    def convert_output(self, output: Floats) -> Floats:
        """Return the points of a served probability."""
        return self._convert_log_odds(to_finite_score("logit", output))

    def convert_score(self, score: Floats) -> Floats:
        """Return the points before any nonlinear calibration. It needs `points_per_unit`."""
        slope, offset = self.affine_map or (1.0, 0.0)
        return self._convert_log_odds(slope * score + offset)

    @property
    def points_per_unit(self) -> float | None:
        """The points per unit of the score, or None if that is not a log-odds, as in a forest."""
        if self.affine_map is None and self.output_transform.link != "logit":
            return None
        return self._points_per_log_odds * (self.affine_map[0] if self.affine_map else 1.0)

    @cached_property
    def affine_map(self) -> tuple[float, float] | None:
        """The slope and offset from the score to the served log-odds, or None if nonlinear."""
        if self.output_transform.is_canonical:
            return 1.0, 0.0
        if self.output_transform.member_count > 1:
            return None
        log_odds = to_finite_score(
            "logit", self.output_transform.compute_output(_PROBE_SCORES[None])
        )
        slope, offset = np.polyfit(_PROBE_SCORES, log_odds, 1)
        is_affine = slope > 1e-6 and np.allclose(slope * _PROBE_SCORES + offset, log_odds, 0, 1e-9)
        return (float(slope), float(offset)) if is_affine else None

    @property
    def _points_per_log_odds(self) -> float:
        return -self.adverse_sign * self.points.pdo / math.log(2)

    def _convert_log_odds(self, log_odds: Floats) -> Floats:
        at_even_odds = self.points.score - self.points.pdo * math.log2(self.points.odds)
        return at_even_odds + self._points_per_log_odds * log_odds
