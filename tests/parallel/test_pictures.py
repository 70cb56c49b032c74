"""Pictures on two ranks."""

import pytest
import torch
from torch.nn.functional import logsigmoid

import fstep
from fstep.parallel import Mesh
from tests.pictures import FAMILIES, OPTIONS, make_config, saved
from tests.runs import history, train
from tests.sweeps import seeing


def sharded_gradients(folder, kind):
    mesh = Mesh(shard=True, device="cpu")
    model, params = fstep.models.load(folder, **OPTIONS, train_vision="all", mesh=mesh)
    objective = fstep.objectives.sft(model) if kind == "sft" else fstep.objectives.dpo(model, params, beta=0.1)
    examples = fstep.data.load(seeing.chats() if kind == "sft" else seeing.pairs(), model.tokenizer)
    state = fstep.init(params, fstep.optim.SGD(lr=0.1), mesh=mesh)
    found = fstep.accumulate(objective).gradient(state, model.microbatches(examples, 1))
    return float(found.metrics["loss"]), {name: mesh.whole(grad).numpy() for name, grad in found.grads.items()}


@pytest.mark.parametrize(
    ("family", "kind"),
    [
        pytest.param(f, k, marks=() if (f, k) == ("llava", "sft") else pytest.mark.full)
        for f in FAMILIES
        for k in ("sft", "dpo")
    ],
)
def test_two_sharded_ranks_match_a_plain_loop(family, kind, groups):
    """With an example a microbatch, one rank runs text while the other has a picture."""
    (loss, grads), _ = groups(2).call(sharded_gradients, saved(family), kind)
    peer = seeing.Peer(saved(family))
    wanted = peer.sft() if kind == "sft" else -logsigmoid(0.1 * ((margins := peer.margins()) - margins.detach())).mean()
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert max(error for _, error in peer.errors(wanted, {n: torch.from_numpy(g) for n, g in grads.items()})) < 1e-4


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        (
            "sft",
            ["execution.shard=true", "model.train_vision=projector", 'model.freeze=["*language_model*","lm_head*"]'],
        ),
        (
            "sft",
            ["execution.shard=true", "execution.packed=false", "model.train_vision=all", "execution.recompute=true"],
        ),
        ("sft", ["execution.tensor_parallel=2", "model.train_vision=projector"]),
        ("dpo", ["lora.rank=2", "model.train_vision=all"]),
        ("kto", ["execution.shard=true", "lora.rank=2"]),
        ("grpo", ["execution.shard=true", "objective.max_new_tokens=3", "objective.group_size=3"]),
    ],
)
def test_a_run_on_two_ranks_is_the_run_on_one(kind, keys, groups, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def first(completion_ids):\n    return [ids[0] / 100 for ids in completion_ids]\n"
    )
    keys = [*keys, "optimizer.lr=1e-4", *[f'objective.rewards=["{tmp_path}/rewards.py:first"]'] * (kind == "grpo")]
    config = make_config(tmp_path, "llava", kind)
    groups(2).train(config, *keys, "execution.microbatch_tokens=1")
    train(config, *(key for key in keys if not key.startswith("execution")), f"output={tmp_path}/one")
    for found, wanted in zip(history(tmp_path / "run"), history(tmp_path / "one"), strict=True):
        assert [found["loss"], found["grad_norm"]] == pytest.approx(
            [wanted["loss"], wanted["grad_norm"]], rel=2e-3, abs=1e-5
        )
