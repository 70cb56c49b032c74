import ast
import re

import numpy as np

import fstep
from fstep.data.dataset import Dataset
from fstep.data.windows import Window
from fstep.objectives.interface import updates_of
from tests.runs import ROOT, make_rows
from tests.surface import PINNED

CLASSES = {"model": "Model", "model.info": "ModelInfo", "prediction": "Prediction"}


def test_the_built_in_methods_use_only_what_is_public_of_a_model_and_its_prediction():
    """So a user can write their equal."""
    public = set(re.findall(r"^fstep\.models\.(\w+\.\w+)", PINNED.read_text(), re.MULTILINE))
    nodes = [node for path in (ROOT / "objectives").rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))]
    read = [(ast.unparse(node.value), node.attr) for node in nodes if isinstance(node, ast.Attribute)]
    used = {f"{CLASSES[name]}.{attribute}" for name, attribute in read if name in CLASSES}
    assert len(used) > 10
    assert used <= public


def test_kto_reads_only_the_examples_that_are_asked_for_and_the_one_before_each(monkeypatch):
    model, params = fstep.testing.tiny_model()
    dataset, kto = fstep.data.load(make_rows("kto", 8), model.tokenizer), fstep.objectives.kto(model, params)
    (whole,) = kto.prepare(params, list(dataset), None)
    read = []
    get_item = Dataset.__getitem__
    monkeypatch.setattr(Dataset, "__getitem__", lambda self, index: read.append(index) or get_item(self, index))

    (update,) = updates_of(kto, params, Window(dataset, np.arange(8)), None)
    assert read == []
    for index in (0, 4):
        actual, wanted = (examples[index].fields["fstep/mismatched"] for examples in (update, whole))
        assert actual.ids.tolist() == wanted.ids.tolist()
    assert sorted(read) == [0, 3, 4, 7]
