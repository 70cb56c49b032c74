import functools
import gc
import os

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and test workers would fight over them. Child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"  # an S3 client without keys would ask the cloud's metadata address
# The tests' peers run on CPU. Only the few that are marked gpu need the device.
if not os.environ.get("FSTEP_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _private_data_cache(tmp_path_factory):
    os.environ["FSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """A run collects garbage when memory runs out, and should not walk all that earlier files have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """`groups(n)` is one group of n ranks for all the tests."""
    from tests.parallel.group import Group

    made = []

    @functools.cache
    def group(size):
        made.append(Group(size, tmp_path_factory.mktemp("group")))
        return made[-1]

    yield group
    for each in made:
        each.close()


@pytest.fixture(scope="session")
def forks():
    """tests/forks.py. Tests take it as a fixture, so that they go to the worker that has the fork server."""
    from tests import forks

    return forks


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A file stays on one worker, with its fixtures and its libraries. So do all the tests that start processes."""
    for item in items:
        starts = {"groups", "forks"} & set(item.fixturenames)
        # Groups with many tests start first, so a file of a few long ones joins such a group.
        own = "test_docstrings" if item.path.stem == "test_gpu_script" else item.path.stem
        item.add_marker(pytest.mark.xdist_group("processes" if starts else own))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk all that was imported, in half a second
    gc.set_threshold(20_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("it needs a GPU, and FSTEP_TEST_GPU=1")
