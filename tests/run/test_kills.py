import pytest

from tests.cases import full
from tests.runs import ROOT


@pytest.mark.parametrize(
    ("recipe", "kills", "aim"),
    [
        ("stored", 4, "export"),
        full("stored", 100, "records"),
        full("stream", 18, "reading"),
        full("tools", 12, "tool call"),
        full("lag", 24, "tool call"),
        full("agent", 12, "agent's call"),
    ],
)
def test_runs_that_are_killed_end_like_the_unbroken_one(recipe, kills, aim, forks):
    done = forks.Python(ROOT / "tests/kills.py", f"--kills={kills}", f"--recipes={recipe}").wait(timeout=3000)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count(f": {kills} kills in") == 2
    assert [aim in line for line in done.stdout.splitlines() if "aimed at" in line] == [True, True]
