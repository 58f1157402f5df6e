"""Batch scoring: decision records for a frame, a file or Spark, and the Spark UDF."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import mlflow
import mlflow.pyfunc
import numpy as np
import pandas as pd
import pyarrow as pa

from triad_mlflow.data.frames import as_frame, from_arrow
from triad_mlflow.data.reading import TableFile, iter_scoring_batches
from triad_mlflow.data.schema import find_column, find_columns
from triad_mlflow.data.writing import write_table
from triad_mlflow.evaluation.batches import is_spark_frame, split_into_batches
from triad_mlflow.explain import records
from triad_mlflow.explain.explainer import TriadExplainer
from triad_mlflow.explain.explanation import TriadExplanation
from triad_mlflow.models.skops_serialization import get_type_names
from triad_mlflow.registry.versions import resolve_model_uri
from triad_mlflow.tracking.flavor import TrustedTypes, load_model
from triad_mlflow.tracking.serving import FieldType, get_output_fields

# The Spark executor is imported on use, since it imports the gate and the monitor.
# ruff: noqa: PLC0415

NumberedBatch = tuple[int, pd.DataFrame]
"""The index of a batch's first row in its file, and the batch."""


def decision_records(
    model_uri: str | PathLike[str],
    data: Any,
    *,
    id_columns: Sequence[str] | str = (),
    stability: bool = False,
    trusted_types: TrustedTypes = (),
) -> Any:
    """Return the decision records that `triad-mlflow explain` writes, without the column `row`.

    Args:
        model_uri: A local path or any MLflow model URI.
        data: A frame or a Spark DataFrame.
        id_columns: Columns to copy into the records.
        stability: Add the fraction of replicas that agree with each reason.
        trusted_types: The custom classes and functions that the model may load.

    Returns:
        A record per row: a frame with the index of `data`, or a Spark DataFrame that the executors
        compute when it is used.

    Raises:
        ValueError: The model cannot score `data`, or a row has no id.
    """
    uri = resolve_model_uri(model_uri)[0]
    trusted_names = get_type_names(trusted_types)
    directory = mlflow.artifacts.download_artifacts(uri)
    explainer = load_model(directory, trusted_types=trusted_names)
    data = data if is_spark_frame(data) else as_frame(data)
    requested_ids = [id_columns] if isinstance(id_columns, str) else id_columns
    id_names = [data.columns[find_column(name, list(data.columns))] for name in requested_ids]

    def build_records(model: TriadExplainer, frame: pd.DataFrame) -> pa.Table:
        ids = records.extract_ids(frame, id_names)
        if records.find_row_without_id(ids) is not None:
            raise ValueError(
                f"A row has no {id_names[0]!r}, so its record could not be traced. Fill it in."
            )
        columns = records.create_record_columns(model.explain(frame), uri, stability)
        return records.prepend_ids(ids, columns)

    if not is_spark_frame(data):
        tables = [
            build_records(explainer, batch) for batch in list(split_into_batches(data)) or [data]
        ]
        return pa.concat_tables(tables).to_pandas().set_axis(data.index)

    from pyspark.sql.pandas import types

    from triad_mlflow.tracking.spark import ModelArchive, map_frames, select_columns

    input_names = explainer.state.model.inputs.names
    find_columns(input_names, data.columns)
    data = select_columns(data, [*input_names, *id_names])
    archive = ModelArchive.from_directory(directory)
    empty_frame = from_arrow(types.to_arrow_schema(data.schema).empty_table())
    spark_schema = types.from_arrow_schema(build_records(explainer, empty_frame).schema)
    arrow_schema = types.to_arrow_schema(spark_schema)

    def explain_partition(frames: Iterator[pd.DataFrame]) -> Iterator[pa.RecordBatch]:
        with archive.extract_files() as model_directory:
            model = load_model(model_directory, trusted_types=trusted_names)
            for frame in frames:
                yield from build_records(model, frame).cast(arrow_schema).to_batches()

    return map_frames(data, explain_partition, spark_schema)


def spark_udf(
    spark: Any,
    model_uri: str,
    output: str = "prediction",
    *,
    trusted_types: TrustedTypes = (),
    env_manager: str | None = None,
    extra_env: dict[str, str] | None = None,
    prebuilt_env_uri: str | None = None,
    model_config: str | Path | dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """Return a function that scores the rows of a Spark DataFrame, for `withColumn`.

    Args:
        spark: The Spark session.
        model_uri: A local path or any MLflow model URI.
        output: "prediction", "probability", "explanation" or "channels".
        trusted_types: The custom classes and functions that the model may load.
        env_manager: See `mlflow.pyfunc.spark_udf`.
        extra_env: See `mlflow.pyfunc.spark_udf`.
        prebuilt_env_uri: See `mlflow.pyfunc.spark_udf`.
        model_config: See `mlflow.pyfunc.spark_udf`.

    Returns:
        A function of column names or aliased columns, by default the model's inputs. It returns a
        column of values, or of structs for an explanation.

    Raises:
        ValueError: The model does not have this `output`.
    """
    from pyspark.sql import functions

    from triad_mlflow.tracking.spark import quote_name

    uri = resolve_model_uri(model_uri)[0]
    explainer = load_model(uri, trusted_types=trusted_types)
    fields = get_output_fields(explainer.state, output)
    udf = mlflow.pyfunc.spark_udf(
        spark,
        uri,
        result_type=_format_struct(fields) if len(fields) > 1 else _format_type(fields[output]),
        params={"output": output},
        env_manager=env_manager,
        extra_env=extra_env,
        prebuilt_env_uri=prebuilt_env_uri,
        model_config=model_config,
    )

    def apply_udf(*columns: Any) -> Any:
        members = [
            functions.col(quote_name(column)) if isinstance(column, str) else column
            for column in columns or explainer.state.model.inputs.names
        ]
        # In a struct the columns keep their names, so their order does not matter.
        return udf(functions.struct(*members))

    return apply_udf


def _format_struct(fields: Mapping[str, FieldType]) -> str:
    members = (f"`{name}`: {_format_type(field_type)}" for name, field_type in fields.items())
    return f"struct<{', '.join(members)}>"


def _format_type(field_type: FieldType) -> str:
    return (
        f"array<{_format_struct(field_type)}>" if isinstance(field_type, dict) else field_type.name
    )


@dataclass
class RecordStatistics:
    """Totals over the records written to a file."""

    row_count: int = 0
    repeated_id_count: int = 0
    expected_flip_count: float = 0.0  # Of the declined rows.
    flag_counts: Counter[str] = field(default_factory=Counter)  # By output column.
    oov_counts: Counter[str] = field(default_factory=Counter)  # By feature.

    def add_explanation(self, explanation: TriadExplanation) -> None:
        """Add one batch to the totals."""
        self.row_count += len(explanation)
        decisions = explanation.decisions
        self.flag_counts.update({name: int(flags.sum()) for name, flags in decisions.items()})
        self.flag_counts["n_combinations"] += int(np.count_nonzero(explanation.n_combinations))
        if explanation.state.policy:
            self.flag_counts["needs_review"] += int(
                explanation.get_reason_table().needs_review.sum()
            )
        if explanation.flip_chance is not None:
            self.expected_flip_count += explanation.flip_chance[decisions["adverse"]].sum()
        names = explanation.state.model.schema.names
        self.oov_counts.update(
            dict(zip(names, explanation.attribution.is_oov.sum(axis=1), strict=True))
        )


@dataclass(frozen=True)
class FileScorer:
    """Explains the rows of a data file, in batches."""

    explainer: TriadExplainer
    model_uri: str
    file: TableFile
    id_columns: Sequence[str]

    def iter_batches(self) -> Iterator[NumberedBatch]:
        """Yield the model's inputs and the id columns."""
        start = 0
        features = [self.explainer.state.input_features]
        for batch in iter_scoring_batches(self.file, features, verbatim=self.id_columns):
            yield start, batch
            start += len(batch)

    def find_row(self, row: str | None) -> NumberedBatch:
        """Return the row with this id, or else this index. None selects the only row."""
        key_name = self.id_columns[0] if self.id_columns else "the index"
        matches: list[NumberedBatch] = []
        for start, batch in self.iter_batches():
            indices = np.arange(len(batch))
            if row is not None:
                keys = batch[key_name] if self.id_columns else pd.Series(start + indices)
                texts = keys.astype(pd.StringDtype("pyarrow")).fillna("").str.strip()
                indices = np.flatnonzero(texts == row)
            matches += [(start + index, batch.iloc[[index]]) for index in indices[:2].tolist()]
            if len(matches) > 1 and row is None:
                raise ValueError(
                    "The file has several rows. Write records with -o, or select one with --row."
                )
            if len(matches) > 1:
                raise ValueError(
                    f"Several rows have {key_name} {row!r}. Select one by its index, without --id."
                )
        if not matches:
            raise ValueError(f"No row has {key_name} {row!r}. Check --row and --id.")
        return matches[0]

    def write_records(
        self,
        batches: Iterable[NumberedBatch],
        output_path: Path,
        stability: bool,
        progress: Callable[[int, int | None], object],
    ) -> RecordStatistics:
        """Write a decision record for each row of `batches`, and return their totals."""
        statistics = RecordStatistics()
        id_hashes: list[Any] = [np.empty(0, np.uint64)]

        def iter_tables() -> Iterator[pa.Table]:
            for start, batch in batches:
                if ids := records.extract_ids(batch, self.id_columns):
                    self._validate_ids(ids, start, batch)
                    hashes = pd.util.hash_pandas_object(records.format_ids(ids), index=False)
                    id_hashes.append(hashes.to_numpy())
                explanation = self.explainer.explain(batch[self.explainer.state.model.inputs.names])
                columns = {"row": np.arange(start, start + len(batch))}
                columns |= records.create_record_columns(explanation, self.model_uri, stability)
                yield records.prepend_ids(ids, columns)
                statistics.add_explanation(explanation)
                progress(statistics.row_count, self.file.source.row_count)

        write_table(output_path, iter_tables())
        all_hashes = np.concatenate(id_hashes)
        statistics.repeated_id_count = len(all_hashes) - len(np.unique(all_hashes))
        return statistics

    def _validate_ids(self, ids: dict[str, Any], start: int, batch: pd.DataFrame) -> None:
        if (index := records.find_row_without_id(ids)) is not None:
            raise ValueError(
                f"{self.file.source.format_location(batch.index[index])}: data row "
                f"{start + index + 1:,} has no {self.id_columns[0]!r}, so its record could not be "
                "traced. Fill it in, or remove the row if it is a total."
            )
