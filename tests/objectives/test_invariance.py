import json
import math

import pytest

from fstep import testing
from fstep.models import LoraConfig
from tests.cases import full, in_turn
from tests.families import DROPOUT, MIXTURES, assert_same_tensors, save_model
from tests.objectives.variants import MAIN, VARIANTS, build, gradient, moved
from tests.runs import assert_same_run, history, make_config, train

ADAPTERS = {
    "full": {},
    "lora": {"lora": LoraConfig(rank=2, dropout=0.2)},
    "dora": {"lora": LoraConfig(rank=2, dora=True), "recompute": True},
    "qlora": {"lora": LoraConfig(rank=2), "quantize": "nf4"},
}
OVERRIDES = {
    "full": [],
    "lora": ["lora.rank=2", "lora.dropout=0.2"],
    "dora": ["lora.dora=true"],
    "qlora": ["lora.rank=2", "model.quantize=nf4"],
}


COUPLED = [*MIXTURES, "gpt2"]
CASES = [*in_turn(MAIN, ADAPTERS), *(full(v, a) for v in VARIANTS if v not in MAIN for a in ADAPTERS)]


@pytest.mark.parametrize(("variant", "adapter"), CASES)
def test_every_objective_passes_the_kit(variant, adapter, student, teacher):
    model, params, objective = build(variant, student, teacher, **ADAPTERS[adapter])
    assert model.path == "packed"
    testing.check(objective, params, testing.ragged_examples(VARIANTS[variant][0], 5), model.batch)


@pytest.mark.parametrize(
    ("variant", "family"), [*in_turn(MAIN[:2], COUPLED), *(full(v, family) for v in MAIN[2:] for family in COUPLED)]
)
def test_balancing_and_dropout_pass_the_kit_and_match_the_plain_path(variant, family, teacher, tmp_path):
    folder = save_model(tmp_path, family, **(DROPOUT if family == "gpt2" else {}))
    examples = testing.ragged_examples(VARIANTS[variant][0], 5)
    model, params, objective = build(variant, folder, teacher, recompute=True)
    testing.assert_split_invariant(objective, params, examples, model.batch)
    testing.assert_empty_safe(objective, params, examples, model.batch)
    packed = gradient(model, moved(params), objective, examples)
    assert (model.path, "loss/balance" in packed.metrics) == ("packed", family in MIXTURES)
    model, params, objective = build(variant, folder, teacher, packed=False)
    assert_same_tensors(packed.grads, gradient(model, moved(params), objective, examples).grads)


@pytest.mark.parametrize(("variant", "adapter"), CASES)
def test_every_objective_resumes_bit_for_bit(variant, adapter, tmp_path):
    options = VARIANTS[variant][1]
    keys = [f"objective.{key}={json.dumps(value)}" for key, value in options.items() if key != "kind"]
    arguments = (
        make_config(tmp_path, kind=options["kind"]),
        *keys,
        *OVERRIDES[adapter],
        "eval.fraction=0.2",
        "train.steps=3",
        "optimizer.lr=0.001",  # at a higher rate, hinge has no gradient left by the steps that are resumed
    )
    train(*arguments, f"output={tmp_path / 'unbroken'}")
    train(*arguments, "--stop-after", 1)
    train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    assert all(math.isfinite(row["loss"]) and row["grad_norm"] > 0 for row in history(tmp_path / "run"))
