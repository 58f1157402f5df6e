"""The split of contributions into the Information, Density and Missingness channels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from triad_mlflow.core.arrays import Bools, Flags, Floats, Ints, divide_or_nan
from triad_mlflow.core.support import COMBINATION, LOW_DATA, MISSING, OOV, SPARSE
from triad_mlflow.core.terms import Term

CHANNELS = ("I", "D", "M")
# The values of the `cause` output column, which says why a support weight is low.
CAUSES = ("", "outside", "thin", "combination", "unstable")

_LOW_WEIGHT = 0.5
_UNSTABLE = CAUSES.index("unstable")
_FLAG_CAUSES = {OOV: "outside", COMBINATION: "combination", SPARSE: "thin"}  # By priority.
_CAUSE_BY_FLAGS = np.select(
    [np.arange(256) & flag > 0 for flag in _FLAG_CAUSES],
    [CAUSES.index(cause) for cause in _FLAG_CAUSES.values()],
    _UNSTABLE,
).astype(np.int8)


class Channels(NamedTuple):
    """Three arrays that add up to the contributions."""

    I: Floats
    D: Floats
    M: Floats


@dataclass(frozen=True)
class Attribution:
    """Contributions `f`, support weights `w` and flags, of shape (features or terms, rows)."""

    f: Floats
    w: Floats
    flags: Flags
    # Set where features take their terms' channels, which `w * f` would not reproduce.
    explicit_channels: Channels | None = None
    region_matches: Ints | None = None  # Pairs of a row index and a sparse region's index.
    replica_totals: Floats | None = None  # Shape (replicas, rows), if already computed.

    @cached_property
    def is_missing(self) -> Bools:
        """Which values are missing."""
        return np.asarray(self.flags & MISSING != 0)

    @cached_property
    def is_oov(self) -> Bools:
        """Which values are out of the training range, or unseen categories."""
        return np.asarray(self.flags & OOV != 0)

    @cached_property
    def channels(self) -> Channels:
        """I, D and M, each with the shape of `f`."""
        if self.explicit_channels is not None:
            return self.explicit_channels
        supported = self.w * self.f
        missingness = np.where(self.is_missing, supported, 0.0)
        return Channels(supported - missingness, self.f - supported, missingness)

    @cached_property
    def totals(self) -> Floats:
        """The signed sums of I, D and M over the features, of shape (3, rows)."""
        return np.array([channel.sum(axis=0) for channel in self.channels])

    @cached_property
    def magnitudes(self) -> Floats:
        """The sums of |I|, |D| and |M| over the features, of shape (3, rows)."""
        return np.array([np.abs(channel).sum(axis=0) for channel in self.channels])

    @property
    def mass(self) -> Floats:
        """The sums of |I|, |D| and |M| over the rows, of shape (3, features)."""
        return np.array([np.abs(channel).sum(axis=1) for channel in self.channels])

    @property
    def epistemic_score(self) -> Floats:
        """Each row's sum of |D| and |M|."""
        return np.asarray(self.magnitudes[1] + self.magnitudes[2])

    @property
    def signed_epistemic_score(self) -> Floats:
        """Each row's sum of D and M."""
        return np.asarray(self.totals[1] + self.totals[2])

    @property
    def knowledge_ratio(self) -> Floats:
        """Each row's sum of |I|, as a fraction of its sum of |I|, |D| and |M|."""
        return divide_or_nan(self.magnitudes[0], self.magnitudes.sum(axis=0))

    def find_causes(self) -> Ints:
        """Return an index into `CAUSES` for each value, which is 0 unless its weight is low."""
        return np.asarray(_CAUSE_BY_FLAGS[self.flags] * (self.w < _LOW_WEIGHT))


def find_causes_with_interactions(
    attribution: Attribution,
    x: Floats,
    terms: Sequence[Term],
    attribute_terms: Callable[[Floats], Attribution],
) -> Ints:
    """Return `find_causes`, with "combination" where D comes from interactions with rare values."""
    causes = attribution.find_causes()
    if all(len(term.features) == 1 for term in terms):
        return causes
    row_indices = np.flatnonzero((attribution.flags & LOW_DATA).any(axis=0))
    by_term = attribute_terms(np.ascontiguousarray(x[:, row_indices]))
    allocation = np.zeros((len(x), len(terms)))
    for index, term in enumerate(terms):
        allocation[list(term.features), index] = 1 / len(term.features)
    density = np.abs(by_term.channels.D)
    is_from_rare_values = allocation @ np.where(by_term.flags & LOW_DATA, density, -density) > 0
    is_combination = (causes[:, row_indices] == _UNSTABLE) & is_from_rare_values
    features, indices = np.nonzero(is_combination)
    causes[features, row_indices[indices]] = CAUSES.index("combination")
    return causes
