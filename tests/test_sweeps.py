"""Every family and multimodal wrapper, through tests/sweeps."""

import re
import subprocess
import sys

import pytest

from tests.runs import ROOT


@pytest.mark.full
@pytest.mark.parametrize("sweep", ["adapters", "wrappers", "pictures", "exports", "mixtures"])
def test_no_family_is_wrong_or_crashes(sweep):
    done = subprocess.run([sys.executable, "-m", "tests.sweeps", sweep], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, re.findall(r".* (?:wrong|crashed) .*", done.stderr) or done.stderr
