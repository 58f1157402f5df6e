"""Champion and challenger: the candidate model against a baseline model, on the same rows."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy import special

from triad_mlflow.core.arrays import Bools, Floats
from triad_mlflow.core.links import SCORE_UNITS, Link, to_finite_score
from triad_mlflow.core.sketch import Sketch
from triad_mlflow.core.statistics import (
    UNKNOWN_INTERVAL,
    Interval,
    compute_auc_margin,
    compute_placements,
)
from triad_mlflow.evaluation.accumulator import Accumulator
from triad_mlflow.evaluation.baseline_model import (
    ExternalBaseline,
    convert_cutoff,
    is_baseline_inverted,
    validate_baseline_orientation,
)
from triad_mlflow.evaluation.features import (
    FeatureAccumulator,
    assign_drift_bins,
    build_drift_bins,
    get_max_psi,
)
from triad_mlflow.evaluation.metric_registry import METRICS, get_ratios
from triad_mlflow.evaluation.outcomes import OutcomeAccumulator, OutcomeSums, to_adverse_class
from triad_mlflow.evaluation.portfolio import (
    PortfolioAccumulator,
    Quantities,
    compute_ratios,
    compute_row_quantities,
    sum_quantities,
)
from triad_mlflow.evaluation.summary_types import Record, to_interval_record
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState

_SWAP_SETS = ("still_passing", "newly_adverse", "newly_passing", "still_adverse")


@dataclass(frozen=True)
class ComparisonAccumulator(Accumulator):
    """Differences between the two models' scores, decisions and reasons."""

    weighted_sums: dict[str, float]
    unweighted_sums: dict[str, float]
    moments: Floats  # (3, 3): summed products of 1, the baseline's value and the candidate's.
    baseline_outcomes: OutcomeAccumulator
    swap_sums: Floats  # `OutcomeSums` by swap set.
    # By both predictions: the sums of the baseline's, the candidate's and the outcome.
    prediction_pairs: Sketch
    # These are None for an external baseline.
    baseline_portfolio: PortfolioAccumulator | None = None
    baseline_features: FeatureAccumulator | None = None

    @classmethod
    def from_batch(
        cls,
        baseline: ExplainerState | ExternalBaseline,
        frame: pd.DataFrame,
        candidate: TriadExplanation,
        y: Floats,
        weights: Floats,
    ) -> Self:
        """Score `frame` with `baseline`, and compare it with the candidate's explanation."""
        if isinstance(baseline, ExternalBaseline):
            values, is_declined = baseline.predict_batch(frame, candidate, y)
            quantities = _compare_external_predictions(candidate, baseline, values, is_declined)
            is_output = baseline.prediction_kind == "outputs"
            return cls._from_values(values, is_output, candidate, y, weights, quantities)

        is_inverted = is_baseline_inverted(candidate.state, baseline)
        champion = TriadExplanation(baseline, baseline.model.encode_rows(frame))
        quantities = _compare_explanations(candidate, champion, is_inverted)
        values = 1 - champion.output if is_inverted else champion.output
        bins = assign_drift_bins(build_drift_bins(baseline), champion)
        return replace(
            cls._from_values(values, True, candidate, y, weights, quantities),
            baseline_portfolio=PortfolioAccumulator.from_explanation(
                champion, compute_row_quantities(champion), 1 - y if is_inverted else y, weights
            ),
            baseline_features=FeatureAccumulator.from_attribution(
                champion.attribution, bins, weights
            ),
        )

    @classmethod
    def _from_values(
        cls,
        values: Floats,
        is_output: bool,
        candidate: TriadExplanation,
        y: Floats,
        weights: Floats,
        quantities: Quantities,
    ) -> Self:
        """Accumulate the baseline's `values`, which are on the candidate's scale if `is_output`."""
        state = candidate.state
        is_labelled = ~np.isnan(y)
        baseline_predicted = to_adverse_class(state, values[is_labelled])
        predicted = to_adverse_class(state, candidate.output[is_labelled])
        observed = to_adverse_class(state, y[is_labelled])
        summands = OutcomeSums.from_rows(predicted, observed, weights[is_labelled])

        baseline_keys = baseline_predicted
        candidate_keys = predicted
        if state.model.target.classes:
            candidate_keys = special.logit(predicted)
            if is_output:
                baseline_keys = special.logit(baseline_predicted)
        pair_sums = [baseline_predicted * summands.weight, summands.predicted, summands.observed]

        memberships = [quantities.get(name, np.zeros(len(y))) for name in _SWAP_SETS]
        swap_indices = np.argmax(memberships, axis=0)
        design = np.array([np.ones(len(y)), values, candidate.output])
        quantities = {**quantities, "rows": np.ones(len(y))}
        return cls(
            weighted_sums=sum_quantities(quantities, weights),
            unweighted_sums={name: float(np.sum(column)) for name, column in quantities.items()},
            moments=design @ design.T,
            baseline_outcomes=OutcomeAccumulator.from_outputs(
                state, values, y, weights, is_probability=is_output
            ),
            swap_sums=summands.sum_by_bin(swap_indices[is_labelled], len(_SWAP_SETS)),
            prediction_pairs=Sketch.from_pairs(
                baseline_keys, candidate_keys, pair_sums, summands.weight
            ),
        )

    def build_summary(
        self,
        baseline: ExplainerState | ExternalBaseline,
        state: ExplainerState,
        metrics: dict[str, float],
        outcomes: OutcomeAccumulator,
    ) -> Record:
        """Return the summary's `baseline` section. The last three arguments are the candidate's."""
        if outcomes.is_binary:
            baseline_auc = self.baseline_outcomes.compute_auc()
            validate_baseline_orientation(baseline_auc, self._compute_correlation_z())
        if isinstance(baseline, ExternalBaseline):
            description = _describe_external_baseline(baseline, state)
            features = []
            baseline_metrics = compute_ratios(self.weighted_sums)
        else:
            assert self.baseline_features is not None
            assert self.baseline_portfolio is not None
            description = _describe_triad_baseline(baseline)
            features = self.baseline_features.build_summary(baseline, build_drift_bins(baseline))
            baseline_metrics = self.baseline_portfolio.build_summary(baseline)["metrics"]
            baseline_metrics["psi_max"] = get_max_psi(features)

        auc_change = None
        if outcomes.row_count and description["gives"] != "labels":
            if description["gives"] == "scores":
                baseline_metrics |= self.baseline_outcomes.compute_discrimination()
            else:
                baseline_metrics |= self.baseline_outcomes.compute_metrics()
            if outcomes.is_binary:
                auc_change = to_interval_record(self._compute_auc_change(outcomes))
        changes = {
            f"{name}_change": value - baseline_metrics[name]
            for name, value in metrics.items()
            if name in baseline_metrics
        }
        counts = self.unweighted_sums
        return description | {
            "own_cutoff": _get_adverse_cutoff(state),
            "counts": {
                name: {"rows": int(counts[numerator]), "of": int(counts[denominator])}
                for name, (numerator, denominator) in get_ratios("baseline").items()
                if METRICS[name].is_percentage and numerator in counts
            },
            "auc_change": auc_change,
            "swaps": self._summarize_swap_sets(outcomes),
            "units": SCORE_UNITS[_select_comparison_link(state, baseline)],
            "own_metrics": baseline_metrics,
            "metrics": compute_ratios(self.weighted_sums, "baseline") | changes,
            "features": features,
        }

    def _compute_correlation_z(self) -> float:
        """Return the correlation of the two models' values, in standard errors."""
        row_count = self.moments[0, 0]
        sums = self.moments[0, 1:]
        scatter = self.moments[1:, 1:] - np.outer(sums, sums) / row_count
        norms = np.sqrt(np.diag(scatter).clip(1e-12 * row_count))
        return float(scatter[0, 1] / norms.prod() * np.sqrt(row_count))

    def _summarize_swap_sets(self, outcomes: OutcomeAccumulator) -> list[Record]:
        # Totals on each side of the candidate's cutoff are reported, so sets are hidden in pairs.
        still_approved, swap_in = outcomes.summarize_partition(self.swap_sums[:, 0::2])
        swap_out, still_declined = outcomes.summarize_partition(self.swap_sums[:, 1::2])
        records = (still_approved, swap_out, swap_in, still_declined)
        return [
            {"set": name, "all_rows": int(self.unweighted_sums[name]), **record}
            for name, record in zip(_SWAP_SETS, records, strict=True)
            if name in self.unweighted_sums
        ]

    def _compute_auc_change(self, outcomes: OutcomeAccumulator) -> Interval:
        """Return the candidate's AUC minus the baseline's, with DeLong's paired interval."""
        change = outcomes.compute_auc().value - self.baseline_outcomes.compute_auc().value
        if np.isnan(change):
            return UNKNOWN_INTERVAL
        pairs = self.prediction_pairs

        def interpolate_placements(column: int, model: OutcomeAccumulator) -> Floats:
            by_class = compute_placements(*model.class_counts)
            means = model.by_prediction.compute_means()
            return np.array(
                [np.interp(pairs.compute_means(column), means, values) for values in by_class]
            )

        baseline_placements = interpolate_placements(0, self.baseline_outcomes)
        differences = interpolate_placements(1, outcomes) - baseline_placements
        margin = compute_auc_margin(
            differences, *outcomes.to_class_counts(pairs.sums[3], pairs.weights)
        )
        return Interval(change, change - margin, change + margin)


def _describe_external_baseline(baseline: ExternalBaseline, candidate: ExplainerState) -> Record:
    uses_candidate_cutoff = baseline.cutoff is None and baseline.prediction_kind == "outputs"
    return {
        "digest": baseline.digest,
        "description": baseline.description,
        "approximate": False,
        "gives": baseline.prediction_kind,
        "notes": baseline.notes,
        "cutoff": _get_adverse_cutoff(candidate) if uses_candidate_cutoff else baseline.cutoff,
    }


def _describe_triad_baseline(baseline: ExplainerState) -> Record:
    return {
        "digest": baseline.provenance.get("digest"),
        "description": baseline.model.description,
        "approximate": baseline.is_approximate,
        "gives": "explanations",
        "notes": [],
        "cutoff": _get_adverse_cutoff(baseline),
    }


def _select_comparison_link(
    candidate: ExplainerState, baseline: ExplainerState | ExternalBaseline
) -> Link:
    """Return the link on whose scale the two models' outputs are compared."""
    link = candidate.model.output_transform.output_link
    if isinstance(baseline, ExternalBaseline):
        return link if candidate.model.target.classes else "identity"
    return link if link == baseline.model.output_transform.output_link else "identity"


def _get_adverse_cutoff(state: ExplainerState) -> float | None:
    """Return the cutoff; for a classifier, as a probability of the adverse class."""
    if state.policy is None or state.policy.cutoff is None:
        return None
    return convert_cutoff(state.policy.cutoff, state, state.policy.adverse_sign)


def _compare_external_predictions(
    candidate: TriadExplanation,
    baseline: ExternalBaseline,
    values: Floats,
    is_declined: Bools | None,
) -> Quantities:
    state = candidate.state
    quantities: Quantities = {}
    if baseline.prediction_kind == "outputs":
        link = _select_comparison_link(state, baseline)
        shift = to_finite_score(link, candidate.output) - to_finite_score(link, values)
        quantities |= {"shift": shift, "abs_shift": np.abs(shift)}
    if is_declined is not None:
        quantities |= _compare_decisions(candidate.decisions["adverse"], is_declined)
        quantities["adverse"] = is_declined
    elif state.model.target.classes and baseline.prediction_kind != "scores":
        quantities["flipped"] = state.is_positive(candidate.output) != (values > 0.5)
    return quantities


def _compare_explanations(
    candidate: TriadExplanation, champion: TriadExplanation, is_inverted: bool
) -> Quantities:
    state = candidate.state
    baseline = champion.state
    link = _select_comparison_link(state, baseline)
    if all(
        head.is_canonical and head.link == link
        for head in (state.model.output_transform, baseline.model.output_transform)
    ):
        score = candidate.score
        baseline_score = champion.score
    else:
        score = to_finite_score(link, candidate.output)
        baseline_score = to_finite_score(link, champion.output)
    shift = score + baseline_score if is_inverted else score - baseline_score
    quantities: Quantities = {"shift": shift, "abs_shift": np.abs(shift)}
    if candidate.decisions and champion.decisions:
        quantities |= _compare_decisions(
            candidate.decisions["adverse"], champion.decisions["adverse"]
        )
    elif state.model.target.classes:
        differs = state.is_positive(candidate.output) != baseline.is_positive(champion.output)
        quantities["flipped"] = differs != is_inverted
    if state.policy and baseline.policy:
        quantities |= _compare_reasons(candidate, champion)
    return quantities


def _compare_decisions(is_declined: Bools, was_declined: Bools) -> Quantities:
    return {
        "flipped": is_declined != was_declined,
        "newly_adverse": is_declined & ~was_declined,
        "newly_passing": was_declined & ~is_declined,
        "still_adverse": is_declined & was_declined,
        "still_passing": ~is_declined & ~was_declined,
    }


def _compare_reasons(candidate: TriadExplanation, champion: TriadExplanation) -> Quantities:
    """Compare the factors, by name, in the rows for which both models give reasons."""
    tables = (candidate.get_reason_table(), champion.get_reason_table())
    names = dict.fromkeys(tables[0].catalog.factor_names + tables[1].catalog.factor_names)
    index_by_name = {name: index for index, name in enumerate(names)}
    reason_count = min(table.factor_ids.shape[1] for table in tables)
    # An empty slot has the index -1, which selects the appended -1.
    cited, baseline_cited = (
        np.array([*map(index_by_name.get, table.catalog.factor_names), -1])[
            table.factor_ids[:, :reason_count]
        ]
        for table in tables
    )
    has_both = (cited[:, 0] >= 0) & (baseline_cited[:, 0] >= 0)
    return {
        "both_cited": has_both,
        "top_changed": has_both & (cited[:, 0] != baseline_cited[:, 0]),
        "set_changed": has_both & (np.sort(cited) != np.sort(baseline_cited)).any(axis=1),
    }
