import ast
import re

from tests.runs import ROOT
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
