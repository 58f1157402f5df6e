"""Every metric that a policy can limit or a check can report, declared once."""

import math
from dataclasses import dataclass, replace
from typing import Literal

Scope = Literal["overall", "feature", "segment", "baseline"]

_FRACTION = (0.0, 1.0)
_NON_NEGATIVE = (0.0, math.inf)
# Suffixes that name a difference in a metric, with the text that they add to its label.
_SUFFIX_LABELS = {"_change": ", change", "_gap": ", against all rows"}


@dataclass(frozen=True)
class Metric:
    """The declaration of one metric.

    Attributes:
        name: The key in policies, summaries and MLflow.
        label: The display name.
        scopes: The policy sections that can limit it.
        value_range: Its lowest and highest possible value.
        is_percentage: Whether tables display it as a percentage.
        change_scopes: The policy sections that can limit `{name}_change`.
        gap_scopes: The policy sections that can limit `{name}_gap`.
        ratio: The per-row quantities whose weighted sums are its numerator and denominator.
        has_proportion_interval: Whether the monitor gives it Wilson's confidence interval.
        needs_outcomes: Whether it is computed from labelled rows.
        needs_min_sample: Whether a limit on it fails on a small sample.
        is_rank_based: Whether it depends only on the order of the outputs.
    """

    name: str
    label: str
    scopes: tuple[Scope, ...]
    value_range: tuple[float, float] = (-math.inf, math.inf)
    is_percentage: bool = False
    change_scopes: tuple[Scope, ...] = ()
    gap_scopes: tuple[Scope, ...] = ()
    ratio: tuple[str, str] | None = None
    has_proportion_interval: bool = False
    needs_outcomes: bool = False
    needs_min_sample: bool = True
    is_rank_based: bool = False


# Templates for the kinds of metric below.
_OVERALL = Metric("", "", ("overall",), _NON_NEGATIVE)
_COUNT = replace(_OVERALL, needs_min_sample=False)
_COMPARABLE = replace(_OVERALL, change_scopes=("baseline",))
_OUTCOME = replace(_COMPARABLE, needs_outcomes=True)
_SLOPE = replace(_OUTCOME, value_range=(-math.inf, math.inf))
_RANKING = replace(_OUTCOME, value_range=_FRACTION, is_rank_based=True)
_PROPORTION = Metric("", "", (), _FRACTION, is_percentage=True)
_RATE = replace(
    _PROPORTION,
    scopes=("overall", "segment"),
    change_scopes=("baseline",),
    gap_scopes=("segment",),
    has_proportion_interval=True,
)
_FEATURE_RATE = replace(_RATE, scopes=("overall", "segment", "feature"))
_FEATURE = replace(_PROPORTION, scopes=("feature",), has_proportion_interval=True)
_ERROR_RATE = replace(_PROPORTION, scopes=("segment",), needs_outcomes=True)
_SWAP_RATE = replace(_PROPORTION, scopes=("baseline",))

# fmt: off
_DECLARATIONS = (
    replace(_FEATURE_RATE, name="mass_I", label="Contribution supported by data (I)",
            ratio=("I", "mass")),
    replace(_FEATURE_RATE, name="mass_D", label="Contribution with low data support (D)",
            ratio=("D", "mass"), change_scopes=("baseline", "feature")),
    replace(_FEATURE_RATE, name="mass_M", label="Contribution from missing values (M)",
            ratio=("M", "mass")),
    replace(_RATE, name="kr_mean", label="Mean knowledge ratio",
            ratio=("KR", "has_KR"), is_percentage=False),
    replace(_RATE, name="es_mean", label="Mean epistemic score", ratio=("ES", "rows"),
            value_range=_NON_NEGATIVE, is_percentage=False, has_proportion_interval=False),
    replace(_FEATURE_RATE, name="oov_rate", label="Rows with an out-of-range value",
            ratio=("oov", "rows")),
    replace(_RATE, name="combination_rate", label="Rows with an unseen combination",
            ratio=("combination", "rows")),
    replace(_RATE, name="adverse_rate", label="Decline rate",
            ratio=("adverse", "rows")),
    replace(_RATE, name="fragile_rate", label="Declines reversed by retraining",
            ratio=("flips", "adverse")),
    replace(_RATE, name="guess_decided_rate", label="Declines approved without D",
            ratio=("guess_decided", "adverse")),
    replace(_RATE, name="no_adverse_factor_rate", label="Declines without a reason",
            ratio=("no_adverse_factor", "adverse")),
    replace(_RATE, name="group_b_rate", label="Reasons based on low support or a missing value",
            ratio=("group_b", "reasons")),
    replace(_RATE, name="needs_review_rate", label="Notices with a reason that has no wording",
            ratio=("needs_review", "has_reasons")),

    replace(_RANKING, name="roc_auc", label="AUC", scopes=("overall", "segment")),
    replace(_RANKING, name="ks", label="KS"),
    replace(_OUTCOME, name="brier", label="Brier score", value_range=_FRACTION),
    replace(_OUTCOME, name="calibration_error", label="Calibration error", value_range=_FRACTION),
    replace(_OUTCOME, name="rmse", label="RMSE"),
    replace(_OUTCOME, name="mae", label="MAE"),
    replace(_OUTCOME, name="r2", label="R²", value_range=(-math.inf, 1.0)),
    replace(_SLOPE, name="calibration_ratio", label="Predicted over observed",
            scopes=("overall", "segment")),
    replace(_SLOPE, name="slope_supported", label="Calibration slope of I and M"),
    replace(_SLOPE, name="slope_D", label="Calibration slope of D"),

    replace(_COMPARABLE, name="reconciliation_error", label="Reconciliation error",
            needs_min_sample=False),
    replace(_COMPARABLE, name="kr_p05", label="Knowledge ratio, 5th percentile",
            value_range=_FRACTION),
    replace(_COMPARABLE, name="psi_max", label="Largest drift (PSI)"),
    replace(_OVERALL, name="score_psi", label="Drift of the score (PSI)"),
    replace(_OVERALL, name="reason_stability", label="Reason stability",
            value_range=_FRACTION),
    replace(_COUNT, name="rows", label="Rows"),
    replace(_COUNT, name="labelled_rows", label="Rows with an outcome"),
    replace(_OVERALL, name="training_overlap", label="Overlap with the training data",
            value_range=_FRACTION, needs_min_sample=False),
    replace(_OVERALL, name="training_mismatch", label="Signs of an unrecorded offset or weights",
            scopes=()),

    replace(_FEATURE, name="importance", label="Feature importance", is_percentage=False),
    replace(_OVERALL, name="psi", label="Drift (PSI)", scopes=("feature",)),
    replace(_FEATURE, name="missing_rate", label="Missing values", change_scopes=("feature",)),

    Metric("impact_ratio", "Adverse impact ratio", ("segment",), _NON_NEGATIVE),
    replace(_ERROR_RATE, name="false_adverse_rate", label="False positive rate"),
    replace(_ERROR_RATE, name="false_pass_rate", label="False negative rate"),

    Metric("score_shift", "Mean shift of the score", ("baseline",), ratio=("shift", "rows")),
    Metric("score_shift_abs", "Mean absolute shift of the score", ("baseline",), _NON_NEGATIVE,
           ratio=("abs_shift", "rows")),
    replace(_SWAP_RATE, name="flipped_rate", label="Decisions changed", ratio=("flipped", "rows")),
    replace(_SWAP_RATE, name="newly_adverse_rate", label="Swap-out (newly declined)",
            ratio=("newly_adverse", "rows")),
    replace(_SWAP_RATE, name="newly_passing_rate", label="Swap-in (newly approved)",
            ratio=("newly_passing", "rows")),
    replace(_SWAP_RATE, name="top_reason_changed_rate", label="Top reason changed",
            ratio=("top_changed", "both_cited")),
    replace(_SWAP_RATE, name="reasons_changed_rate", label="Any reason changed",
            ratio=("set_changed", "both_cited")),
)
# fmt: on
METRICS = {metric.name: metric for metric in _DECLARATIONS}


def get_metric(name: str) -> Metric:
    """Return a declared metric, or derive the one for its `_change` or `_gap`."""
    for suffix, label in _SUFFIX_LABELS.items():
        if name.endswith(suffix):
            base = METRICS[name.removesuffix(suffix)]
            low, high = base.value_range
            return Metric(
                name=name,
                label=base.label + label,
                scopes=base.change_scopes if suffix == "_change" else base.gap_scopes,
                value_range=(low - high, high - low),
                is_percentage=base.is_percentage,
                needs_outcomes=base.needs_outcomes,
            )
    return METRICS[name]


def list_metric_names(scope: Scope) -> list[str]:
    """Return the names of the metrics that a policy can limit in `scope`."""
    names = [name + suffix for suffix in ("", *_SUFFIX_LABELS) for name in METRICS]
    return [name for name in names if scope in get_metric(name).scopes]


def get_ratios(scope: Scope) -> dict[str, tuple[str, str]]:
    """Return `Metric.ratio` by name, for the metrics in `scope` that have one."""
    return {
        name: metric.ratio
        for name, metric in METRICS.items()
        if metric.ratio and scope in metric.scopes
    }


def needs_outcomes(name: str) -> bool:
    """Return whether the metric with this name is computed from labelled rows."""
    return get_metric(name).needs_outcomes
