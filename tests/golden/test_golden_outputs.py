"""Compare public outputs with recorded ones, so that a refactoring cannot change them unnoticed.

After an intended change, run `TRIAD_RECORD_GOLDEN=1 pytest tests/golden` and review the diff.
"""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.golden import governance_scenarios, model_scenarios
from tests.golden.snapshot import find_differences, take_snapshot

OUTPUT_DIRECTORY = Path(__file__).with_name("outputs")
TRAINING_LIBRARIES = ("catboost", "interpret-core", "lightgbm", "optbinning", "scikit-learn")
TRAINING_SCENARIOS = model_scenarios.SCENARIOS | governance_scenarios.TRAINING_SCENARIOS
SCENARIOS = TRAINING_SCENARIOS | governance_scenarios.STORED_MODEL_SCENARIOS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def get_library_versions():
    versions = {name: version(name) for name in TRAINING_LIBRARIES}
    return versions | {"xgboost": model_scenarios.kinds.xgb.__version__}


@pytest.mark.parametrize("name", SCENARIOS)
def test_output_matches_recording(name, store):
    actual = take_snapshot(SCENARIOS[name]())
    path = OUTPUT_DIRECTORY / f"{re.sub('[^a-z0-9]+', '_', name)}.json"
    versions_path = OUTPUT_DIRECTORY / "library_versions.json"
    if os.environ.get("TRIAD_RECORD_GOLDEN"):
        path.write_text(json.dumps(actual, sort_keys=True, ensure_ascii=False, indent=0) + "\n")
        versions_path.write_text(json.dumps(get_library_versions()) + "\n")

    differences = list(find_differences(actual, json.loads(path.read_text())))
    has_other_versions = json.loads(versions_path.read_text()) != get_library_versions()
    if differences and name in TRAINING_SCENARIOS and has_other_versions:
        pytest.xfail("Recorded with other library versions, which may train other models.")
    assert not differences, "\n".join(differences[:20])
