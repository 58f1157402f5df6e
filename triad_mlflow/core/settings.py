"""The options and constants of the method. Each model stores its own values."""

from dataclasses import dataclass, replace
from typing import Literal, get_args

import numpy as np

from triad_mlflow.core.validation import validate_choice

Weights = Literal["calibrated", "plain"]
TauMethod = Literal["mom", "mle"]
PairSplit = Literal["aware", "half"]


@dataclass(frozen=True)
class Settings:
    """The user's options for the support weight, as documented on `TriadExplainer`."""

    weights: Weights = "calibrated"
    tau_method: TauMethod = "mom"
    pair_split: PairSplit = "aware"
    lam: float = 1.0

    def __post_init__(self) -> None:
        validate_choice("weights", self.weights, get_args(Weights))
        validate_choice("tau_method", self.tau_method, get_args(TauMethod))
        validate_choice("pair_split", self.pair_split, get_args(PairSplit))
        if not 0 <= self.lam < np.inf:
            raise ValueError(f"lam must be a finite number of at least 0; got {self.lam!r}.")

    @property
    def is_calibrated(self) -> bool:
        """Whether `weights` is "calibrated"."""
        return self.weights == "calibrated"


@dataclass(frozen=True)
class Constants:
    """The tuning constants of the support weight, the flip probability and reasons."""

    # The degrees of freedom with which a replica variance is pulled towards the term's mean.
    prior_degrees: float = 12.0
    # The fraction of the signal variance that is estimated from the contribution itself.
    local_signal_fraction: float = 0.1
    # How far the supported part moves from the model's contribution towards the replicas' mean.
    replica_mean_weight: float = 0.85
    # Low support discounts a contribution in full only while this times its square is below tau2.
    strong_effect_scale: float = 0.4
    # The local range is at most the radius that holds a quarter of the rows, divided by this.
    locality: float = 0.125
    # Support counts the rows that lie within the local range, divided by this, of a value.
    windows_per_range: float = 80.0
    # Support is 1 from `full_support_count` rows, or training rows / `full_support_divisor`.
    full_support_count: float = 10.0
    full_support_divisor: float = 250.0
    decay_per_range: float = 4.0
    # The factor on the support of a negative value in a feature that was never negative.
    negative_support: float = 0.0
    # The factor on the support of two values that lie in a sparse region.
    combination_support: float = 0.4
    # The variance of another fit's score, as a multiple of the variance across replicas.
    flip_variance: float = 2.0
    flip_prior_degrees: float = 4.0
    # The smallest shortfall that is cited: in log units, or else in standard deviations.
    min_shortfall: float = 0.05

    def adjust_for_proxy_sample(self, has_random_fits: bool) -> "Constants":
        """Rely less on the mean of replicas that were not fitted on the training rows.

        Their difference from the model includes the proxy sample's sampling error, which matters
        less if each fit is itself random.
        """
        return replace(self, replica_mean_weight=0.45 if has_random_fits else 0.3)

    def to_plain(self) -> "Constants":
        """Disable the refinements that `weights="plain"` omits."""
        return replace(
            self,
            prior_degrees=0.0,
            local_signal_fraction=0.0,
            replica_mean_weight=0.0,
            strong_effect_scale=0.0,
            locality=0.0,
            combination_support=1.0,
            negative_support=1.0,
        )
