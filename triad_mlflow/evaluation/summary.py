"""The gate's evaluation: accumulate batches, and build the summary that every output reads."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self, cast

import numpy as np
import pandas as pd

from triad_mlflow.core.arrays import Ints
from triad_mlflow.evaluation.accumulator import Accumulator, merge_values
from triad_mlflow.evaluation.cases import CaseAccumulator
from triad_mlflow.evaluation.checks import fail_untestable_checks, run_checks, sort_checks
from triad_mlflow.evaluation.common_metrics import CommonAccumulator
from triad_mlflow.evaluation.comparison import ComparisonAccumulator
from triad_mlflow.evaluation.config import EvaluationConfig, get_column
from triad_mlflow.evaluation.feature_effects import (
    EffectAccumulator,
    mask_rare_categories,
    summarize_interactions,
)
from triad_mlflow.evaluation.findings import collect_findings
from triad_mlflow.evaluation.monotonicity import MonotonicityAccumulator
from triad_mlflow.evaluation.outcomes import KnowledgeRatioAccumulator
from triad_mlflow.evaluation.summary_types import (
    GateMeasurements,
    GateSummary,
    Record,
    to_strict_json,
)
from triad_mlflow.evaluation.training_verification import (
    VerificationAccumulator,
    build_verification_check,
    needs_verification,
)
from triad_mlflow.evaluation.uncertainty_causes import UncertaintyAccumulator
from triad_mlflow.explain import audit
from triad_mlflow.explain.explanation import TriadExplanation


@dataclass(frozen=True)
class GateAccumulator(Accumulator):
    """All the statistics behind the gate's summary."""

    common: CommonAccumulator
    knowledge_ratios: KnowledgeRatioAccumulator
    effects: EffectAccumulator
    uncertainty: UncertaintyAccumulator
    monotonicity: MonotonicityAccumulator
    cases: CaseAccumulator
    comparison: ComparisonAccumulator | None
    verification: VerificationAccumulator | None

    @classmethod
    def from_frame(cls, config: EvaluationConfig, frame: pd.DataFrame, positions: Ints) -> Self:
        """Explain and accumulate one batch, whose rows have these `positions` in the data set."""
        batch = config.parse_batch(frame)
        y = batch.y
        weights = batch.weights
        explanation = TriadExplanation(config.state, batch.rows)
        identifiers = get_column(frame, config.id_column).array if config.id_column else None
        comparison = None
        if config.baseline:
            comparison = ComparisonAccumulator.from_batch(
                config.baseline, frame, explanation, y, weights
            )
        verification = None
        if needs_verification(config.state):
            verification = VerificationAccumulator.from_explanation(explanation, y, weights)
        return cls(
            common=CommonAccumulator.from_batch(config, batch, explanation),
            knowledge_ratios=KnowledgeRatioAccumulator.from_explanation(explanation, y, weights),
            effects=EffectAccumulator.from_explanation(explanation),
            uncertainty=UncertaintyAccumulator.from_explanation(explanation, y, weights),
            monotonicity=MonotonicityAccumulator.from_explanation(explanation),
            cases=CaseAccumulator.from_explanation(explanation, identifiers, positions),
            comparison=comparison,
            verification=verification,
        )

    def remap_positions(self, to_position: Callable[[int], int]) -> Self:
        """Return a copy with final row positions, for batches that had provisional ones."""
        return replace(self, cases=self.cases.remap_positions(to_position))

    def build_summary(self, config: EvaluationConfig) -> GateMeasurements:
        """Return the metrics and the tables of the report."""
        state = config.state
        common = self.common.build_summary(config, config.build_summary())
        sample = self.common.summarize_sample(state.profile.overlap_filter)
        counts = {"rows": sample["rows"], "labelled_rows": sample["labelled_rows"]}
        outcomes = common["outcomes"]
        if outcomes:
            outcomes = {**outcomes, "by_kr": self.knowledge_ratios.summarize_bands()}
        baseline = None
        if self.comparison and config.baseline:
            baseline = self.comparison.build_summary(
                config.baseline, state, common["metrics"], self.common.portfolio.outcomes
            )
            baseline |= {"name": config.baseline_name, "given_cutoff": config.baseline_cutoff}
        verification = None
        if self.verification:
            verification = self.verification.build_summary(state, sample["effective_labelled_rows"])
        masked_state = mask_rare_categories(state)
        return {
            **common,
            "metrics": common["metrics"] | counts,
            "outcomes": outcomes,
            "baseline": baseline,
            "sample": sample,
            "training_verification": verification,
            "kr_histogram": self.knowledge_ratios.summarize_histogram(),
            "evaluated_at": format_current_time(),
            "card": config.card.model_dump() if config.card else None,
            "directions": self.monotonicity.build_summary(state),
            "cases": self.cases.build_summary(state, config.show_values),
            "shrinkage": cast(list[Record], audit.create_shrinkage_table(state).to_dict("records")),
            "causes": self.uncertainty.summarize_causes(state),
            "fragile_declines": self.uncertainty.summarize_declines(),
            "shapes": self.effects.build_summary(masked_state),
            "pairs": summarize_interactions(masked_state),
        }


@dataclass(frozen=True)
class Evaluation:
    """A finished evaluation: its options, and its summary as strict JSON."""

    config: EvaluationConfig
    summary: GateSummary

    def attach_audit_details(
        self, *, data_name: str, unresolved_breaches: list[Record], sign_offs: list[Record] | None
    ) -> Self:
        """Return a copy whose summary names the data and reports the version's audit log."""
        summary: GateSummary = {
            **self.summary,
            "data": {**self.summary["data"], "name": data_name},
            "standing_breaches": unresolved_breaches,
            "sign_offs": sign_offs,
        }
        return replace(self, summary=summary)

    def attach_run(self, *, run_id: str, url: str | None, actor: str) -> Self:
        """Return a copy whose summary identifies the MLflow run that stores it."""
        run = {"id": run_id, "url": url, "by": actor}
        return replace(self, summary={**self.summary, "run": run})


def accumulate_batches(
    config: EvaluationConfig, frames: Iterable[pd.DataFrame], start_position: int = 0
) -> GateAccumulator | None:
    """Accumulate the rows of positive weight, or return None if there are none.

    Their order and batch boundaries affect only the positions of the example cases.
    """
    accumulator = None
    for frame in filter(len, frames):
        row_indices = np.flatnonzero(config.parse_weights(frame))
        if len(row_indices):
            selected = frame if len(row_indices) == len(frame) else frame.iloc[row_indices]
            part = GateAccumulator.from_frame(config, selected, start_position + row_indices)
            accumulator = merge_values(accumulator, part)
        start_position += len(frame)
    return accumulator


def build_evaluation(config: EvaluationConfig, accumulator: GateAccumulator | None) -> Evaluation:
    """Summarize `accumulator` and apply the policy. Raise ValueError if it is None."""
    if accumulator is None:
        raise config.build_no_rows_error("evaluate")
    measurements = to_strict_json(accumulator.build_summary(config))
    policy = config.policy
    checks = run_checks(measurements, policy)
    if policy:
        checks = list(fail_untestable_checks(checks, measurements, policy))
        if verification := measurements["training_verification"]:
            checks.append(build_verification_check(verification))
    has_failure = not all(check.passed for check in checks)
    summary: GateSummary = {
        "verdict": "breached" if has_failure else "passed" if policy else "no policy",
        "findings": collect_findings(measurements),
        "checks": [check.to_record() for check in sort_checks(checks)],
        **measurements,
        "standing_breaches": [],
        "sign_offs": None,
        "run": None,
    }
    return Evaluation(config, summary)


def format_current_time() -> str:
    """Return the time in the format of a summary's `evaluated_at`."""
    return datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
