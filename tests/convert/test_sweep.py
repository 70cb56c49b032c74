"""The sweep counts examples, and notices a converter that is wrong."""

from pathlib import Path

import pytest

from fstep.convert import axolotl
from tests.convert.theirs import AXOLOTL
from tests.sweeps import converting


@pytest.fixture(autouse=True)
def _clone():
    Path("clone/examples").mkdir(parents=True)
    Path("clone/examples/plain.yml").write_text(AXOLOTL)
    Path("clone/examples/lacking.yml").write_text(AXOLOTL + "lisa_n_layers: 2")


def test_it_counts_the_examples(capsys):
    assert converting.main(["--axolotl", "clone"]) == 0
    assert capsys.readouterr().out.splitlines()[1].split() == ["axolotl", "2", "1", "1", "0", "0", "0", "100%"]


def test_it_notices_a_wrong_default(monkeypatch, capsys):
    monkeypatch.setitem(axolotl._DEFAULTS, "per_device_train_batch_size", 8)
    assert converting.main(["--axolotl", "clone"]) == 1
    assert "train.batch_size is 8, not 1" in capsys.readouterr().err
