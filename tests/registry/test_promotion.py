"""The promotion rules, and concurrent promotions."""

import shutil
from contextlib import contextmanager
from pathlib import Path

import mlflow
import numpy as np
import pytest
from mlflow import MlflowClient

import triad_mlflow as triad
from tests.tracking.helpers import (
    CHAMPION_POLICY,
    IN_RANGE_POLICY,
    URI,
    get_promotion_error,
    get_version,
    list_events,
    register_copy,
    register_explainer,
    run_gate,
    run_mlflow_evaluate,
)

pytestmark = pytest.mark.usefixtures("no_reports", "registered")


def get_champion():
    return int(MlflowClient().get_registered_model("credit").aliases["champion"])


def get_logged_champion():
    return int(triad.history("models:/credit").query("verdict == 'allowed'")["version"].iloc[-1])


@contextmanager
def run_before_alias_move(action):
    original = MlflowClient.set_registered_model_alias
    with pytest.MonkeyPatch.context() as patch:

        def set_alias(*arguments):
            patch.undo()
            action()
            original(*arguments)

        patch.setattr(MlflowClient, "set_registered_model_alias", set_alias)
        yield


@pytest.mark.slow
def test_breach_applies_to_every_version_with_same_digest(holdout):
    run_gate()
    copy = register_copy()
    run_gate(IN_RANGE_POLICY, holdout.assign(loan_amount=1e9), uri=copy)
    assert "breach of the policy 'range'" in get_promotion_error()
    assert get_version().tags["triad.verdict"] == "breached"
    run_gate(IN_RANGE_POLICY, uri=copy)
    assert get_version().tags["triad.verdict"] == "passed"


@pytest.mark.slow
def test_pass_on_fewer_rows_does_not_resolve_breach(holdout):
    broken = holdout.assign(loan_amount=holdout["loan_amount"].mask(holdout.index >= 1200, 1e9))
    assert not run_gate(IN_RANGE_POLICY, broken).passed
    padded = holdout[:300].sample(2000, replace=True, random_state=0)
    for rows in (broken[:1200], padded):
        assert run_gate(IN_RANGE_POLICY, rows).passed
        assert "passes on at least 1,500 rows" in get_promotion_error()
    assert run_gate(IN_RANGE_POLICY, holdout, promote="champion").promoted


def test_pass_without_failing_group_does_not_resolve_breach(holdout):
    policy = {"segments": {"area": {"oov_rate": {"max": 0.5}}}}
    rows = holdout.assign(area=np.where(holdout.index % 2, "a", "b"))
    broken = rows.copy()
    broken.loc[:59, ["area", "loan_amount"]] = "hamlet", 1e9
    assert not run_gate(policy, broken).passed
    assert run_gate(policy, rows).passed
    assert "60 rows in area = hamlet" in get_promotion_error()


@pytest.mark.slow
def test_promote_after_baseline_alias_moved_is_blocked(store, explainers):
    store.set_registered_model_alias("credit", "champion", 1)
    second, third = (register_explainer(explainers[kind]) for kind in ("lgbm", "ebm"))
    for uri in (second, third):
        assert run_gate(CHAMPION_POLICY, uri=uri, baseline="models:/credit@champion").passed
    triad.promote(third, "champion")
    assert "compared it with version 1, which is no longer credit@champion" in get_promotion_error(
        second
    )
    store.rename_registered_model("credit", "renamed")
    triad.promote("models:/renamed/3", "production")
    store.rename_registered_model("renamed", "credit")
    assert run_gate(CHAMPION_POLICY, uri=second, baseline="models:/credit@champion").obstacles == []


@pytest.mark.slow
@pytest.mark.parametrize("is_rejected", [False, True])
def test_interleaved_promotions_keep_log_and_alias_consistent(explainers, is_rejected):
    slow, fast = (register_explainer(explainers[kind]) for kind in ("lgbm", "ebm"))
    for uri in (URI, slow, fast):
        run_gate(uri=uri)
    triad.promote(URI, "champion")

    def promote_concurrently():
        triad.promote(fast, "champion")
        if is_rejected:
            triad.reject(slow, "No", by="Ann")

    with run_before_alias_move(promote_concurrently), pytest.raises(triad.NotAllowedError):
        triad.promote(slow, "champion")
    assert get_champion() == get_logged_champion() == 3
    assert list_events(slow)[-1] == "promotion not moved"


@pytest.mark.slow
def test_rollback_keeps_alias_moved_by_another_client(store, explainers, monkeypatch):
    second, _ = (register_explainer(explainers[kind]) for kind in ("lgbm", "ebm"))
    run_gate(promote="champion")
    run_gate(uri=second)
    original = MlflowClient.set_registered_model_alias

    def set_alias_and_be_overtaken(client, name, alias, number):
        original(client, name, alias, number)
        original(client, name, alias, 3)
        triad.reject(second, "No", by="Ann")

    monkeypatch.setattr(MlflowClient, "set_registered_model_alias", set_alias_and_be_overtaken)
    with pytest.raises(triad.NotAllowedError):
        triad.promote(second, "champion")
    assert get_champion() == 3


@pytest.mark.slow
def test_promote_after_pass_with_laxer_options_is_blocked(registered, saved, holdout):
    holdout.loc[:59, ["region", "bureau_score"]] = "hamlet", 450
    for policy, strict, lax in [
        (
            {"baseline": {"score_shift_abs": {"max": 0.01}}},
            {"baseline": saved["lgbm"]},
            {"baseline": URI},
        ),
        ({"segments": {"region": {"adverse_rate_gap": {"max": 0.1}}}}, {}, {"min_group_size": 100}),
    ]:
        assert not run_gate(policy, holdout, **strict).passed
        assert run_gate(policy, holdout, **lax).passed
        assert f"with the same {next(iter(lax))}" in get_promotion_error()


@pytest.mark.slow
def test_breach_is_unresolved_until_same_policy_passes(store, registered, holdout):
    strict = {"name": "drift", "features": {"*": {"psi": {"max": 0.25}}}}
    lax = {"name": "drift", "limits": {"rows": {"min": 1}}}
    breach = run_gate(strict, holdout.assign(loan_amount=1.0)).run_id
    store.delete_run(breach)
    logged = f"models:/{mlflow.models.get_model_info(URI).model_id}"
    assert breach in run_gate(lax).summary["standing_breaches"][0]["run_id"]
    assert run_gate(strict, trial=True).passed
    assert run_gate(strict, uri=logged).summary["standing_breaches"]  # A logged model's is a trial.
    run_mlflow_evaluate(logged, holdout, policy=lax)
    assert not run_gate(strict, holdout.assign(loan_amount=1.0), override="No matter").passed
    assert get_version().tags["triad.verdict"] == "breached"
    assert "breach of the policy 'drift'" in get_promotion_error()
    assert list_events() == ["gate breached", "gate passed", "gate passed", "gate breached"]

    Path("same.yaml").write_text(
        "# Spelt otherwise\nfeatures: {'*': {psi: {max: .250}}}\nname: drift"
    )
    assert run_gate("same.yaml", promote="champion").promoted == "champion"


@pytest.mark.slow
def test_promote_after_model_files_are_replaced_is_blocked(store, registered, saved):
    run_gate()
    directory = store.get_model_version_download_uri("credit", 1)
    shutil.copytree(saved["lgbm"], directory.removeprefix("file://"), dirs_exist_ok=True)
    assert "cannot be matched to this model's digest" in get_promotion_error()


def test_promote_with_manually_set_verdict_tag_is_blocked(store, registered):
    store.set_model_version_tag("credit", 1, "triad.verdict", "passed")
    assert "evaluate it again" in get_promotion_error()
