"""Size limits and argument validation. Each limit is set above real use."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

MAX_ROWS_PER_CALL = 2_000_000
MAX_VALUES_PER_CALL = 200_000_000
MAX_FEATURES = 2_000
MAX_TRANSFORMED_COLUMNS = 20_000
MAX_CATEGORIES = 10_000
MIN_REPLICAS = 2
MAX_REPLICAS = 200


def validate_batch_size(row_count: int, feature_count: int) -> None:
    """Raise ValueError if one call has too many rows for a model with `feature_count` features."""
    max_row_count = min(MAX_ROWS_PER_CALL, MAX_VALUES_PER_CALL // feature_count)
    if row_count > max_row_count:
        raise ValueError(
            f"The input has {row_count:,} rows, which exceeds this model's limit of "
            f"{max_row_count:,} per call. Send smaller batches, or use `triad-mlflow explain`, "
            "which streams its input."
        )


def validate_feature_count(feature_count: int) -> None:
    """Raise ValueError unless `feature_count` is between 1 and `MAX_FEATURES`."""
    if not 1 <= feature_count <= MAX_FEATURES:
        raise ValueError(f"A model needs 1 to {MAX_FEATURES:,} features; got {feature_count:,}.")


def validate_replica_count(replica_count: int) -> None:
    """Raise ValueError unless `replica_count` is between `MIN_REPLICAS` and `MAX_REPLICAS`."""
    if not MIN_REPLICAS <= replica_count <= MAX_REPLICAS:
        raise ValueError(
            f"Estimating the variance needs {MIN_REPLICAS} to {MAX_REPLICAS} replicas (n_bags); "
            f"got {replica_count}."
        )


def validate_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    """Raise ValueError unless the `value` of parameter `name` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def validate_keys(keys: Iterable[object], valid_keys: Sequence[str], noun: str) -> None:
    """Raise ValueError for the first key that is not valid. `noun` says what a key is."""
    for key in keys:
        if key not in valid_keys:
            hint = suggest_choice(str(key).lower(), valid_keys)
            raise ValueError(f"Unknown {noun} {key!r}. {hint}")


def suggest_choice(name: str, choices: Sequence[str]) -> str:
    """Return a sentence that names the closest of `choices` to `name`, or else all of them."""
    closest = get_close_matches(name, choices, 1)
    return f"Did you mean {closest[0]!r}?" if closest else f"Choose from {', '.join(choices)}."
