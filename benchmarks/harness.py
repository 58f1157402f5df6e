"""Data, cached models, timing and table output, shared by the benchmarks."""

import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path

import lightgbm as lgb
import mlflow
import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import triad_mlflow as triad
from triad_mlflow.models.fitting import fit_model

CACHE_DIRECTORY = Path(__file__).parents[1] / ".bench"
TRAINING_ROW_COUNT = 20_000
ROW_COUNTS = (1, 100, 10_000, 100_000)
ROW_COUNT_LABELS = ("1 row", "100 rows", "10,000 rows", "100,000 rows")
POLICY = triad.ReasonPolicy("lower_is_better", cutoff=0.3)

# Runs the command line, and prints the peak resident memory in KiB on exit.
_COMMAND_PROGRAM = """
import atexit
from triad_mlflow.cli.__main__ import run
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
run()
"""


def make_dataset(row_count, feature_count=30, is_mixed=False, seed=1):
    """Return features and binary labels.

    With `is_mixed`, every fifth feature is categorical and 5% of the values are missing.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(feature_count, row_count))
    strengths = 1 / np.sqrt(1 + np.arange(feature_count))
    log_odds = strengths @ np.sin(1.5 * x) + 0.5 * x[0] * x[1] + 0.4 * x[2] * (x[3] > 0) - 1.2
    X = pd.DataFrame({f"f{index}": values for index, values in enumerate(x)})
    if is_mixed:
        X = X.mask(rng.random(X.shape) < 0.05)
        edges = [-np.inf, *np.linspace(-2, 2, 11), np.inf]
        for name in X.columns[::5]:
            X[name] = pd.cut(X[name], edges, labels=list("kbfahdjclgie")).cat.as_unordered()
    return X, (rng.random(row_count) < expit(log_odds)).astype(int)


def make_labeled_frame(row_count, feature_count=30, is_mixed=False, seed=1):
    """Return `make_dataset` as one frame, with the labels in column `y`."""
    X, y = make_dataset(row_count, feature_count, is_mixed, seed)
    return X.assign(y=y)


def make_one_hot_pipeline(estimator):
    """Return `estimator` after one-hot encoding of categories and mean imputation of numbers."""
    encoder = OneHotEncoder(sparse_output=False)
    categories = make_column_selector(dtype_include="category")
    steps = make_column_transformer((encoder, categories), remainder=SimpleImputer())
    return make_pipeline(steps, estimator)


def get_model_path(kind, feature_count=30, leaf_count=31, is_mixed=False):
    """Return the path of a cached model, fitting it on first use.

    A LightGBM model has 300 trees and 8 replicas. An EBM has default parameters.
    """
    path = CACHE_DIRECTORY / f"{kind}-{feature_count}-{leaf_count}-{is_mixed}"
    if not path.exists():
        row_count = TRAINING_ROW_COUNT // 4 if kind == "ebm" else TRAINING_ROW_COUNT
        X, y = make_dataset(row_count, feature_count, is_mixed, seed=0)
        params = {} if kind == "ebm" else {"num_leaves": leaf_count}
        bagged_fit = fit_model(kind, X, y, classes=None, objective=None, params=params)
        triad.save_model(triad.TriadExplainer(bagged_fit, reasons=POLICY), path)
    return path


def load_boosters(model_path):
    """Return a saved model's LightGBM booster, followed by its replicas."""
    return [lgb.Booster(model_file=path) for path in sorted(model_path.glob("models/*.txt"))]


def time_call(function, *arguments, **keywords):
    """Return the duration of one call, in seconds."""
    with warnings.catch_warnings(action="ignore"):
        start = time.perf_counter()
        function(*arguments, **keywords)
        return time.perf_counter() - start


def measure_seconds(function, *arguments, budget_seconds=1.5):
    """Return the median duration of repeated calls, excluding the first unless it is the only one.

    Calls repeat for `budget_seconds`, and at least four times unless the first is very slow.
    """
    durations: list[float] = []
    with warnings.catch_warnings(action="ignore"):
        while sum(durations) < budget_seconds or (
            len(durations) < 4 and durations[0] < 2 * budget_seconds
        ):
            start = time.perf_counter()
            function(*arguments)
            durations.append(time.perf_counter() - start)
    return float(np.median(durations[1:] or durations))


def run_program(program, *arguments, environment=None):
    """Run Python source in a new process, and return its output split at whitespace."""
    result = subprocess.run(
        [sys.executable, "-c", program, *map(str, arguments)],
        env=environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def measure_command(*arguments):
    """Run `triad-mlflow`, and return its duration in seconds and its peak memory in KiB."""
    start = time.perf_counter()
    output = run_program(_COMMAND_PROGRAM, *arguments)
    return time.perf_counter() - start, int(output[-1])


@contextmanager
def use_temporary_store():
    """Yield a temporary directory that is both the working directory and the tracking store."""
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        mlflow.set_tracking_uri(f"sqlite:///{directory}/mlflow.db")
        mlflow.set_experiment("benchmark")
        yield Path(directory)


def format_duration(seconds):
    """Format a duration in seconds or milliseconds."""
    return f"{seconds:,.1f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def format_memory(kibibytes):
    """Format a memory size in GB."""
    return f"{kibibytes * 1024 / 1e9:.2f} GB"


def format_boolean(value):
    """Format a boolean as "yes" or "no"."""
    return "yes" if value else "no"


def print_header(title, columns):
    """Print a Markdown heading and the header of a table."""
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*cells):
    """Print one row of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
