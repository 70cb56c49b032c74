"""What differs from one real card, or one real process, to the next."""

import json
import random
import warnings
from collections import defaultdict
from unittest import mock

import pytest
import torch

import fstep
from fstep.core.ranks import device_memory
from fstep.data import Example, Tokens
from fstep.errors import InputError
from fstep.gpu_check import runs
from fstep.kernels import attention, choice
from fstep.kernels.choice import Candidate, Op, Shapes
from fstep.kernels.cuda import tiles
from fstep.models import Decoding, probe
from fstep.models.execution import find_precision
from fstep.models.sampler import Request, Session
from tests.simulator.trace import NOW, tracing

CUDA = torch.device("cuda", 0)
SHAPES = Shapes(CUDA, torch.bfloat16, attention.Sizes(2, 1, 16, 16))


@pytest.fixture
def new_process(monkeypatch, tmp_path):
    """`new_process(machine)` forgets every choice but those in that machine's cache."""

    def start(machine="first"):
        monkeypatch.setenv("FSTEP_CACHE", str(tmp_path / machine))
        monkeypatch.setattr(choice, "CHOICES", {})
        monkeypatch.setattr(choice, "_refused", set())
        monkeypatch.setattr(choice, "PICKS", {})

    start()
    return start


def clock(monkeypatch, slow):
    """Work takes ten times as long if it launches a kernel with `slow` in its name."""

    def milliseconds(work):
        with tracing() as trace:
            work()
        return 10.0 if any(slow in launch.name for launch in trace.launches) else 1.0

    monkeypatch.setattr(choice, "milliseconds", milliseconds)


def chosen():
    choice.choose(attention.ATTENTION, SHAPES)
    return choice.CHOICES[attention.ATTENTION, SHAPES].name


def test_the_faster_kernel_is_chosen_and_the_machine_keeps_that_choice(new_process, monkeypatch):
    clock(monkeypatch, "flash")
    assert chosen() == "triton"
    clock(monkeypatch, "_by_keys")
    new_process()
    assert chosen() == "triton"
    new_process("second")
    assert chosen() == "flash 2"


def test_all_ranks_take_the_first_ones_choice(new_process, monkeypatch):
    clock(monkeypatch, "flash")
    assert chosen() == "triton"
    first = dict(choice.PICKS)
    new_process("second")
    clock(monkeypatch, "_by_keys")
    assert chosen() == "flash 2"
    choice.agree(lambda own: [[[], first], own])
    assert chosen() == "triton"


@pytest.mark.full
def test_a_resume_on_another_machine_keeps_the_runs_kernels(new_process, monkeypatch, tmp_path):
    config = runs.small_run(tmp_path, "dense", "sft", True) | {"output": str(tmp_path / "run")}
    clock(monkeypatch, "flash")
    fstep.train(config, callbacks=[lambda info: fstep.Control(stop=True)])
    assert "triton" in json.loads((tmp_path / "run/run.json").read_text())["plan"]["kernels"].values()
    new_process("second")
    clock(monkeypatch, "_by_keys")
    fstep.train(config)
    assert "flash 2" not in choice.in_use(CUDA, torch.bfloat16)


def test_a_tile_that_the_card_has_no_room_for_is_passed_over_without_a_word(new_process):
    def trial(stage, tile, call):
        return mock.Mock(side_effect=tiles.OutOfResources(2, 1, "shared memory") if tile.keys > 32 else None)

    with warnings.catch_warnings(action="error"):
        assert tiles.fastest_tile("output", SHAPES, trial).keys == 32


def test_a_library_kernel_that_fails_costs_one_line(new_process, monkeypatch):
    monkeypatch.setattr("fstep.kernels.cuda.flash.Flash.forward", mock.Mock(side_effect=RuntimeError("no image")))
    with pytest.warns(match="The flash 2 kernel for attention is not used: no image") as caught:
        assert chosen() == "triton"
    assert len(caught) == 1


def test_the_probe_runs_without_tf32_and_the_users_setting_is_kept(load, monkeypatch):
    x = torch.full((1, 1), 1 + 2**-12, device="cuda")
    products = []
    find_path = probe.find_path
    monkeypatch.setattr(probe, "find_path", lambda *args: products.append((x @ x).item()) or find_path(*args))
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert load("dense")[0].path == "packed"
        assert products == [pytest.approx(1 + 2**-11)]
        assert ((x @ x).item(), torch.backends.cuda.matmul.allow_tf32) == (1, True)
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


def test_memory_that_other_programs_hold_is_not_planned_with(monkeypatch):
    whole = device_memory(CUDA)
    monkeypatch.setattr(NOW, "held_by_others", 600 * 2**20)  # as much as CUDA's own context takes
    assert device_memory(CUDA) == whole
    monkeypatch.setattr(NOW, "held_by_others", 40 * 2**30 + 600 * 2**20)
    assert device_memory(CUDA) == whole - 40 * 2**30


def current_device():
    return torch.tensor(float(torch.cuda.current_device()))


def test_a_kernel_is_proved_on_its_ranks_device(new_process):
    op = Op("device", lambda: torch.tensor(3.0), lambda _: (), (Candidate("own", "own", "cuda", (torch.float32,)),))
    with mock.patch("pkgutil.resolve_name", return_value=current_device):
        assert choice.choose(op, Shapes(torch.device("cuda", 3), torch.float32)) is current_device


def test_sdpa_is_kept_off_cudnn_only_while_the_model_runs(load):
    model, params = load("dense", packed=False)
    seen = []
    layer = model.capabilities.plain.modules.model.model.layers[0].self_attn
    with layer.register_forward_pre_hook(lambda *_: seen.append(torch.backends.cuda.cudnn_sdp_enabled())):
        model(params, model.batch([Example((Tokens([3, 4], [0, 1]),))]))
    assert (seen, torch.backends.cuda.cudnn_sdp_enabled()) == ([False], True)


@pytest.mark.parametrize(("capability", "instead"), [((7, 5), "fp16"), ((8, 0), "bf16")])
def test_fp8_is_refused_on_a_card_without_it(capability, instead, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: capability)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: capability >= (8, 0))
    with pytest.raises(InputError, match=f'fp8 needs .* Use "{instead}"'):
        find_precision("fp8", CUDA)


@pytest.mark.full
@pytest.mark.parametrize("attends", ["triton", "flash 2"])
@pytest.mark.parametrize("microbatches", [12, 100])
def test_ragged_microbatches_and_turns_compile_few_kernels_and_plan_no_attention(
    attends, microbatches, new_process, monkeypatch, load, counting
):
    clock(monkeypatch, "flash" if attends == "triton" else "_by_keys")
    refused = [["attention of later turns", "flash 2"]] if attends == "triton" else []
    choice.agree(lambda own: [own, [refused, {}]])
    model, params = load("dense")
    draw = random.Random(0)

    def rollout(prompts):
        session = Session(model, params, Decoding(3), remember=True)
        requests = [Request(n, 0, [3] * draw.randint(1, 40), 3) for n in range(prompts)]
        for turn in range(3):
            pairs = zip(requests, session(requests, fstep.Key(turn)), strict=True)
            requests = [r._replace(ids=[*r.ids, *reply.ids, *[4] * draw.randint(1, 20)]) for r, reply in pairs][:-1]

    def rows():
        header = [3] * draw.choice([0, 20])
        ids = [header + draw.choices(range(3, 300), k=draw.randint(2, 40)) for _ in range(draw.randint(1, 3))]
        return [Example((Tokens(row, [1] * len(row)),)) for row in ids]

    rollout(3)  # it proves the kernels
    counting()
    with tracing() as trace:
        step, state = fstep.accumulate(fstep.objectives.sft(model)), fstep.init(params, fstep.optim.SGD(0.1))
        step.gradient(state, [model.batch(rows()) for _ in range(microbatches)])
        rollout(5)
    variants = defaultdict(set)
    for launch in trace.launches:
        variants[launch.name.removeprefix("replayed ")].add(launch.variant)
    counts = {name: len(each) for name, each in variants.items() if each != {None}}
    assert {"_output", "_decode", "_normalize"} <= counts.keys() and max(counts.values()) <= 6, counts
    assert not [name for name in variants if "scaled_dot_product" in name or name in ("bmm", "_safe_softmax")]


def test_flash_linear_attention_is_given_its_rows_in_powers_of_two():
    def library(q, k, v, initial_state, **_):
        seen.append(len(q))
        return v + 1, initial_state + 1

    seen = []
    x = torch.arange(21.0)[:, None]
    with mock.patch.dict("sys.modules", {"fla.ops.gated_delta_rule": mock.Mock(chunk_gated_delta_rule=library)}):
        from fstep.kernels.cuda import fla

        output, state = fla.delta_rule(mock.Mock(), [x] * 5, -x, True)
    assert seen == [16, 4, 1] and output.equal(x + 1) and state.equal(1 - x)


@pytest.mark.full
def test_smollm2_takes_the_packed_path_with_tf32_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    try:
        assert fstep.models.load("HuggingFaceTB/SmolLM2-135M-Instruct", precision="fp32")[0].path == "packed"
    finally:
        torch.backends.cuda.matmul.allow_tf32 = False


@pytest.mark.parametrize(("slow", "winner"), [("nothing", "flash 3"), ("flash", "triton")])
def test_a_newer_flash_attention_competes_and_is_active_only_for_its_own_calls(slow, winner, new_process, monkeypatch):
    """The package itself needs a GPU, so here its name stands for torch's own kernel."""
    handle = mock.Mock()
    monkeypatch.setitem(torch.nn.attention._registry._FLASH_ATTENTION_IMPLS, "FA3", lambda: handle)
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [True] if name == "flash-attn-3" else [])
    clock(monkeypatch, slow)
    assert chosen() == winner
    assert handle.remove.called and torch.nn.attention.current_flash_attention_impl() is None
