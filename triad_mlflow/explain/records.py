"""Decision records: one flat row per applicant, with what is needed to regenerate it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from triad_mlflow.data.frames import from_arrow
from triad_mlflow.data.rows import compute_row_digests
from triad_mlflow.explain.explanation import TriadExplanation

ArrowColumns = dict[str, Any]
_STATEMENT_FIELDS = (
    "code",
    "text",
    "needs_review",
    "feature",
    "group",
    "subtype",
    "member",
    "side",
)


def create_record_columns(
    explanation: TriadExplanation, model_uri: str, stability: bool = False
) -> ArrowColumns:
    """Return the decision, the row's figures, `reason_1_code` and so on, and the digests."""
    state = explanation.state
    row_count = len(explanation)
    arrays = explanation.get_row_columns()
    columns: ArrowColumns = {}
    if "adverse" in arrays:
        columns["decision"] = pa.array(["pass", "adverse"]).take(
            arrays.pop("adverse").astype(np.int8)
        )
    # An empty batch of text would otherwise have no type.
    label_type = pa.array(state.to_prediction(np.zeros(1))).type
    columns["prediction"] = pa.array(arrays.pop("prediction"), label_type)
    if "score_units" in arrays:
        arrays["score_units"] = pa.repeat(explanation.score_units, row_count)
    columns |= {name: pa.array(values, from_pandas=True) for name, values in arrays.items()}
    if state.policy:
        columns |= _create_reason_columns(explanation, stability)
    if classes := state.model.target.classes:
        columns["probability_of"] = pa.repeat(classes[1], row_count)
    if state.cutoff is not None:
        columns["cutoff"] = pa.repeat(state.cutoff, row_count)
    columns["input_digest"] = pa.array(compute_row_digests(explanation.rows.x), pa.string())
    provenance = {
        "model_uri": model_uri,
        "model_digest": state.provenance.get("digest"),
        "codebook_version": state.codebook and state.codebook.version,
        "codebook_digest": state.codebook and state.codebook.digest,
    }
    return columns | {
        name: pa.repeat(pa.scalar(value, pa.string()), row_count)
        for name, value in provenance.items()
    }


def extract_ids(frame: pd.DataFrame, names: Sequence[Any]) -> ArrowColumns:
    """Return the id columns with the same type in every batch, so mixed values become text."""
    columns = {}
    for name, values in frame[list(names)].items():
        array = pa.array(
            values.astype(pd.StringDtype("pyarrow")) if values.dtype == object else values
        )
        columns[str(name)] = (
            array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
        )
    return columns


def format_ids(ids: ArrowColumns) -> pd.DataFrame:
    """Return the id columns as text, with an empty string for a null."""
    return from_arrow(pa.table(ids)).astype(pd.StringDtype("pyarrow")).fillna("")


def find_row_without_id(ids: ArrowColumns) -> int | None:
    """Return the index of the first row in which all id columns are blank, or None."""
    if not ids:
        return None
    is_blank = np.all([values.str.strip() == "" for _, values in format_ids(ids).items()], axis=0)
    return int(is_blank.argmax()) if is_blank.any() else None


def prepend_ids(ids: ArrowColumns, columns: ArrowColumns) -> pa.Table:
    """Return one table. An id column that has the name of a result gets the prefix `given_`."""
    return pa.table(
        {f"given_{name}" if name in columns else name: ids[name] for name in ids} | columns
    )


def _create_reason_columns(explanation: TriadExplanation, stability: bool) -> ArrowColumns:
    table = explanation.get_reason_table(stability=stability)
    is_used = table.statement_ids >= 0
    values = table.format_values()
    value_indices = np.cumsum(is_used).reshape(is_used.shape) - 1
    amounts = {
        "contribution": table.contribution,
        "shortfall": table.shortfall,
        "stability": table.stability,
    }
    columns: ArrowColumns = {}
    for slot, statement_ids in enumerate(table.statement_ids.T):
        indices = pa.array(statement_ids, mask=statement_ids < 0)
        fields = {
            name: table.catalog.arrow_columns[name].take(indices) for name in _STATEMENT_FIELDS
        }
        fields["value"] = values.take(pa.array(value_indices[:, slot], mask=statement_ids < 0))
        fields |= {
            name: pa.array(array[:, slot], from_pandas=True)
            for name, array in amounts.items()
            if array is not None
        }
        columns |= {f"reason_{slot + 1}_{name}": array for name, array in fields.items()}
    return columns
