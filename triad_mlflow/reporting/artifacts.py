"""Writing the files that a gate or a monitoring run logs."""

import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa

from triad_mlflow.data.writing import write_table
from triad_mlflow.evaluation.feature_effects import mask_rare_categories
from triad_mlflow.evaluation.policy import Policy
from triad_mlflow.evaluation.summary import Evaluation
from triad_mlflow.evaluation.summary_types import GateSummary, Record
from triad_mlflow.explain import audit
from triad_mlflow.explain.scorecard import create_scorecard
from triad_mlflow.monitoring.history import build_detail_frame, build_period_frame
from triad_mlflow.monitoring.summary_types import MonitorSummary
from triad_mlflow.reporting import paths
from triad_mlflow.reporting.html import render_gate_report, render_monitor_report
from triad_mlflow.reporting.waterfall import draw_waterfall

_CHANNEL_MASS_COLUMNS = "^(feature|importance|mass_.|mean_abs_.|approximate)$"
_DRIFT_COLUMNS = "^feature|psi|missing|oov|training|change|drifted|approximate"


def write_gate_report(summary: GateSummary, directory: Path) -> None:
    """Write report.html and summary.json, which name their run and so are written last."""
    (directory / paths.REPORT_FILE).write_text(render_gate_report(summary), encoding="utf-8")
    text = json.dumps(summary, ensure_ascii=False, allow_nan=False, indent=1)
    (directory / paths.SUMMARY_FILE).write_text(text, encoding="utf-8")


def write_gate_evidence(evaluation: Evaluation, directory: Path) -> None:
    """Write the waterfalls, the policy and the CSV tables."""
    waterfall_directory = directory / "waterfalls"
    waterfall_directory.mkdir(parents=True)
    for case in evaluation.summary["cases"]:
        (waterfall_directory / f"{case['kind']}.png").write_bytes(_render_waterfall_png(case))
    if policy := evaluation.config.policy:
        (directory / paths.POLICY_FILE).write_bytes(policy.yaml_bytes)
    _write_tables(_build_gate_tables(evaluation), directory)


def write_monitor_artifacts(
    summary: MonitorSummary, policy: Policy | None, directory: Path
) -> None:
    """Create `directory`, with monitor.html, monitor.json, the policy and the CSV tables."""
    directory.mkdir()
    page = render_monitor_report(summary)
    (directory / paths.MONITOR_REPORT_FILE).write_text(page, encoding="utf-8")
    text = json.dumps(summary, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    (directory / paths.MONITOR_SUMMARY_FILE).write_text(text, encoding="utf-8")
    if policy:
        (directory / paths.POLICY_FILE).write_bytes(policy.yaml_bytes)
    tables = {"periods": build_period_frame(summary).reset_index().astype({"start": str})}
    for subject in ("features", "reasons", "groups"):
        if len(table := build_detail_frame(summary, subject)):
            tables[subject] = table
    _write_tables(tables, directory)


def _write_tables(tables: Mapping[str, pd.DataFrame | None], directory: Path) -> None:
    """Write each table that has columns as `{name}.csv`."""
    for name, table in tables.items():
        if table is not None and len(table.columns):
            # Feature names may be numbers, and a CSV column has one type.
            text_types = {column: "string" for column in table if table[column].dtype == object}
            arrow_table = pa.Table.from_pandas(table.astype(text_types), preserve_index=False)
            write_table(directory / f"{name}.csv", [arrow_table])


def _build_gate_tables(evaluation: Evaluation) -> dict[str, pd.DataFrame | None]:
    summary = evaluation.summary
    outcomes = summary["outcomes"]
    state = mask_rare_categories(evaluation.config.state)
    features = pd.DataFrame(summary["features"]).assign(approximate=state.is_approximate)
    groups: list[Record] = [
        {"column": segment["column"], "reference": segment["reference"], **group}
        for segment in summary["segments"]
        for group in segment["groups"]
    ]
    return {
        "channel_mass": features.filter(regex=_CHANNEL_MASS_COLUMNS),
        "drift": features.filter(regex=_DRIFT_COLUMNS),
        "shrinkage": audit.create_shrinkage_table(state),
        "bins": audit.create_bin_table(state),
        "support": audit.create_support_table(state),
        "combinations": audit.create_combination_table(state),
        "baselines": audit.create_baseline_table(state),
        "scorecard": None if summary["model"]["no_scorecard"] else create_scorecard(state),
        "directions": pd.DataFrame(summary["directions"]),
        "reason_stability": pd.DataFrame(summary["reasons"]),
        "segments": pd.DataFrame(groups).drop(columns="gap_by_feature", errors="ignore"),
        "calibration": pd.DataFrame(outcomes["calibration"] if outcomes else None),
        "checks": pd.DataFrame(summary["checks"]).drop(columns="bounds"),
    }


def _render_waterfall_png(case: Record) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # Without a font for a name's script it is drawn as boxes; the report also has it as text.
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        axes = draw_waterfall(case["waterfall"], case["name"])
        axes.figure.savefig(buffer, format="png")  # type: ignore[union-attr]
    return buffer.getvalue()
