"""pyfunc and REST compared with the stock `mlflow.lightgbm` flavor, start-up, and a load test."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import mlflow
import numpy as np
import psutil
import requests
from mlflow.models import infer_signature

import triad_mlflow as triad
from benchmarks.harness import (
    format_duration,
    get_model_path,
    load_boosters,
    make_dataset,
    measure_seconds,
    print_header,
    print_row,
    run_program,
    use_temporary_store,
)
from tests.helpers import assert_same, run_server

_JSON_HEADERS = {"Content-Type": "application/json"}
_ROW_COUNTS = (1, 10_000)
_CLIENT_COUNT = 8
_REQUEST_COUNT = 5000
# Prints the seconds to import the package, to import the libraries, and to load the model.
_STARTUP_PROGRAM = """
import importlib, sys, time
start = time.perf_counter()
import triad_mlflow
package_end = time.perf_counter()
import mlflow.pyfunc, triad_mlflow.tracking.flavor
importlib.import_module(f"triad_mlflow.models.adapters.{sys.argv[2]}")
libraries_end = time.perf_counter()
mlflow.pyfunc.load_model(sys.argv[1])
print(package_end - start, libraries_end - package_end, time.perf_counter() - libraries_end)
"""


def serve_model(path):
    """Return a context manager that serves the model on a loopback port and yields its URL."""
    return run_server("mlflow", "models", "serve", "-m", path, "--env-manager", "local")


def build_request_body(frame, output=None):
    """Return the JSON of a scoring request, with the `output` parameter if it is provided."""
    split = frame.astype(object).where(frame.notna(), None).to_dict("split", index=False)
    request = {"dataframe_split": split}
    if output:
        request["params"] = {"output": output}
    return json.dumps(request)


def post_request(session, url, body):
    """Send a scoring request, and raise if it fails."""
    session.post(f"{url}/invocations", body, headers=_JSON_HEADERS).raise_for_status()


def _measure_pyfunc(outputs_by_path, X):
    """Return each model's duration, by row count."""
    durations: dict[int, list[float]] = {row_count: [] for row_count in _ROW_COUNTS}
    for row_count in _ROW_COUNTS:
        for path, output in outputs_by_path.items():
            model = mlflow.pyfunc.load_model(path)
            params = {"output": output} if output else None
            durations[row_count].append(measure_seconds(model.predict, X[:row_count], params))
    return durations


def _measure_rest(outputs_by_path, X):
    """Return each model's duration, by row count."""
    durations = {}
    with ExitStack() as stack:
        urls = [stack.enter_context(serve_model(path)) for path in outputs_by_path]
        session = stack.enter_context(requests.Session())
        for row_count in _ROW_COUNTS:
            bodies = [build_request_body(X[:row_count], name) for name in outputs_by_path.values()]
            # Short alternating measurements spread changes in machine load over all servers.
            rounds = [
                [
                    measure_seconds(post_request, session, url, body, budget_seconds=0.2)
                    for url, body in zip(urls, bodies, strict=True)
                ]
                for _ in range(25 if row_count == 1 else 5)
            ]
            durations[row_count] = np.median(rounds, axis=0)
    return durations


def compare_stock_flavor():
    """Compare an explanation with the stock flavor's prediction, with and without a signature."""
    path = get_model_path("gam")
    X, _ = make_dataset(max(_ROW_COUNTS))
    # Start with a declined row, so that the one-row request computes reasons.
    declined_index = triad.load_model(path).explain(X).decisions["adverse"].argmax()
    X = X.iloc[np.roll(np.arange(len(X)), -declined_index)]

    with use_temporary_store() as directory:
        booster = load_boosters(path)[0]
        signature = infer_signature(X, booster.predict(X))
        mlflow.lightgbm.save_model(booster, "signed", signature=signature, pip_requirements=[])
        mlflow.lightgbm.save_model(booster, "unsigned", pip_requirements=[])
        outputs = {path: "explanation", directory / "signed": None, directory / "unsigned": None}
        results = {"pyfunc": _measure_pyfunc(outputs, X), "REST": _measure_rest(outputs, X)}

    print_header(
        "An explanation with reasons, and its ratio to the stock flavor's bare prediction",
        ["Interface", "Rows", "Ours", "Stock with a signature", "Stock without one"],
    )
    for interface, durations in results.items():
        for row_count, (seconds, *stock_durations) in durations.items():
            stock_cells = [
                f"{format_duration(stock_seconds)}, **{seconds / stock_seconds:.2f}**"
                for stock_seconds in stock_durations
            ]
            print_row(interface, f"{row_count:,}", format_duration(seconds), *stock_cells)


def measure_startup():
    """Measure imports and model loading in a new process."""
    print_header(
        "Start-up in a new process, with a warm cache",
        ["Model", "`import triad_mlflow`", "Importing the libraries", "Loading and warming up"],
    )
    for name, adapter, path in [
        ("Additive LightGBM", "lightgbm", get_model_path("gam")),
        ("Approximate", "lightgbm", get_model_path("lgbm")),
        ("EBM", "ebm", get_model_path("ebm", leaf_count=0)),
    ]:
        runs = np.array([run_program(_STARTUP_PROGRAM, path, adapter) for _ in range(4)], float)
        # The first run warms the caches.
        print_row(name, *map(format_duration, np.median(runs[1:], axis=0)))


def _get_server_megabytes():
    children = psutil.Process().children(recursive=True)
    return max(child.memory_info().rss for child in children) / 1e6


def _send_load(url, X, expected):
    """Send concurrent one-row requests, every tenth malformed, and check each response.

    Return the latencies in seconds, and the server's memory in MB by request index.
    """
    valid_bodies = [build_request_body(X[i : i + 1], "explanation") for i in range(len(X))]
    malformed_bodies = [
        "{",
        build_request_body(X[:1].drop(columns="f3")),
        build_request_body(X[:1].assign(f1="many")),
        build_request_body(X[:1].assign(f0=[[1]])),
        build_request_body(X[:1], output="all"),
    ]
    megabytes = {}

    def run_client(client_index):
        latencies = []
        with requests.Session() as session:
            for index in range(client_index, _REQUEST_COUNT, _CLIENT_COUNT):
                is_malformed = index % 10 == 9
                row_index = index % len(valid_bodies)
                if is_malformed:
                    body = malformed_bodies[index // 10 % len(malformed_bodies)]
                else:
                    body = valid_bodies[row_index]
                start = time.perf_counter()
                response = session.post(
                    f"{url}/invocations", body, headers=_JSON_HEADERS, timeout=30
                )
                latencies.append(time.perf_counter() - start)

                assert response.status_code == (400 if is_malformed else 200), response.text
                if not is_malformed:
                    assert_same(response.json()["predictions"], [expected[row_index]])
                if index % 1000 == 0 or index == _REQUEST_COUNT - 1:
                    megabytes[index] = _get_server_megabytes()
        return latencies

    with ThreadPoolExecutor(_CLIENT_COUNT) as pool:
        return np.concatenate(list(pool.map(run_client, range(_CLIENT_COUNT)))), megabytes


def run_load_test():
    """Measure the scoring server's latency and memory under concurrent requests."""
    print_header(
        f"{_CLIENT_COUNT} clients, {_REQUEST_COUNT:,} one-row requests, a tenth malformed; "
        "every answer checked",
        [
            "Model",
            "Median",
            "95th percentile",
            "99th",
            "Memory after 1,000",
            f"After {_REQUEST_COUNT:,}",
        ],
    )
    for name, kind in [("Additive LightGBM", "gam"), ("Approximate", "lgbm")]:
        path = get_model_path(kind, is_mixed=True)
        X, _ = make_dataset(500, is_mixed=True)
        expected = triad.load_model(path).explain(X).to_frame().to_dict("records")
        with serve_model(path) as url:
            latencies, megabytes = _send_load(url, X, expected)
        print_row(
            name,
            *map(format_duration, np.percentile(latencies, [50, 95, 99])),
            f"{megabytes[1000]:.0f} MB",
            f"{megabytes[_REQUEST_COUNT - 1]:.0f} MB",
        )
