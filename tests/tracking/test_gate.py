"""`evaluate` and its command, on a real store."""

from functools import partial
from pathlib import Path
from unittest.mock import Mock
from xml.etree import ElementTree

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score

import triad_mlflow as triad
from tests.helpers import assert_same, run_cli
from tests.tracking.helpers import (
    LOOSE_POLICY,
    STARTER_POLICY_PATH,
    URI,
    get_version,
    list_events,
    run_gate,
    run_mlflow_evaluate,
)

pytestmark = pytest.mark.usefixtures("quick_reports")


@pytest.mark.slow
def test_evaluate_command_exit_code_follows_verdict_and_only_a_pass_promotes(store, registered):
    store.update_model_version("credit", 1, "Owner's **own** text.\n")
    common = [
        "evaluate",
        URI,
        "holdout.csv",
        "--promote=champion",
        "--junit=j.xml",
        "--markdown=m.md",
    ]
    assert "cannot be computed" in run_cli(*common, "--policy=loose.yaml", code=1)
    assert "FAIL" in run_cli(*common, "--target=bad", "--policy=tight.yaml", code=1)
    breached = get_version()
    assert (breached.tags["triad.verdict"], list(breached.aliases)) == ("breached", [])
    assert breached.description.startswith("Validation failed (TRIAD review)\n")
    assert "mass\\_D is 0." in breached.description
    assert ElementTree.parse("j.xml").find("testsuite").get("failures") == "1"
    assert "requires a policy" in run_cli(*common, code=2)
    run_cli("evaluate", URI, "holdout.csv")
    assert get_version().tags == breached.tags

    passing = [*common, "--target=bad", "--policy=loose.yaml", f"--baseline={URI}"]
    assert "Not promoted to 'champion': the breach of the policy 'tight'" in run_cli(
        *passing, code=1
    )
    assert "earlier breach of “tight” is unresolved" in Path("m.md").read_text("utf-8")
    assert ElementTree.parse("j.xml").find("testsuite").get("failures") == "1"
    assert get_version().tags == breached.tags | {
        "triad.passed_run_id": get_version().tags["triad.passed_run_id"]
    }

    run_cli(*passing, "--override=The limit on D was a typo", "--by=Risk")
    champion = store.get_model_version_by_alias("credit", "champion")
    assert champion.tags["triad.verdict"] == "passed"
    assert champion.description.endswith("\n\nOwner's **own** text.\n")
    assert champion.description.count("Open the report") == 1
    assert "Risk: override: The limit on D was a typo" in champion.description
    assert "Passed" in Path("m.md").read_text("utf-8")
    assert "override: The limit on D was a typo" in run_cli("history", "models:/credit@champion")


@pytest.mark.slow
def test_evaluate_actor_is_server_user_or_unknown(registered, monkeypatch):
    monkeypatch.setattr("getpass.getuser", Mock(side_effect=KeyError("No such uid")))
    run_gate()
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "ann")
    run_gate()
    assert triad.history(URI)["actor"].tolist() == ["unknown", "ann"]


def test_evaluate_command_usage_error_keeps_data_file(registered):
    assert "Missing argument" in run_cli("evaluate", URI, "--junit", "holdout.csv", code=2)
    assert Path("holdout.csv").exists()


def test_evaluate_segment_in_other_letter_case_matches_feature(registered):
    policy = {"segments": {"HOUSING": {"mass_D": {"max": 1}}}}
    assert run_gate(policy, segments=["housing"]).passed


@pytest.mark.slow
def test_evaluate_on_few_rows_or_training_rows_does_not_promote(registered, portfolio, holdout):
    holdout[:5].to_csv("five.csv")
    assert "requires a policy" in run_cli("evaluate", URI, "five.csv", "--promote=champion", code=2)
    training = portfolio[0].assign(bad=portfolio[1])
    for rows in (training, pd.concat([training[:500], holdout[:1000]])):
        result = run_gate(STARTER_POLICY_PATH, rows, promote="champion")
        failed = [check["metric"] for check in result.summary["checks"] if not check["passed"]]
        assert (failed, result.promoted) == (["training_overlap"], None)
    assert run_gate(STARTER_POLICY_PATH, promote="champion").promoted


@pytest.mark.slow
def test_evaluate_when_uri_target_changes_promotes_only_evaluated_version(
    store, registered, explainers, holdout
):
    with mlflow.start_run():
        triad.log_model(explainers["lgbm"], registered_model_name="credit")
    store.set_registered_model_alias("credit", "candidate", 1)

    def iter_batches(concurrent_action):
        concurrent_action()
        yield holdout

    move_alias = partial(store.set_registered_model_alias, "credit", "candidate", 2)
    assert run_gate(
        data=iter_batches(move_alias), uri="models:/credit@candidate", promote="champion"
    ).passed
    assert int(store.get_model_version_by_alias("credit", "champion").version) == 1

    def swap_model():
        store.rename_registered_model("credit", "old")
        store.copy_model_version("models:/old/2", "credit")

    with pytest.raises(ValueError, match="refers to another version"):
        run_gate(data=iter_batches(swap_model), promote="champion")
    assert not get_version().aliases


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments",
    [
        [URI, "absent.csv"],
        [URI, "holdout.csv", "--policy=absent.yaml"],
        [URI, "holdout.csv", "--policy=loose.yaml", "--promote=latest"],
        [URI, "holdout.csv", "--policy=loose.yaml", "--promote=a", "--trial"],
        [URI, "holdout.csv", "--target=outcome"],
        [URI, "holdout.csv", "--min-group-size=many", "--unknown"],
        ["models:/nothing/1", "holdout.csv"],
    ],
    ids=" ".join,
)
def test_evaluate_command_error_leaves_no_output_file_or_entry(registered, arguments):
    run_gate(trial=True, junit="j.xml", markdown="m.md")
    run_cli("evaluate", *arguments, "--junit=j.xml", "--markdown", "m.md", code=2)
    assert not [*Path().glob("j.xml"), *Path().glob("m.md"), *list_events()]


@pytest.mark.slow
@pytest.mark.parametrize("entry_point", ["triad", "mlflow", "exploratory"])
def test_evaluate_metrics_are_linked_only_to_evaluated_model(
    store, registered, explainers, holdout, entry_point
):
    first = mlflow.models.get_model_info(URI).model_id
    with mlflow.start_run() as run:
        if entry_point == "triad":
            run_gate()
        else:
            run_mlflow_evaluate(
                f"models:/{first}",
                holdout,
                policy=LOOSE_POLICY if entry_point == "mlflow" else None,
            )
        second = triad.log_model(explainers["lgbm"]).model_id
    assert "triad/roc_auc" in store.get_run(run.info.run_id).data.metrics
    assert "triad/roc_auc" in {metric.key for metric in store.get_logged_model(first).metrics}
    assert not store.get_logged_model(second).metrics


@pytest.mark.slow
def test_evaluate_file_equals_evaluate_frame(registered, holdout, monkeypatch):
    holdout.to_parquet("holdout.parquet", row_group_size=400)
    expected = triad.evaluate(registered, holdout, target="bad").summary
    monkeypatch.setattr("triad_mlflow.evaluation.batches.get_batch_size", lambda _: 333)
    for path in ("holdout.csv", "holdout.parquet"):
        actual = triad.evaluate(registered, path, target="bad").summary
        assert_same(
            [actual["data"], actual["metrics"]],
            [expected["data"] | {"name": path}, expected["metrics"]],
            1e-9,
        )


@pytest.mark.slow
def test_evaluate_command_weight_column_is_applied(registered, explainers, holdout):
    weights = np.arange(len(holdout)) % 5 / 2
    holdout.assign(Exposure=weights).to_csv("rows.csv", sep=";", decimal=",", index=False)
    output = run_cli("evaluate", registered, "rows.csv", "--target=bad", "--weight=exposure")
    metrics = mlflow.get_run(output.partition("Run: ")[2].split()[0]).data.metrics
    probability = explainers["gam"].probability(holdout)
    expected = roc_auc_score(holdout["bad"], probability, sample_weight=weights)
    assert metrics["triad/roc_auc"] == pytest.approx(expected)


@pytest.mark.slow
def test_evaluate_accepts_arrow_input_and_rejects_unknown_keyword(registered, holdout):
    table = pa.Table.from_pandas(holdout)
    expected = triad.evaluate(registered, holdout, target="bad").metrics
    for data in (table, table.to_batches(500), table.to_reader(), holdout.to_dict("records")):
        assert triad.evaluate(registered, data, target="bad").metrics == pytest.approx(expected)
    with pytest.raises(TypeError, match="unexpected keyword argument 'polcy'"):
        triad.evaluate(registered, holdout, polcy="policy.yaml")
