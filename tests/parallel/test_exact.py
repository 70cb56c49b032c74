"""With `execution.exact`, a run has the same bits on any ranks and threads."""

import json
import re
from pathlib import Path

import pytest
import torch

import fstep
from fstep import Loss, Sum
from fstep.core import ordered
from fstep.parallel import Mesh
from fstep.run import plan
from fstep.storage import checkpoint
from tests.cases import full
from tests.parallel import matrix
from tests.parallel.group import command
from tests.parallel.recipes import keys, recipe
from tests.runs import fstep as run_command
from tests.runs import history, make_config, make_rows, train, train_in_new_process, write_rows

EXACT = "execution.exact=true"
SHARD = "execution.shard=true"
ADAMW = "optimizer.kind=adamw"
DROPOUT = "lora.dropout=0.2"
LARGE_GROUPS = "objective.group_size=8"
# Each has the ranks, the threads of each, and its keys.
LAYOUTS = {
    "2 threads": (1, 2, ()),
    "2 sharded, recomputed": (2, 1, (SHARD, "execution.recompute=true")),
    "3 replicated": (3, 1, ()),
    "2 replicated, 2 threads": (2, 2, ()),
    "3 sharded, 2 threads": (3, 2, (SHARD,)),
    "2 x 2 sharded, offloaded": (4, 1, ("execution.shard_group=2", "execution.offload=true")),
}
ODD = {"hidden_size": 38, "intermediate_size": 53, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 10}
# torch gives a second thread only to a tensor of over 32,768 elements.
WIDE = ODD | {"hidden_size": 394, "intermediate_size": 1051, "head_dim": 34}
METHODS = ("sft", "dpo", "kto", "reward", "distill", "grpo", "ppo")
QUICK = [("sft", "bf16", ADAMW), ("grpo", "LoRA", DROPOUT)]
CASES = [
    *QUICK,
    *((method, precision, ADAMW) for method in METHODS for precision in ("fp32", "bf16")),
    *((method, "LoRA", "bf16", DROPOUT) for method in METHODS),
    *(
        ("sft", value, precision)
        for value in ("Muon", "hybrid", "experts", "pictures")
        for precision in ("fp32", "bf16")
    ),
    *(("dpo", value, "bf16") for value in ("streamed", "DoRA", "QLoRA", "plain", "in chunks")),
    ("sft", "streamed", "LoRA"),
    ("own head", "Muon"),
    ("grpo", "tools", "bf16"),
    ("ppo", "tools", "LoRA"),
    ("grpo", "hybrid", "bf16"),
    ("grpo", "experts", "LoRA", "bf16", ADAMW, LARGE_GROUPS),
    ("grpo", "pictures", "bf16"),
    ("grpo", "QLoRA", "bf16", ADAMW, LARGE_GROUPS),
    ("distill", "bf16", "objective.max_new_tokens=4"),
    ("sft", "execution.precision=fp16"),
    ("ppo", "fp16"),  # several terms, each scaled by the counts of all
]


def bits(run):
    """The metrics, and the bytes of the last weights and optimizer state."""
    state = checkpoint.load(max((run / "checkpoints").glob("step-*")))
    slots = {(name, key): slot for name, slots in state.opt_state.items() for key, slot in slots.items()}
    tensors = {**state.params, **slots}
    metrics = {(row["step"], key): value for row in history(run) for key, value in row.items()}
    return metrics | {name: x.reshape(-1).view(torch.uint8).numpy().tobytes() for name, x in tensors.items()}


def differences(run, other):
    ours, theirs = bits(run), bits(other)
    return [key for key in ours | theirs if ours.get(key) != theirs.get(key)]


def with_threads(count, function, *arguments):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        result = function(*arguments)
        assert torch.get_num_threads() == count
        return result
    finally:
        torch.set_num_threads(before)


def train_in(layout, groups, *arguments):
    ranks, threads, layout_keys = LAYOUTS[layout]
    if ranks == 1:
        return with_threads(threads, train, *arguments, *layout_keys)
    (status, printed), *_ = groups(ranks).call(with_threads, threads, command, "train", *arguments, *layout_keys)
    assert status == 0, printed
    return printed


def arguments_of(folder, case, sizes=ODD):
    values = [value for value in case if "=" not in value]
    chosen = dict(zip(matrix.FEATURES, matrix.case_of(*values), strict=True))
    budget = 8 if "in chunks" in case else 400 if "tools" in case else 75 if "pictures" in case else 25
    if "experts" in case:  # transformers' own forward needs rows of a multiple of 16 bytes
        sizes = sizes | {"hidden_size": 40, "moe_intermediate_size": 24}
    own = [value for value in case if "=" in value]
    if ADAMW in own:
        own += ["optimizer.lr=0.003", "optimizer.momentum=null"]
    if "bf16" in case and {"LoRA", "DoRA", "QLoRA"} & set(case):
        # bf16 gradients nearly always add up exactly in fp32, so only a large adapter shows the order of the sum.
        own += ["lora.rank=251"]
    common = EXACT, f"execution.microbatch_tokens={budget}", "train.batch_size=7", "train.steps=3", "--stop-after", 2
    return *recipe(folder, chosen, **sizes), *keys(*values), *own, *common


def assert_same_bits(arguments, layouts, groups, folder):
    train(*arguments)
    assert all(row["grad_norm"] for row in history(folder / "run"))
    for index, layout in enumerate(layouts):
        train_in(layout, groups, *arguments, f"output={folder / str(index)}")
        assert differences(folder / str(index), folder / "run") == [], layout


@pytest.mark.parametrize("case", [QUICK[0], full(QUICK[1])], ids="-".join)
def test_a_run_has_the_same_bits_replicated_and_sharded(case, groups, tmp_path):
    assert_same_bits(arguments_of(tmp_path, case), ["2 sharded, recomputed", "3 replicated"], groups, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("case", dict.fromkeys(CASES), ids="-".join)
def test_a_run_has_the_same_bits_in_every_layout(case, groups, tmp_path):
    assert_same_bits(arguments_of(tmp_path, case), LAYOUTS, groups, tmp_path)


@pytest.mark.parametrize(
    "case",
    [
        ("sft", "bf16", ADAMW),
        *map(full, [("sft", ADAMW), ("dpo", "Muon"), ("dpo", "LoRA", "bf16"), ("grpo", "bf16", ADAMW)]),
    ],
    ids="-".join,
)
def test_a_model_wide_enough_for_threads_has_the_same_bits_on_any(case, groups, tmp_path):
    if case in QUICK:
        rows, layouts = 120, ["2 threads"]
    else:  # the order of a sum matters only from three microbatches on
        rows, layouts = 480, ["2 threads", "3 sharded, 2 threads"]
    arguments = *arguments_of(tmp_path, case, WIDE), "execution.microbatch_tokens=700", f"train.batch_size={rows}"
    write_rows(tmp_path / "rows.jsonl", make_rows(case[0], 2 * rows))
    assert_same_bits(arguments, layouts, groups, tmp_path)


def test_a_run_that_is_resumed_on_other_ranks_keeps_its_budget_and_its_bits(groups, tmp_path, capsys):
    arguments = make_config(tmp_path, rows=make_rows(count=40), **ODD), EXACT, "train.batch_size=12", "train.steps=4"
    printed = train_in("3 replicated", groups, *arguments, "--stop-after", 1)
    budget = json.loads((tmp_path / "run/run.json").read_text())["plan"]["config"]["execution"]["microbatch_tokens"]
    printed += train_in("2 sharded, recomputed", groups, *arguments, "--stop-after", 2)
    train(*arguments, "--stop-after", 3)
    assert not re.search("are idle|rounding", printed + capsys.readouterr().err)
    train(*arguments, f"execution.microbatch_tokens={budget}", f"output={tmp_path / 'alone'}", "--stop-after", 3)
    assert differences(tmp_path / "run", tmp_path / "alone") == []


@pytest.mark.full
def test_twenty_steps_of_grpo_on_a_real_model_end_on_the_same_bits_after_two_resumes(groups, tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    rows = f"data.path={root / 'scripts/data/booking_days.jsonl'}"
    arguments = root / "scripts/configs/grpo.toml", rows, EXACT, "execution.microbatch_tokens=128", "train.steps=20"
    # A process keeps the gigabytes that it has freed, so none that trains here may live on.
    train_in_new_process(*arguments, f"output={tmp_path / 'unbroken'}")
    arguments += (f"output={tmp_path / 'run'}",)
    for layout, ranks, stop in ("2 sharded, recomputed", 2, 3), ("3 replicated", 3, 8):
        train_in(layout, groups, *arguments, "--stop-after", stop)
        groups(ranks).close()
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    train_in_new_process(*arguments)
    assert sum(bool(row.get("grad_norm")) for row in history(tmp_path / "run")[9:]) > 1
    assert differences(tmp_path / "run", tmp_path / "unbroken") == []


def test_one_process_replays_a_step_of_three_ranks_to_the_bit(groups, tmp_path, capsys):
    train_in("3 sharded, 2 threads", groups, *arguments_of(tmp_path, ("sft", "bf16")))
    assert run_command("replay", tmp_path / "run", "--step", 2) == 0
    assert "to the bit" in capsys.readouterr().out
    assert run_command("replay", tmp_path / "run", "--step", 2, "execution.microbatch_tokens=60") == 0
    printed = capsys.readouterr()
    assert "to the bit" not in printed.out
    assert "the replay differs from the log" in printed.err


ROWS = torch.randn(23, 37, generator=torch.Generator().manual_seed(0))
SIZES = [3, 1, 4, 2, 5, 1, 7]


def squares(params, x):
    y = (x * params["scale"]) @ params["matrix"]
    return Loss({"squares": Sum(y.square().sum(), len(x))}, {"sum": Sum(y.sum(), len(x))})


def starting_params():
    return {"scale": ROWS[0].clone(), "matrix": ROWS[:5].T.contiguous()}


def own_gradient(in_reverse=False):
    added = ordered._added
    mesh = Mesh(exact=True)
    with pytest.MonkeyPatch.context() as patch, mesh.process_settings:
        if in_reverse:
            patch.setattr(ordered, "_added", lambda total, by_rank: added(total, by_rank.flip(0)))
        state = fstep.init(starting_params(), fstep.optim.SGD(lr=1.0), mesh=mesh)
        gradient = fstep.accumulate(squares).gradient(state, ROWS.split(SIZES))
    return {name: grad.tolist() for name, grad in gradient.grads.items()}, gradient.metrics


def plain_sum_in_order():
    params = {name: param.requires_grad_() for name, param in starting_params().items()}
    for x in ROWS.split(SIZES):
        ((x * params["scale"]) @ params["matrix"]).square().sum().backward()
    return {name: (param.grad / len(ROWS)).tolist() for name, param in params.items()}


@pytest.mark.parametrize("ranks", [2, 3])
def test_a_users_own_step_adds_as_a_plain_loop_does_on_any_ranks(ranks, groups):
    grads, metrics = own_gradient()
    assert grads == plain_sum_in_order()
    assert groups(ranks).call(own_gradient) == [(grads, metrics)] * ranks


def test_another_order_of_the_sum_gives_other_bits(groups):
    assert groups(3).call(own_gradient, True)[0][0] != plain_sum_in_order()


def test_the_norm_is_the_same_however_its_rows_are_cut():
    rows = ROWS * torch.logspace(-6, 6, len(ROWS))[:, None]
    cuts = [rows], rows.split(SIZES), rows.flip(0).split(5)
    (norm,) = {float(ordered.squared_norm(cut, fstep.core.ranks.ALONE, rows.device)) for cut in cuts}
    assert norm == pytest.approx(float(rows.double().square().sum()), rel=1e-6)


def test_a_module_that_changes_its_buffers_is_refused():
    norm = torch.nn.BatchNorm1d(37)
    params, call = fstep.functional(norm)
    mesh = Mesh(exact=True)
    state = fstep.init(params, fstep.optim.SGD(lr=1.0), mesh=mesh, extra={"buffers": dict(norm.named_buffers())})
    step = fstep.accumulate(lambda p, x, context: Sum(call(p, x, buffers=context.extra["buffers"]).sum(), len(x)))
    with mesh.process_settings, pytest.warns(fstep.SplitWarning), pytest.raises(fstep.InputError, match="its buffers"):
        step(state, [ROWS])


def test_threads_that_are_set_after_the_mesh_are_refused():
    mesh = Mesh(exact=True)
    state = fstep.init(starting_params(), fstep.optim.SGD(lr=1.0), mesh=mesh)
    with mesh.process_settings, pytest.raises(fstep.InputError, match="torch's threads"):
        with_threads(2, fstep.accumulate(squares), state, [ROWS])


@pytest.mark.parametrize(
    "key",
    [
        "execution.tensor_parallel=2",
        "execution.context_parallel=2",
        "execution.compile=true",
        "execution.sampling_gb=1",
        "objective.engine=http://127.0.0.1:9",
    ],
)
def test_what_cannot_be_exact_is_refused_by_name_before_loading(key, tmp_path, capsys):
    arguments = *arguments_of(tmp_path, ("grpo",)), f"model.name={tmp_path / 'missing'}"
    assert run_command("train", *arguments, key) == 2
    assert f"execution.exact cannot hold with {key.partition('=')[0]}" in capsys.readouterr().err


def test_a_resume_on_another_kind_of_processor_goes_on_and_says_that_it_is_not_exact(tmp_path, capsys, monkeypatch):
    arguments = make_config(tmp_path), EXACT
    train(*arguments, "--stop-after", 1)
    monkeypatch.setattr(plan, "_processor", lambda device: "another")
    train(*arguments, "--stop-after", 2)
    assert re.search(r"-> another\), so the run is no longer exact", capsys.readouterr().err)
    assert len(history(tmp_path / "run")) == 2


def test_a_variable_that_limits_the_processor_counts_as_another_one(tmp_path, capsys, monkeypatch):
    arguments = make_config(tmp_path), EXACT
    train(*arguments, "--stop-after", 1)
    monkeypatch.setenv("DNNL_MAX_CPU_ISA", "ALL")
    train(*arguments, "--stop-after", 2)
    assert "DNNL_MAX_CPU_ISA=ALL), so the run is no longer exact" in capsys.readouterr().err


def test_a_resume_stays_exact_until_it_is_told_otherwise(tmp_path, capsys):
    config = make_config(tmp_path)
    train(config, EXACT, "--stop-after", 1)
    train(config, "--stop-after", 2)
    printed = capsys.readouterr().err
    assert "execution.exact stays true" in printed
    assert "no longer exact" not in printed
    train(config, "execution.exact=false", "--stop-after", 3)
    assert "exact True -> False" in capsys.readouterr().err


def test_idle_ranks_are_counted_and_the_named_budget_uses_them(groups, tmp_path):
    arguments = make_config(tmp_path), EXACT, "train.batch_size=8", "--stop-after", 1
    printed = groups(3).train(*arguments, "execution.microbatch_tokens=1000")
    assert "2 of 3 ranks are idle" in printed
    (remedy,) = re.findall(r"use them all with (execution.microbatch_tokens=\d+)", printed)
    assert "are idle" not in groups(3).train(*arguments, remedy, f"output={tmp_path / 'busy'}")
