"""Reads and validates hand-written YAML: the code book, the gate's policy and the model card."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import pydantic
import yaml

ConfigSource: TypeAlias = str | PathLike[str] | Mapping[Any, Any]

_MAX_REPORTED_ERRORS = 5


class ConfigModel(pydantic.BaseModel):
    """The base class of configuration, in which a misspelt key is an error."""

    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )


Config = TypeVar("Config", bound=ConfigModel)


class _TextLoader(yaml.BaseLoader):
    """Keeps every scalar as text, so that code 010 is not 8 and the category `no` is not False."""

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        keys = set()
        for key, _ in node.value:
            if str(key.value) in keys:
                raise yaml.YAMLError(f"{key.value!r} is repeated on line {key.start_mark.line + 1}")
            keys.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_config(source: ConfigSource, description: str) -> Mapping[Any, Any]:
    """Return the mapping in a YAML file, or `source` itself. `description` is used in errors."""
    if isinstance(source, Mapping):
        return source
    if not isinstance(source, str | PathLike):
        raise ValueError(f"A {description} must be a YAML path or a mapping; got {source!r}.")
    try:
        content = yaml.load(Path(source).read_bytes(), _TextLoader)
    except (OSError, yaml.YAMLError) as error:
        raise ValueError(f"Cannot read the {description} {str(source)!r}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"The {description} {str(source)!r} must hold keys and values.")
    return content


def parse_config(config_type: type[Config], content: Mapping[Any, Any], description: str) -> Config:
    """Validate `content` as `config_type`, raising a ValueError that names the invalid keys."""
    try:
        return config_type.model_validate(content)
    except pydantic.ValidationError as error:
        messages = []
        for details in error.errors()[:_MAX_REPORTED_ERRORS]:
            path = ".".join(str(part) for part in details["loc"] if part != "[key]")
            problem = "unknown key" if details["type"] == "extra_forbidden" else details["msg"]
            messages.append(f"{path}: {problem}")
        text = "; ".join(messages).replace("Value error, ", "").lstrip(": ")
        raise ValueError(f"The {description} is not valid. {text}") from None
