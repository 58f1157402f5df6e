"""Metrics over all rows: rates, score drift, performance and the frequency of each reason."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, cast

import numpy as np

from triad_mlflow.core.arrays import Bools, Floats, divide_or_nan, sum_by_group
from triad_mlflow.core.histogram import Deciles
from triad_mlflow.core.ranking import DEROGATORY
from triad_mlflow.core.sketch import Sketch
from triad_mlflow.core.statistics import PopulationStability, SampleSize
from triad_mlflow.evaluation.accumulator import Accumulator, Maximum
from triad_mlflow.evaluation.metric_registry import Scope, get_ratios
from triad_mlflow.evaluation.outcomes import OutcomeAccumulator, get_adverse_label
from triad_mlflow.evaluation.summary_types import (
    OutcomeSummary,
    PortfolioSummary,
    Record,
    to_interval_record,
)
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.metrics import fit_holdout_slopes, reconciliation_error
from triad_mlflow.reasons.statements import StatementCatalog
from triad_mlflow.reasons.table import ReasonTable
from triad_mlflow.reasons.wording import SUBTYPES

Quantities = dict[str, Floats | Bools]
"""Per-row values by name. `Metric.ratio` refers to these names."""

_MIN_STABLE_FRACTION = 0.5


def compute_row_quantities(explanation: TriadExplanation) -> Quantities:
    """Return the quantities of the overall ratio metrics that apply to this model."""
    attribution = explanation.attribution
    ratios = attribution.knowledge_ratio
    quantities = {
        "rows": np.ones(len(explanation)),
        **dict(zip("IDM", attribution.magnitudes, strict=True)),
        "mass": attribution.magnitudes.sum(axis=0),
        "KR": np.nan_to_num(ratios),
        "has_KR": ~np.isnan(ratios),
        "ES": attribution.epistemic_score,
        "oov": attribution.is_oov.any(axis=0),
        **explanation.decisions,
    }
    if explanation.state.statistics.sparse_regions is not None:
        quantities["combination"] = explanation.n_combinations > 0
    if (flip_probabilities := explanation.adverse_flip_chance) is not None:
        quantities["flips"] = np.zeros(len(explanation))
        quantities["flips"][quantities["adverse"]] = flip_probabilities
    if explanation.state.policy:
        table = explanation.get_reason_table()
        quantities |= {
            "reasons": (table.statement_ids >= 0).sum(axis=1),
            "group_b": (table.catalog.subtypes[table.statement_ids] > DEROGATORY).sum(axis=1),
            "has_reasons": table.statement_ids[:, 0] >= 0,
            "needs_review": table.needs_review,
        }
    return {name: np.asarray(values, np.float64) for name, values in quantities.items()}


def sum_quantities(quantities: Quantities, weights: Floats) -> dict[str, float]:
    """Return each quantity's weighted sum. That of "rows" is the sum of the weights."""
    return {name: float((values * weights).sum()) for name, values in quantities.items()}


def compute_ratios(sums: Mapping[str, float], scope: Scope = "overall") -> dict[str, float]:
    """Return the ratio metrics whose numerator is in `sums`, with NaN for a denominator of 0."""
    return {
        name: float(divide_or_nan(sums[numerator], sums[denominator]))
        for name, (numerator, denominator) in get_ratios(scope).items()
        if numerator in sums
    }


@dataclass(frozen=True)
class PortfolioAccumulator(Accumulator):
    """The statistics behind `PortfolioSummary`."""

    size: SampleSize
    sums: dict[str, float]  # Of the row quantities and the "output", weighted.
    decision_counts: dict[str, int]  # Unweighted.
    max_reconciliation_error: Maximum
    max_abs_score: Maximum
    decile_weights: Floats | None  # The weight in each training decile of the output.
    knowledge_ratios: Sketch
    outcomes: OutcomeAccumulator
    # By I + M and D: the sums of those two, of the outcome and of its square.
    slope_inputs: Sketch

    @classmethod
    def from_explanation(
        cls, explanation: TriadExplanation, quantities: Quantities, y: Floats, weights: Floats
    ) -> Self:
        """Accumulate one batch, whose `quantities` are from `compute_row_quantities`."""
        state = explanation.state
        output = explanation.output
        has_ratio = quantities["has_KR"] > 0
        ratios = explanation.attribution.knowledge_ratio[has_ratio]
        ratio_weights = weights[has_ratio]
        decile_weights = None
        if training := state.profile.outputs:
            deciles = Deciles(np.array(training.decile_cuts), np.array(training.decile_counts))
            decile_weights = deciles.count_values(output, weights)
        return cls(
            size=SampleSize.from_weights(weights),
            sums=sum_quantities(quantities | {"output": output}, weights),
            decision_counts={name: int(mask.sum()) for name, mask in explanation.decisions.items()},
            max_reconciliation_error=Maximum(reconciliation_error(explanation)),
            max_abs_score=Maximum(np.abs(explanation.score).max()),
            decile_weights=decile_weights,
            knowledge_ratios=Sketch.from_values(
                ratios, [ratios * ratio_weights], weights=ratio_weights
            ),
            outcomes=OutcomeAccumulator.from_outputs(state, output, y, weights),
            slope_inputs=_build_slope_sketch(explanation, y, weights),
        )

    def build_summary(self, state: ExplainerState) -> PortfolioSummary:
        """Return the metrics over all accumulated rows."""
        drift = self._summarize_score_drift(state)
        metrics = compute_ratios(self.sums) | {
            "reconciliation_error": float(self.max_reconciliation_error),
            "kr_p05": self.knowledge_ratios.compute_quantiles([0.05])[0],
            "labelled_rows": self.outcomes.row_count,
            "score_psi": drift["psi"] if drift else np.nan,
        }
        outcomes = None
        if self.outcomes.row_count:
            outcomes = self._summarize_outcomes(state)
            metrics |= self.outcomes.compute_metrics()
            for part, fit in outcomes["holdout_check"].items():
                metrics[f"slope_{part}"] = fit["slope"]
        return {
            "rows": self.size.row_count,
            "effective_rows": self.size.effective_row_count,
            "adverse_rows": self.decision_counts.get("adverse", 0),
            "no_adverse_factor_rows": self.decision_counts.get("no_adverse_factor", 0),
            "metrics": metrics,
            "largest_score": float(self.max_abs_score),
            "score_drift": drift,
            "outcomes": outcomes,
        }

    def _summarize_outcomes(self, state: ExplainerState) -> OutcomeSummary:
        outcomes = self.outcomes
        sketch = self.slope_inputs
        row_counts, _, _, totals, squares = sketch.sums * outcomes.sums.size.effective_scale
        predictors = [sketch.compute_means(0), sketch.compute_means(1)]
        slopes = fit_holdout_slopes(
            predictors, totals, state.model.output_transform.link, row_counts, squares
        )
        return {
            "rows": outcomes.row_count,
            "label": get_adverse_label(state),
            "spread": None if outcomes.is_binary else outcomes.variance**0.5,
            "overall": outcomes.summarize_calibration(outcomes.sums),
            "lacks_declines": outcomes.has_unlabelled_declines,
            "by_decision": outcomes.summarize_decisions(),
            "auc": to_interval_record(outcomes.compute_auc()) if outcomes.is_binary else None,
            "holdout_check": cast(dict[str, Record], slopes.to_dict("index")),
            "calibration": outcomes.summarize_score_bands(),
        }

    def _summarize_score_drift(self, state: ExplainerState) -> Record | None:
        """Compare the output's distribution with its training deciles, if the model stores them."""
        training = state.profile.outputs
        weights = self.decile_weights
        if training is None or weights is None:
            return None
        stability = PopulationStability.from_counts(
            np.array(training.decile_counts), weights * self.size.effective_scale
        )
        return {
            "psi": stability.psi,
            "psi_sure": stability.psi_lower_bound,
            "shifted_rate": stability.shifted_fraction,
            "cuts": training.decile_cuts,
            "training_shares": np.divide(training.decile_counts, sum(training.decile_counts)),
            "shares": weights / weights.sum(),
            "training_mean": training.mean,
            "mean": self.sums["output"] / weights.sum(),
            "training_adverse_rate": training.adverse_rate,
        }


def _build_slope_sketch(explanation: TriadExplanation, y: Floats, weights: Floats) -> Sketch:
    is_labelled = ~np.isnan(y)
    weights = weights[is_labelled]
    density = explanation.attribution.totals[1][is_labelled]
    supported = explanation.score[is_labelled] - explanation.intercept - density
    outcome = explanation.state.model.output_transform.transform_target(y[is_labelled])
    summands = [values * weights for values in (supported, density, outcome, outcome**2)]
    scale = explanation.state.profile.score_sd or 1.0
    return Sketch.from_pairs(supported / scale, density / scale, summands, weights)


@dataclass(frozen=True)
class ReasonAccumulator(Accumulator):
    """How often each factor is cited, and how stable it is. Every array is indexed by factor."""

    subtype_weights: Floats  # (factors, subtypes)
    top_reason_weights: Floats
    stability_sums: Floats
    unstable_weights: Floats
    cited_counts: Floats
    needs_review_counts: Floats

    @classmethod
    def from_table(cls, table: ReasonTable, weights: Floats) -> Self:
        """Accumulate one batch of reasons, which must include their stability."""
        assert table.stability is not None
        factor_count = len(table.catalog.factor_names)
        is_cited = table.factor_ids >= 0
        has_reason = is_cited[:, 0]
        factors = table.factor_ids[is_cited]
        entries = table.statement_ids[is_cited]
        stability = table.stability[is_cited]
        is_unstable = stability < _MIN_STABLE_FRACTION
        reason_weights = weights[np.nonzero(is_cited)[0]]
        subtypes = factors * len(SUBTYPES) + table.catalog.subtypes[entries]
        subtype_weights = sum_by_group(subtypes, reason_weights, factor_count * len(SUBTYPES))
        needs_review = table.catalog.needs_review[entries]
        return cls(
            subtype_weights=subtype_weights.reshape(factor_count, -1),
            top_reason_weights=sum_by_group(
                table.factor_ids[has_reason, 0], weights[has_reason], factor_count
            ),
            stability_sums=sum_by_group(factors, reason_weights * stability, factor_count),
            unstable_weights=sum_by_group(factors, reason_weights * is_unstable, factor_count),
            cited_counts=sum_by_group(factors, None, factor_count),
            needs_review_counts=sum_by_group(factors[needs_review], None, factor_count),
        )

    @property
    def mean_stability(self) -> float:
        """The weighted mean stability of all cited reasons."""
        return float(divide_or_nan(self.stability_sums.sum(), self.subtype_weights.sum()))

    def build_summary(self, factors: StatementCatalog) -> list[Record]:
        """Return a record per cited factor, the most frequent first."""
        weights = self.subtype_weights.sum(axis=1)
        row_weight = self.top_reason_weights.sum()
        return [
            {
                "factor": factors.factor_names[index],
                "cited": int(self.cited_counts[index]),
                "cited_rate": weights[index] / row_weight,
                "first_rate": self.top_reason_weights[index] / row_weight,
                **dict(zip(SUBTYPES, self.subtype_weights[index] / weights[index], strict=True)),
                "stability": self.stability_sums[index] / weights[index],
                "unstable_rate": self.unstable_weights[index] / weights[index],
                "needs_review": int(self.needs_review_counts[index]),
            }
            for index in np.argsort(-weights, kind="stable")
            if weights[index]
        ]
