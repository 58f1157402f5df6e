from functools import cache

import pytest

from tests.models import kinds
from tests.models.helpers import save_explainer


@pytest.fixture(scope="session")
def get_saved_path(tmp_path_factory):
    """A function from a kind's name to its saved model, which tests share and must not modify."""

    @cache
    def save_kind(name):
        path = tmp_path_factory.mktemp("kind") / "model"
        return save_explainer(kinds.get_explainer(name), path, kinds.KINDS[name].custom_types)

    return save_kind
