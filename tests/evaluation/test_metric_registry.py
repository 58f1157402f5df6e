"""Every metric that a policy can limit, against a computation that shares no code with it."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from scipy.stats import ks_2samp
from sklearn import metrics
from sklearn.linear_model import LinearRegression, LogisticRegression

import triad_mlflow as triad
from tests.evaluation.helpers import compute_summary
from tests.helpers import fit_kind
from triad_mlflow.evaluation.metric_registry import list_metric_names
from triad_mlflow.evaluation.policy import Policy

pytestmark = pytest.mark.slow

RANDOM = np.random.default_rng(0)
SCOPES = ("overall", "feature", "segment", "baseline")
# The overlap is an estimate, and a tie on a decile's edge may fall to either side.
TOLERANCES = {"training_overlap": 0.05, "calibration_error": 1e-3}
# Both models have the same training rows and no reconciliation error. Other tests cover these.
ZERO_METRICS = (
    "oov_rate_change",
    "combination_rate_change",
    "psi_max_change",
    "reconciliation_error_change",
)


def make_applications(row_count, shift):
    """Return many features with few values each, so that the PSI has one right answer."""
    X = pd.DataFrame(
        {f"x{j}": RANDOM.binomial(3, 0.5 + shift * (j == 0), row_count) * 1.0 for j in range(14)}
    )
    X["kind"] = RANDOM.choice(["a", "b", "c", "new"], row_count, p=[0.5 - shift, 0.3, 0.2, shift])
    score = (X["x0"] - X["x1"] + 0.5 * X["x2"] * (X["kind"] == "a")) - 0.8
    X["x1"] = X["x1"].mask(RANDOM.random(row_count) < 0.1 + shift)
    X["bad"] = RANDOM.binomial(1, 1 / (1 + np.exp(-score)))
    return X.assign(loss=score + RANDOM.normal(5, 1, row_count))


TRAINING = make_applications(4000, 0)
HOLDOUT = make_applications(2100, 0.08)
TRAINING.loc[(TRAINING["x0"] == 3) & (TRAINING["x2"] == 3), "x2"] = 2  # Creates a sparse region.
FEATURES = list(TRAINING)[:-2]
ROWS = pd.concat([HOLDOUT, TRAINING[:900]], ignore_index=True).assign(region=["n", "s", "s"] * 1000)


def compute_rates(explainer, frame):
    explanation = explainer.explain(frame)
    served = explanation.to_frame(stability=True)
    reasons = pd.DataFrame(served["reasons"].explode().dropna().tolist())
    mass = explanation.channels[[*"IDM"]].abs().sum()
    declines = served[served["adverse"]]
    notices = declines["reasons"][declines["reasons"].str.len() > 0]
    needs_review = notices.map(lambda notice: any(reason["text"] is None for reason in notice))
    return {
        **{f"mass_{channel}": mass[channel] / mass.sum() for channel in "IDM"},
        "kr_mean": served["KR"].mean(),
        "es_mean": served["ES"].mean(),
        "oov_rate": (served["n_oov"] > 0).mean(),
        "combination_rate": (served["n_combinations"] > 0).mean(),
        "adverse_rate": len(declines) / len(served),
        "fragile_rate": declines["flip_chance"].mean(),
        "guess_decided_rate": declines["guess_decided"].mean(),
        "no_adverse_factor_rate": (declines["reasons"].str.len() == 0).mean(),
        "group_b_rate": (reasons["group"] == "B").mean(),
        "needs_review_rate": needs_review.mean(),
    }


def compute_outcome_metrics(labelled, y):
    if "probability" in labelled:
        output = labelled["probability"]
        regression = LogisticRegression(C=np.inf, tol=1e-12, solver="newton-cholesky")
        deciles = (output - y).groupby(pd.qcut(labelled["score"], 10), observed=True)
        result = {
            "roc_auc": metrics.roc_auc_score(y, output),
            "ks": ks_2samp(output[y == 1], output[y == 0]).statistic,
            "brier": metrics.brier_score_loss(y, output),
            "calibration_error": deciles.sum().abs().sum() / len(y),
        }
    else:
        output = labelled["prediction"]
        regression = LinearRegression()
        result = {
            "rmse": metrics.root_mean_squared_error(y, output),
            "mae": metrics.mean_absolute_error(y, output),
            "r2": metrics.r2_score(y, output),
        }
    predictors = np.c_[labelled["I"] + labelled["M"], labelled["D"]]
    result["slope_supported"], result["slope_D"] = regression.fit(predictors, y).coef_.ravel()
    return result | {"calibration_ratio": output.mean() / y.mean()}


def compute_overall_metrics(explainer, y):
    served = explainer.explain(ROWS).to_frame(stability=True)
    reasons = pd.DataFrame(served["reasons"].explode().dropna().tolist())
    residuals = served[[*"IDM", "intercept"]].sum(axis=1) - served["score"]
    return {
        **compute_rates(explainer, ROWS),
        **compute_outcome_metrics(served[y.notna()], y.dropna()),
        "kr_p05": served["KR"].quantile(0.05),
        "reconciliation_error": residuals.abs().max(),
        "score_psi": compute_score_psi(explainer),
        "psi_max": max(map(compute_psi, FEATURES)),
        "reason_stability": reasons["stability"].mean(),
        "rows": len(ROWS),
        "labelled_rows": y.count(),
        "training_overlap": 900 / y.count(),
    }


def compute_score_psi(explainer):
    """Use the stored cuts, which are tested elsewhere, because these scores have many ties."""
    cuts = [-np.inf, *explainer.state.profile.outputs.decile_cuts, np.inf]
    expected, actual = (
        np.histogram(explainer.explain(frame).output, cuts)[0] / len(frame) + 0.5 / len(TRAINING)
        for frame in (TRAINING, ROWS)
    )
    return ((actual - expected) * np.log(actual / expected)).sum()


def compute_psi(name, training=TRAINING):
    """Return the textbook sum, with half a training row added to every bin."""
    fractions = training[name].value_counts(True, dropna=False)
    aligned = fractions.align(ROWS[name].value_counts(True, dropna=False), fill_value=0)
    expected, actual = (values + 0.5 / len(training) for values in aligned)
    return ((actual - expected) * np.log(actual / expected)).sum()


def compute_group_metrics(explainer, y, overall):
    """Return the metrics of the north, with the south as the reference."""
    served = explainer.explain(ROWS).to_frame().assign(y=y)
    is_north = ROWS["region"] == "n"
    labelled = served[is_north].dropna(subset="y")
    approval_rates = 1 - served.groupby(is_north)["adverse"].mean()
    output = labelled.get("probability", labelled["prediction"])
    result = compute_rates(explainer, ROWS[is_north])
    result |= {f"{name}_gap": rate - overall[name] for name, rate in result.items()}
    result["impact_ratio"] = approval_rates[True] / approval_rates[False]
    result["calibration_ratio"] = output.mean() / labelled["y"].mean()
    if "probability" in labelled:
        result["roc_auc"] = metrics.roc_auc_score(labelled["y"], output)
        result["false_adverse_rate"] = labelled.query("y == 0")["adverse"].mean()
        result["false_pass_rate"] = 1 - labelled.query("y == 1")["adverse"].mean()
    return result


def compute_feature_metrics(explainer):
    channels, training_channels = (
        explainer.explain(frame).channels.set_index("feature") for frame in (ROWS, TRAINING)
    )
    mass, training_mass = (
        table[[*"IDM"]].abs().groupby("feature").sum() for table in (channels, training_channels)
    )
    fractions, training_fractions = (
        table.div(table.sum(axis=1), axis=0).fillna(0).add_prefix("mass_")
        for table in (mass, training_mass)
    )
    return fractions.assign(
        mass_D_change=fractions["mass_D"] - training_fractions["mass_D"],
        importance=mass.sum(axis=1) / mass.sum().sum(),
        psi=list(map(compute_psi, mass.index)),
        missing_rate=ROWS.isna().mean(),
        missing_rate_change=ROWS.isna().mean() - TRAINING.isna().mean(),
        oov_rate=channels["oov"].groupby("feature").mean(),
    )


def compute_baseline_metrics(candidate, baseline, y, overall):
    new, old = (explainer.explain(ROWS).to_frame() for explainer in (candidate, baseline))
    cited = (
        frame["reasons"].map(lambda reasons: [reason["feature"] for reason in reasons])
        for frame in (new, old)
    )
    pairs = [pair for pair in zip(*cited, strict=True) if all(pair)]
    changes = {
        f"{name}_change": overall[name] - value
        for name, value in compute_overall_metrics(baseline, y).items()
        if f"{name}_change" in list_metric_names("baseline")
    }
    return changes | {
        "score_shift": (new["score"] - old["score"]).mean(),
        "score_shift_abs": (new["score"] - old["score"]).abs().mean(),
        "flipped_rate": (new["adverse"] != old["adverse"]).mean(),
        "newly_adverse_rate": (new["adverse"] & ~old["adverse"]).mean(),
        "newly_passing_rate": (~new["adverse"] & old["adverse"]).mean(),
        "top_reason_changed_rate": np.mean([first[0] != second[0] for first, second in pairs]),
        "reasons_changed_rate": np.mean([set(first) != set(second) for first, second in pairs]),
    }


def build_explainers(target):
    """Return the candidate and the baseline."""
    if target == "bad":
        # This code book has no wording for a missing value.
        factors = {
            name: {"low": f"{name} low", "high": f"{name} high", "text": name} for name in FEATURES
        }
        objective = None
        cutoff = 0.3
    else:
        # With one factor, and a cutoff that declines the average, some have no adverse factor.
        factors = {"all": {"features": FEATURES, "either": "All"}}
        objective = "regression"
        cutoff = 2.9
    codebook = {"version": 1, "factors": factors}
    reasons = triad.ReasonPolicy("lower_is_better", cutoff=cutoff, codebook=codebook)
    fits = [
        fit_kind(kind, TRAINING[FEATURES], TRAINING[target], objective=objective)
        for kind in ("lgbm", "gam")
    ]
    with nullcontext() if objective else pytest.warns(UserWarning, match="as missing"):
        return [triad.TriadExplainer(fit, reasons=reasons) for fit in fits]


def build_failing_limits(names):
    return {name: {"max": -1e9} for name in names}


@pytest.fixture(scope="module")
def value_pairs():
    """By scope and metric: pairs of a check's value and the expected value."""
    pairs = {}
    for target in ("bad", "loss"):
        candidate, baseline = build_explainers(target)
        y = ROWS[target].mask(ROWS.index < 100)
        overall = compute_overall_metrics(candidate, y)
        expected = {
            ("overall", ""): overall,
            ("baseline", ""): compute_baseline_metrics(candidate, baseline, y, overall),
            ("segment", "region = n"): compute_group_metrics(candidate, y, overall),
        }
        for name, record in compute_feature_metrics(candidate).iterrows():
            expected["feature", name] = record.to_dict()
        policy = Policy(
            limits=build_failing_limits(overall),
            baseline=build_failing_limits(expected["baseline", ""]),
            segments={
                "region": {"reference": "s"}
                | build_failing_limits(expected["segment", "region = n"])
            },
            features={"*": build_failing_limits(expected["feature", "x0"])},
        )
        frame = ROWS.assign(**{target: y})
        summary = compute_summary(
            candidate, frame, target=target, policy=policy, baseline=baseline.state
        )
        for check in summary["checks"]:
            if values := expected.get((check["scope"], check["subject"])):
                pair = (check["value"], values[check["metric"]])
                pairs.setdefault((check["scope"], check["metric"]), []).append(pair)
    return pairs


@pytest.mark.parametrize(
    ("scope", "metric"), [(scope, name) for scope in SCOPES for name in list_metric_names(scope)]
)
def test_check_value_equals_independent_computation(value_pairs, scope, metric):
    actual, expected = np.array(value_pairs[scope, metric], float).T
    tolerance = TOLERANCES.get(metric.removesuffix("_change"), 1e-7)
    np.testing.assert_allclose(actual, expected, atol=tolerance)
    assert np.any(expected != 0) or metric in ZERO_METRICS


def test_drift_changes_use_baselines_training_data():
    candidate, baseline = (
        triad.TriadExplainer(fit_kind("gam", frame[FEATURES], frame["bad"]))
        for frame in (TRAINING, HOLDOUT)
    )
    rate, baseline_rate = (
        (explainer.explain(ROWS).to_frame()["n_combinations"] > 0).mean()
        for explainer in (candidate, baseline)
    )
    baseline_psi = max(compute_psi(name, HOLDOUT) for name in FEATURES)
    expected = {
        "psi_max_change": max(map(compute_psi, FEATURES)) - baseline_psi,
        "oov_rate_change": (ROWS["kind"] == "new").mean(),
        "combination_rate_change": rate - baseline_rate,
    }
    assert all(expected.values())
    summary = compute_summary(candidate, ROWS, target=None, baseline=baseline.state)
    actual = {name: summary["baseline"]["metrics"][name] for name in expected}
    assert actual == pytest.approx(expected)
