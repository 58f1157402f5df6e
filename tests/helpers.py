import os
import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import requests
from click.testing import CliRunner

import triad_mlflow as triad
from triad_mlflow.cli.main import main
from triad_mlflow.core.histogram import build_histogram
from triad_mlflow.data.reading import FileFormat, TableFile, iter_scoring_batches
from triad_mlflow.evaluation.summary import accumulate_batches, build_evaluation
from triad_mlflow.models.fitting import fit_model

ROOT = Path(__file__).parents[1]
KINDS = ("gam", "lgbm", "ebm")
POLICY = triad.ReasonPolicy("lower_is_better", cutoff=0.3)
QUICK_EBM = {
    "n_jobs": 1, "max_rounds": 80, "learning_rate": 0.05, "smoothing_rounds": 10,
    "interaction_smoothing_rounds": 5, "interactions": 3, "max_bins": 64, "max_interaction_bins": 8,
}  # fmt: skip


def fit_kind(kind, X, y, seed=0, objective=None, n_bags=4, **ebm_params):
    """Fit a small model of one of the three kinds."""
    params = (
        QUICK_EBM | ebm_params if kind == "ebm" else {"num_iterations": 80, "learning_rate": 0.15}
    )
    return fit_model(
        kind, X, y, classes=None, objective=objective, params=params, n_bags=n_bags, seed=seed
    )


def evaluate_batches(config, batches):
    """Return the gate's evaluation, without a tracking store."""
    return build_evaluation(config, accumulate_batches(config, batches))


def get_channel_matrix(explanation, column):
    """Return a column of `channels` with shape (rows, features)."""
    return explanation.channels[column].to_numpy().reshape(len(explanation), -1)


def sum_channels(explanation):
    return sum(get_channel_matrix(explanation, channel) for channel in "IDM")


def assert_same(actual, expected, tolerance=1e-12):
    """Assert that nested results are equal, with floats to within `tolerance`."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key], tolerance)
    elif isinstance(expected, list | tuple | np.ndarray):
        assert len(actual) == len(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair, tolerance)
    elif isinstance(expected, float):
        assert actual == pytest.approx(expected, abs=tolerance, rel=tolerance)
    else:
        assert actual == expected


def read_file(path, columns, labels=(), **file_format):
    """Return the values that a model with these columns would get, with None for a blank."""
    file = TableFile.from_path(path, [column.name for column in columns], FileFormat(**file_format))
    inputs = [(column, build_histogram(np.empty(0), (), column.n_levels)) for column in columns]
    frame = pd.concat(iter_scoring_batches(file, [inputs], labels=labels))
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def run_cli(*arguments, code=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments])
    assert result.exit_code == code, result.output
    assert "Traceback" not in result.output
    return result.output


def skip_unless(is_available, requirement):
    """Skip the test if the requirement is missing, or in CI fail it."""
    if not is_available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {requirement}")


@contextmanager
def run_server(*command, health="ping", seconds=120, **options):
    """Run a server command on a free loopback port, and yield its address."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + seconds
    with tempfile.TemporaryFile("w+") as log:
        arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
        process = psutil.Popen(arguments, stdout=log, stderr=subprocess.STDOUT, **options)
        try:
            while not _is_healthy(f"{url}/{health}"):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    pytest.fail(f"The server did not start:\n{log.read()[-4000:]}")
                time.sleep(0.2)
            yield url
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()


@contextmanager
def run_tracking_server(directory, database, *options, prefix=""):
    """Run a real `mlflow server` on a copy of the database, with proxied artifacts."""
    store = ["--backend-store-uri", f"sqlite:///{shutil.copy(database, directory)}"]
    command = [
        "mlflow",
        "server",
        "--workers",
        "1",
        "--artifacts-destination",
        directory / "proxied",
    ]
    command += [*store, *options, *["--static-prefix", prefix] * bool(prefix)]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with run_server(*command, health=f"{prefix}/health"[1:], cwd=directory, env=environment) as url:
        yield url + prefix


def _is_healthy(url):
    with suppress(requests.RequestException):
        return requests.get(url, timeout=5).ok
    return False
