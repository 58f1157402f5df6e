"""The commands' arguments and help. No library is imported until a command runs."""

import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from typing_extensions import override

from triad_mlflow import __version__

_EXIT_NOT_PASSED = 1
_EXIT_ERROR = 2
# How the gate's Markdown and JUnit files begin.
_OUTPUT_MARKERS = (b"### TRIAD gate", b'<testsuite name="triad')
_OUTPUT_HEADER_SIZE = 300
_FILE_PATH = click.Path(dir_okay=False, path_type=Path)

Decorator = Callable[[Any], Any]


def _combine_options(*options: Decorator) -> Decorator:
    def add_options(command: Any) -> Any:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


def _create_columns_option(*names: str, description: str) -> Decorator:
    return click.option(*names, multiple=True, metavar="COL", help=description)


_model_uri = click.argument("model_uri")
_data = click.argument("data", type=click.Path(path_type=Path))
_register = click.option("--register", metavar="NAME", help="Register the model under this name.")
_experiment = click.option("--experiment", metavar="NAME", help="The MLflow experiment to log to.")
_trusted_types = click.option(
    "--trusted-type",
    "trusted_types",
    multiple=True,
    metavar="MODULE.NAME",
    help="A custom class or function in the model's pipeline, whose code may be run.",
)
_by = click.option(
    "--by",
    metavar="NAME",
    help="Your name for the audit log; by default the tracking server's user, or the system's.",
)
_note = click.option("--note", required=True, metavar="TEXT", help="The reason, for the audit log.")
_review_options = _combine_options(
    _note,
    _by,
    click.option("--run", metavar="ID", help="The gate run that you reviewed; it must be current."),
)
_file_format_options = _combine_options(
    click.option(
        "--missing", multiple=True, metavar="TEXT", help="Text for a missing value, such as '?'."
    ),
    click.option(
        "--decimal", type=click.Choice([".", ","]), help="The decimal mark, if it is ambiguous."
    ),
    click.option(
        "--encoding",
        default="utf-8",
        metavar="NAME",
        help="The encoding of a CSV file, such as cp1252 or utf-16.",
    ),
    click.option(
        "--sheet", metavar="NAME", help="The workbook's sheet, if several could be meant."
    ),
)
_policy_options = _combine_options(
    click.option("--policy", type=click.Path(), help="A YAML file of limits."),
    _create_columns_option("--segment", "segments", description="Compare this column's groups."),
)
_evaluation_options = _combine_options(
    _policy_options,
    click.option("--min-group-size", type=int, default=30, help="Smaller groups are suppressed."),
    click.option("--weight", metavar="COL", help="A column of row weights or exposure."),
)
_packaging_options = _combine_options(
    click.option("--target", required=True, metavar="COL", help="The outcome column."),
    click.option(
        "--bad", metavar="VALUE", help="The adverse outcome; for regression, 'high' or 'low'."
    ),
    click.option(
        "--cutoff",
        type=float,
        help="Decline from this probability of the bad value (by default 0.5), or beyond this "
        "prediction.",
    ),
    click.option(
        "--codebook",
        type=click.Path(exists=True, dir_okay=False),
        help="A YAML file of factors, reason codes and wording.",
    ),
    click.option(
        "--reason-baseline",
        type=click.Choice(["population", "near_cutoff"]),
        default="population",
        help="The applicants that reasons compare with.",
    ),
    click.option(
        "--points",
        metavar="SCORE,ODDS,PDO",
        help="A score scale, such as 600,50,20: 600 points at odds of 50 to 1, and 20 more for "
        "each doubling.",
    ),
    _create_columns_option("--categorical", description="Numeric columns that are categories."),
    _create_columns_option("--drop", description="Columns to ignore; repeat it or use commas."),
    click.option(
        "--missing-code",
        "missing_codes",
        multiple=True,
        metavar="COL=VALUE",
        help="A special value that means missing, and is passed to the model unchanged. COL= "
        "declares that the column has none.",
    ),
    click.option("--weight", metavar="COL", help="A column of sample weights."),
    click.option("--n-bags", type=int, help="The number of replicas; by default 8."),
    click.option(
        "--seed",
        type=click.IntRange(0, 2**31 - 1),
        default=0,
        help="The random seed for the replicas and the holdout.",
    ),
    click.option(
        "--output",
        type=click.Choice(["prediction", "probability", "explanation", "channels"]),
        default="prediction",
        help="What the served model returns by default.",
    ),
    _register,
)


def _run_command(name: str, arguments: dict[str, Any], module: str = "commands") -> None:
    """Call `run_<name>` in `module`. Exit with 1 if it returns False, and with 2 if it raises."""
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    logging.getLogger("alembic").setLevel(logging.WARNING)
    try:
        passed = getattr(import_module(f"triad_mlflow.cli.{module}"), f"run_{name}")(**arguments)
    except (Exception, KeyboardInterrupt) as error:
        expected = (ValueError, OSError, KeyboardInterrupt, import_module("mlflow").MlflowException)
        if not isinstance(error, expected):
            traceback.print_exc()
        click.echo(f"Error: {str(error) or 'interrupted'}", err=True)
        sys.exit(_EXIT_ERROR)
    if passed is False:
        sys.exit(_EXIT_NOT_PASSED)


class _GateCommand(click.Command):
    """A command that removes the previous run's verdict files even after a usage error."""

    @override
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        original_args = list(args)
        try:
            return super().parse_args(ctx, args)
        except click.UsageError:
            lenient = click.Context(self, resilient_parsing=True, ignore_unknown_options=True)
            super().parse_args(lenient, original_args)
            for path in filter(None, map(lenient.params.get, ("junit", "markdown"))):
                # The option may have consumed another argument, so the content is checked.
                with suppress(OSError):
                    with Path(path).open("rb") as file:
                        header = file.read(_OUTPUT_HEADER_SIZE)
                    if any(marker in header for marker in _OUTPUT_MARKERS):
                        Path(path).unlink()
            raise


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(__version__)
def main() -> None:
    """Explain, validate, approve and monitor models in MLflow.

    Each feature's contribution is split into I (information: supported by training data), D
    (density: where training data is sparse) and M (missingness).

    Runs and models are logged to MLFLOW_TRACKING_URI, or else to mlflow.db in this directory.
    """


@main.command()
@click.option(
    "--dir",
    "directory",
    default="triad-demo",
    type=click.Path(file_okay=False, path_type=Path),
    help="The directory for the tracking store and the files.",
)
def demo(**arguments: Any) -> None:
    """Train, validate, promote, explain and monitor a model on a generated portfolio."""
    _run_command("demo", arguments, module="demo")


@main.command()
@_data
@_packaging_options
@click.option(
    "--model",
    "kind",
    type=click.Choice(["gam", "lgbm", "ebm"]),
    default="gam",
    help="Additive LightGBM (exact), LightGBM with interactions (approximate), or an EBM (exact).",
)
@click.option("--objective", help="For regression: regression, poisson, gamma, tweedie and so on.")
@_create_columns_option("--numeric", description="Numeric features that look like identifiers.")
@_create_columns_option("--feature", "features", description="Segment columns to train on too.")
@_create_columns_option("--increasing", description="Risk may only rise with these columns.")
@_create_columns_option("--decreasing", description="Risk may only fall with these columns.")
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    help="A parameter for LightGBM or the EBM, such as num_leaves=8.",
)
@click.option(
    "--holdout",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    default=0.2,
    help="The fraction of rows to hold out for the evaluation.",
)
@_policy_options
@_file_format_options
@_experiment
def train(**arguments: Any) -> None:
    """Fit a model on DATA, log it, and evaluate it on a holdout.

    A classifier gives the probability of the --bad value.
    """
    _run_command("train", arguments)


@main.command()
@_model_uri
@_data
@_packaging_options
@click.option(
    "--positive",
    metavar="VALUE",
    help="The label whose probability a Booster gives, if that is not 1.",
)
@click.option(
    "--training-rows",
    type=int,
    help="The number of training rows, if DATA is a proxy sample and the model does not store it.",
)
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    help="A training parameter of an XGBoost model, whose file stores none.",
)
@_trusted_types
@_file_format_options
@_experiment
def wrap(**arguments: Any) -> None:
    """Add replicas and explanations to a model or pipeline that is already in MLflow.

    DATA is its raw training data, or a proxy sample from the same population. The model itself is
    neither refitted nor changed.
    """
    _run_command("wrap", arguments)


@main.command(cls=_GateCommand)
@_model_uri
@_data
@click.option(
    "--target", metavar="COL", help="The outcome column, for discrimination and calibration."
)
@_evaluation_options
@click.option(
    "--card",
    type=click.Path(),
    help="A YAML model card: intended_use, owner, limitations, data_period.",
)
@click.option(
    "--baseline", metavar="URI", help="Any MLflow model to compare with, on the same rows."
)
@click.option(
    "--baseline-cutoff",
    type=float,
    metavar="P",
    help="The probability of the bad value from which the baseline declines.",
)
@click.option(
    "--promote",
    metavar="ALIAS",
    help="Move this alias to the version, if it passes and the audit log allows it.",
)
@click.option(
    "--trial", is_flag=True, help="Evaluate and report, but leave the registry unchanged."
)
@click.option(
    "--override", metavar="REASON", help="Let a pass resolve every breach and outdated comparison."
)
@_by
@click.option("--junit", type=click.Path(dir_okay=False), help="Write the checks as JUnit XML.")
@click.option("--markdown", type=click.Path(dir_okay=False), help="Write the verdict as Markdown.")
@click.option("--id", "id_column", metavar="COL", help="Identify example cases by this column.")
@click.option("--show-values", is_flag=True, help="Show the example cases' values in the report.")
@_trusted_types
@_file_format_options
@_experiment
def evaluate(**arguments: Any) -> None:
    """Validate a model on DATA, log the report, and add the verdict to the audit log.

    Exit codes: 0 validation passed, 1 validation failed or not promoted, 2 could not run.
    """
    _run_command("evaluate", arguments)


@main.command()
@_model_uri
@_data
@click.option("--time", required=True, metavar="COL", help="The column of dates.")
@click.option(
    "--period",
    type=click.Choice(["day", "week", "month", "quarter"], case_sensitive=False),
    default="month",
    help="The length of a period.",
)
@click.option(
    "--date-order",
    type=click.Choice(["dmy", "mdy", "ymd"], case_sensitive=False),
    help="The order of day, month and year, if the dates are ambiguous.",
)
@click.option(
    "--timezone",
    metavar="ZONE",
    help="The periods' time zone, such as America/New_York, for timestamps with a UTC offset.",
)
@click.option("--target", metavar="COL", help="The outcome column, of --outcomes or else of DATA.")
@click.option("--outcomes", type=click.Path(path_type=Path), help="A file of delayed outcomes.")
@click.option("--id", "id_column", metavar="COL", help="The column that joins --outcomes to DATA.")
@click.option(
    "--id-case",
    type=click.Choice(["exact", "ignore"], case_sensitive=False),
    help="Whether ids that differ only in letter case are distinct (exact) or equal (ignore).",
)
@click.option(
    "--outcome-months",
    type=click.FloatRange(0),
    default=18,
    help="The age from which a period is mature, however few of its rows have an outcome.",
)
@click.option(
    "--on-conflict",
    type=click.Choice(["ask", "keep", "replace"], case_sensitive=False),
    default="ask",
    help="If the history has rows or outcomes of a period that DATA lacks: stop, keep both "
    "results, or replace the earlier one.",
)
@click.option(
    "--mature",
    type=click.FloatRange(0, 1),
    default=0.9,
    help="The fraction of approved rows that need an outcome before a limit on outcomes can be "
    "breached. AUC and KS need at most 0.5.",
)
@_evaluation_options
@click.option("--trial", is_flag=True, help="Evaluate and report, but add nothing to the history.")
@_by
@_trusted_types
@_file_format_options
@_experiment
def monitor(**arguments: Any) -> None:
    """Evaluate a model on each period of DATA, and extend its monitoring history.

    The validation verdict and aliases do not change. Exit codes: 0 within limits, 1 a period is in
    breach, 2 could not run.
    """
    _run_command("monitor", arguments)


@main.command()
@_model_uri
@_review_options
def approve(**arguments: Any) -> None:
    """Approve a version's passing gate run.

    Exit codes: 0 recorded, 1 not allowed, 2 could not run.
    """
    _run_command("review", arguments | {"action": "approve"})


@main.command()
@_model_uri
@_review_options
def reject(**arguments: Any) -> None:
    """Block the promotion of a version's model, until a reviewer withdraws the rejection.

    Exit codes: 0 recorded, 1 not allowed, 2 could not run.
    """
    _run_command("review", arguments | {"action": "reject"})


@main.command()
@_model_uri
@_note
@_by
@click.option("--run", metavar="ID", help="The rejection's run, if it is another reviewer's.")
def withdraw(**arguments: Any) -> None:
    """Withdraw a rejection of a version's model.

    Exit codes: 0 recorded, 1 not allowed, 2 could not run.
    """
    _run_command("review", arguments | {"action": "withdraw"})


@main.command()
@_model_uri
@click.argument("alias")
@_by
def promote(**arguments: Any) -> None:
    """Move ALIAS to a version, if the audit log allows it.

    Exit codes: 0 promoted, 1 not allowed, 2 could not run.
    """
    _run_command("promote", arguments)


@main.command()
@_model_uri
@click.option("--rebuild", is_flag=True, help="Also rewrite the versions' tags and descriptions.")
def history(**arguments: Any) -> None:
    """Show the audit log of a version, or of every version of models:/NAME."""
    _run_command("history", arguments)


@main.command()
@_model_uri
@_data
@click.option("-o", "--output", type=_FILE_PATH, help="The decision records, as .csv or .parquet.")
@_create_columns_option("--id", "id_columns", description="Columns to copy into the records.")
@click.option(
    "--row", metavar="ID", help="Show one row, by its --id value or else its index from 0."
)
@click.option(
    "--waterfall", type=_FILE_PATH, help="Save that row's waterfall chart, as .png, .svg or .pdf."
)
@click.option(
    "--stability", is_flag=True, help="Add the fraction of replicas that agree with each reason."
)
@_trusted_types
@_file_format_options
def explain(**arguments: Any) -> None:
    """Write the decision and its reasons for each row of DATA, or show one row."""
    _run_command("explain", arguments)


@main.command()
@_model_uri
@click.option("-o", "--output", type=_FILE_PATH, default="codebook.yaml", help="A new file.")
@_trusted_types
def codebook(**arguments: Any) -> None:
    """Write a starter code book for a model, to be filled in with approved wording."""
    _run_command("codebook", arguments)


@main.command()
@_model_uri
@click.option(
    "--codebook",
    required=True,
    type=click.Path(exists=True, dir_okay=False),
    help="The new code book.",
)
@_trusted_types
@_register
@_experiment
def reword(**arguments: Any) -> None:
    """Log a model again with another code book. Scores and decisions do not change."""
    _run_command("reword", arguments)
