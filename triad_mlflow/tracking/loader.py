"""The pyfunc loader module that is copied into every saved model.

This package is on no index, and most platforms install only `requirements.txt`. Where the package
is not installed, it is imported from the wheel inside the model.
"""

import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any


def _load_pyfunc(path: str, *args: Any) -> Any:
    if find_spec("triad_mlflow") is None:
        sys.path += map(str, Path(path).resolve().glob("wheels/*/*.whl"))
    return import_module("triad_mlflow.tracking.flavor")._load_pyfunc(path, *args)
