"""Selection and ranking of reasons, compared with a row-by-row reference, and code book loading."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.linear_model import LinearRegression

import triad_mlflow as triad
from tests.helpers import KINDS, POLICY, fit_kind, get_channel_matrix
from tests.reasons.helpers import get_cited_factors
from triad_mlflow import synthetic
from triad_mlflow.reasons.codebook import CodeBook

X, Y, *_ = synthetic.make_credit_portfolio(1500)
X = X.assign(late_payments_24m=X["late_payments_24m"].mask((Y == 1) & (X.index % 4 == 0), -9))
MISSING_CODES = {"late_payments_24m": [-9]}
FEATURES_BY_FACTOR = {
    "history": ["bureau_score", "late_payments_24m"],
    "means": ["annual_income", "loan_amount", "years_employed"],
    "debt_to_income": ["debt_to_income"],
    "card_utilization": ["card_utilization"],
    "housing": ["housing"],
    "purpose": ["purpose"],
    "branch_number": ["branch_number"],
}
CODEBOOK = {
    "version": "7",
    "factors": {
        name: {"features": features, "code": name[:3].upper(), "either": f"About {name}"}
        for name, features in FEATURES_BY_FACTOR.items()
    },
}
CODEBOOK["factors"]["history"] |= {
    "insufficient_missing": {"code": "NF", "text": "No file"},
    "missing_codes": {-9: "No payment record"},
}
DEFAULT_MIN_SHORTFALL = 0.05


@cache
def fit_cached_model(kind, seed=0):
    return fit_kind(kind, X, Y, seed)


def explain_portfolio(kind, policy=POLICY, seed=0):
    bagged_fit = fit_cached_model(kind, seed)
    return triad.TriadExplainer(bagged_fit, reasons=policy, missing_codes=MISSING_CODES).explain(X)


def get_cited_factors_by_row(reasons_by_row):
    return [get_cited_factors(reasons) for reasons in reasons_by_row]


def compute_reference_shortfalls(explanation, policy):
    """Return which rows are declined, and each feature's adverse distance from its baseline."""
    adverse_sign = 1 if policy.orientation == "lower_is_better" else -1
    is_declined = np.ones(len(X), bool)
    if policy.cutoff is not None:
        is_declined = adverse_sign * expit(explanation.score) > adverse_sign * policy.cutoff

    is_baseline = np.ones(len(X), bool)
    if policy.baseline == "near_cutoff":
        # The riskiest approved rows, up to 5% of all rows.
        risk = adverse_sign * explanation.score
        is_baseline = ~is_declined & (risk >= np.sort(risk[~is_declined])[-75:][0])
    contributions = explanation.contributions
    return is_declined, adverse_sign * (contributions - contributions[is_baseline].mean())


def select_reference_factors(shortfalls, policy):
    """Return the factors to cite for a declined row, from a dictionary of their shortfalls."""
    min_shortfall = DEFAULT_MIN_SHORTFALL if policy.theta_abs is None else policy.theta_abs
    adverse_factors = [name for name, shortfall in shortfalls.items() if shortfall > 1e-10]
    ranked = sorted(adverse_factors, key=lambda name: -shortfalls[name])
    selected = [name for name in ranked if shortfalls[name] >= min_shortfall]
    if not selected and policy.cutoff is not None:
        return ranked[:1]
    return selected[: policy.k]


@pytest.mark.slow
@settings(max_examples=40)
@given(
    kind=st.sampled_from(KINDS),
    orientation=st.sampled_from(["lower_is_better", "higher_is_better"]),
    cutoff=st.sampled_from([None, 0.1, 0.3]),
    baseline=st.sampled_from(["population", "near_cutoff"]),
    has_codebook=st.booleans(),
    k=st.integers(1, 12),
    theta_abs=st.sampled_from([None, 0.0, 0.4, 50.0]),
)
def test_reasons_any_policy_match_reference(
    kind, orientation, cutoff, baseline, has_codebook, k, theta_abs
):
    policy = triad.ReasonPolicy(
        orientation,
        cutoff=cutoff,
        baseline="population" if cutoff is None else baseline,
        codebook=CODEBOOK if has_codebook else None,
        k=k,
        theta_abs=theta_abs,
    )
    explanation = explain_portfolio(kind, policy)
    features_by_factor = FEATURES_BY_FACTOR if has_codebook else {name: [name] for name in X}
    is_declined, shortfall_frame = compute_reference_shortfalls(explanation, policy)
    missing_frame = X.isna() | X.eq(-9)
    unsupported_frame = (1 - get_channel_matrix(explanation, "w")) * ~missing_frame + missing_frame
    shortfalls, contributions, is_missing, unsupported = (
        frame[:120].to_dict("records")
        for frame in (shortfall_frame, explanation.contributions, missing_frame, unsupported_frame)
    )

    for row, reasons in enumerate(explanation.reasons()[:120]):
        factor_shortfalls = {
            factor: sum(shortfalls[row][name] for name in features)
            for factor, features in features_by_factor.items()
        }
        expected = select_reference_factors(factor_shortfalls, policy) if is_declined[row] else []
        assert get_cited_factors(reasons) == expected

        for reason in reasons:
            features = features_by_factor[reason.feature]
            contribution = sum(contributions[row][name] for name in features)
            missing_fraction, unsupported_fraction = np.average(
                [(is_missing[row][name], unsupported[row][name]) for name in features],
                axis=0,
                weights=[max(shortfalls[row][name], 0) for name in features],
            )
            assert reason.shortfall == pytest.approx(factor_shortfalls[reason.feature])
            assert reason.contribution == pytest.approx(contribution)
            assert (reason.subtype == "insufficient_missing") == (missing_fraction > 0.5)
            assert (reason.group == "B") == (missing_fraction > 0.5 or unsupported_fraction >= 0.5)


@pytest.mark.slow
@settings(max_examples=6)
@given(kind=st.sampled_from(["gam", "lgbm"]), seed=st.integers(1, 1000))
def test_reasons_different_replica_seed_cite_same_factors(kind, seed):
    first = explain_portfolio(kind)
    second = explain_portfolio(kind, seed=seed)
    assert not np.allclose(get_channel_matrix(first, "w"), get_channel_matrix(second, "w"))
    assert get_cited_factors_by_row(first.reasons()) == get_cited_factors_by_row(second.reasons())


def test_reasons_inverted_target_cite_same_factors():
    inverted_explainer = triad.TriadExplainer(
        fit_kind("gam", X, 1 - Y),
        reasons=triad.ReasonPolicy("higher_is_better", cutoff=0.7),
        missing_codes=MISSING_CODES,
    )
    actual = get_cited_factors_by_row(inverted_explainer.explain(X).reasons())
    assert actual == get_cited_factors_by_row(explain_portfolio("gam").reasons())


def test_reasons_tied_shortfalls_keep_feature_order():
    coefficients = np.array([2.0, 5, 2, 5, 2])
    frame = pd.DataFrame(np.repeat(np.eye(5) * 2 - 1, 10, axis=0))
    y = frame @ coefficients + frame.index % 3
    model = LinearRegression().fit(frame, y)
    model.coef_ = coefficients  # Fitted coefficients would not be exactly tied.
    model.intercept_ = 1.0
    explainer = triad.TriadExplainer(model, X_ref=frame, y_ref=y, training_rows=len(frame))
    (reasons,) = explainer.explain(np.ones((1, 5))).reasons("lower_is_better")
    assert get_cited_factors(reasons) == [1, 3, 0, 2]


def test_reasons_with_codebook_use_only_its_texts():
    reasons_by_row = explain_portfolio("gam", replace(POLICY, codebook=CODEBOOK)).reasons()
    has_missing_code = X["late_payments_24m"] == -9
    history_reasons = {
        (reason.subtype, reason.code, reason.text, has_missing_code[row])
        for row, reasons in enumerate(reasons_by_row)
        for reason in reasons
        if reason.feature == "history"
    }
    assert ("derogatory", "HIS", "About history", False) in history_reasons
    assert ("insufficient_missing", "NF", "No file", False) in history_reasons
    assert ("insufficient_missing", "HIS", "No payment record", True) in history_reasons

    approved_texts = {f"About {name}" for name in FEATURES_BY_FACTOR}
    approved_texts |= {"No file", "No payment record"}
    assert {reason.text for reasons in reasons_by_row for reason in reasons} <= approved_texts


def test_codebook_plain_dictionary_is_accepted():
    frame = X[["housing", "purpose"]]
    explanation = triad.TriadExplainer(fit_kind("gam", frame, Y)).explain(frame)
    codebook = {name: name.upper() for name in frame}
    reasons_by_row = explanation.reasons("lower_is_better", codebook=codebook)
    assert any(reasons_by_row)
    for reasons in reasons_by_row:
        assert all(reason.text == codebook[reason.feature] for reason in reasons)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"housing": None}, "no factor for 'housing'"),
        ({"huosing": "Typo"}, "names 'huosing'"),
        ({"again": {"features": ["housing"], "text": "x"}}, "'housing' more than once"),
        ({"housing": {"text": " "}}, "housing.text: is empty"),
        ({"housing": {"text": "x", "derogatroy": "y"}}, "derogatroy: unknown key"),
        ({"housing": {"text": "x", "missing_codes": {"rent": "y"}}}, "missing code 'rent'"),
        ({"housing": {"code": "H"}}, "housing: needs text, high, low or either"),
        ({"housing": {"high": "x", "derogatory": "y"}}, "derogatory beside high or low"),
    ],
)
def test_codebook_invalid_factor_raises_at_build(overrides, message):
    factors = {name: entry for name, entry in (CODEBOOK["factors"] | overrides).items() if entry}
    with pytest.raises(ValueError, match=message):
        triad.TriadExplainer(
            fit_cached_model("gam"),
            missing_codes=MISSING_CODES,
            reasons=replace(POLICY, codebook={"version": 1, "factors": factors}),
        )


def test_codebook_yaml_keeps_scalars_as_text_and_rejects_duplicate_keys(tmp_path):
    path = tmp_path / "codebook.yaml"
    path.write_text("version: 1.10\nfactors:\n  no: {code: 010, text: yes}\n")
    codebook = CodeBook.from_source(path)
    assert codebook.version == "1.10"
    assert codebook.factors["no"].code == "010"
    assert codebook.factors["no"].text == "yes"

    path.write_text("version: 1\nfactors:\n  a: x\n  a: y\n")
    with pytest.raises(ValueError, match="'a' is repeated on line 4"):
        CodeBook.from_source(path)


def test_starter_codebook_special_feature_names_loads_once_filled(tmp_path):
    path = tmp_path / "codebook.yaml"
    names = ["a: b", "# c", "收\n入"]
    frame = X[["bureau_score", "housing", "loan_amount"]].set_axis(names, axis=1)
    starter = triad.TriadExplainer(fit_kind("gam", frame, Y), reasons=POLICY).starter_codebook()
    path.write_text(starter, encoding="utf-8")
    with pytest.raises(ValueError, match="is empty"):
        CodeBook.from_source(path)

    path.write_text(starter.replace("''", "Approved"), encoding="utf-8")
    expected = {name: [index] for index, name in enumerate(names)}
    assert CodeBook.from_source(path).get_members(names) == expected


def test_guess_decided_marks_declines_approved_without_density_channel(kind):
    explanation = explain_portfolio(kind)
    score_without_density = explanation.score - get_channel_matrix(explanation, "D").sum(axis=1)
    expected = (expit(explanation.score) >= 0.3) & (expit(score_without_density) < 0.3)
    assert expected.any()
    np.testing.assert_array_equal(explanation.to_frame()["guess_decided"], expected)


def test_no_adverse_factor_marks_declines_without_reasons():
    X, y, *_ = synthetic.make_additive(1000)
    policy = triad.ReasonPolicy("lower_is_better", cutoff=0.01)
    frame = triad.TriadExplainer(fit_kind("gam", X, y), reasons=policy).explain(X).to_frame()
    expected = frame["adverse"] & (frame["reasons"].map(len) == 0)
    assert frame["no_adverse_factor"].any()
    np.testing.assert_array_equal(frame["no_adverse_factor"], expected)


@pytest.mark.parametrize("kind", ["gam", "lgbm"])
def test_stability_equals_fraction_of_replicas_citing_factor(kind):
    bagged_fit = fit_cached_model(kind)
    is_cited_by_replica = []
    for replica in bagged_fit.bag_boosters:
        contributions = replica.predict(bagged_fit.spec.X, pred_contrib=True)[:, :-1]
        shortfalls = contributions - contributions.mean(axis=0)
        ranks = np.argsort(np.argsort(-shortfalls, axis=1), axis=1)
        is_eligible = (shortfalls >= DEFAULT_MIN_SHORTFALL) | ((ranks == 0) & (shortfalls > 0))
        is_cited_by_replica.append((ranks < 4) & is_eligible)
    cited_fractions = np.mean(is_cited_by_replica, axis=0)

    actual = []
    expected = []
    for row, reasons in enumerate(explain_portfolio(kind).reasons(stability=True)):
        for reason in reasons:
            actual.append(reason.stability)
            expected.append(cited_fractions[row, X.columns.get_loc(reason.feature)])
    assert min(actual) < 1
    np.testing.assert_array_equal(actual, expected)


def test_reasons_require_orientation_and_keywords_override_policy():
    without_policy = explain_portfolio("gam", policy=None)
    with_policy = explain_portfolio("gam")
    with pytest.raises(ValueError, match="no default"):
        without_policy.reasons()
    assert without_policy.reasons("lower_is_better", cutoff=0.3) == with_policy.reasons()
    assert max(map(len, with_policy.reasons(k=1))) == 1
    with pytest.raises(ValueError, match="stored cutoff"):
        with_policy.reasons(cutoff=0.5, baseline="near_cutoff")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cutoff": 30}, "probability"),
        ({"k": 0}, "at least 1"),
        ({"baseline": "near_cutoff"}, "needs a cutoff"),
        ({"theta_rel": 2}, "theta_rel"),
    ],
)
def test_reason_policy_invalid_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        explain_portfolio("gam", triad.ReasonPolicy("lower_is_better", **options))


def test_reasons_regression_are_independent_of_target_scale():
    def compute_cited_factors(scale):
        y = scale * X["loan_amount"] * X["debt_to_income"]
        bagged_fit = fit_kind("gam", X, y, objective="regression")
        explanation = triad.TriadExplainer(bagged_fit, missing_codes=MISSING_CODES).explain(X)
        return get_cited_factors_by_row(explanation.reasons("lower_is_better"))

    assert compute_cited_factors(1.0) == compute_cited_factors(2.0**-16)
