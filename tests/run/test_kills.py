import pytest

from tests.runs import ROOT


@pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.full)])
def test_runs_that_are_killed_end_like_the_unbroken_one(kills, forks):
    done = forks.Python(ROOT / "scripts/kills.py", f"--kills={kills}").wait(timeout=3000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f": {kills} kills in") == 2
