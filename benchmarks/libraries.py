"""XGBoost, CatBoost, scikit-learn and pipelines, compared with each library's own methods."""

import warnings
from functools import partial

import catboost as cb
import xgboost as xgb
from optbinning import BinningProcess
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder

import triad_mlflow as triad
from benchmarks.harness import (
    CACHE_DIRECTORY,
    POLICY,
    ROW_COUNT_LABELS,
    ROW_COUNTS,
    TRAINING_ROW_COUNT,
    format_boolean,
    format_duration,
    make_dataset,
    measure_seconds,
    print_header,
    print_row,
)

_FEATURES = [f"f{index}" for index in range(30)]
_CATEGORICAL_FEATURES = _FEATURES[::5]


def _fill_categories(X):
    """Return `X` with its categories as text and none missing, as CatBoost requires."""
    X = X.astype(dict.fromkeys(_CATEGORICAL_FEATURES, str))
    return X.fillna(dict.fromkeys(_CATEGORICAL_FEATURES, "none"))


def _fit_and_wrap(name, model, is_mixed, fill_categories=False):
    """Fit `model` in place, and return its explainer (cached under `name`) and rows to explain."""
    X_train, y_train = make_dataset(TRAINING_ROW_COUNT, is_mixed=is_mixed, seed=0)
    X_test, _ = make_dataset(max(ROW_COUNTS), is_mixed=is_mixed, seed=1)
    if fill_categories:
        X_train = _fill_categories(X_train)
        X_test = _fill_categories(X_test)
    with warnings.catch_warnings(action="ignore"):
        model.fit(X_train, y_train)
    path = CACHE_DIRECTORY / name.replace(" ", "-")
    if not path.exists():
        explainer = triad.TriadExplainer(model, X_ref=X_train, y_ref=y_train, reasons=POLICY)
        triad.save_model(explainer, path)
    return triad.load_model(path), X_test


def _measure_speedups(explainer, X, measure_peer_seconds, max_peer_row_count):
    """Return a table cell per batch size. The peer is extrapolated above `max_peer_row_count`."""
    cells = []
    for row_count in ROW_COUNTS:
        X_peer = X[: min(row_count, max_peer_row_count)].copy()
        peer_seconds = measure_peer_seconds(X_peer) * row_count / len(X_peer)
        seconds = measure_seconds(explainer.explain, X[:row_count].copy())
        speedup = peer_seconds / seconds
        decimals = 0 if speedup > 10 else 1
        cells.append(f"{format_duration(seconds)}, **{speedup:.{decimals}f}x**")
    return cells


def _measure_xgboost_shap(booster, X):
    def predict_nine_times():
        matrix = xgb.DMatrix(X, enable_categorical=True)
        return [booster.predict(matrix, pred_contribs=True) for _ in range(9)]

    return measure_seconds(predict_nine_times)


def measure_xgboost():
    """Compare `explain` with XGBoost's SHAP values for a model and eight replicas."""
    print_header(
        "XGBoost: time, and times faster than `pred_contribs` on nine boosters",
        ["Depth", "Categories and missing", *ROW_COUNT_LABELS],
    )
    for depth, is_mixed in [(6, False), (6, True), (3, False)]:
        model = _make_xgboost(depth, enable_categorical=True)
        explainer, X = _fit_and_wrap(f"xgboost {depth} {is_mixed}", model, is_mixed)
        measure_peer = partial(_measure_xgboost_shap, model.get_booster())
        cells = _measure_speedups(explainer, X, measure_peer, max_peer_row_count=1000)
        print_row(depth, format_boolean(is_mixed), *cells)


def _measure_catboost_shap(model, categorical_indices, X):
    pool = cb.Pool(X, cat_features=categorical_indices)
    return 9 * measure_seconds(lambda: model.get_feature_importance(pool, type="ShapValues"))


def measure_catboost():
    """Compare `explain` with CatBoost's SHAP values for a model and eight replicas."""
    print_header(
        "CatBoost: time, and times faster than its `ShapValues` on nine models",
        ["Depth", "Categories and missing", *ROW_COUNT_LABELS],
    )
    for depth, is_mixed in [(6, False), (6, True)]:
        categorical_indices = list(range(0, 30, 5)) if is_mixed else []
        model = cb.CatBoostClassifier(
            iterations=300,
            depth=depth,
            cat_features=categorical_indices,
            verbose=False,
            allow_writing_files=False,
        )
        name = f"catboost {depth} {is_mixed}"
        explainer, X = _fit_and_wrap(name, model, is_mixed, fill_categories=is_mixed)
        measure_peer = partial(_measure_catboost_shap, model, categorical_indices)
        cells = _measure_speedups(explainer, X, measure_peer, max_peer_row_count=max(ROW_COUNTS))
        print_row(depth, format_boolean(is_mixed), *cells)


def _make_xgboost(depth=4, **params):
    return xgb.XGBClassifier(n_estimators=300, max_depth=depth, learning_rate=0.05, **params)


def _make_encoding_pipeline(encoder, estimator, numeric_steps=()):
    imputer = make_pipeline(SimpleImputer(strategy="median"), *numeric_steps)
    steps = make_column_transformer(
        (imputer, make_column_selector(dtype_include="number")),
        (encoder, make_column_selector(dtype_exclude="number")),
    )
    return make_pipeline(steps, estimator)


def _make_pipeline_cases():
    """Return the name, the unfitted model and `is_mixed` of each case."""
    one_hot = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    binning = BinningProcess(_FEATURES, categorical_variables=_CATEGORICAL_FEATURES)
    logistic = _make_encoding_pipeline(one_hot, LogisticRegression(), [StandardScaler()])
    stumps = _make_encoding_pipeline(one_hot, _make_xgboost(depth=1))
    target_encoded = _make_encoding_pipeline(TargetEncoder(), _make_xgboost())
    calibrated = CalibratedClassifierCV(_make_encoding_pipeline(TargetEncoder(), _make_xgboost()))
    forest = RandomForestClassifier(max_depth=8, n_jobs=-1, random_state=0)
    return [
        ("Imputer, scaler, one-hot, logistic", logistic, True),
        ("optbinning scorecard", make_pipeline(binning, LogisticRegression()), True),
        ("Imputer, one-hot, XGBoost stumps", stumps, True),
        ("Scaler, logistic", make_pipeline(StandardScaler(), LogisticRegression()), False),
        ("Imputer, one-hot, XGBoost", _make_encoding_pipeline(one_hot, _make_xgboost()), True),
        ("Imputer, target encoder, XGBoost", target_encoded, True),
        ("The same, calibrated on five folds", calibrated, True),
        ("Histogram boosting", HistGradientBoostingClassifier(random_state=0), True),
        ("Random forest, depth 8", forest, False),
    ]


def measure_pipelines():
    """Compare `explain` with `predict_proba`, for pipelines and scikit-learn models."""
    print_header(
        "Pipelines and scikit-learn: time, and its ratio to the model's own `predict_proba`",
        ["Model", "Mode", *ROW_COUNT_LABELS],
    )
    for name, model, is_mixed in _make_pipeline_cases():
        explainer, X = _fit_and_wrap(name, model, is_mixed)
        is_exact = explainer.mode == "exact"
        cells = []
        for row_count in ROW_COUNTS:
            if not is_exact and row_count == max(ROW_COUNTS):
                cells.append("")
                continue
            batch = X[:row_count].copy()
            seconds = measure_seconds(explainer.explain, batch, budget_seconds=1)
            ratio = seconds / measure_seconds(model.predict_proba, batch, budget_seconds=1)
            decimals = 2 if ratio < 10 else 0
            cells.append(f"{format_duration(seconds)}, **{ratio:.{decimals}f}**")
        print_row(name, "exact" if is_exact else "approximate", *cells)
