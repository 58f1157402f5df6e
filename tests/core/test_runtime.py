"""Kernels under different batch sizes, thread counts and cache settings."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from tests.helpers import get_channel_matrix
from triad_mlflow.core import engines, runtime

UNCACHED_KERNEL_PROGRAM = """
import numpy as np
from triad_mlflow.core import binning
print(binning.assign_bins(np.array([1.0]), np.array([np.nan, 0, 1])))
print(type(binning.search_bins._cache).__name__)
"""


def test_explain_any_batch_size_or_thread_count_gives_same_result(explainer, holdout, monkeypatch):
    frame = holdout.sample(9000, replace=True, random_state=0)
    expected = get_channel_matrix(explainer.explain(frame), "I")

    for row_count in (1, 6, 7, 33, 100):
        actual = get_channel_matrix(explainer.explain(frame[:row_count]), "I")
        np.testing.assert_allclose(actual, expected[:row_count], rtol=0, atol=1e-12)

    for count in (1, 5):
        for module in (runtime, engines):
            monkeypatch.setattr(module, "get_thread_count", lambda count=count: count)
        actual = get_channel_matrix(explainer.explain(frame), "I")
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12)


@pytest.mark.slow
def test_explain_concurrent_calls_match_sequential_calls(explainer, holdout):
    def compute_density(batch):
        return get_channel_matrix(explainer.explain(batch), "D")

    batches = [holdout[start : start + 1 + start % 90] for start in range(0, 1200, 17)]
    expected = [compute_density(batch) for batch in batches]
    with ThreadPoolExecutor(8) as pool:
        actual = list(pool.map(compute_density, batches))
    np.testing.assert_array_equal(np.vstack(actual), np.vstack(expected))


@pytest.mark.slow
def test_kernel_without_writable_cache_directory_runs_uncached():
    # This locator only handles code inside a zip file, so Numba finds no cache directory.
    environment = os.environ | {"NUMBA_CACHE_LOCATOR_CLASSES": "ZipCacheLocator"}
    output = subprocess.check_output(
        [sys.executable, "-c", UNCACHED_KERNEL_PROGRAM], env=environment, text=True
    )
    assert output.splitlines() == ["[0 1 2]", "NullCache"]
