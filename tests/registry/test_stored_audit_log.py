"""Audit logs and monitoring histories that earlier releases wrote."""

import json

import mlflow
import pandas as pd
import pytest

import triad_mlflow as triad
from tests.fixtures.record_audit_log import IN_RANGE, MODEL, URI, make_applications
from tests.helpers import ROOT
from tests.tracking.helpers import get_promotion_error, get_version, list_events, run_gate


@pytest.fixture
def recorded(store):
    """Replay the recording, with this store's run ids and version id."""
    text = (ROOT / "tests/fixtures/audit_log_0_2.json").read_text()
    created = store.create_registered_model("credit").creation_timestamp
    version_id = f"{created}-1-{store.create_model_version('credit', MODEL).creation_timestamp}"
    runs = json.loads(text)["runs"]
    text = text.replace(runs[0]["tags"]["triad.version_id"], version_id)
    for run in runs:
        with mlflow.start_run() as new_run:
            text = text.replace(run["id"], new_run.info.run_id)
    content = json.loads(text)
    for run in content["runs"]:
        with mlflow.start_run(run["id"], tags=run["tags"]):
            mlflow.log_metrics(run["metrics"])
            for path, file_text in run["files"].items():
                mlflow.log_text(file_text, path)
    for key, value in content["tags"].items():
        store.set_model_version_tag("credit", 1, key, value)
    store.update_model_version("credit", 1, content["description"] + "\n\nOwner's text")
    return content


def test_audit_log_from_release_0_2_opens_with_unreviewed_rejection_open(recorded):
    assert triad.history(URI).drop(columns="time").to_dict("records") == recorded["history"]
    obstacles = get_promotion_error()
    assert ("Ann rejected it" in obstacles, ";" in obstacles) == (True, False)
    triad.withdraw(URI, "Resolved", by="Ann")
    triad.promote(URI, "champion")
    page = get_version()
    assert page.tags == recorded["tags"] | {"triad.version": URI}
    assert (page.description.count("TRIAD review"), page.description[-12:]) == (1, "Owner's text")


@pytest.mark.slow
def test_monitoring_history_from_release_0_2_is_extended_and_keeps_breach(recorded):
    def run_monitor(rows):
        return triad.monitor(URI, rows, time="day", target="bad", policy=IN_RANGE)

    stored = json.loads(recorded["runs"][-1]["files"]["triad/monitor.json"])["periods"]
    result = run_monitor(make_applications(300, 5, "2025-12"))
    assert result.summary["periods"][1:] == stored
    assert (result.status, get_version().tags["triad.monitoring_since"]) == ("breach", "2026-02")
    with pytest.raises(ValueError, match="2026-02 was already monitored"):
        run_monitor(make_applications(150, 6, "2026-02"))
    later = pd.concat([make_applications(300, 2), make_applications(300, 4, "2026-03")])
    assert run_monitor(later).periods["status"].tolist() == ["pass", "pass", "breach", "pass"]


def write_release_0_1_verdict(store, policy):
    """Write a run with the summary, and the version's tags and description, but no entry."""
    summary = run_gate(policy, trial=True).summary
    for added in ("standing_breaches", "policy_name", "policy_digest"):
        del summary[added]
    with mlflow.start_run() as run:
        mlflow.log_text(json.dumps(summary), "triad/summary.json")
    tags = {"verdict": summary["verdict"], "run_id": run.info.run_id, "roc_auc": "0.75"}
    for name, value in tags.items():
        store.set_model_version_tag("credit", 1, f"triad.{name}", value)
    block = "<!-- triad -->\n\n**TRIAD review: Old.** [Open the report](#)\n\n<!-- /triad -->"
    store.update_model_version("credit", 1, f"Owner's text\n\n{block}")
    return run.info.run_id


@pytest.mark.slow
def test_pass_from_release_0_1_is_recovered_and_allows_promotion(store, registered):
    run_id = write_release_0_1_verdict(store, "loose.yaml")
    assert triad.history(URI)[["verdict", "run_id"]].to_numpy().tolist() == [["passed", run_id]]
    triad.promote(URI, "champion")
    assert list_events() == ["gate passed", "promotion allowed"]
    assert (get_version().tags["triad.verdict"], get_version().tags["triad.run_id"]) == (
        "passed",
        run_id,
    )
    assert (
        get_version().description.count("TRIAD review")
        == get_version().description.count("Owner's")
        == 1
    )


@pytest.mark.slow
@pytest.mark.parametrize("is_run_purged", [False, True])
def test_breach_from_release_0_1_is_recovered_and_blocks_promotion(
    store, registered, holdout, is_run_purged
):
    policy = {"limits": {"rows": {"min": 2000}}}
    more_rows = pd.concat([holdout, holdout.assign(loan_amount=holdout["loan_amount"] + 1)])
    write_release_0_1_verdict(store, policy)
    if is_run_purged:
        store.set_model_version_tag("credit", 1, "triad.run_id", "0" * 32)
    assert "breach" in get_promotion_error()
    assert run_gate(promote="champion").promoted is None
    assert (get_version().tags["triad.verdict"], list_events()) == (
        "breached",
        ["gate breached", "gate passed"],
    )
    second_result = run_gate(policy, more_rows, promote="champion")
    assert (second_result.promoted is None) == is_run_purged
    assert run_gate(promote="champion", override="Superseded").promoted
