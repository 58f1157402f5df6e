"""The monitor's speed compared with Evidently, and its memory on one machine and on Spark."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import triad_mlflow as triad
from benchmarks.harness import (
    CACHE_DIRECTORY,
    TRAINING_ROW_COUNT,
    format_duration,
    format_memory,
    get_model_path,
    make_dataset,
    make_labeled_frame,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
    run_program,
    use_temporary_store,
)

_POLICY_PATH = Path(__file__).parents[1] / "examples" / "policy.yaml"
# Prints the seconds for twelve monthly drift reports.
_EVIDENTLY_PROGRAM = """
import time
import pandas as pd
from evidently import Report
from evidently.presets import DataDriftPreset
reference = pd.read_parquet("training.parquet")
year = pd.read_parquet("year.parquet")
start = time.perf_counter()
for _, month in year.groupby(year["day"].dt.month):
    Report([DataDriftPreset()]).run(month[list(reference)], reference).save_html("drift.html")
print(time.perf_counter() - start)
"""
# Prints the monitor's seconds, and the peak memory in KiB of the driver's Python and JVM.
_SPARK_DRIVER_PROGRAM = """
import sys, time, psutil, triad_mlflow as triad
from pyspark.sql import SparkSession
spark = SparkSession.builder.master("local-cluster[2,1,1024]").getOrCreate()
start = time.perf_counter()
triad.monitor(sys.argv[1], spark.read.parquet(sys.argv[2]), time="day", target="y")
print(time.perf_counter() - start)
(java,) = psutil.Process().children()
for pid in ("self", java.pid):
    print(open(f"/proc/{pid}/status").read().split("VmHWM:")[1].split()[0])
"""


def _make_dated_frame(row_count, is_mixed=False, seed=1):
    """Return labeled rows over twelve months, unsorted by date, which is the slower case."""
    months = pd.date_range("2026-01-01", periods=12, freq="MS", unit="us")
    row_indices = np.arange(row_count)
    days = months[row_indices % 12] + pd.to_timedelta(row_indices % 25, "D")
    return make_labeled_frame(row_count, is_mixed=is_mixed, seed=seed).assign(day=days)


def _write_parquet_dataset(million_count):
    """Write this many million distinct rows, and return their directory."""
    directory = Path(f"{million_count}m")
    directory.mkdir()
    for index in range(2 * million_count):
        frame = _make_dated_frame(500_000, is_mixed=True, seed=index + 1)
        frame.to_parquet(directory / f"{index}.parquet", coerce_timestamps="us")
    return directory


def _measure_evidently(frame):
    frame.to_parquet("year.parquet")
    X_train, _ = make_dataset(TRAINING_ROW_COUNT, seed=0)
    X_train.to_parquet("training.parquet")
    command = [CACHE_DIRECTORY / "evidently/bin/python", "-W", "ignore", "-c", _EVIDENTLY_PROGRAM]
    return float(subprocess.check_output(command, env=os.environ | {"DO_NOT_TRACK": "1"}))


def measure_monitor():
    """Compare monitoring one year of data with Evidently's monthly drift reports."""
    print_header(
        "Twelve months of 100,000 rows by 30 features, report included",
        ["Model", "Time", "Times as fast", "The model's own scoring"],
    )
    with use_temporary_store():
        frame = _make_dated_frame(1_200_000)
        peer_seconds = _measure_evidently(frame)
        print_row(
            "Evidently's drift reports, without a model", format_duration(peer_seconds), "1", ""
        )
        for name, kind, leaf_count in [
            ("Additive LightGBM, 4 leaves", "gam", 4),
            ("Additive LightGBM, 31 leaves", "gam", 31),
            ("EBM", "ebm", 0),
            ("Approximate, 31 leaves", "lgbm", 31),
        ]:
            path = get_model_path(kind, leaf_count=leaf_count)
            run_monitor = partial(triad.monitor, path, time="day", target="y", policy=_POLICY_PATH)
            run_monitor(frame[:2400])  # Warm-up.
            seconds = measure_seconds(run_monitor, frame, budget_seconds=12)
            explainer = triad.load_model(path)
            scoring_seconds = 6 * measure_seconds(explainer.probability, frame[:200_000])
            print_row(
                name,
                format_duration(seconds),
                f"**{peer_seconds / seconds:.1f}**",
                format_duration(scoring_seconds),
            )


def measure_monitor_memory():
    """Measure the time and peak memory of `monitor` and `evaluate` on large data sets."""
    print_header("The commands, imports included", ["Command", "Rows", "Time", "Peak memory"])
    path = get_model_path("gam", leaf_count=4, is_mixed=True)
    with use_temporary_store():
        for million_count in (1, 20):
            directory = _write_parquet_dataset(million_count)
            for command, options in [("monitor", ["--time", "day"]), ("evaluate", [])]:
                seconds, memory = measure_command(
                    command, path, directory, "--target", "y", *options
                )
                print_row(
                    f"`{command}`",
                    f"{million_count} million",
                    format_duration(seconds),
                    format_memory(memory),
                )


def measure_spark_driver():
    """Measure the time of `triad.monitor` on a local Spark cluster, and the driver's memory."""
    print_header(
        "`triad.monitor` on two executors", ["Rows", "Time", "The driver's Python", "Its Java"]
    )
    path = get_model_path("gam", leaf_count=4, is_mixed=True)
    spark_variables = {
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_SCALA_VERSION": "2.13",
        "PYSPARK_PYTHON": sys.executable,
    }
    with use_temporary_store():
        for million_count in (1, 10):
            directory = _write_parquet_dataset(million_count)
            output = run_program(
                _SPARK_DRIVER_PROGRAM, path, directory, environment=os.environ | spark_variables
            )
            seconds, python_memory, java_memory = map(float, output[-3:])
            print_row(
                f"{million_count} million",
                format_duration(seconds),
                format_memory(python_memory),
                format_memory(java_memory),
            )
