"""Detection of regions removed from real training data, in one, two or many features."""

from itertools import product

import numpy as np
import pandas as pd
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from benchmarks import validation_datasets as datasets
from benchmarks.validation_datasets import FIT_COUNT
from benchmarks.validation_output import format_frame

_UNDECLARED_CODE = 9_999_999
_CODED_FRACTION = 0.05
_MAX_TEST_ROW_COUNT = 5000


def _get_continuous_features(X):
    numeric = X.select_dtypes("number")
    is_continuous = (numeric.nunique() > 50) & (numeric.quantile(0.72) > numeric.quantile(0.4))
    return list(numeric.columns[is_continuous])


def _fit_without_rows(X, y, is_removed, seed):
    """Return an explainer trained without the removed rows, and the training and test indices."""
    indices = np.random.default_rng(seed).permutation(len(X))
    training_count = min(datasets.MAX_TRAINING_ROW_COUNT, len(X) * 2 // 3)
    training_indices, test_indices = np.split(indices, [training_count])
    training_indices = training_indices[~is_removed.to_numpy()[training_indices]]
    bagged_fit = triad.fit_lgbm_gam(
        X.iloc[training_indices], y.iloc[training_indices], n_bags=2, seed=seed
    )
    return triad.TriadExplainer(bagged_fit), training_indices, test_indices[:_MAX_TEST_ROW_COUNT]


def _measure_gap_support(X, y):
    """Return each continuous feature's mean support inside and outside a removed middle fifth."""
    results = []
    for name in _get_continuous_features(X):
        low, high = X[name].quantile([0.4, 0.6])
        is_in_gap = X[name].between(low, high, inclusive="neither")
        for seed, has_code in product(range(FIT_COUNT), (False, True)):
            coded_fraction = _CODED_FRACTION if has_code else 0.0
            is_coded = np.random.default_rng(FIT_COUNT + seed).random(len(X)) < coded_fraction
            frame = X[[name]].mask(pd.Series(is_coded, X.index), _UNDECLARED_CODE, axis=0)
            explainer, _, test_indices = _fit_without_rows(frame, y, is_in_gap & ~is_coded, seed)

            is_ordinary = ~is_coded & X[name].notna().to_numpy()
            test_indices = test_indices[is_ordinary[test_indices]]
            x = explainer.explain(frame.iloc[test_indices]).x
            (support,), _ = explainer.state.engine.support.compute_support(x)
            is_inside = is_in_gap.iloc[test_indices]
            results.append((name, has_code, support[is_inside].mean(), support[~is_inside].mean()))
    table = pd.DataFrame(results, columns=["feature", "has_code", "inside", "elsewhere"])
    return table.groupby(["feature", "has_code"]).mean()


def _select_corner(X, y, seed):
    """Return which rows are above the 72nd percentile in both of two random features."""
    rng = np.random.default_rng(seed)
    pair = list(rng.choice(_get_continuous_features(X), 2, replace=False))
    return (X[pair] > X[pair].quantile(0.72)).all(axis=1)


def _select_previous_declines(X, y, seed):
    """Return which rows are in the riskiest decile of a previous model of all features."""
    sample = X.sample(1000, random_state=seed)
    model = datasets.make_encoding_pipeline(LogisticRegression(max_iter=500))
    model.fit(sample, y[sample.index])
    return pd.Series(model.decision_function(X), X.index).rank(pct=True) > 0.9


def _measure_region_detection(X, y, select_rows):
    """Return how well rows in the removed region are detected, and an isolation forest's AUROC."""
    X_encoded = X.copy()
    for name in X:
        if X[name].dtype.kind not in "if":
            X_encoded[name] = X[name].factorize()[0]

    results = []
    for seed in range(FIT_COUNT):
        is_removed = select_rows(X, y, seed)
        explainer, training_indices, test_indices = _fit_without_rows(X, y, is_removed, seed)
        is_inside = is_removed.iloc[test_indices].to_numpy()
        explanation = explainer.explain(X.iloc[test_indices])
        is_flagged = explanation.n_combinations > 0

        channels = explanation.channels
        is_rare = channels["cause"].isin(["outside", "thin"])
        rare_counts = is_rare.groupby(channels["instance"]).sum()
        max_expected_counts = explanation.combinations.groupby("instance")["expected"].max()
        novelty_scores = rare_counts.add(max_expected_counts, fill_value=0)

        forest = IsolationForest(random_state=seed).fit(X_encoded.iloc[training_indices])
        forest_scores = -forest.score_samples(X_encoded.iloc[test_indices])
        results.append(
            {
                "removed rows flagged": is_flagged[is_inside].mean(),
                "other rows flagged": is_flagged[~is_inside].mean(),
                "AUROC": roc_auc_score(is_inside, novelty_scores),
                "isolation forest's AUROC": roc_auc_score(is_inside, forest_scores),
            }
        )
    return pd.DataFrame(results).mean()


def run_study():
    """Return the Markdown sections, over the data sets with at least two continuous features."""
    eligible = {}
    for name in datasets.DATASETS:
        X, y = datasets.load_dataset(name)
        if len(_get_continuous_features(X)) > 1:
            eligible[f"`{name}`"] = (X, y)

    gaps = pd.concat({name: _measure_gap_support(X, y) for name, (X, y) in eligible.items()})
    aggregations = {
        "inside": ("inside", "mean"),
        "at most": ("inside", "max"),
        "elsewhere": ("elsewhere", "mean"),
        "at least": ("elsewhere", "min"),
    }
    summary = gaps.groupby("has_code").agg(**aggregations)
    summary.index = ["as they are", f"with {_UNDECLARED_CODE} in a twentieth of the rows"]
    sections = [format_frame(summary, f"Mean support, over {len(gaps) // 2} features")]

    selectors = {"A corner": _select_corner, "Old declines": _select_previous_declines}
    for title, select_rows in selectors.items():
        results = {
            name: _measure_region_detection(X, y, select_rows) for name, (X, y) in eligible.items()
        }
        sections.append(format_frame(pd.DataFrame(results).T, f"{title} removed"))
    return sections
