"""Reading the data to evaluate in batches, from a frame, an iterable of frames or a file."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path

import pandas as pd

from triad_mlflow.data.frames import as_frame
from triad_mlflow.data.reading import FileFormat, TableFile, get_batch_size, iter_scoring_batches
from triad_mlflow.data.schema import normalize_name
from triad_mlflow.evaluation.baseline_model import ExternalBaseline
from triad_mlflow.evaluation.config import EvaluationConfig
from triad_mlflow.explain.state import ExplainerState

Data = pd.DataFrame | Iterable[pd.DataFrame] | str | PathLike[str]


def split_into_batches(frame: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Yield consecutive slices of `frame` that are small enough to explain at once."""
    size = get_batch_size(frame.shape[1])
    return (frame.iloc[start : start + size] for start in range(0, len(frame), size))


def is_spark_frame(data: object) -> bool:
    """Return whether `data` is a Spark DataFrame, without importing Spark."""
    return type(data).__module__.startswith("pyspark.sql")


def get_data_name(data: object) -> str:
    """Return the default name of `data` in the audit log."""
    if isinstance(data, str | PathLike):
        return Path(data).name
    return "a Spark DataFrame" if is_spark_frame(data) else "a DataFrame"


def list_required_columns(config: EvaluationConfig) -> list[str]:
    """Return the name of every column that the evaluation reads."""
    names = list(config.state.model.inputs.names)
    if isinstance(config.baseline, ExplainerState):
        names += config.baseline.model.inputs.names
    elif config.baseline:
        names += config.baseline.column_types
    names += filter(None, [config.target, config.id_column, config.weight])
    return names + config.segment_columns


def iter_batches(
    config: EvaluationConfig,
    data: Data,
    file_format: FileFormat,
    progress: Callable[[int, int | None], object] | None,
    extra_columns: Sequence[str] = (),
) -> Iterator[pd.DataFrame]:
    """Yield `data` in batches. A file's `extra_columns` are included as unparsed text."""
    total_count = None
    if isinstance(data, str | PathLike):
        file = TableFile.from_path(data, config.state.model.inputs.names, file_format)
        total_count = file.source.row_count
        data = _read_file(config, file, extra_columns)
    elif not _is_stream(data):
        frame = as_frame(data)
        total_count = len(frame)
        data = [frame]

    processed_count = 0
    for part in data:
        for batch in split_into_batches(as_frame(part)):
            yield batch
            processed_count += len(batch)
            if progress:
                progress(processed_count, total_count)


def _read_file(
    config: EvaluationConfig, file: TableFile, extra_columns: Sequence[str]
) -> Iterable[pd.DataFrame]:
    feature_keys = set(map(normalize_name, config.state.model.inputs.names))

    def exclude_features(*names: str | None) -> list[str]:
        """Keep a feature from being read a second time under another spelling."""
        return [name for name in names if name and normalize_name(name) not in feature_keys]

    label_columns = exclude_features(*config.segment_columns)
    numeric_columns: list[str] = []
    if config.target:
        is_classifier = config.state.model.target.classes is not None
        (label_columns if is_classifier else numeric_columns).append(config.target)
    if isinstance(config.baseline, ExternalBaseline):
        for name in exclude_features(*config.baseline.column_types):
            is_numeric = config.baseline.column_types[name] in ("float", "integer")
            (numeric_columns if is_numeric else label_columns).append(name)
    states = [
        state for state in (config.state, config.baseline) if isinstance(state, ExplainerState)
    ]
    return iter_scoring_batches(
        file,
        [state.input_features for state in states],
        verbatim=exclude_features(config.id_column, *extra_columns),
        labels=label_columns,
        numeric=numeric_columns + exclude_features(config.weight),
    )


def _is_stream(data: object) -> bool:
    """Return whether `data` yields tables. A table is iterable too, over its columns or rows."""
    if isinstance(data, list | tuple):
        return all(len(getattr(part, "shape", ())) == 2 for part in data)
    is_table = isinstance(data, Mapping) or hasattr(data, "shape")
    return isinstance(data, Iterable) and not is_table
