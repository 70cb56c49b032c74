import os

import pytest
from hypothesis import settings

# Tiny models gain nothing from threads, and test workers would fight over them. Child processes inherit this.
os.environ["OMP_NUM_THREADS"] = "1"
# The tests' peers run on CPU. `make gpu` asks for the device.
if not os.environ.get("FSTEP_TEST_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _private_data_cache(tmp_path_factory):
    os.environ["FSTEP_CACHE"] = str(tmp_path_factory.mktemp("cache"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("`make gpu` runs it")
