"""How many numeric reasons have a side, and how many of those sides the model confirms."""

import numpy as np

from benchmarks import validation_datasets as datasets
from benchmarks.validation_output import format_table
from tests.reasons.helpers import compute_risk_changes, tabulate_reasons

_MODEL_KINDS = ("LightGBM", "XGBoost", "CatBoost", "Random forest", "EBM", "Scorecard")


def _count_sides(kind, X, y):
    """Return the counts of numeric reasons, of those with a side, and of the confirmed sides."""
    test_indices, (training_indices, *_) = datasets.split_disjoint_samples(len(X))
    explainer = datasets.build_explainer(kind, X, y, training_indices, seed=0)
    X_test = X.iloc[test_indices]
    reasons = tabulate_reasons(explainer.explain(X_test).reasons())
    is_numeric = reasons["member"].isin(list(X.select_dtypes("number")))
    reasons = reasons[is_numeric & reasons["value"].notna()]
    changes = compute_risk_changes(explainer.probability, X.iloc[training_indices], X_test, reasons)
    return len(reasons), len(changes), (changes < 0).sum()


def run_study():
    """Return the Markdown sections, with a table row per model kind."""
    loaded_datasets = [datasets.load_dataset(name) for name in datasets.DATASETS]
    rows = []
    for kind in _MODEL_KINDS:
        counts = [_count_sides(kind, X, y) for X, y in loaded_datasets]
        reason_counts, side_counts, confirmed_counts = np.transpose(counts)
        rows.append(
            [
                kind,
                f"{reason_counts.sum():,}",
                f"{side_counts.sum() / reason_counts.sum():.1%}",
                f"{min(side_counts / reason_counts):.1%}",
                f"{confirmed_counts.sum() / side_counts.sum():.1%}",
            ]
        )
    header = ["Model", "Numeric reasons", "With a side", "In the worst data set", "Sides confirmed"]
    return [format_table(header, rows)]
