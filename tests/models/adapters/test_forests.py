"""The conversion of other libraries' split thresholds."""

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from triad_mlflow.models.adapters.forests import to_inclusive_threshold


@settings(max_examples=300)
@given(st.floats(width=32, allow_nan=False, allow_infinity=False), st.booleans())
@example(float(np.finfo(np.float32).max), False)
def test_float32_threshold_converts_to_largest_float64_that_goes_left(threshold, is_strict):
    converted = to_inclusive_threshold(np.array([threshold], np.float32), is_strict, True)
    with np.errstate(over="ignore"):
        at_threshold = converted.astype(np.float32)
        above_threshold = np.nextafter(converted, np.inf).astype(np.float32)
    goes_left = np.less if is_strict else np.less_equal
    if np.isfinite(converted):
        assert goes_left(at_threshold, np.float32(threshold))
        assert not goes_left(above_threshold, np.float32(threshold))
