"""A saved model's environment: pinned libraries, a wheel of this package, and custom code."""

import filecmp
import hashlib
import io
import json
import platform
import re
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import invalidate_caches
from importlib.metadata import distribution, packages_distributions, version
from pathlib import Path
from typing import Any
from zipfile import ZipFile, ZipInfo

import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from wheel.wheelfile import WheelFile

import triad_mlflow
from triad_mlflow import mlflow_compat
from triad_mlflow.serialization.manifest import MANIFEST_FILE

CONDA_ENV_FILE = "conda.yaml"
PYTHON_ENV_FILE = "python_env.yaml"
REQUIREMENTS_FILE = "requirements.txt"
CONSTRAINTS_FILE = "constraints.txt"
CODE_DIRECTORY = "code"
LOADER_MODULE = "triad_mlflow_loader"

Requirements = str | Iterable[str] | None

_DISTRIBUTION = "triad-mlflow"
# Dependencies that a saved model requires only if it uses them.
_OPTIONAL_LIBRARIES = ("lightgbm", "interpret-core", "treelite")
_KNOWN_DISTRIBUTIONS = {
    "sklearn": "scikit-learn",
    "interpret": "interpret-core",
    "lightgbm": "lightgbm",
    "treelite": "treelite",
}
_WHEEL_METADATA = (
    b"Wheel-Version: 1.0\nGenerator: triad-mlflow\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
)


def read_loader_file() -> dict[str, bytes]:
    """Return the module that MLflow imports to load the model, by its path in the model."""
    source = Path(__file__).with_name("loader.py").read_bytes()
    return {f"{CODE_DIRECTORY}/{LOADER_MODULE}.py": source}


def build_wheel(libraries: Collection[str]) -> tuple[str, bytes]:
    """Return a path in the model, and a wheel of the running code that requires `libraries`.

    This package is on no index, so a requirement by name would fail or install unrelated code.
    """
    package_directory = Path(triad_mlflow.__file__).parent
    installed = distribution(_DISTRIBUTION)
    stem = f"triad_mlflow-{installed.version}"
    files = {
        path.relative_to(package_directory.parent).as_posix(): path.read_bytes()
        for path in sorted(package_directory.rglob("[!.]*.*"))
        if "__pycache__" not in path.parts
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    unused = "|".join(name for name in _OPTIONAL_LIBRARIES if name not in libraries).encode()
    metadata_path = f"{stem}.dist-info/METADATA"
    unused_pattern = rb"(?m)^Requires-Dist: (?:%s)[>=<].*\n" % unused
    files[metadata_path] = re.sub(unused_pattern, b"", files[metadata_path])
    files[f"{stem}.dist-info/WHEEL"] = _WHEEL_METADATA
    return _archive_wheel(stem, tuple(files.items()))


@lru_cache(maxsize=4)
def _archive_wheel(stem: str, files: tuple[tuple[str, bytes], ...]) -> tuple[str, bytes]:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, f"{stem}-py3-none-any.whl")
        with WheelFile(path, "w") as wheel:
            for name, content in files:
                wheel.writestr(name, content)
        # MLflow caches environments by the text of their requirements, so the path has a hash.
        digest = hashlib.sha256(repr(files).encode()).hexdigest()[:16]
        return f"wheels/{digest}/{path.name}", _remove_timestamps(path)


def _remove_timestamps(path: Path) -> bytes:
    """Return the archive without timestamps, so the model's digest does not depend on them."""
    output = io.BytesIO()
    with ZipFile(path) as source, ZipFile(output, "w") as destination:
        for member in source.infolist():
            content = source.read(member)
            member.date_time = ZipInfo().date_time
            destination.writestr(member, content)
    return output.getvalue()


def build_conda_env(
    libraries: Mapping[str, str],
    pip_requirements: Requirements,
    extra_pip_requirements: Requirements,
    temporary_directory: Path,
) -> dict[str, Any]:
    """Return an environment with `pip_requirements`, or else `libraries` and the extra ones."""
    requirements, constraints = mlflow_compat.parse_pip_requirements(
        pip_requirements or extra_pip_requirements
    )
    if pip_requirements is None:
        pins = [f"{name}=={number}" for name, number in libraries.items()]
        requirements = mlflow_compat.deduplicate_requirements(pins + requirements)
    if constraints:
        constraints_path = temporary_directory / CONSTRAINTS_FILE
        constraints_path.write_text("\n".join(constraints), encoding="utf-8")
        requirements.append(f"-c {constraints_path}")
    dependencies = [f"python={platform.python_version()}", "pip", {"pip": requirements}]
    return {"name": "mlflow-env", "channels": ["conda-forge"], "dependencies": dependencies}


def write_python_env(model_directory: Path, wheel_path: str) -> None:
    """Write python_env.yaml, which lists the wheel through a second requirements file.

    MLflow's tools read each line of requirements.txt as a package name, and its Docker build
    installs that file from another directory. Only virtualenv and uv, which run in the model's
    directory, read the second file. Elsewhere the loader imports the wheel.
    """
    wheel_requirements = Path(wheel_path).with_name(REQUIREMENTS_FILE)
    python_env = {
        "python": platform.python_version(),
        "build_dependencies": ["pip"],
        "dependencies": [f"-r {REQUIREMENTS_FILE}", f"-r {wheel_requirements.as_posix()}"],
    }
    (model_directory / PYTHON_ENV_FILE).write_text(yaml.safe_dump(python_env), encoding="utf-8")
    (model_directory / wheel_requirements).write_text(wheel_path + "\n", encoding="utf-8")


def read_extra_requirements(model_directory: Path) -> list[str]:
    """Return a saved model's requirements, without those that were pinned automatically."""
    manifest = json.loads((model_directory / MANIFEST_FILE).read_bytes())
    pinned = {*_list_dependencies(), *manifest["versions"]}
    return [
        line.replace(f"-c {CONSTRAINTS_FILE}", f"-c {model_directory / CONSTRAINTS_FILE}")
        for line in (model_directory / REQUIREMENTS_FILE).read_text("utf-8").splitlines()
        if line and line.partition("==")[0] not in pinned and not line.startswith("wheels/")
    ]


def get_library_versions(packages: Collection[str], code_paths: Collection[str]) -> dict[str, str]:
    """Return the installed version of each library needed by a model that imports `packages`."""
    names = [name for name in _list_dependencies() if name not in _OPTIONAL_LIBRARIES]
    provided = {Path(path).stem for path in code_paths} | {*sys.stdlib_module_names, *names}
    for package in sorted(set(packages) - provided):
        name = _find_distribution(package)
        if name is None:
            raise ValueError(
                f"The model uses code from the module {package!r}, which is in no installed "
                "library, so a later edit would change its scores unnoticed. Add the module's "
                "file, or its package's directory, to code_paths."
            )
        names.append(name)
    return {name: version(name).partition("+")[0] for name in map(canonicalize_name, names)}


@cache
def _find_distribution(package: str) -> str | None:
    if package in _KNOWN_DISTRIBUTIONS:  # The general lookup reads every library's file list.
        return _KNOWN_DISTRIBUTIONS[package]
    return next(iter(packages_distributions().get(package, ())), None)


def _list_dependencies() -> list[str]:
    requirements = map(Requirement, distribution(_DISTRIBUTION).requires or ())
    return [requirement.name for requirement in requirements if requirement.marker is None]


def read_custom_code(model_directory: Path) -> dict[str, bytes]:
    """Return the files that were copied from `code_paths`, by their paths in the model."""
    return {
        path.relative_to(model_directory).as_posix(): path.read_bytes()
        for path in sorted((model_directory / CODE_DIRECTORY).rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    }


def list_code_paths(code_directory: Path) -> list[str]:
    """Return the `code_paths` that reproduce a saved model's code directory."""
    paths = code_directory.glob("*")
    return [str(path) for path in paths if path.stem not in (LOADER_MODULE, "__pycache__")]


@contextmanager
def import_from_directory(code_directory: Path) -> Iterator[None]:
    """Import modules from `code_directory` within the block, even if others have their names.

    A loaded module with different source, such as a later edit or a challenger's version, is
    removed from `sys.modules` and restored afterwards.
    """
    if str(code_directory) in sys.path:
        sys.path.remove(str(code_directory))
    sys.path.insert(0, str(code_directory))
    invalidate_caches()
    packages = set()
    has_conflict = False
    for path in code_directory.rglob("*.py"):
        parts = path.relative_to(code_directory).with_suffix("").parts
        packages.add(parts[0])
        module = sys.modules.get(".".join(parts).removesuffix(".__init__"))
        if file := getattr(module, "__file__", None):
            has_conflict |= not (Path(file).is_file() and filecmp.cmp(file, path, shallow=False))
    # Identical modules are removed too, since they may have imported the conflicting ones.
    removed = _remove_modules(packages) if has_conflict else {}
    try:
        yield
    finally:
        _remove_modules({name.partition(".")[0] for name in removed})
        sys.modules.update(removed)


def _remove_modules(packages: Collection[str]) -> dict[str, Any]:
    """Remove the modules of these top-level packages from `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}
