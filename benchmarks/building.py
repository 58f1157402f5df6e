"""The time to build an explainer, as a multiple of the time to fit its model."""

import lightgbm as lgb
import xgboost as xgb

import triad_mlflow as triad
from benchmarks.harness import (
    POLICY,
    format_duration,
    make_dataset,
    make_one_hot_pipeline,
    print_header,
    print_row,
    time_call,
)

_FEATURE_COUNT = 30
_WARMUP_ROW_COUNT = 2000


def _make_lightgbm(**params):
    return lgb.LGBMClassifier(n_estimators=300, learning_rate=0.05, verbose=-1, **params)


def _make_additive_lightgbm():
    constraints = [[index] for index in range(_FEATURE_COUNT)]
    return _make_lightgbm(num_leaves=4, interaction_constraints=constraints)


def _make_xgboost():
    return xgb.XGBClassifier(n_estimators=300, learning_rate=0.05, max_depth=5)


# The name, the model factory, `is_mixed` and the training row count.
_CASES = [
    ("Additive LightGBM, 4 leaves", _make_additive_lightgbm, False, 200_000),
    ("LightGBM, 31 leaves", _make_lightgbm, False, 200_000),
    ("LightGBM, 31 leaves, categories and missing", _make_lightgbm, True, 200_000),
    ("XGBoost, depth 5", _make_xgboost, False, 200_000),
    ("Imputer, one-hot, XGBoost", lambda: make_one_hot_pipeline(_make_xgboost()), True, 200_000),
    ("Additive LightGBM, a tenth of the rows", _make_additive_lightgbm, False, 20_000),
    ("Additive LightGBM, ten times the rows", _make_additive_lightgbm, False, 2_000_000),
]


def _time_build(model, X, y):
    return time_call(triad.TriadExplainer, model, X_ref=X, y_ref=y, reasons=POLICY)


def measure_build_time():
    """Compare building an explainer with fitting its model once."""
    print_header("Building an explainer", ["Model", "Rows", "One fit", "Building", "Fits"])
    for name, make_model, is_mixed, row_count in _CASES:
        X, y = make_dataset(row_count, _FEATURE_COUNT, is_mixed, seed=0)
        X_warmup = X[:_WARMUP_ROW_COUNT]
        y_warmup = y[:_WARMUP_ROW_COUNT]
        model = make_model().fit(X_warmup, y_warmup)
        _time_build(model, X_warmup, y_warmup)

        fit_seconds = min(time_call(model.fit, X, y) for _ in range(2))
        build_seconds = _time_build(model, X, y)
        print_row(
            name,
            f"{row_count:,}",
            format_duration(fit_seconds),
            format_duration(build_seconds),
            f"**{build_seconds / fit_seconds:.1f}**",
        )
