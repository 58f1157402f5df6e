"""Build, explain and save every kind of model through the public API."""

import json
from functools import partial
from pathlib import Path

import lightgbm as lgb
import numpy as np
import pandas as pd
import yaml

import triad_mlflow as triad
from tests.models import kinds

POLICY = triad.ReasonPolicy("lower_is_better", cutoff=0.4)
X_TRAIN = kinds.cast_to_categories(kinds.CREDIT_FEATURES[kinds.TRAINING_ROWS])
Y_TRAIN = kinds.IS_BAD[kinds.TRAINING_ROWS]
SAMPLE_WEIGHT = 1.0 + np.arange(len(X_TRAIN)) % 3
FIT_PARAMS = {"n_bags": 3, "num_iterations": 40, "learning_rate": 0.2}


def make_test_rows():
    """Return holdout rows with additional missing and out-of-range values."""
    frame = kinds.CREDIT_FEATURES[kinds.TEST_ROWS][:200].copy()
    frame.loc[frame.index % 19 == 0, "Seniority"] = np.nan
    frame.loc[frame.index % 23 == 0, "Amount"] *= 30
    return frame


def describe_explainer(explainer, frame, **save_options):
    """Return the public outputs. Those under `weighted` depend on the support weight."""
    explanation = explainer.explain(frame)
    triad.save_model(explainer, "model", **save_options)
    manifest = json.loads(Path("model/manifest.json").read_text())
    file_names = sorted(name for name in manifest.pop("files") if not name.endswith(".whl"))
    channels = explanation.channels
    return {
        "mode": explainer.mode,
        "feature_names": explainer.feature_names,
        "reference": explainer.provenance["reference"],
        "prediction": explainer.predict(frame),
        "output": explanation.output,
        "score": explanation.score,
        "intercept": explanation.intercept,
        "contributions": explanation.contributions,
        "oov": channels["oov"],
        "combinations": explanation.combinations,
        "codebook": yaml.safe_load(explainer.starter_codebook()),
        "files": ",".join(file_names),
        "manifest": manifest,
        "weighted": {
            "channels": channels[["I", "D", "M", "w", "cause"]],
            "flip_chance": explanation.flip_chance,
            "shrinkage": explainer.shrinkage,
            "bins": None if explainer.bins is None else explainer.bins.select_dtypes("number"),
            "reasons": explanation.to_frame(stability=True)["reasons"],
            "epistemic_score": explanation.epistemic_score(),
        },
    }


def describe_kind(name):
    kind = kinds.KINDS[name]
    return describe_explainer(
        kinds.get_explainer(name),
        kind.typed(make_test_rows()),
        trusted_types=kind.custom_types,
        code_paths=[kinds.CUSTOM_STEPS_PATH] if kind.custom_types else None,
    )


def describe_build(build_explainer):
    return describe_explainer(build_explainer(), kinds.cast_to_categories(make_test_rows()))


def build_from_fit(fit_function, fit_params=None, y=Y_TRAIN, reasons=POLICY, **options):
    bagged_fit = fit_function(X_TRAIN, y, **FIT_PARAMS | (fit_params or {}))
    return triad.TriadExplainer(bagged_fit, reasons=reasons, **options)


def train_booster(X, y, seed=0, **params):
    defaults = {"objective": "binary", "num_leaves": 6, "verbose": -1, "seed": seed}
    return lgb.train(defaults | params, lgb.Dataset(X, y), 30)


def build_from_booster(rows=kinds.TRAINING_ROWS, **params):
    X_ref = kinds.cast_to_categories(kinds.CREDIT_FEATURES[rows])
    booster = train_booster(X_TRAIN, Y_TRAIN, **params)
    return triad.TriadExplainer(
        booster, X_ref=X_ref, y_ref=kinds.IS_BAD[rows], n_bags=3, reasons=POLICY
    )


def build_from_fit_function():
    bagged_fit = triad.fit_bagged(train_booster, X_TRAIN, Y_TRAIN, n_bags=3)
    return triad.TriadExplainer(bagged_fit, reasons=POLICY)


def build_ebm_without_reference():
    return triad.TriadExplainer(kinds.get_source_model("ebm"), reasons=POLICY, pair_split="half")


def build_from_proxy_sample(name):
    rows = slice(2000, 4000)
    return triad.TriadExplainer(
        kinds.get_source_model(name),
        X_ref=kinds.CREDIT_FEATURES[rows],
        y_ref=kinds.IS_BAD[rows],
        training_rows=2000,
        reasons=POLICY,
        n_bags=3,
    )


def describe_scorecard():
    policy = triad.ReasonPolicy(
        "lower_is_better", cutoff=0.4, baseline="near_cutoff", points=triad.Points(600, 50, 20)
    )
    explainer = build_from_fit(triad.fit_lgbm_gam, reasons=policy)
    explanation = explainer.explain(kinds.cast_to_categories(make_test_rows()))
    labels = kinds.IS_BAD[kinds.TEST_ROWS][:200]
    return {
        "points": explanation.points,
        "scorecard": explainer.scorecard().select_dtypes("number"),
        "term_channels": explanation.term_channels,
        "channel_mass": pd.Series(triad.metrics.channel_mass(explanation)),
        "holdout_check": triad.metrics.holdout_check(explanation, labels),
        "reasons": explanation.reasons(k=2, baseline="population"),
    }


def describe_generators():
    names = "additive density_gap missingness noise_feature interacting credit_portfolio"
    return {name: getattr(triad.synthetic, f"make_{name}")(300)[:3] for name in names.split()}


BUILDERS = {
    "gam": partial(build_from_fit, triad.fit_lgbm_gam),
    "gam, plain weights, mle": partial(
        build_from_fit, triad.fit_lgbm_gam, weights="plain", tau_method="mle", lam=2.0
    ),
    "gam, shap mode": partial(build_from_fit, triad.fit_lgbm_gam, mode="shap"),
    "gam, sample weights": partial(
        build_from_fit, triad.fit_lgbm_gam, {"sample_weight": SAMPLE_WEIGHT}
    ),
    "gam, missing codes": partial(
        build_from_fit, triad.fit_lgbm_gam, missing_codes={"Assets": [0]}
    ),
    "lgbm, poisson": partial(
        build_from_fit,
        triad.fit_lgbm,
        {"objective": "poisson"},
        y=kinds.PRICE[kinds.TRAINING_ROWS],
        reasons=triad.ReasonPolicy("higher_is_better", cutoff=1300),
    ),
    "booster": build_from_booster,
    "booster, stumps": partial(build_from_booster, num_leaves=2),
    "booster, proxy sample": partial(build_from_booster, slice(2000, 4400)),
    "fit function": build_from_fit_function,
    "ebm without reference": build_ebm_without_reference,
    "logistic, proxy sample": partial(build_from_proxy_sample, "logistic"),
    "pipeline, proxy sample": partial(build_from_proxy_sample, "one-hot, lightgbm"),
}

SCENARIOS = {
    **{name: partial(describe_kind, name) for name in kinds.KINDS},
    **{name: partial(describe_build, build) for name, build in BUILDERS.items()},
    "scorecard": describe_scorecard,
    "generators": describe_generators,
}
