"""Print the tables of docs/performance.md: `python -m benchmarks.speed [SECTION...]`."""

import logging
import os
import platform
import sys
from importlib.metadata import version
from pathlib import Path

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR"] = "false"
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

from benchmarks import building, evaluation, explaining, interfaces, libraries, monitoring, serving
from triad_mlflow.core.runtime import get_thread_count

SECTIONS = {
    "building": building.measure_build_time,
    "approximate": explaining.measure_approximate_mode,
    "batches": explaining.measure_batch_sizes,
    "other_treeshaps": explaining.compare_treeshap_libraries,
    "exact": explaining.measure_exact_mode,
    "ebm": explaining.measure_ebm,
    "xgboost": libraries.measure_xgboost,
    "catboost": libraries.measure_catboost,
    "pipelines": libraries.measure_pipelines,
    "requests_beside_stock": serving.compare_stock_flavor,
    "interfaces": interfaces.measure_interfaces,
    "startup": serving.measure_startup,
    "load_test": serving.run_load_test,
    "evaluation": evaluation.measure_evaluation,
    "records": evaluation.measure_decision_records,
    "streaming": evaluation.measure_large_files,
    "monitor": monitoring.measure_monitor,
    "monitor_memory": monitoring.measure_monitor_memory,
    "spark_driver": monitoring.measure_spark_driver,
}
REPORTED_PACKAGES = ("lightgbm", "interpret-core", "mlflow", "numba", "pandas")

if __name__ == "__main__":
    logging.getLogger("mlflow").setLevel(logging.ERROR)
    versions = ", ".join(f"{package} {version(package)}" for package in REPORTED_PACKAGES)
    print(f"{get_thread_count()} cores, Python {platform.python_version()}, {versions}.")
    for name in sys.argv[1:] or SECTIONS:
        SECTIONS[name]()
