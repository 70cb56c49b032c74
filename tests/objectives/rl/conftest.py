import pytest

import fstep
from tests.families import save_model


@pytest.fixture(scope="session")
def roomy(tmp_path_factory):
    """A model and its params, with a context that holds tools' definitions."""
    return fstep.models.load(save_model(tmp_path_factory.mktemp("roomy"), max_position_embeddings=4096))
