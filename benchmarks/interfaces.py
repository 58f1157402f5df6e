"""Every feature through every interface, on sizes and models that no other benchmark uses."""

import os
from functools import partial
from pathlib import Path
from unittest import mock

import mlflow
import numpy as np
import pandas as pd
import requests
import xgboost as xgb
import yaml

import triad_mlflow as triad
from benchmarks.harness import (
    POLICY,
    format_duration,
    make_dataset,
    make_one_hot_pipeline,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
    use_temporary_store,
)
from benchmarks.serving import build_request_body, post_request, serve_model
from triad_mlflow.models.fitting import fit_model

_FEATURE_COUNT = 17
_ROW_COUNTS = (230, 61_000)
_GATE_POLICY = {"limits": {"roc_auc": {"min": 0.6}, "mass_D": {"max": 0.9}}}
_OUTPUTS = ("prediction", "explanation", "channels")


def _build_models():
    """Return, by mode, an explainer and its model's prediction function."""
    X, y = make_dataset(13_000, _FEATURE_COUNT, is_mixed=True, seed=5)
    additive_fit = fit_model("gam", X, y, classes=None, objective=None, params={"num_leaves": 6})
    pipeline = make_one_hot_pipeline(xgb.XGBClassifier(n_estimators=150, max_depth=4)).fit(X, y)
    exact = triad.TriadExplainer(additive_fit, reasons=POLICY)
    approximate = triad.TriadExplainer(pipeline, X_ref=X, y_ref=y, reasons=POLICY)
    return {
        "exact": (exact, additive_fit.booster.predict),
        "approximate": (approximate, pipeline.predict_proba),
    }


def _measure_model(explainer, predict, model_uri, url, row_count):
    """Return the duration of each call and command, in seconds."""
    X, y = make_dataset(row_count, _FEATURE_COUNT, is_mixed=True, seed=6)
    day_count = 90 if row_count > 1000 else 30
    days = pd.Timestamp("2026-01-01") + pd.to_timedelta(np.arange(row_count) % day_count, "D")
    frame = X.assign(y=y, day=days)
    frame.to_parquet("rows.parquet")
    pyfunc_model = mlflow.pyfunc.load_model(model_uri)

    calls = {
        "The model's own scoring": lambda: predict(X),
        "Python: probability": lambda: explainer.probability(X),
        "Python: explain": lambda: explainer.explain(X),
        "Python: reasons": lambda: explainer.explain(X).reasons(),
        "Python: reasons with stability": lambda: explainer.explain(X).reasons(stability=True),
        "Python: channels": lambda: explainer.explain(X).channels,
    }
    for output in _OUTPUTS:
        calls[f"pyfunc: {output}"] = partial(pyfunc_model.predict, X, {"output": output})
    for output in _OUTPUTS:
        body = build_request_body(X, output)
        calls[f"REST: {output}"] = partial(post_request, requests, url, body)
    calls["`triad.evaluate`"] = lambda: triad.evaluate(
        model_uri, frame, target="y", policy=_GATE_POLICY, trial=True
    )
    calls["`mlflow.models.evaluate`"] = partial(
        mlflow.models.evaluate,
        model_uri,
        X.assign(y=y),
        targets="y",
        model_type="triad",
        evaluator_config={"policy": _GATE_POLICY, "trial": True},
    )
    calls["`triad.monitor`"] = lambda: triad.monitor(
        model_uri, frame, time="day", target="y", policy=_GATE_POLICY, trial=True
    )
    durations = {name: measure_seconds(call, budget_seconds=0.5) for name, call in calls.items()}

    gate_options = ["--target=y", "--policy=policy.yaml", "--trial"]
    options_by_command = {
        "explain": ["-o", "out.parquet"],
        "evaluate": gate_options,
        "monitor": [*gate_options, "--time=day"],
    }
    for command, options in options_by_command.items():
        seconds, _ = measure_command(command, model_uri, "rows.parquet", *options)
        durations[f"Command: `{command}`"] = seconds
    return durations


def measure_interfaces():
    """Measure Python, pyfunc, REST and the commands, in both modes and at two sizes."""
    columns = {}
    with (
        use_temporary_store() as directory,
        mock.patch.dict(os.environ, MLFLOW_TRACKING_URI=mlflow.get_tracking_uri()),
    ):
        Path("policy.yaml").write_text(yaml.safe_dump(_GATE_POLICY))
        for mode, (explainer, predict) in _build_models().items():
            model_uri = str(directory / mode)
            triad.save_model(explainer, model_uri)
            with serve_model(model_uri) as url:
                for row_count in _ROW_COUNTS:
                    durations = _measure_model(explainer, predict, model_uri, url, row_count)
                    columns[f"{mode}, {row_count:,} rows"] = durations

    print_header("Every feature through every interface", ["", *columns])
    for name, *row in pd.DataFrame(columns).itertuples():
        print_row(name, *map(format_duration, row))
