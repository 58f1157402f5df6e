"""Text normalization, and the formatting of values in error messages."""

import unicodedata
from collections.abc import Sequence

BOOLEAN_WORDS = {"true": 1, "false": 0}
_INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\0\N{ZERO WIDTH SPACE}\N{BYTE ORDER MARK}"))
_MAX_VALUE_LENGTH = 60
_MAX_LISTED_VALUES = 8


class InvalidValueError(ValueError):
    """An input value that cannot be read. It carries the value, so a reader can find its line."""

    def __init__(self, value: object, message: str) -> None:
        super().__init__(value, message)
        self.value = value

    def __str__(self) -> str:
        return str(self.args[1])


def normalize_spacing(text: object) -> str:
    """Return `text` in Unicode form NFKC, trimmed and with single spaces."""
    normalized = unicodedata.normalize("NFKC", str(text)).translate(_INVISIBLE_CHARACTERS)
    return " ".join(normalized.split())


def normalize_text(text: object) -> str:
    """Return `text` with normalized spacing and folded letter case."""
    return normalize_spacing(text).casefold()


def format_value(value: object) -> str:
    """Return the `repr` of `value`, truncated for an error message."""
    text = repr(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else text[: _MAX_VALUE_LENGTH - 3] + "..."


def format_values(values: Sequence[object]) -> str:
    """Return the first few `values` separated by commas, and the number of the others."""
    text = ", ".join(map(format_value, values[:_MAX_LISTED_VALUES]))
    omitted_count = len(values) - _MAX_LISTED_VALUES
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
