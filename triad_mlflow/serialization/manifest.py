"""The schema of the current format: the manifest's fields and each table's columns.

The stored names are fixed here, so the classes that the package computes with can be renamed. To
change the format, raise FORMAT_VERSION, add a step to `migrations`, and record a model of each kind
under tests/fixtures.
"""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any, Literal, TypeVar

import pyarrow as pa
import pydantic

FORMAT_VERSION = 3
MANIFEST_FILE = "manifest.json"

Tables = dict[str, list[dict[str, Any]]]
Stored = TypeVar("Stored")
Label = pydantic.StrictBool | pydantic.StrictInt | pydantic.StrictFloat | pydantic.StrictStr


class _Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, protected_namespaces=())


class _Target(_Section):
    link: Literal["logit", "log", "identity"]
    classes: tuple[Label, Label] | None
    guessed: bool


class _Settings(_Section):
    weights: Literal["calibrated", "plain"]
    tau_method: Literal["mom", "mle"]
    pair_split: Literal["aware", "half"]
    lam: float


class _Constants(_Section):
    prior_degrees: float
    own_signal: float
    replica_share: float
    firmness: float
    locality: float
    windows_per_range: float
    enough_rows: float
    rows_per_enough: float
    decay_per_range: float
    negative_support: float = 1.0
    combination_support: float
    flip_variance: float
    flip_prior_degrees: float
    least_shortfall: float


class _Points(_Section):
    score: float
    odds: float
    pdo: float


class _ReasonPolicy(_Section):
    orientation: Literal["higher_is_better", "lower_is_better"]
    cutoff: float | None
    baseline: Literal["population", "near_cutoff"]
    k: int
    theta_abs: float | None
    theta_rel: float
    points: _Points | None


class _Outputs(_Section):
    cuts: list[float]
    rows: list[float]
    mean: float
    adverse_rate: float | None
    fit: float | None
    events: int | None


class _Training(_Section):
    rows: int
    digest: str | None
    score_sd: float
    reference: Literal["verified", "stand-in"] | None
    reference_rows: int | None
    pairs_searched: bool
    score_variance: float | None
    cutoff_variance: float | None
    cited_drawn: bool
    outputs: _Outputs | None


class _Input(_Section):
    name: pydantic.StrictInt | pydantic.StrictStr
    levels: list[Label] | None
    unit: str
    single: bool


class _Derived(_Section):
    name: str
    levels: list[Label] | None
    made_from: tuple[int, ...]


class Manifest(_Section):
    """The content of manifest.json. docs/artifact.md describes each field."""

    format_version: Literal[3]
    versions: dict[str, str]
    library: str
    mode: Literal["exact", "shap"]
    target: _Target
    intercept: float
    settings: _Settings
    constants: _Constants
    reason_policy: _ReasonPolicy | None
    codebook_digest: str | None
    training: _Training
    source: dict[str, str] | None
    recipe: dict[str, Any]
    model: dict[str, Any]  # The library's adapter defines it.
    inputs: list[_Input]
    derived: list[_Derived]
    missing_markers: list[str]
    files: dict[str, str]


_FLOAT = pa.float64()
_TEXT = pa.string()
_FLOATS = pa.list_(_FLOAT)
_INTEGERS = pa.list_(pa.int64())

TABLE_SCHEMAS = {
    "terms": pa.schema(
        {
            "features": _INTEGERS,
            "cuts": pa.list_(_FLOATS),
            **dict.fromkeys(["f", "v", "n", "r", "at", "slope", "within"], _FLOATS),
        }
    ),
    "shrinkage": pa.schema({"term": _TEXT, "tau2": _FLOAT, "mean_v": _FLOAT}),
    "support": pa.schema(
        {
            "feature": _TEXT,
            **dict.fromkeys(["lower", "upper", "rows"], _FLOATS),
            "missing_rows": _FLOAT,
            **dict.fromkeys(["codes", "code_rows"], _FLOATS),
            **dict.fromkeys(["shared", "decile_cuts", "decile_rows"], _FLOATS),
            "n_levels": pa.int64(),
            **dict.fromkeys(["minimum", "maximum", "spread"], _FLOAT),
        }
    ),
    "combinations": pa.schema(
        {
            "features": _INTEGERS,
            **dict.fromkeys(["lower", "upper"], _FLOATS),
            **dict.fromkeys(["rows", "expected"], _FLOAT),
        }
    ),
    "citations": pa.schema(
        {"orientation": _TEXT, "rows": _INTEGERS, "lowest": _FLOATS, "highest": _FLOATS}
    ),
    "profile": pa.schema(
        {
            "feature": _TEXT,
            **dict.fromkeys(["population", "near_cutoff", "mass", "effects", "restored"], _FLOATS),
        }
    ),
    "overlap": pa.schema(
        {"bits": pa.list_(pa.bool_()), "times": _INTEGERS, "patterns": _INTEGERS, "steps": _FLOATS}
    ),
}

# By class name: the stored name of each field whose name in Python differs.
_STORED_NAMES = {
    "Constants": {
        "local_signal_fraction": "own_signal",
        "replica_mean_weight": "replica_share",
        "strong_effect_scale": "firmness",
        "full_support_count": "enough_rows",
        "full_support_divisor": "rows_per_enough",
        "min_shortfall": "least_shortfall",
    },
    "Histogram": {
        "counts": "rows",
        "missing_count": "missing_rows",
        "code_counts": "code_rows",
        "single_values": "shared",
        "decile_counts": "decile_rows",
    },
    "OutputStatistics": {
        "decile_cuts": "cuts",
        "decile_counts": "rows",
        "performance": "fit",
        "event_count": "events",
    },
    "ReasonStatistics": {"counts": "rows", "min_values": "lowest", "max_values": "highest"},
    "SparseRegion": {"row_count": "rows", "expected_count": "expected"},
    "Target": {"is_pos_label_guessed": "guessed"},
    "Term": {"centers": "at", "within_variance": "within"},
    "TrainingFilter": {
        "multiplicities": "times",
        "pattern_counts": "patterns",
        "grid_steps": "steps",
    },
}


def to_record(value: Any) -> dict[str, Any]:
    """Return the fields of a dataclass or a named tuple, under their stored names."""
    return {stored: getattr(value, name) for name, stored in _get_stored_names(type(value)).items()}


def from_record(cls: type[Stored], record: Mapping[str, Any]) -> Stored:
    """Invert `to_record`, ignoring any other keys of `record`."""
    return cls(**{name: record[stored] for name, stored in _get_stored_names(cls).items()})


def _get_stored_names(cls: Any) -> dict[str, str]:
    names = cls._fields if issubclass(cls, tuple) else [field.name for field in fields(cls)]
    return {name: _STORED_NAMES.get(cls.__name__, {}).get(name, name) for name in names}
