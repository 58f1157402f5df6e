"""Real pyspark, on a cluster of two executors on this machine."""

import os
import runpy
import shutil
import sys
import tempfile
from functools import reduce
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import triad_mlflow as triad
from tests.evaluation.test_weighted_metrics import (
    assert_matches_references,
    compute_reference_metrics,
)
from tests.helpers import KINDS, ROOT, assert_same, skip_unless
from tests.models import kinds
from tests.monitoring.helpers import MONTH, STARTER_POLICY, YEAR, get_survey_explainer
from tests.tracking.test_baselines import save_pyfunc_baseline

pytestmark = pytest.mark.system


@pytest.fixture(scope="module")
def spark():
    skip_unless(shutil.which("java"), "Java 17")
    from pyspark.sql import SparkSession  # noqa: PLC0415

    os.environ |= {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable}
    os.environ["SPARK_SCALA_VERSION"] = (
        "2.13"  # The executors' launcher cannot tell it from a wheel.
    )
    builder = SparkSession.builder.master("local-cluster[2,1,1024]")
    settings = {"spark.ui.enabled": "false", "spark.sql.shuffle.partitions": "2"}
    settings["spark.task.maxFailures"] = "1"  # An input error would be retried by new workers.
    session = builder.config(
        map=settings | {"spark.sql.session.timeZone": "Asia/Tokyo"}
    ).getOrCreate()
    yield session
    session.stop()


@pytest.mark.parametrize(
    ("kind", "output"),
    [("gam", "prediction"), ("ebm", "probability"), *((kind, "channels") for kind in KINDS)],
)
def test_spark_udf_results_equal_local_results(spark, explainers, saved, kind, holdout, output):
    rows = holdout[:200].astype({"grade": int, "bureau_score": "Int64"}).iloc[:, ::-1]
    table = spark.createDataFrame(pa.Table.from_pandas(rows, preserve_index=False))
    actual = table.select(triad.spark_udf(spark, saved[kind], output)().alias("result")).collect()
    expected = explainers[kind].explain(rows).to_frame(channels=True)
    expected = expected.to_dict("records") if output == "channels" else expected[output].tolist()
    assert_same([row.asDict(recursive=True)["result"] for row in actual], expected)


def test_spark_udf_calibrated_pipeline_takes_raw_columns(spark, tmp_path):
    explainer, rows = (
        kinds.get_explainer("calibrated after the steps"),
        kinds.CREDIT_FEATURES[-200:],
    )
    triad.save_model(explainer, tmp_path / "m")
    table = spark.createDataFrame(pa.Table.from_pandas(rows, preserve_index=False))
    result = triad.spark_udf(spark, str(tmp_path / "m"), "explanation")().alias("result")
    actual = [row.asDict(recursive=True)["result"] for row in table.select(result).collect()]
    assert_same(actual, explainer.explain(rows).to_records())


def test_spark_example_prints_reasons(spark, store, capsys):
    runpy.run_path(str(ROOT / "examples" / "spark_scoring.py"))
    assert "weighs against the applicant" in capsys.readouterr().out


def test_mlflow_evaluate_truncated_spark_frame_raises(spark, store, saved, holdout):
    rows = spark.createDataFrame(holdout.dropna().astype({"grade": int})[:1000])

    def evaluate(copies):
        data = rows.crossJoin(spark.range(copies))
        data = data.withColumn("loan_amount", data["loan_amount"] + data["id"])  # Distinct rows.
        return mlflow.models.evaluate(saved["gam"], data, targets="bad", model_type="triad")

    assert evaluate(10).metrics["triad/rows"] == 10_000
    with pytest.raises(ValueError, match="dropped 1,000 rows"):
        evaluate(11)


def to_spark_frame(spark, frame, partitions=3):
    """Return `frame` as a Spark DataFrame of equal partitions, in the same order."""
    directory, size = Path(tempfile.mkdtemp(dir=".")).resolve(), -(-len(frame) // partitions)
    for part in range(partitions):
        frame[part * size :][:size].to_parquet(
            directory / f"{part}.parquet", index=False, coerce_timestamps="us"
        )
    return reduce(
        lambda first, second: first.union(second),
        (spark.read.parquet(str(path)) for path in sorted(directory.iterdir())),
    )


def remove_run_fields(summary):
    fields = {
        key: value for key, value in summary.items() if key not in ("run", "runs", "evaluated_at")
    }
    if "periods" in fields:
        return fields | {"periods": [period | {"run_id": None} for period in fields["periods"]]}
    return fields


@pytest.mark.usefixtures("quick_reports")
@pytest.mark.parametrize("baseline", ["ours", "foreign"])
def test_evaluate_on_spark_equals_local_result(spark, store, saved, holdout, baseline):
    rows = holdout.astype({"grade": int}).rename(columns={"region": "sales.region"})
    options = {
        "target": "bad",
        "policy": STARTER_POLICY,
        "segments": "sales.region",
        "data_name": "d",
    }
    options["baseline"] = saved["ebm"] if baseline == "ours" else save_pyfunc_baseline("1 - risk")
    actual, expected = (
        triad.evaluate(saved["lgbm"], data, **options).summary
        for data in (to_spark_frame(spark, rows), rows)
    )
    assert_same(remove_run_fields(actual), remove_run_fields(expected), 1e-9)
    assert spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() == 3  # With the driver.


def test_monitor_on_spark_equals_local_result(spark, store):
    triad.save_model(get_survey_explainer(), "m")
    rows = YEAR[MONTH <= 4].sample(frac=1, random_state=0)
    rows["day"] = rows["day"].dt.tz_localize("Asia/Tokyo")
    delayed = rows[["id", "bad"]][:5000].astype({"id": int})
    options = {"time": "day", "policy": STARTER_POLICY, "segments": "race", "id_column": "id"}
    expected = triad.monitor("m", rows, outcomes=delayed, timezone="Asia/Tokyo", **options)
    data = to_spark_frame(spark, rows)
    for outcomes in (delayed, to_spark_frame(spark, pd.concat([delayed, delayed[:9]]), 2)):
        actual = triad.monitor("m", data, outcomes=outcomes, **options).summary
        assert_same(remove_run_fields(actual), remove_run_fields(expected.summary), 1e-9)
        assert (
            actual["runs"][0]["outcomes"]["matched"]
            == actual["runs"][0]["outcomes"]["known"]
            == 5000
        )

    flipped = to_spark_frame(
        spark, pd.concat([delayed, delayed[:1].assign(bad=1 - delayed["bad"][:1])]), 1
    )
    with pytest.raises(ValueError, match="disagree about the id"):
        triad.monitor("m", data, outcomes=flipped, **options)
    with pytest.raises(ValueError, match="one outcome but several rows"):
        triad.monitor("m", data.union(data), outcomes=delayed, **options)
    with pytest.raises(ValueError, match=r"^The time column 'race' contains 'white'"):
        triad.monitor("m", data, time="race")


@pytest.mark.usefixtures("quick_reports")
def test_weighted_metrics_on_spark_equal_scikit_learn_and_fairlearn(spark, store):
    triad.save_model(get_survey_explainer(), "m")
    rows = YEAR[:1500].assign(w=np.arange(1500) % 7 / 3, hhi=lambda frame: frame["hhi"].astype(str))
    data, probability = to_spark_frame(spark, rows), get_survey_explainer().probability(rows)
    summary = triad.evaluate("m", data, target="bad", weight="w", segments="hhi").summary
    assert_matches_references(summary, rows["bad"], probability, rows["w"], rows["hhi"], 0.8)
    assert all(rows["w"][case["position"]] > 0 for case in summary["cases"])
    period = triad.monitor("m", data, time="day", target="bad", weight="w").periods.iloc[0]
    expected = compute_reference_metrics(rows["bad"], probability, rows["w"], 0.8)
    assert_same(period[list(expected)].to_dict(), expected, 1e-9)


def test_monitor_on_spark_ids_differing_in_case_require_id_case(spark, store):
    triad.save_model(get_survey_explainer(), "m")
    rows = YEAR[:300].assign(id="a" + YEAR["id"])
    outcomes = rows[["id", "bad"]].assign(id=rows["id"].str.upper())
    data, options = to_spark_frame(spark, rows, 1), {"time": "day", "id_column": "id"}
    with pytest.raises(ValueError, match="only in letter case"):
        triad.monitor("m", data, outcomes=outcomes, **options)
    outcomes = to_spark_frame(spark, outcomes, 1)
    with pytest.raises(ValueError, match="only in letter case"):
        triad.monitor("m", data, outcomes=outcomes, **options)
    result = triad.monitor("m", data, outcomes=outcomes, id_case="ignore", **options)
    assert result.periods["labelled_rows"].tolist() == [300]


def test_decision_records_on_spark_equal_local_records(spark, store, saved, holdout):
    rows = holdout.astype({"grade": int}).assign(id=range(len(holdout)))
    actual, expected = (
        triad.decision_records(saved["gam"], data, id_columns="id", stability=True)
        for data in (to_spark_frame(spark, rows), rows)
    )
    pd.testing.assert_frame_equal(actual.toArrow().to_pandas(), expected)
