"""Context parallelism and chunks give the result of the model's own forward, a sequence at a time, on one rank."""

import pytest

import fstep
from fstep.parallel import Mesh
from tests.cases import full
from tests.families import DROPOUT, HYBRIDS, assert_same_tensors, save_family, save_model
from tests.models.preferences import assert_same_step, fstep_step, pairs, plain_step
from tests.parallel.group import command
from tests.parallel.test_layouts import SGD, assert_same_result
from tests.runs import assert_same_run, make_config, make_rows, on_policy, train
from tests.runs import fstep as run_command

TWO, SMALL = "execution.context_parallel=2", "execution.microbatch_tokens=32"
LAYOUTS = {
    "context": (2, (TWO,)),
    "context, in chunks": (2, (TWO, SMALL)),
    "3 x context, sharded": (3, ("execution.context_parallel=3", "execution.shard=true", "execution.recompute=true")),
    "sharded, in chunks": (2, ("execution.shard=true", SMALL)),
    "data x context, sharded": (4, (TWO, "execution.shard=true", SMALL)),
    "data x context": (4, (TWO,)),
    "context x tensor": (4, (TWO, "execution.tensor_parallel=2", SMALL)),
    "context, in shard groups": (4, (TWO, "execution.shard_group=2", SMALL)),
    "offload": (1, ("execution.offload=true", "execution.recompute=true", SMALL)),
}


def long_rows(kind):
    """Some prompts are several budgets long, and some are not."""
    return [row | {"prompt": row["prompt"] * (1 + 15 * (n % 2))} for n, row in enumerate(make_rows(kind, 5))]


def launch(groups, layout, *arguments):
    size, keys = LAYOUTS[layout]
    (groups(size).train if size > 1 else train)(*arguments, *keys)


def assert_matches(groups, layout, tmp_path, *arguments):
    train(*arguments, *SGD, f"output={tmp_path / 'plain'}", "execution.packed=false")
    launch(groups, layout, *arguments, *SGD)
    assert_same_result(tmp_path / "run", tmp_path / "plain")


@pytest.mark.parametrize(
    "layout",
    [name if name in ("3 x context, sharded", "offload", "sharded, in chunks") else full(name) for name in LAYOUTS],
)
def test_dpo_with_a_long_shared_prompt_gives_the_plain_result(layout, groups, tmp_path):
    config = make_config(tmp_path, "qwen3", "dpo", long_rows("dpo"))
    assert_matches(groups, layout, tmp_path, config, f"eval.path={tmp_path}/rows.jsonl")


@pytest.mark.parametrize(
    ("family", "kind", "changes", "keys", "layout"),
    [
        ("qwen3_moe", "sft", {}, (), "context, in chunks"),
        full("mixtral", "sft", {}, ("execution.recompute=true",), "context"),
        full("gpt2", "sft", DROPOUT, ("lora.dropout=0.2",), "context, in chunks"),
        *(
            full("gemma2", kind, {}, ("lora.rank=2",), layout)
            for kind in ("sft", "kto", "reward", "distill")
            for layout in ("context", "context, in chunks", "offload")
        ),
    ],
)
def test_other_objectives_and_models_give_the_plain_result(family, kind, changes, keys, layout, groups, tmp_path):
    assert_matches(groups, layout, tmp_path, make_config(tmp_path, family, kind, long_rows(kind), **changes), *keys)


@pytest.mark.parametrize("method", ["grpo", full("ppo"), full("distill")])
def test_a_method_that_samples_gives_the_plain_result(method, groups, tmp_path):
    arguments = on_policy(tmp_path, method, rows=long_rows("sft"))
    assert_matches(groups, "context, in chunks", tmp_path, *arguments)


def dpo_step(folder, size, budget):
    mesh = Mesh(context_parallel=size)
    model, params = fstep.models.load(folder, mesh=mesh, router_balance=0.0)
    return fstep_step(model, params, budget, mesh=mesh)


@pytest.mark.parametrize(
    ("family", "size", "budget"),
    [("qwen3_5", 2, 24), full("qwen3_5", 3, 1000), *(full(family, 3, 16) for family in HYBRIDS)],
)
def test_a_hybrids_dpo_is_the_plain_loops(family, size, budget, groups, tmp_path):
    folder = save_family(tmp_path, family)
    expected = plain_step(folder)
    for found in groups(size).call(dpo_step, folder, size, budget):
        assert_same_step(found, expected)


def own_head_step(folder, size):
    """An objective with a weight of its own, which asks for results that no rank can find alone."""
    mesh = Mesh(context_parallel=size)
    model, params = fstep.models.load(folder, mesh=mesh)

    def loss(params, batch):
        found = model(params, batch, last_hidden=True)
        guess = found.hidden() @ params["probe"] + found.map(lambda logits, _: logits.logsumexp(-1))
        return fstep.Sum(guess.square().sum() + found.last_hidden()[:, 0].sum() + params["probe"].sum(), len(guess))

    state = fstep.init(params | {"probe": params["model.norm.weight"] / 9}, fstep.optim.SGD(lr=0.1), mesh=mesh)
    return fstep.accumulate(loss).gradient(state, [model.batch(pairs())]).grads


def test_an_objectives_own_weight_and_any_use_of_the_prediction_count_once(groups, tmp_path):
    folder = save_model(tmp_path)
    for found in groups(2).call(own_head_step, folder, 2):
        assert_same_tensors(found, own_head_step(folder, 1))


def rows_embedded(folder):
    model, params = fstep.models.load(folder, mesh=Mesh(context_parallel=2))
    seen, embedding = [], model.capabilities.packed.modules.model.get_input_embeddings()
    with embedding.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].numel())):
        model(params, batch := model.batch(pairs()))
    return seen[0], len(batch.computed.tokens)


def test_each_shared_token_runs_on_one_rank(groups, tmp_path):
    (first, nodes), (second, _) = groups(2).call(rows_embedded, save_model(tmp_path))
    assert (first, second) == (-(-nodes // 2), nodes // 2)


@pytest.mark.parametrize("layout", ["context, in chunks", full("3 x context, sharded"), full("offload")])
def test_a_resume_is_bit_for_bit_and_may_go_on_in_another_layout(layout, groups, tmp_path):
    arguments = make_config(tmp_path, kind="dpo", rows=long_rows("dpo")), *SGD, "train.steps=2"
    launch(groups, layout, *arguments, f"output={tmp_path / 'unbroken'}")
    for run in ("run", "moved"):
        launch(groups, layout, *arguments, f"output={tmp_path / run}", "--stop-after", 1)
    launch(groups, layout, *arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
    train(*arguments, f"output={tmp_path / 'moved'}")
    assert_same_result(tmp_path / "moved", tmp_path / "unbroken")


def test_a_model_that_cannot_be_split_is_refused_by_name_or_noted(groups, tmp_path, capsys):
    config = make_config(tmp_path, "bloom", rows=long_rows("sft"))
    for status, printed in groups(2).call(command, "train", config, TWO):
        assert status == 2
        assert "context_parallel cannot split an example, since this bloom model's path is padded" in printed
    assert run_command("train", config, SMALL, "execution.chunked=true") == 2
    assert "execution.chunked cannot split an example" in capsys.readouterr().err
    train(config, SMALL, "--stop-after", 1)
    assert "an example of more than 32 tokens runs whole, since this bloom" in capsys.readouterr().err
