import functools

import pytest

from tests.parallel.group import Group


@pytest.fixture(scope="session")
def groups(tmp_path_factory):
    """`groups(n)` is one group of n ranks for all the tests."""
    made = []

    @functools.cache
    def group(size):
        made.append(Group(size, tmp_path_factory.mktemp("group")))
        return made[-1]

    yield group
    for each in made:
        each.close()
