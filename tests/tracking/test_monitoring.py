"""Monitoring a registered version: its history, delayed outcomes and the command."""

import json
from functools import partial
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

import triad_mlflow as triad
from tests.helpers import run_cli
from tests.monitoring.helpers import MONTH, STARTER_POLICY, YEAR, get_survey_explainer
from triad_mlflow.tracking import monitoring

pytestmark = pytest.mark.usefixtures("quick_reports")
URI = "models:/cover/1"
BROKEN = YEAR.assign(husby=np.nan)
SPRING = YEAR[MONTH <= 3]


@pytest.fixture(autouse=True)
def registered_version(store):
    with mlflow.start_run():
        triad.log_model(get_survey_explainer(), registered_model_name="cover")


def run_monitor(data, **options):
    return triad.monitor(URI, data, **{"time": "day", "policy": STARTER_POLICY} | options)


def get_period_metrics(result):
    return result.periods.drop(columns="run_id")


@pytest.mark.slow
def test_monitor_parquet_period_column_defines_periods():
    SPRING.assign(day=pd.to_datetime(SPRING["day"]).dt.to_period("M")).to_parquet("rows.parquet")
    actual, expected = (run_monitor(data, trial=True).periods for data in ("rows.parquet", SPRING))
    pd.testing.assert_series_equal(actual["rows"], expected["rows"])


@pytest.mark.slow
def test_monitor_new_month_extends_history_and_rerun_replaces_period(store):
    first = run_monitor(pd.concat([YEAR[MONTH == 1], BROKEN[MONTH == 2]]), target="bad")
    second = run_monitor(YEAR[MONTH == 4], target="bad")
    assert (first.passed, second.passed) == (False, True)
    assert second.periods["status"].tolist() == ["pass", "breach", "absent", "pass"]
    assert run_monitor(YEAR[MONTH == 5], trial=True).periods["rows"].sum() == 6000
    assert len(run_monitor(YEAR[MONTH == 5], period="quarter").periods) == 1

    with pytest.raises(ValueError, match="2026-02 was already monitored"):
        run_monitor(YEAR[MONTH == 2], target="bad")
    third = run_monitor(YEAR[MONTH == 2], target="bad", on_conflict="replace")
    assert third.periods["status"].tolist() == ["pass", "pass", "absent", "pass"]
    assert third.periods["run_id"].dropna().tolist() == [
        run.run_id for run in (first, third, second)
    ]
    first_summary = mlflow.artifacts.load_dict(f"runs:/{first.run_id}/triad/monitor.json")
    assert first_summary["periods"][1]["status"] == "breach"
    history = triad.history(URI)
    assert set(history["kind"]) == {"monitor"}
    assert history["verdict"].tolist() == ["breached", "passed", "not assessed", "passed"]
    steps = store.get_metric_history(third.run_id, "triad/mass_D")
    assert {metric.step: metric.value for metric in steps} == {
        index: value for index, value in enumerate(third.periods["mass_D"]) if index != 2
    }
    assert pd.Timestamp(max(metric.timestamp for metric in steps), unit="ms") == pd.Timestamp(
        "2026-04-01"
    )


@pytest.mark.slow
def test_monitor_after_concurrent_failed_or_lost_run_keeps_other_periods(monkeypatch):
    run_monitor = partial(triad.monitor, URI, time="day", target="bad", policy=STARTER_POLICY)
    run_monitor(YEAR[MONTH == 1])
    with monkeypatch.context() as patch:
        patch.setattr(monitoring, "_load_history", lambda *_: ([], []))
        run_monitor(YEAR[MONTH == 2])
        lost = run_monitor(YEAR[MONTH == 3])
        patch.setattr(monitoring, "_iter_metrics", lambda _: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run_monitor(BROKEN[MONTH == 1])
    next(Path().rglob(f"{lost.run_id}/**/monitor.json")).unlink()
    result = run_monitor(YEAR[MONTH == 4])
    assert result.periods["status"].tolist() == ["pass", "pass", "absent", "pass"]
    assert result.summary["lost_runs"] == [lost.run_id]
    assert triad.history(URI)["verdict"][3] == "incomplete"


@pytest.mark.slow
def test_version_page_shows_latest_period_status_and_gate_verdict(store):
    triad.evaluate(URI, SPRING, target="bad", policy=STARTER_POLICY, promote="champion")
    triad.approve(URI, "Fit for use", by="Ann")
    before = store.get_model_version("cover", "1")
    assert not run_monitor(BROKEN[(MONTH == 6) | (MONTH == 7)]).passed
    result = run_monitor(YEAR[MONTH == 1], target="bad")
    after = store.get_model_version("cover", "1")
    assert (result.verdict, result.status, after.aliases) == ("passed", "breach", ["champion"])
    assert after.tags == before.tags | {
        "triad.monitoring": "breach",
        "triad.monitoring_since": "2026-06",
        "triad.monitoring_cause": after.tags["triad.monitoring_cause"],
    }
    assert "husby" in after.tags["triad.monitoring_cause"]
    assert after.description.startswith("Monitoring in breach. Validation passed")
    (line,) = (text for text in after.description.splitlines() if "Monitored on" in text)
    assert f"{result.run_id}/artifacts/triad/monitor.html" in line
    assert "in breach since 2026-06: feature husby" in line
    run_monitor(YEAR[MONTH == 8], target="bad")
    recovered = store.get_model_version("cover", "1")
    assert recovered.tags == before.tags | {"triad.monitoring": "pass"}
    assert recovered.description.startswith("Validation passed")
    assert recovered.description.count("TRIAD review") == 1
    triad.promote(URI, "live")

    triad.evaluate(URI, BROKEN[:1500], target="bad", policy=STARTER_POLICY)
    assert run_monitor(SPRING, target="bad").passed
    with pytest.raises(triad.NotAllowedError):
        triad.promote(URI, "other")


def test_monitor_artifacts_contain_no_row_id_or_value():
    rows = SPRING.assign(id="ID-" + SPRING["id"], experience=SPRING["experience"] + 0.0123456)
    run_monitor(
        rows.drop(columns="bad"), outcomes=rows[["id", "bad"]], id_column="id", segments="race"
    )
    files = [path for path in Path("artifacts").rglob("triad/*") if path.is_file()]
    assert {"monitor.html", "periods.csv", "features.csv", "groups.csv"} <= {
        file.name for file in files
    }
    assert not any(
        text in file.read_text("utf-8") for file in files for text in ("ID-0", ".0123456")
    )


@pytest.mark.slow
def test_monitor_delayed_outcomes_join_by_id_from_any_file_format():
    known = SPRING["bad"].mask((MONTH[:4500] == 3) & (SPRING.index % 3 > 0))
    expected = run_monitor(SPRING.assign(bad=known), target="bad", trial=True)
    delayed = pd.concat([SPRING.assign(bad=known), SPRING[:10], YEAR[-50:]])[["id", "bad"]][::-1]
    delayed.assign(id=delayed["id"].astype(int)).to_excel("late.xlsx", index=False)
    delayed.assign(note="x").set_axis([" ID", "Bad", "note"], axis=1).to_csv(
        "late.csv", sep=";", index=False
    )
    for outcomes, target in [(delayed, None), ("late.xlsx", None), ("late.csv", "bad")]:
        result = run_monitor(
            SPRING.drop(columns="bad"), outcomes=outcomes, id_column="id", target=target, trial=True
        )
        pd.testing.assert_frame_equal(get_period_metrics(result), get_period_metrics(expected))
        joined = result.summary["runs"][-1]["outcomes"]
        assert (joined["matched"], joined["known"]) == (3500, 3550)
    passing = get_survey_explainer().probability(SPRING[3000:]) < 0.8
    assert result.periods["maturity"].tolist() == [1, 1, known[3000:][passing].notna().mean()]
    assert result.periods["mature"].tolist() == [True, True, False]


@pytest.mark.slow
def test_monitor_ids_differing_in_case_require_id_case():
    rows = SPRING[:1500].assign(id="a0B" + SPRING["id"] + "x").drop(columns="bad")
    exact = SPRING[:1500].assign(id=rows["id"])[["id", "bad"]]
    other_case = exact.assign(id=exact["id"].str.replace("x", "X"), bad=1 - exact["bad"])

    def get_bad_rate(data, outcomes, **options):
        result = run_monitor(data, outcomes=outcomes, id_column="id", trial=True, **options)
        return result.periods["observed_bad_rate"].item()

    bad_rate = exact["bad"].mean()
    assert get_bad_rate(rows, pd.concat([exact, other_case])) == pytest.approx(bad_rate)
    both_cases = pd.concat([rows, SPRING[1500:3000].assign(id=other_case["id"].array)])
    assert get_bad_rate(both_cases.assign(day="2026-01-01"), exact) == pytest.approx(bad_rate)
    assert get_bad_rate(rows, other_case, id_case="ignore") == pytest.approx(1 - bad_rate)
    mixed = pd.concat([exact[:1000], other_case[1000:]])
    assert get_bad_rate(rows, mixed, id_case="exact") == pytest.approx(exact["bad"][:1000].mean())
    for outcomes in (other_case, mixed):
        with pytest.raises(ValueError, match="differ from an id in the outcomes only in letter"):
            get_bad_rate(rows, outcomes)


@pytest.mark.slow
def test_monitor_command_accepts_weight_timezone_and_on_conflict():
    instants = pd.Timestamp("2026-01-31 22:00", tz="America/New_York")
    SPRING[:300].assign(day=str(instants), w=2.5).to_csv("first.csv")
    SPRING[300:500].assign(day=str(instants), w=1).to_csv("second.csv")
    assert "--timezone" in run_cli("monitor", URI, "first.csv", "--time=day", code=2)
    options = ["--time=day", "--timezone=America/New_York", "--weight=w"]
    assert "January 2026" in run_cli("monitor", URI, "first.csv", *options)
    assert "--on-conflict" in run_cli("monitor", URI, "second.csv", *options, code=2)
    assert "was monitored in parts" in run_cli(
        "monitor", URI, "second.csv", *options, "--on-conflict=keep"
    )
    assert len(triad.history(URI)) == 2


@pytest.mark.slow
def test_monitor_invalid_outcomes_raise_and_add_no_entry():
    delayed, flipped = (
        SPRING[["id", "bad"]],
        SPRING[["id", "bad"]][7:8].assign(bad=lambda frame: 1 - frame["bad"]),
    )
    for data, outcomes, message in [
        (SPRING, pd.concat([delayed, flipped]), "disagree about the id '000007'"),
        (pd.concat([SPRING, SPRING[9:10]]), delayed, "'000009' has one outcome but several rows"),
        ([SPRING, SPRING[9:10]], delayed, "'000009' has one outcome but several rows"),
        (SPRING, delayed.assign(id="X" + delayed["id"]), "None of the 4,500 outcomes"),
        (SPRING, delayed.assign(id=delayed["id"].mask(delayed.index == 3)), "An outcome has no id"),
        (SPRING, delayed.assign(bad="maybe"), "contains 'maybe'"),
        (SPRING, delayed.assign(other=1), "to the outcome column, among"),
        (SPRING, delayed.rename(columns={"id": "key"}), "In the outcomes: Missing column 'id'"),
        (SPRING, None, "both outcomes and id_column"),
        (SPRING[:0], delayed, "no rows"),
    ]:
        with pytest.raises(ValueError, match=message):
            run_monitor(data, outcomes=outcomes, id_column="id")
    assert triad.history(URI).empty


@pytest.mark.slow
def test_monitor_command_reads_each_file_format_and_exits_by_verdict():
    rows = pd.concat([SPRING, BROKEN[MONTH == 4]])
    expected = get_period_metrics(run_monitor(rows, target="bad", trial=True))
    written = rows.assign(day=rows["day"].dt.strftime("%d.%m.%Y")).rename(columns=str.upper)
    Path("year.csv").write_text(
        "Applications\n\n" + written.to_csv(sep=";", decimal=",", index=False)
    )
    rows.to_excel("year.xlsx", index=False)
    rows.assign(day=rows["day"].dt.strftime("%Y-%m")).to_parquet("year", partition_cols=["day"])
    for name in ("year.csv", "year.xlsx", "year"):
        output = run_cli(
            "monitor", URI, name, "--time=day", "--target=bad", "--policy", STARTER_POLICY, code=1
        )
        assert "In April 2026, “husby” is missing in 100% of rows" in output
        run = output.partition("Run: ")[2].split()[0]
        actual = json.loads(mlflow.artifacts.load_text(f"runs:/{run}/triad/monitor.json"))[
            "periods"
        ]
        assert [period["metrics"]["mass_D"] for period in actual] == pytest.approx(
            expected["mass_D"].tolist()
        )
    assert "No policy applied" in run_cli("monitor", URI, "year.csv", "--time=day", "--period=Week")
    assert "Missing column 'when'" in run_cli("monitor", URI, "year.csv", "--time=when", code=2)


def test_decision_records_for_frame_equal_explain_command_output():
    SPRING[:300].to_parquet("in.parquet")
    run_cli("explain", URI, "in.parquet", "--id=id", "-o", "out.parquet")
    actual = triad.decision_records(URI, SPRING[:300], id_columns="ID")
    pd.testing.assert_frame_equal(actual, pd.read_parquet("out.parquet").drop(columns="row"))
    with pytest.raises(ValueError, match="A row has no 'id'"):
        triad.decision_records(URI, SPRING[:3].assign(id=["a", " ", "c"]), id_columns="id")
