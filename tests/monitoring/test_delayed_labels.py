"""Joining outcomes to scored rows by id."""

import numpy as np
import pandas as pd
import pytest

from tests.monitoring.helpers import build_config
from triad_mlflow.data.reading import FileFormat
from triad_mlflow.monitoring.delayed_labels import DelayedLabels


def join_outcomes(row_ids, outcome_ids, outcomes, id_case=None):
    config = build_config(id_column="id").evaluation
    table = pd.DataFrame({"id": outcome_ids, "bad": outcomes})
    labels = DelayedLabels.from_source(table, config, FileFormat(), id_case)
    y = labels.match_rows(pd.DataFrame({"id": row_ids}))
    labels.validate_matches()
    return y


def test_join_normalizes_ids_and_accepts_repeated_outcomes():
    y = join_outcomes(["007", " 8", "9"], [8, 7, 8, 10], [0, 1, 0, 1])
    np.testing.assert_array_equal(y, [1, 0, np.nan])


@pytest.mark.parametrize(("id_case", "expected"), [("ignore", 1), ("exact", np.nan)])
def test_join_letter_case_follows_id_case(id_case, expected):
    np.testing.assert_array_equal(join_outcomes(["a1"], ["A1"], [1], id_case), [expected])


@pytest.mark.parametrize(
    ("row_ids", "outcome_ids", "message"),
    [
        (["1"], ["2", "02"], "disagree about the id '2'"),
        (["1", "01"], ["1", "2"], "'01' has one outcome but several rows"),
        (["1"], ["1", None], "An outcome has no id"),
        (["a1"], ["A1", "b2"], "'a1', differ from an id in the outcomes only in letter case"),
    ],
)
def test_join_ambiguous_ids_raise(row_ids, outcome_ids, message):
    with pytest.raises(ValueError, match=message):
        join_outcomes(row_ids, outcome_ids, [0, 1])
