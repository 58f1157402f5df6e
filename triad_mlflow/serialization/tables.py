"""Converts an explainer's statistics to the format's Parquet tables and back."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from triad_mlflow.core.histogram import Histogram
from triad_mlflow.core.overlap import TrainingFilter
from triad_mlflow.core.settings import Constants, Settings
from triad_mlflow.core.sparse_regions import SparseRegion
from triad_mlflow.core.terms import Term
from triad_mlflow.explain.state import (
    ExplainerState,
    ModelStatistics,
    OutputStatistics,
    TrainingProfile,
)
from triad_mlflow.reasons.wording import ReasonStatistics
from triad_mlflow.serialization.manifest import (
    TABLE_SCHEMAS,
    Manifest,
    Tables,
    from_record,
    to_record,
)

_PREFIX = "tables/"
_SUFFIX = ".parquet"


def to_table_files(state: ExplainerState) -> dict[str, bytes]:
    """Return the content of each table's file, by its relative path."""
    statistics = state.statistics
    profile = state.profile
    names = state.model.schema.names
    shrinkage = zip(state.term_names, statistics.tau2, statistics.mean_v, strict=True)
    means = {**profile.baselines, "mass": profile.mass, "effects": profile.channel_means}
    tables: Tables = {
        "overlap": [to_record(profile.overlap_filter)] if profile.overlap_filter else [],
        "shrinkage": [
            {"term": str(name), "tau2": tau2, "mean_v": v} for name, tau2, v in shrinkage
        ],
        "terms": list(map(to_record, statistics.terms or ())),
        "combinations": list(map(to_record, statistics.sparse_regions or ())),
        "citations": [
            {"orientation": orientation}
            | {key: values[j] for key, values in to_record(reasons).items()}
            for orientation, reasons in (profile.reason_statistics or {}).items()
            for j in range(len(names))
        ],
        "support": [
            {"feature": name} | to_record(histogram)
            for name, histogram in zip(names, statistics.histograms, strict=True)
        ],
        "profile": [
            {"feature": name, "restored": profile.weighted_counts and profile.weighted_counts[j]}
            | {key: values[:, j] for key, values in means.items() if values is not None}
            for j, name in enumerate(names)
        ],
    }
    return {_PREFIX + name + _SUFFIX: _to_parquet(name, rows) for name, rows in tables.items()}


def read_tables(files: Mapping[str, bytes]) -> Tables:
    """Return the rows of every table among `files`, with lists as NumPy arrays."""
    return {
        path.removeprefix(_PREFIX).removesuffix(_SUFFIX): _from_parquet(content)
        for path, content in files.items()
        if path.startswith(_PREFIX)
    }


def to_model_statistics(manifest: Manifest, tables: Tables, has_terms: bool) -> ModelStatistics:
    """Return the stored `ModelStatistics`."""
    terms = [
        from_record(
            Term, row | {"features": tuple(row["features"].tolist()), "cuts": tuple(row["cuts"])}
        )
        for row in tables["terms"]
    ]
    regions = [
        from_record(
            SparseRegion,
            row | {key: tuple(row[key].tolist()) for key in ("features", "lower", "upper")},
        )
        for row in tables["combinations"]
    ]
    return ModelStatistics(
        from_record(Settings, dict(manifest.settings)),
        from_record(Constants, dict(manifest.constants)),
        manifest.intercept,
        [from_record(Histogram, row) for row in tables["support"]],
        np.array([row["tau2"] for row in tables["shrinkage"]], np.float64),
        np.array([row["mean_v"] for row in tables["shrinkage"]], np.float64),
        terms if has_terms else None,
        regions if manifest.training.pairs_searched else None,
    )


def to_training_profile(manifest: Manifest, tables: Tables) -> TrainingProfile:
    """Return the stored `TrainingProfile`."""
    rows = tables["profile"]
    training = manifest.training
    means = {
        key: np.array([row[key] for row in rows]).T
        for key in ("population", "near_cutoff", "mass", "effects")
        if rows[0][key] is not None
    }
    reason_statistics = {
        orientation: from_record(ReasonStatistics, _stack_rows(list(group)))
        for orientation, group in groupby(tables["citations"], lambda row: row["orientation"])
    }
    return TrainingProfile(
        row_count=training.rows,
        data_digest=training.digest,
        score_sd=training.score_sd,
        mass=means.pop("mass", None),
        channel_means=means.pop("effects", None),
        baselines=means,
        overlap_filter=from_record(TrainingFilter, tables["overlap"][0])
        if tables["overlap"]
        else None,
        reference_kind=training.reference,
        reference_row_count=training.reference_rows,
        score_variance=training.score_variance,
        cutoff_variance=training.cutoff_variance,
        reason_statistics=reason_statistics or None,
        has_synthetic_reasons=training.cited_drawn,
        outputs=from_record(OutputStatistics, dict(training.outputs)) if training.outputs else None,
        weighted_counts=None if rows[0]["restored"] is None else [row["restored"] for row in rows],
    )


def _stack_rows(rows: list[dict[str, Any]]) -> dict[str, Any]:
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def _to_parquet(name: str, rows: list[dict[str, Any]]) -> bytes:
    if unknown := {key for row in rows for key in row} - set(TABLE_SCHEMAS[name].names):
        raise RuntimeError(
            f"The stored table {name!r} has no column for the fields {sorted(unknown)}."
        )
    sink = pa.BufferOutputStream()
    pq.write_table(pa.Table.from_pylist(rows, TABLE_SCHEMAS[name]), sink, compression="zstd")
    return bytes(sink.getvalue())


def _from_parquet(content: bytes) -> list[dict[str, Any]]:
    table = pq.ParquetFile(pa.BufferReader(content)).read()
    return [
        {key: _to_python(table[key][index]) for key in table.column_names}
        for index in range(len(table))
    ]


def _to_python(scalar: Any) -> Any:
    if isinstance(scalar, pa.ListScalar) and scalar.is_valid:
        return scalar.values.to_numpy(zero_copy_only=False, writable=True)
    return scalar.as_py()
