"""Each command converts its arguments, calls the library and prints the result.

A command returns False for a breach, or for an action that the audit log does not allow.
"""

# Each command imports only what it needs, to start quickly.
# ruff: noqa: PLC0415

import json
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import mlflow

import triad_mlflow as triad
from triad_mlflow.cli import terminal
from triad_mlflow.cli.terminal import print_message, show_progress
from triad_mlflow.data.reading import FileFormat, TableFile
from triad_mlflow.data.text import normalize_text
from triad_mlflow.data.writing import validate_output_paths, write_atomically, write_text
from triad_mlflow.registry.versions import resolve_model_uri, resolve_version

if TYPE_CHECKING:
    from triad_mlflow.evaluation.batches import Data
    from triad_mlflow.tracking.packaging import PackagedModel, PackagingOptions


def run_train(
    *,
    data: Path,
    kind: str,
    objective: str | None,
    numeric: Sequence[str],
    features: Sequence[str],
    increasing: Sequence[str],
    decreasing: Sequence[str],
    params: Sequence[str],
    holdout: float,
    policy: str | None,
    segments: Sequence[str],
    register: str | None,
    experiment: str | None,
    **packaging_arguments: Any,
) -> bool:
    """Train and log a model, and evaluate it on the holdout."""
    from triad_mlflow.evaluation.policy import Policy
    from triad_mlflow.tracking.packaging import train_model

    file, options = _parse_packaging_arguments(data, packaging_arguments)
    segments = _split_columns(segments, file)
    with show_progress("Fitting the model", is_deferred=True) as progress:
        model, holdout_data = train_model(
            file,
            options,
            data_name=data.name,
            kind=kind,
            objective=objective,
            numeric=_split_columns(numeric, file),
            features=_split_columns(features, file),
            increasing=_split_columns(increasing, file),
            decreasing=_split_columns(decreasing, file),
            params={name: _parse_value(text) for name, text in _parse_pairs(params, "--param")},
            holdout_fraction=holdout,
            policy=Policy.from_source(policy) if policy else None,
            segments=segments,
            notify=print_message,
            progress=progress,
        )
    with start_run(experiment, f"train {kind}"):
        return evaluate_and_print(
            log_and_print(model, register),
            holdout_data.frame,
            target=options.target,
            data_name=f"rows held out of {data.name}",
            policy=policy,
            segments=segments,
            weight=holdout_data.weight,
        ).passed


def run_wrap(
    *,
    model_uri: str,
    data: Path,
    positive: str | None,
    training_rows: int | None,
    params: Sequence[str],
    trusted_types: Sequence[str],
    register: str | None,
    experiment: str | None,
    **packaging_arguments: Any,
) -> None:
    """Fit replicas for a logged model, and log it as a triad model."""
    from triad_mlflow.models.serializers import serialize_model
    from triad_mlflow.tracking.packaging import wrap_model

    file, options = _parse_packaging_arguments(data, packaging_arguments)
    with show_progress("Fitting replicas") as progress:
        model = wrap_model(
            model_uri,
            file,
            options,
            data_name=data.name,
            positive=positive,
            training_rows=training_rows,
            params=dict(_parse_pairs(params, "--param")),
            trusted_types=trusted_types,
            notify=print_message,
            progress=progress,
        )
    with start_run(experiment, "wrap"):
        uri = log_and_print(model, register)
    command = f"triad-mlflow evaluate {uri} FILE --target {shlex.quote(options.target)}"
    for name in serialize_model(model.explainer.state.model).custom_types:
        command += f" --trusted-type {name}"
    print_message(f"Next, validate it on a holdout: {command}")


def run_reword(
    *,
    model_uri: str,
    codebook: str,
    register: str | None,
    experiment: str | None,
    trusted_types: Sequence[str],
) -> None:
    """Log a model again with another code book."""
    from triad_mlflow.tracking.packaging import reword_model

    model = reword_model(model_uri, codebook, trusted_types)
    with start_run(experiment, "reword"):
        log_and_print(model, register)


def run_codebook(*, model_uri: str, output: Path, trusted_types: Sequence[str]) -> None:
    """Write a model's starter code book to a new file."""
    if output.exists():
        raise ValueError(
            f"{output} exists, and may contain approved wording. Choose another file with -o."
        )
    write_text(output, triad.load_model(model_uri, trusted_types=trusted_types).starter_codebook())
    print_message(
        f"Wrote {output}. Fill in each blank, then run: triad-mlflow reword {model_uri} "
        f"--codebook {output}"
    )


def run_evaluate(*, model_uri: str, data: Path, experiment: str | None, **arguments: Any) -> bool:
    """Run the gate. `arguments` are the file format's options and keywords of `evaluate`."""
    from triad_mlflow.tracking.gate import guard_output_files

    file_format = _pop_file_format(arguments)
    outputs = [arguments["junit"], arguments["markdown"]]
    inputs = [data, model_uri, arguments["policy"], arguments["card"], arguments["baseline"]]
    # Selecting the experiment can fail too.
    with guard_output_files(outputs, inputs), _resume_project_run(experiment):
        result = evaluate_and_print(model_uri, data, file_format=file_format, **arguments)
    return result.passed and result.promoted == arguments["promote"]


def run_monitor(*, model_uri: str, data: Path, experiment: str | None, **arguments: Any) -> bool:
    """Run the monitor. `arguments` are the file format's options and keywords of `monitor`."""
    file_format = _pop_file_format(arguments)
    with _resume_project_run(experiment):
        return monitor_and_print(model_uri, data, file_format=file_format, **arguments).passed


def run_review(*, action: str, model_uri: str, note: str, by: str | None, run: str | None) -> bool:
    """Approve, reject or withdraw, according to `action`."""
    from triad_mlflow.registry.audit_log import AuditLog

    version = resolve_version(model_uri)
    try:
        run_id = getattr(triad, action)(version.uri, note, by=by, run=run)
    except triad.NotAllowedError as error:
        print_message(str(error), terminal.ALERT_STYLE)
        return False
    status = AuditLog(version).read()
    entry = next(entry for entry in status.entries if entry.run_id == run_id)
    decision = f"{entry.verdict} gate run {entry.gate_run_id}"
    if action == "withdraw":
        decision = "withdrew a rejection"
    print_message(f"{entry.actor} {decision} of {version.uri}, in run {run_id}.")
    if status.obstacles:
        print_message(f"It cannot be promoted: {'; '.join(status.obstacles)}.")
    else:
        print_message(f"It can be promoted: triad-mlflow promote {version.uri} ALIAS")
    if action == "reject" and (aliases := ", ".join(version.fetch_entity().aliases)):
        message = f"It still has the alias {aliases}. Promote another version."
        print_message(message, terminal.ALERT_STYLE)
    return True


def run_promote(*, model_uri: str, alias: str, by: str | None) -> bool:
    """Move `alias` to a version and print the result. Return False if that is not allowed."""
    uri = resolve_model_uri(model_uri)[0]
    try:
        run_id = triad.promote(uri, alias, by=by)
    except triad.NotAllowedError as error:
        print_message(str(error), terminal.ALERT_STYLE)
        return False
    print_message(f"Promoted {uri} to {alias!r}, in run {run_id}.")
    return True


def run_history(*, model_uri: str, rebuild: bool) -> None:
    """Print the audit log."""
    history = triad.history(model_uri, rebuild=rebuild)
    if history.empty:
        print_message(f"The audit log of {model_uri} is empty.")
    terminal.print_history(history)


def run_explain(
    *,
    model_uri: str,
    data: Path,
    output: Path | None = None,
    id_columns: Sequence[str] = (),
    row: str | None = None,
    waterfall: Path | None = None,
    stability: bool = False,
    trusted_types: Sequence[str] = (),
    **file_format: Any,
) -> None:
    """Write decision records, or print the explanation of one row."""
    from triad_mlflow.tracking.batch import FileScorer, NumberedBatch

    validate_output_paths([output, waterfall], [data, model_uri])
    uri = resolve_model_uri(model_uri)[0]
    explainer = triad.load_model(uri, trusted_types=trusted_types)
    input_names = explainer.state.model.inputs.names
    file = TableFile.from_path(data, input_names, FileFormat(**file_format))
    id_columns = _split_columns(id_columns, file)
    scorer = FileScorer(explainer, uri, file, id_columns)
    batches: Iterable[NumberedBatch] = scorer.iter_batches()
    if row is not None or waterfall or not output:
        index, frame = scorer.find_row(row)
        batches = [(index, frame)]
        explanation = explainer.explain(frame[input_names])
        title = f"{id_columns[0]} {frame[id_columns[0]].iloc[0]}" if id_columns else f"Row {index}"
        terminal.print_explanation(explanation, title)
        if waterfall:
            with write_atomically(waterfall) as path:
                explanation.plot_waterfall(0, title=title).figure.savefig(path)  # type: ignore[union-attr]
            print_message(f"Saved {waterfall}.")
    if output:
        with show_progress("Explaining") as progress:
            statistics = scorer.write_records(batches, output, stability, progress)
        terminal.print_record_statistics(statistics, output)


def evaluate_and_print(model_uri: str, data: "Data", **keywords: Any) -> "triad.GateResult":
    """Call `evaluate` with a progress bar, and print its result."""
    with show_progress("Evaluating") as progress:
        result = triad.evaluate(model_uri, data, progress=progress, **keywords)
    terminal.print_gate_result(result, keywords.get("promote"))
    return result


def monitor_and_print(model_uri: str, data: Path, **keywords: Any) -> "triad.MonitorResult":
    """Call `monitor` with a progress bar, and print its result."""
    with show_progress("Monitoring") as progress:
        result = triad.monitor(model_uri, data, progress=progress, **keywords)
    terminal.print_monitor_result(result)
    return result


def log_and_print(model: "PackagedModel", registered_name: str | None) -> str:
    """Log a model to the active run, print its description, and return its URI."""
    with show_progress("Logging the model"):
        uri = model.log_to_run(registered_name)
    terminal.print_logged_model(model.explainer, uri)
    return uri


@contextmanager
def start_run(experiment: str | None, run_name: str) -> Iterator[None]:
    """Start a run, unless one is active or `mlflow run` has created one."""
    with (
        _resume_project_run(experiment),
        nullcontext() if mlflow.active_run() else mlflow.start_run(run_name=run_name),
    ):
        yield


@contextmanager
def _resume_project_run(experiment: str | None) -> Iterator[None]:
    """Activate the run that `mlflow run` has created, or else select `experiment`."""
    is_project = "MLFLOW_RUN_ID" in os.environ
    if experiment and not is_project:
        mlflow.set_experiment(experiment)
    with mlflow.start_run() if is_project else nullcontext():
        yield


def _pop_file_format(arguments: dict[str, Any]) -> FileFormat:
    return FileFormat(**{field.name: arguments.pop(field.name) for field in fields(FileFormat)})


def _parse_packaging_arguments(
    data: Path, arguments: dict[str, Any]
) -> tuple[TableFile, "PackagingOptions"]:
    """Open the data file, and convert the options that `train` and `wrap` share."""
    from triad_mlflow.tracking.packaging import PackagingOptions

    missing_markers = arguments["missing"]
    file = TableFile.from_path(data, [arguments["target"]], _pop_file_format(arguments))
    missing_codes: dict[str, list[str]] = {}
    for name, text in _parse_pairs(arguments["missing_codes"], "--missing-code"):
        # A comma separates only negative numbers, as it may also be a decimal mark.
        missing_codes.setdefault(name, []).extend(filter(None, re.split(r",\s*(?=-\d)", text)))
    arguments |= {
        "missing_markers": missing_markers,
        "missing_codes": missing_codes,
        "categorical": _split_columns(arguments["categorical"], file),
        "drop": _split_columns(arguments["drop"], file),
        "points": None if arguments["points"] is None else _parse_points(arguments["points"]),
    }
    return file, PackagingOptions(**arguments)


def _split_columns(values: Sequence[str], file: TableFile) -> list[str]:
    """Split comma-separated column names, except a name in `file` that contains a comma."""
    file_names = set(map(normalize_text, file.names))
    groups = (
        [value] if normalize_text(value) in file_names else value.split(",") for value in values
    )
    return [name.strip() for group in groups for name in group if name.strip()]


def _parse_pairs(values: Sequence[str], option: str) -> list[tuple[str, str]]:
    """Split each NAME=VALUE of `option`."""
    pairs = []
    for text in values:
        name, _, value = text.rpartition("=")
        if not name:
            raise ValueError(f"{option} takes NAME=VALUE; got {text!r}.")
        pairs.append((name.strip(), value.strip()))
    return pairs


def _parse_value(text: str) -> Any:
    """Return `text` parsed as JSON, or else unchanged."""
    with suppress(ValueError):
        return json.loads(text)
    return text


def _parse_points(text: str) -> "triad.Points":
    try:
        score, odds, pdo = map(float, text.split(","))
    except ValueError:
        raise ValueError(
            f"--points takes SCORE,ODDS,PDO, such as 600,50,20; got {text!r}."
        ) from None
    return triad.Points(score, odds, pdo)
