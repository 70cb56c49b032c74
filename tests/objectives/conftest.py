import pytest

from tests.families import save_model


@pytest.fixture(scope="session")
def student(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("student"))


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("teacher"), seed=1, hidden_size=48)
