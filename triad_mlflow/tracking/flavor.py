"""The `triad` flavor: a model, its replicas and the precomputed tables in one MLflow model."""

import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import mlflow
import mlflow.pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.models.model import MLMODEL_FILE_NAME, ModelInfo
from mlflow.types import ColSpec, DataType, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType, Array, Object, Property

from triad_mlflow.data.writing import write_atomically
from triad_mlflow.explain.explainer import TriadExplainer
from triad_mlflow.explain.state import ExplainerState
from triad_mlflow.mlflow_compat import FLAVOR_NAME
from triad_mlflow.models.serializers import serialize_model
from triad_mlflow.models.skops_serialization import get_type_names, validate_trusted
from triad_mlflow.registry.versions import INDEXED_FLAVOR_KEY, read_flavor_config
from triad_mlflow.serialization import storage
from triad_mlflow.serialization.manifest import FORMAT_VERSION
from triad_mlflow.tracking import environment, serving
from triad_mlflow.tracking.environment import Requirements

TrustedTypes = Sequence[object]
"""Custom classes and functions, or their full names."""

_NULLABLE_FIELDS = ("KR", "code", "text", "side", "value")
_DEFAULT_REGISTRATION_TIMEOUT = 300


def save_model(
    explainer: TriadExplainer,
    path: str | PathLike[str],
    *,
    output: str = "prediction",
    declare_inputs: bool = False,
    signature: ModelSignature | None = None,
    input_example: Any = None,
    conda_env: str | dict[str, Any] | None = None,
    pip_requirements: Requirements = None,
    extra_pip_requirements: Requirements = None,
    code_paths: list[str] | None = None,
    metadata: dict[str, Any] | None = None,
    mlflow_model: Model | None = None,
    trusted_types: TrustedTypes = (),
) -> None:
    """Save an explainer as an MLflow model. The directory is written atomically.

    Args:
        explainer: The explainer to save.
        path: A directory that does not exist or is empty.
        output: What `predict` returns by default: "prediction", "probability", "explanation" or
            "channels". A request can choose another with `params={"output": ...}`.
        declare_inputs: List the input columns in the signature, as Unity Catalog requires. MLflow
            then checks every value itself, which is slow and needs the exact column names.
        signature: Inputs and outputs to declare. The model's params are always added.
        input_example: Rows that the model can score. They are stored as provided.
        conda_env: A Conda environment, or the path of one, in place of the pinned libraries.
        pip_requirements: Requirements, or the path of a file of them, in place of the pinned ones.
        extra_pip_requirements: Requirements to add to the pinned ones.
        code_paths: Files and directories of custom code to copy into the model.
        metadata: Custom values to store in the MLmodel file.
        mlflow_model: The MLmodel configuration to add the flavor to.
        trusted_types: The custom classes and functions in a pipeline, or their full names. Put
            their modules in `code_paths`.

    Raises:
        ValueError: `path` is not empty, the model uses custom code that is not trusted or not in
            `code_paths`, or more than one of the three environment arguments is set.
    """
    if not isinstance(explainer, TriadExplainer):
        raise ValueError(
            f"Expected a TriadExplainer; got {type(explainer).__name__}. Pass the model to "
            "TriadExplainer first."
        )
    if Path(path).exists() and (Path(path).is_file() or any(Path(path).iterdir())):
        raise ValueError(f"{str(path)!r} already exists and is not empty. Save to a new directory.")
    if (
        sum(value is not None for value in (conda_env, pip_requirements, extra_pip_requirements))
        > 1
    ):
        raise ValueError("Pass only one of conda_env, pip_requirements and extra_pip_requirements.")
    state = explainer.state
    signature = _build_signature(state, output, declare_inputs, signature or None)
    serialized = serialize_model(state.model)
    validate_trusted(serialized.custom_types, get_type_names(trusted_types))
    libraries = environment.get_library_versions(serialized.packages, code_paths or ())
    if input_example is not None:
        explainer.predict(input_example)

    mlmodel = mlflow_model or Model()
    with write_atomically(path) as directory, tempfile.TemporaryDirectory() as temporary:
        directory.mkdir()
        conda_env = conda_env or environment.build_conda_env(
            libraries, pip_requirements, extra_pip_requirements, Path(temporary)
        )
        _write_pyfunc_files(directory, mlmodel, conda_env, code_paths, input_example)
        wheel_path, wheel = environment.build_wheel(libraries)
        extra_files = {wheel_path: wheel} | environment.read_loader_file()
        if serialized.custom_types:  # Code that affects the scores is covered by the digest.
            extra_files |= environment.read_custom_code(directory)
        digest = storage.write_state(state, serialized, directory, extra_files, libraries)
        environment.write_python_env(directory, wheel_path)

        mlmodel.signature = signature
        mlmodel.metadata = metadata or mlmodel.metadata
        mlflow.pyfunc.add_to_model(
            mlmodel,
            loader_module=environment.LOADER_MODULE,
            conda_env=environment.CONDA_ENV_FILE,
            python_env=environment.PYTHON_ENV_FILE,
            code=environment.CODE_DIRECTORY,
            model_config={"output": output},
        )
        if "lightgbm" in libraries:
            # For this flavor, MLflow's images install the OpenMP library. It names the deployed
            # booster only where that is the whole model.
            booster = (
                {"data": "models/model.txt"} if state.model.serializer_name == "lightgbm" else {}
            )
            mlmodel.add_flavor("lightgbm", lgb_version=libraries["lightgbm"], **booster)
        mlmodel.add_flavor(
            FLAVOR_NAME,
            format_version=FORMAT_VERSION,
            manifest_sha256=digest,
            mode=explainer.mode,
            output=output,
            features=state.model.inputs.names,
            reference=state.profile.reference_kind,
            trusted_types=list(serialized.custom_types),
            **{INDEXED_FLAVOR_KEY: True},
        )
        mlmodel.save(str(directory / MLMODEL_FILE_NAME))


def log_model(
    explainer: TriadExplainer,
    name: str = "model",
    *,
    registered_model_name: str | None = None,
    output: str = "prediction",
    declare_inputs: bool = False,
    signature: ModelSignature | None = None,
    input_example: Any = None,
    conda_env: str | dict[str, Any] | None = None,
    pip_requirements: Requirements = None,
    extra_pip_requirements: Requirements = None,
    code_paths: list[str] | None = None,
    metadata: dict[str, Any] | None = None,
    trusted_types: TrustedTypes = (),
    params: dict[str, Any] | None = None,
    tags: dict[str, Any] | None = None,
    step: int = 0,
    model_type: str | None = None,
    model_id: str | None = None,
    run_id: str | None = None,
    resources: Any = None,
    auth_policy: Any = None,
    prompts: Any = None,
    inference: dict[str, Any] | None = None,
    await_registration_for: int = _DEFAULT_REGISTRATION_TIMEOUT,
) -> ModelInfo:
    """Log an explainer as an MLflow model, and optionally register it.

    Args:
        explainer: The explainer to log.
        name: The name of the logged model.
        registered_model_name: The registered model to add a version to.
        output: See `save_model`.
        declare_inputs: See `save_model`.
        signature: See `save_model`.
        input_example: See `save_model`.
        conda_env: See `save_model`.
        pip_requirements: See `save_model`.
        extra_pip_requirements: See `save_model`.
        code_paths: See `save_model`.
        metadata: See `save_model`.
        trusted_types: See `save_model`.
        params: Parameters of the logged model.
        tags: Tags of the logged model.
        step: The step whose metrics in the run are linked to the model.
        model_type: MLflow's type of the logged model.
        model_id: The id of an existing logged model to write to.
        run_id: The run to log to; by default the active run.
        resources: As in `mlflow.models.Model.log`.
        auth_policy: As in `mlflow.models.Model.log`.
        prompts: As in `mlflow.models.Model.log`.
        inference: As in `mlflow.models.Model.log`.
        await_registration_for: Seconds to wait until the new version is ready.

    Returns:
        MLflow's description of the model, with `model_uri` and `registered_model_version`.

    Raises:
        ValueError: As for `save_model`.
    """
    info: ModelInfo = Model.log(
        artifact_path=None,
        flavor=sys.modules[__name__],
        explainer=explainer,
        name=name,
        registered_model_name=registered_model_name,
        output=output,
        declare_inputs=declare_inputs,
        signature=signature,
        input_example=input_example,
        conda_env=conda_env,
        pip_requirements=pip_requirements,
        extra_pip_requirements=extra_pip_requirements,
        code_paths=code_paths,
        metadata=metadata,
        trusted_types=trusted_types,
        params=params,
        tags=tags,
        step=step,
        model_type=model_type,
        model_id=model_id,
        run_id=run_id,
        resources=resources,
        auth_policy=auth_policy,
        prompts=prompts,
        inference=inference,
        await_registration_for=await_registration_for,
    )
    return info


def load_model(
    model_uri: str | PathLike[str], dst_path: str | None = None, *, trusted_types: TrustedTypes = ()
) -> TriadExplainer:
    """Load a saved or logged explainer. Every file is checked against its SHA-256.

    Args:
        model_uri: A local path or any MLflow model URI.
        dst_path: The directory to download to; by default a temporary one.
        trusted_types: The custom classes and functions in the model's pipeline, or their full
            names. Their modules are imported, from the model's `code_paths` if it has any. No
            other code from the model is run.

    Returns:
        The explainer.

    Raises:
        ValueError: A file is missing or damaged, the model has another flavor or a newer format,
            or it uses a type that is not trusted.
    """
    directory = Path(mlflow.artifacts.download_artifacts(str(model_uri), dst_path=dst_path))
    config = read_flavor_config(directory)
    digest = config["manifest_sha256"]
    trusted_names = get_type_names(trusted_types)
    custom_types = config.get("trusted_types", ())
    validate_trusted(custom_types, trusted_names)
    if custom_types:
        storage.read_verified_files(directory, digest)
    code_directory = directory / environment.CODE_DIRECTORY
    with environment.import_from_directory(code_directory) if custom_types else nullcontext():
        state = storage.read_state(directory, digest, trusted_names)
    return TriadExplainer.from_state(state)


def read_save_options(model_directory: Path) -> dict[str, Any]:
    """Return the keywords of `save_model` that save another model in the same way as this one."""
    mlmodel = Model.load(str(model_directory))
    config = mlmodel.flavors[FLAVOR_NAME]
    code_paths = environment.list_code_paths(model_directory / environment.CODE_DIRECTORY)
    return {
        "output": config["output"],
        "signature": mlmodel.signature,
        "metadata": mlmodel.metadata,
        "input_example": mlmodel.load_input_example(str(model_directory)),
        "extra_pip_requirements": environment.read_extra_requirements(model_directory),
        "trusted_types": config.get("trusted_types", ()),
        "code_paths": code_paths or None,
    }


def _load_pyfunc(path: str, model_config: dict[str, Any] | None = None) -> serving.TriadPyfunc:
    """Load a model for `mlflow.pyfunc`. Saved models import this function by its full name."""
    config = read_flavor_config(Path(path))
    # MLflow has already imported code from the model, so the model's list of types is trusted.
    explainer = load_model(path, trusted_types=config.get("trusted_types", ()))
    serving.patch_mlflow()
    return serving.TriadPyfunc(explainer, (model_config or {}).get("output", config["output"]))


def _write_pyfunc_files(
    directory: Path,
    mlmodel: Model,
    conda_env: str | dict[str, Any],
    code_paths: list[str] | None,
    input_example: Any,
) -> None:
    """Write the requirements, the custom code and the input example, as MLflow's flavors do."""
    with tempfile.TemporaryDirectory() as temporary:
        mlflow.pyfunc.save_model(
            temporary,
            loader_module=environment.LOADER_MODULE,
            mlflow_model=mlmodel,
            conda_env=conda_env,
            code_paths=code_paths,
            input_example=input_example,
        )
        mlmodel.model_size_bytes = None  # It counts only these files.
        # MLflow also copies the working directory's uv.lock, which would override the pins.
        example = mlmodel.saved_input_example_info or {}
        names = {
            environment.CODE_DIRECTORY,
            environment.CONDA_ENV_FILE,
            environment.REQUIREMENTS_FILE,
            environment.CONSTRAINTS_FILE,
            example.get("artifact_path"),
            example.get("serving_input_path"),
        }
        for source in Path(temporary).iterdir():
            if source.name in names:
                shutil.move(source, directory)


def _build_signature(
    state: ExplainerState, output: str, declare_inputs: bool, provided: ModelSignature | None
) -> ModelSignature:
    """Return a signature with the model's params, and the `provided` inputs and outputs if any.

    By default no inputs are declared: MLflow's typed columns reject or misread ordinary values,
    and checking its untyped ones takes longer than the explanation.
    """
    inputs = None
    if declare_inputs:
        inputs = Schema([ColSpec(AnyType(), name) for name in state.model.inputs.names])
    outputs = Schema(
        [
            ColSpec(_to_mlflow_type(field_type), name, required=name not in _NULLABLE_FIELDS)
            for name, field_type in serving.get_output_fields(state, output).items()
        ]
    )
    params = {
        # It has no default, which MLflow would apply in preference to a `model_config`.
        "output": ParamSpec("output", DataType.string, None),
        "stability": ParamSpec("stability", DataType.boolean, False),
    }
    if provided:
        inputs = provided.inputs or inputs
        outputs = provided.outputs or outputs
        for spec in provided.params or ():
            if spec.name == "stability":
                params["stability"] = spec
            elif spec.name != "output" or spec.default not in (None, output):
                raise ValueError(
                    f"The signature declares the param {spec.name}={spec.default!r}. The model "
                    "takes only 'stability' and 'output', whose default is set with the keyword "
                    "output=."
                )
    return ModelSignature(inputs, outputs, ParamSchema(list(params.values())))


def _to_mlflow_type(field_type: serving.FieldType) -> DataType | Array:
    if isinstance(field_type, DataType):
        return field_type
    properties = [
        Property(name, dtype, required=name not in _NULLABLE_FIELDS)
        for name, dtype in field_type.items()
    ]
    return Array(Object(properties))
