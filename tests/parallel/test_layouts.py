"""Every layout gives the single process's result. SGD, since Adam would hide a wrong scale."""

import itertools
import json

import pytest
import torch
from safetensors.torch import load_file

from fstep import InputError
from fstep.parallel.axes import Axes
from tests.cases import full
from tests.families import DROPOUT, assert_same_tensors, plain_model
from tests.objectives.variants import MAIN, VARIANTS
from tests.runs import TIMINGS, assert_same_run, exported, history, make_config, make_rows, on_policy, train

LAYOUTS = {
    "replicated": (2, ()),
    "sharded": (2, ("execution.shard=true",)),
    "tensor": (2, ("execution.tensor_parallel=2",)),
    "2d": (4, ("execution.shard=true", "execution.tensor_parallel=2")),
    "sharded-3": (3, ("execution.shard=true",)),
    "replicated-2d": (4, ("execution.tensor_parallel=2",)),
    "groups": (4, ("execution.shard_group=2",)),
}
ADAPTERS = {"full": (), "lora": ("lora.rank=3", "lora.dropout=0.2")}
FAMILIES = {"llama": {"attention_bias": True, "mlp_bias": True}, "qwen3": {}, "gemma2": {"attention_dropout": 0.2}}
SGD = ("optimizer.kind=sgd", "optimizer.lr=0.02", "optimizer.momentum=0.5", "optimizer.schedule=constant")
ROWS = 5  # the last window is one example, which leaves a rank empty


def assert_same_result(run, alone):
    for found, expected in zip(*(history(r, (*TIMINGS, "computed_tokens")) for r in (run, alone)), strict=True):
        assert found == {k: v if v is None else pytest.approx(v, rel=1e-4, abs=1e-5) for k, v in expected.items()}
    assert_same_tensors(exported(run), exported(alone))


def assert_layout_matches(groups, layout, tmp_path, *arguments):
    (size, keys), alone = LAYOUTS[layout], tmp_path / "alone"
    if not alone.exists():
        train(*arguments, f"output={alone}", "execution.recompute=false", "execution.packed=true")
    printed = groups(size).train(*arguments, *keys, "execution.microbatch_tokens=25", f"output={tmp_path / layout}")
    assert_same_result(tmp_path / layout, alone)
    return printed


def matrix():
    """Every objective, layout, family and adapter, with recomputation and clipping in turn. The quick cases put each
    objective in a layout of two ranks, with the layouts, families and adapters in turn."""
    for (v, variant), (n, layout) in itertools.product(enumerate(MAIN), enumerate(LAYOUTS)):
        for (f, family), (a, adapter) in itertools.product(enumerate(FAMILIES), enumerate(ADAPTERS)):
            chosen, main = (f, a) == ((v + n) % 3, (v + n) % 2), n < 4
            if chosen or main:
                recompute, clip_norm = bool((v + f + a) % 2), 0.3 * ((v // 2 + n + f) % 2)
                marks = [] if chosen and n == (2 * v + 1) % 3 else pytest.mark.full
                yield pytest.param(variant, layout, family, adapter, recompute, clip_norm, marks=marks)


@pytest.mark.parametrize(("variant", "layout", "family", "adapter", "recompute", "clip_norm"), list(matrix()))
def test_a_layout_gives_the_single_result(variant, layout, family, adapter, recompute, clip_norm, groups, tmp_path):
    options = VARIANTS[variant][1]
    config = make_config(tmp_path, family, options["kind"], make_rows(options["kind"], ROWS), **FAMILIES[family])
    keys = [f"objective.{key}={json.dumps(value)}" for key, value in options.items() if key != "kind"]
    keys += [f"execution.recompute={recompute}", f"optimizer.clip_norm={clip_norm}", f"eval.path={tmp_path}/rows.jsonl"]
    assert_layout_matches(groups, layout, tmp_path, config, *SGD, *keys, *ADAPTERS[adapter])


@pytest.mark.parametrize(
    ("family", "changes", "keys", "layouts"),
    [
        ("llama", {}, ("lora={}", "model.quantize=nf4", "export.merge=true"), ("sharded",)),
        full("llama", {}, ("lora={}", "model.quantize=nf4", "export.merge=true"), ("replicated",)),
        pytest.param(
            "llama",
            {},
            ("lora={}", "model.quantize=nf4", "execution.recompute=true"),
            ("sharded-3",),
            marks=pytest.mark.full,
        ),
        ("qwen2", {}, ("lora.dora=true", "model.add_tokens=[what]", "export.merge=true"), ("sharded",)),
        # A piece of each adapter is empty.
        pytest.param("qwen3", {}, ("lora.rank=1", "lora.train=[q_norm,lm_head]"), ("2d",), marks=pytest.mark.full),
        ("mixtral", {"num_local_experts": 16, "num_experts_per_tok": 1}, (), ("replicated", "sharded")),
        pytest.param("mixtral", {}, (), ("2d",), marks=pytest.mark.full),
        ("qwen3_moe", {}, (), ("tensor",)),
        ("gpt2", DROPOUT, ("execution.packed=false",), ("sharded",)),  # ranks make unequally many forward passes
    ],
)
def test_unusual_runs_give_the_single_result(family, changes, keys, layouts, groups, tmp_path):
    config = make_config(tmp_path, family, rows=make_rows(count=ROWS), **changes)
    for layout in layouts:
        assert_layout_matches(groups, layout, tmp_path, config, *SGD, *keys)


@pytest.mark.full
def test_shard_groups_give_the_single_result_write_each_slice_once_and_resume_anywhere(groups, tmp_path):
    rows = [row | {"prompt": row["prompt"] * 6} for row in make_rows("dpo", ROWS)]
    arguments = make_config(tmp_path, kind="dpo", rows=rows), *SGD, "train.steps=3"
    assert "sharded in groups of 2" in assert_layout_matches(groups, "groups", tmp_path, *arguments)
    stored = [load_file(file) for file in (tmp_path / "groups/checkpoints/step-000003").glob("tensors-*")]
    whole = load_file(tmp_path / "alone/checkpoints/step-000003/tensors-0.safetensors")
    assert len(stored) == 4
    assert sum(t.numel() for own in stored for t in own.values()) == sum(t.numel() for t in whole.values())
    keys = *LAYOUTS["groups"][1], "execution.microbatch_tokens=25"
    for stop in (1, 2):
        groups(4).train(*arguments, *keys, "--stop-after", stop)
    assert history(tmp_path / "run") == history(tmp_path / "groups")[:2]
    train(*arguments)
    assert_same_result(tmp_path / "run", tmp_path / "alone")


@pytest.mark.full
def test_shard_groups_combine_with_tensor_parallelism(groups, tmp_path):
    arguments = make_config(tmp_path, "qwen3"), *SGD, *ADAPTERS["lora"], "lora.train=[norm]"
    train(*arguments, f"output={tmp_path / 'alone'}")
    groups(8).train(*arguments, "execution.shard_group=2", "execution.tensor_parallel=2")
    groups(8).close()
    assert_same_result(tmp_path / "run", tmp_path / "alone")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((12, False, 1, 5, 1), "shard_group is 5, but the job has 12 process.*Choose from 1, 2, 3, 4, 6, 12,"),
        ((8, False, 2, 8, 1), "in 4 tensor-parallel group.*Choose from 1, 2, 4,.*per-node 16"),
        ((4, True, 1, None, 3), "context_parallel is 3"),
    ],
)
def test_a_size_that_does_not_divide_the_ranks_is_refused_with_those_that_do(sizes, message):
    with pytest.raises(InputError, match=message):
        Axes.of(*sizes)


def test_a_block_that_does_not_divide_is_replicated_and_says_so(groups, tmp_path):
    config = make_config(tmp_path, num_key_value_heads=1)
    printed = assert_layout_matches(groups, "tensor", tmp_path, config, *SGD)
    assert "self_attn is replicated, not split: its 4 heads and 1 key-value heads do not both divide by 2" in printed


@pytest.mark.parametrize(("both", "ranks"), [("sharded", 2), pytest.param("2d", 4, marks=pytest.mark.full)])
def test_a_run_may_change_layout_at_every_resume(both, ranks, groups, tmp_path):
    arguments = make_config(tmp_path, "qwen3"), *SGD, "train.steps=6", "optimizer.schedule=linear", "checkpoint.keep=1"
    train(*arguments, f"output={tmp_path / 'alone'}")
    for step, layout in enumerate(["replicated", both, None, "tensor", "replicated", both], 1):
        launch, keys = (groups(LAYOUTS[layout][0]).train, LAYOUTS[layout][1]) if layout else (train, ())
        launch(*arguments, *keys, "--stop-after", step)
    assert_same_result(tmp_path / "run", tmp_path / "alone")
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    assert len(list(checkpoint.glob("tensors-*"))) == ranks
    assert plain_model(tmp_path / "run/export")(torch.tensor([[5]])).logits.isfinite().all()


@pytest.mark.parametrize(
    "layout", ["sharded", *(pytest.param(n, marks=pytest.mark.full) for n in ("replicated", "2d"))]
)
def test_on_one_layout_a_resume_is_bit_for_bit(layout, groups, tmp_path):
    (size, keys), config = LAYOUTS[layout], make_config(tmp_path, kind="dpo")
    arguments = config, *keys, *ADAPTERS["lora"], "train.steps=4"
    groups(size).train(*arguments, f"output={tmp_path / 'unbroken'}")
    groups(size).train(*arguments, "--stop-after", 2)
    groups(size).train(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")


def test_sharded_ranks_branch_from_a_checkpoint(groups, tmp_path):
    config = make_config(tmp_path)
    train(config, "lora.rank=2", "--stop-after", 2)
    branch = f"model.name={tmp_path / 'run/checkpoints/step-000002'}"
    assert_layout_matches(groups, "sharded", tmp_path, config, *SGD, branch)


@pytest.mark.parametrize(
    ("method", "layout", "adapter"),
    [
        case if case in (("grpo", "sharded", "lora"), ("ppo", "tensor", "full")) else full(*case)
        for case in itertools.product(("grpo", "ppo", "distill"), ("replicated", "sharded", "tensor", "2d"), ADAPTERS)
    ],
)
def test_a_layout_samples_the_same_tokens_and_gives_the_single_result(method, layout, adapter, groups, tmp_path):
    assert_layout_matches(groups, layout, tmp_path, *on_policy(tmp_path, method, "qwen3"), *SGD, *ADAPTERS[adapter])
    if method != "distill":
        found, expected = ((tmp_path / run / "samples.jsonl").read_text() for run in (layout, "alone"))
        assert found == expected != ""


def test_a_loss_that_returns_early_on_no_targets_does_not_stall_sharded_ranks(groups, tmp_path):
    (tmp_path / "early.py").write_text(
        "import fstep\n"
        "def early(model):\n"
        "    sft = fstep.objectives.sft(model)\n"
        "    return lambda params, batch: sft(params, batch) if len(batch.targets) else fstep.Sum(0.0, 0)\n"
    )
    config = make_config(tmp_path, rows=make_rows(count=ROWS))
    assert_layout_matches(groups, "sharded", tmp_path, config, *SGD, f"objective.kind={tmp_path}/early.py:early")
