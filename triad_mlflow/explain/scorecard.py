"""An exact model as a table of points."""

from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Floats, sum_by_group
from triad_mlflow.core.binning import add_point_bins, assign_bins, count_bins, get_bin_starts
from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.terms import Term
from triad_mlflow.data.rows import Rows
from triad_mlflow.data.text import format_values
from triad_mlflow.explain.audit import describe_bins
from triad_mlflow.explain.state import ExplainerState

BASE_TERM = "(base)"
_FIRST_COLUMNS = ["term", "feature", "bin", "lower", "upper", "n", "points"]
_TOLERANCE = 1e-6


class NoScorecardError(ValueError):
    """No table adds up to the model's points."""


class _Bins(NamedTuple):
    """One term of the scorecard. A bin's effect is `f`, plus any `slope` times the value."""

    cuts: tuple[Floats, ...]
    row_counts: Floats
    f: Floats
    slope: Floats | None = None

    def compute_effect(self, values: Floats) -> Floats:
        bins = assign_bins(self.cuts[0], values)
        return self.f[bins] + (0 if self.slope is None else self.slope[bins] * values)


def create_scorecard(state: ExplainerState) -> pd.DataFrame:
    """Return the base points and those of each bin, or raise NoScorecardError."""
    scale = state.point_scale
    terms = state.statistics.terms
    if scale is None:
        raise NoScorecardError("The model has no score scale. Give its ReasonPolicy `points`.")
    if terms is None:
        raise NoScorecardError("Only a model that is explained exactly has a scorecard.")
    rate = scale.points_per_unit
    if scale.affine_map is None or rate is None:
        raise NoScorecardError(
            "The calibration is not linear in the score, so no scorecard adds up to the points. "
            "Use one model of log-odds, with no calibration or a sigmoid one."
        )
    all_bins = [
        _simplify_term(term, state.statistics.histograms[term.features[0]]) for term in terms
    ]
    _validate_probed_terms(state, list(zip(terms, all_bins, strict=True)))

    base_points = scale.convert_score(np.array([state.engine.intercept]))
    frames = [pd.DataFrame({"term": BASE_TERM, "feature": [None], "points": base_points})]
    for name, term, bins in zip(state.term_names, terms, all_bins, strict=True):
        columns = describe_bins(state, term.features, bins.cuts)
        columns |= {"term": name, "n": bins.row_counts, "points": rate * bins.f + 0.0}
        if bins.slope is not None:
            columns["per_unit"] = rate * bins.slope + 0.0  # Adding 0.0 turns -0.0 into 0.0.
        frame = pd.DataFrame(columns)[~np.isnan(bins.f)]
        frames.append(frame.astype({key: object for key in columns if key.startswith("feature")}))
    table = pd.concat(frames, ignore_index=True)
    return table.reindex(
        columns=_FIRST_COLUMNS + [name for name in table if name not in _FIRST_COLUMNS]
    )


def _simplify_term(term: Term, histogram: Histogram) -> _Bins:
    """Return a numeric term as one line, or with neighboring bins of equal effect merged."""
    if len(term.features) > 1 or histogram.n_levels is not None:
        return _Bins(term.cuts, term.n, term.f)
    if term.slope is not None:
        return _to_linear_bins(term, histogram.codes)
    differs = ~(np.abs(np.diff(term.f[1:])) <= 1e-12 * np.nanmax(np.abs(term.f)))
    starts = np.flatnonzero(np.r_[True, True, differs])
    return _Bins((term.cuts[0][differs],), np.add.reduceat(term.n, starts), term.f[starts])


def _to_linear_bins(term: Term, missing_codes: Floats) -> _Bins:
    """Extend the line of the largest ordinary bin, with a separate bin for each missing value."""
    assert term.centers is not None
    assert term.slope is not None
    missing_bins = np.append(0, assign_bins(term.cuts[0], missing_codes))
    largest = np.argmax(np.where(np.isin(np.arange(len(term.n)), missing_bins), -1, term.n))
    cuts = add_point_bins(np.empty(0), missing_codes.tolist())
    slope = np.full(count_bins(cuts), term.slope[largest])
    f = term.f[largest] - slope * term.centers[largest]
    new_missing_bins = np.append(0, assign_bins(cuts, missing_codes))
    f[new_missing_bins] = term.f[missing_bins]
    slope[new_missing_bins] = 0.0
    row_counts = sum_by_group(assign_bins(cuts, get_bin_starts(term.cuts[0])), term.n, len(f))
    return _Bins((cuts,), row_counts, f, slope)


def _validate_probed_terms(state: ExplainerState, pairs: list[tuple[Term, _Bins]]) -> None:
    """Compare the table with a pipeline itself, since its terms only approximate its effects."""
    histograms = state.statistics.histograms
    names = state.model.schema.names
    input_count = len(state.model.inputs.columns)
    numeric = {
        term.features[0]: (term, bins)
        for term, bins in pairs
        if term.within_variance is not None and histograms[term.features[0]].n_levels is None
    }
    if derived := [
        names[j] for j, (_, bins) in numeric.items() if j >= input_count and bins.slope is None
    ]:
        raise NoScorecardError(
            f"Cannot create a scorecard: the bin edges of {format_values(derived)} are known only "
            "to lie between two training values. Compute each derived feature before the pipeline, "
            "as an input column."
        )
    probed = _probe_effects(state, [j for j in numeric if j < input_count])
    inexact = []
    for j, (term, bins) in numeric.items():
        values, f = probed.get(j, np.empty((2, 0)))
        if term.centers is not None:
            ordinary = np.setdiff1d(
                np.flatnonzero(term.n[1:]) + 1, assign_bins(term.cuts[0], histograms[j].codes)
            )
            values = np.append(values, term.centers[ordinary])
            f = np.append(f, term.f[ordinary])
        if not np.allclose(bins.compute_effect(values), f, _TOLERANCE, 10 * _TOLERANCE):
            inexact.append(names[j])
    if inexact:
        raise NoScorecardError(
            f"The effect of {format_values(inexact)} is neither a straight line nor steps, so no "
            "table gives its points exactly. Bin it, or declare a special value as a missing code."
        )


def _probe_effects(state: ExplainerState, features: list[int]) -> dict[int, Floats]:
    """Return each feature's values and effects, beyond the training range too if those score."""
    predictor = state.model.predictor
    if not features or not len(predictor.examples):
        return {}
    for extrapolation in (1.0, 0.0):
        probes = {
            j: _get_probe_values(state.statistics.histograms[j], extrapolation) for j in features
        }
        x = np.repeat(predictor.examples.x[:, :1], max(map(len, probes.values())), axis=1)
        for j, values in probes.items():
            x[j, : len(values)] = values
        with suppress(ValueError):
            f = state.engine.compute_attribution(predictor.score_rows(Rows(x)).batch).f
            return {j: np.array([values, f[j, : len(values)]]) for j, values in probes.items()}
    return {}


def _get_probe_values(histogram: Histogram, extrapolation: float) -> Floats:
    if not len(histogram.counts):
        return histogram.codes
    ends = np.array([histogram.minimum, histogram.maximum])
    values = np.r_[
        ends + extrapolation * histogram.spread * np.array([-1, 1]),
        np.clip(histogram.round_values, *ends),
    ]
    # Rounded to 32 bits, as some models would read them.
    return np.append(values.astype(np.float32).astype(np.float64), histogram.codes)
