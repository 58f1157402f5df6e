"""Evaluation and decision records, through Python and through the commands."""

import io
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlflow
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import triad_mlflow as triad
from benchmarks.harness import (
    format_duration,
    format_memory,
    get_model_path,
    load_boosters,
    make_labeled_frame,
    measure_command,
    measure_seconds,
    print_header,
    print_row,
    use_temporary_store,
)
from triad_mlflow.cli.commands import run_explain

# The name, the model kind, and the counts of features, leaves and rows.
_EVALUATION_CASES = [
    ("Additive LightGBM", "gam", 30, 31, 200),
    ("Additive LightGBM", "gam", 30, 31, 100_000),
    ("Additive LightGBM", "gam", 200, 4, 100_000),
    ("EBM", "ebm", 30, 0, 100_000),
    ("Approximate", "lgbm", 30, 31, 100_000),
    ("Approximate", "lgbm", 200, 31, 10_000),
]
_CHUNK_ROW_COUNT = 500_000


def _evaluate_model(path, frame, evaluator):
    mlflow.models.evaluate(
        str(path), frame, targets="y", model_type="classifier", evaluators=evaluator
    )


def measure_evaluation():
    """Compare this package's evaluator with MLflow's SHAP evaluator on 200 rows."""
    print_header(
        "`mlflow.models.evaluate`, report included",
        ["Model", "Features", "Rows", "Time", "Ratio to the SHAP evaluator", "Report"],
    )
    with use_temporary_store():
        booster = load_boosters(get_model_path("gam"))[0]
        mlflow.lightgbm.save_model(booster, "stock", pip_requirements=[])
        with redirect_stderr(io.StringIO()):
            peer_seconds = measure_seconds(
                _evaluate_model, "stock", make_labeled_frame(200), "shap"
            )
        peer_name = "MLflow's SHAP evaluator, stock flavor"
        print_row(peer_name, 30, "200", format_duration(peer_seconds), "1", "")

        for name, kind, feature_count, leaf_count, row_count in _EVALUATION_CASES:
            is_mixed = feature_count == 200
            path = get_model_path(kind, feature_count, leaf_count, is_mixed)
            frame = make_labeled_frame(row_count, feature_count, is_mixed)
            seconds = measure_seconds(_evaluate_model, path, frame, "triad")
            report = max(Path().rglob("report.html"), key=lambda file: file.stat().st_mtime)
            print_row(
                name,
                feature_count,
                f"{row_count:,}",
                format_duration(seconds),
                f"**{seconds / peer_seconds:.2f}**",
                f"{report.stat().st_size / 1e6:.1f} MB",
            )


def _fill_starter_codebook(explainer):
    codebook = yaml.safe_load(explainer.starter_codebook())
    for name, entry in codebook["factors"].items():
        entry |= {key: f"The value of {name} is {key}" for key, text in entry.items() if text == ""}
    return explainer.with_codebook(codebook)


def _measure_explain_command(model_uri):
    """Return the seconds that the `explain` command takes in this process, without imports."""
    run_command = partial(
        run_explain,
        model_uri=model_uri,
        data=Path("in.parquet"),
        output=Path("out.parquet"),
        id_columns=(),
        row=None,
        waterfall=None,
        stability=False,
    )
    with redirect_stdout(None), redirect_stderr(None):
        return measure_seconds(run_command, budget_seconds=10)


def measure_decision_records():
    """Measure the cost that reasons add to writing decision records."""
    state = _fill_starter_codebook(triad.load_model(get_model_path("gam"))).state
    policies = {
        "No reason policy": None,
        "Reasons for every row": replace(state.policy, cutoff=None),
        "Reasons for declines, and `flip_chance`": state.policy,
    }
    durations = {}
    with use_temporary_store():
        make_labeled_frame(100_000).to_parquet("in.parquet")
        for name, policy in policies.items():
            triad.save_model(triad.TriadExplainer.from_state(replace(state, policy=policy)), name)
            durations[name] = _measure_explain_command(name)

    print_header(
        "Decision records for 100,000 rows, Parquet to Parquet", ["Records", "Time", "Ratio"]
    )
    for name, seconds in durations.items():
        ratio = seconds / durations["No reason policy"]
        print_row(name, format_duration(seconds), f"**{ratio:.2f}**")


def _write_parquet_file(row_count):
    def make_chunk(seed):
        return pa.Table.from_pandas(make_labeled_frame(_CHUNK_ROW_COUNT, is_mixed=True, seed=seed))

    first_chunk = make_chunk(seed=0)
    with pq.ParquetWriter(f"{row_count}.parquet", first_chunk.schema) as writer:
        writer.write_table(first_chunk)
        for seed in range(1, row_count // _CHUNK_ROW_COUNT):
            writer.write_table(make_chunk(seed))


def measure_large_files():
    """Measure the time and peak memory of `evaluate` and `explain` on large files."""
    print_header(
        "The commands on large files (additive LightGBM, 30 features), imports included",
        ["Command", "Rows", "File", "Time", "Peak memory"],
    )
    path = get_model_path("gam", leaf_count=4, is_mixed=True)
    options_by_command = {"evaluate": ["--target", "y"], "explain": ["-o", "out.parquet"]}
    with use_temporary_store():
        _write_parquet_file(500_000)
        _write_parquet_file(5_000_000)
        make_labeled_frame(500_000, is_mixed=True).round(4).to_csv("500000.csv", index=False)
        for row_count, suffix in [(500_000, "csv"), (500_000, "parquet"), (5_000_000, "parquet")]:
            for command, options in options_by_command.items():
                seconds, memory = measure_command(command, path, f"{row_count}.{suffix}", *options)
                print_row(
                    f"`{command}`",
                    f"{row_count:,}",
                    suffix,
                    format_duration(seconds),
                    format_memory(memory),
                )
