import contextlib
import json
import signal
import socket
import subprocess
import sys
from unittest import mock

import pytest
from transformers import LlamaConfig
from transformers.models.llama import modeling_llama

import fstep
from fstep.parallel import Mesh
from tests.cases import full
from tests.damage import reseal
from tests.families import save_model
from tests.parallel.group import command
from tests.parallel.test_layouts import SGD, assert_same_result
from tests.runs import ROOT, history, make_config, make_rows, train, write_rows
from tests.runs import fstep as run_command

PLAN = LlamaConfig.base_model_tp_plan


class RenamedMlp(modeling_llama.LlamaMLP):
    def __init__(self, config):
        super().__init__(config)
        self.w3 = self._modules.pop("up_proj")


def refusal(folder, plan, renamed=False, options=None):
    mlp = RenamedMlp if renamed else modeling_llama.LlamaMLP
    with (
        mock.patch.object(LlamaConfig, "base_model_tp_plan", plan),
        mock.patch.object(modeling_llama, "LlamaMLP", mlp),
        pytest.raises(fstep.InputError) as raised,
    ):
        fstep.models.load(folder, mesh=Mesh(tensor_parallel=2), **options or {})
    return str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PLAN, True), "rule for mlp.up_proj, which matches no module"),
        (
            ({k: v for k, v in PLAN.items() if "up_proj" not in k},),
            "only half of model.layers.0.mlp: it has no rule for up",
        ),
        ((PLAN | {"layers.*.mlp.up_proj": "rowwise"},), "fails when split"),
        (({},), "no block of this llama model splits 2 ways"),
        ((PLAN, False, {"lora": fstep.models.LoraConfig(dora=True)}), "DoRA needs"),
        ((PLAN, False, {"lora": fstep.models.LoraConfig(), "quantize": "nf4"}), "cannot split 4-bit"),
    ],
)
def test_a_plan_that_does_not_fit_the_model_is_refused(arguments, message, groups, tmp_path):
    assert all(message in error for error in groups(2).call(refusal, save_model(tmp_path), *arguments))


def refusal_of_a_norm_over_hidden_units(folder):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(hidden / hidden.norm(dim=-1, keepdim=True))

    with mock.patch.object(modeling_llama.LlamaMLP, "forward", forward):
        return refusal(folder, PLAN)


def test_the_probe_names_the_first_layer_that_a_split_changes(groups, tmp_path):
    errors = groups(2).call(refusal_of_a_norm_over_hidden_units, save_model(tmp_path))
    assert all("model.layers.0 gives another result" in error for error in errors)


@pytest.mark.full
def test_ranks_that_see_other_configs_or_data_refuse_to_start(groups, tmp_path):
    config, other = make_config(tmp_path), write_rows(tmp_path / "other.jsonl", make_rows(seed=1))
    for keys, message in (
        (["seed=0", "seed=1"], "Ranks 0 and 1 differ in seed: 0 and 1"),
        (["seed=0", f"data.path={other}"], "differ in the content of data"),
        ("execution.tensor_parallel=3", "the job has 2 process"),
    ):
        assert all(status == 2 and message in text for status, text in groups(2).call(command, "train", config, keys))
    assert not (tmp_path / "run").exists()


def test_a_checkpoint_with_a_missing_or_misplaced_part_is_refused(groups, tmp_path):
    groups(2).train(make_config(tmp_path), "execution.shard=true", "--stop-after", 1)
    folder = tmp_path / "run/checkpoints/step-000001"
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["tensors"]["params/model.norm.weight"]["slices"].pop()
    (folder / "manifest.json").write_text(json.dumps(manifest))
    reseal(folder)
    with pytest.raises(fstep.InputError, match=r"slices of params/model\.norm\.weight"):
        fstep.load(folder)
    (folder / "tensors-1.safetensors").unlink()
    with pytest.raises(fstep.InputError, match=r"damaged.*tensors-1"):
        fstep.load(folder)


FAULTY = """
import os, signal, fstep

def sft(model):
    sound = fstep.objectives.sft(model)

    def loss_fn(params, batch, context):
        if context.step == 2 and os.environ.get("RANK") == "1":
            if os.environ["FAULT"] == "raises":
                raise ValueError("planted on rank 1")
            os.kill(os.getpid(), getattr(signal, os.environ["FAULT"]))
        return sound(params, batch, context)

    return loss_fn

def mean_of_means(model):
    return lambda params, batch: fstep.Sum(-model(params, batch).logprobs().mean(), 1)
"""
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"


def under_torchrun(_, *arguments):
    done = subprocess.run([*TORCHRUN, *arguments], capture_output=True, text=True, timeout=200)  # not 30 minutes
    return [done.returncode], done.stderr


def without_a_launcher(forks, *arguments):
    """As under Slurm, nothing ends a rank but itself."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    ends = [rank.wait(200) for rank in [forks.Python(*arguments, env=job | {"RANK": rank}) for rank in "01"]]
    assert -signal.SIGKILL not in [end.returncode for end in ends], "a rank hung"
    return [end.returncode for end in ends], "".join(end.stderr for end in ends)


@pytest.mark.parametrize(
    ("launch", "fault", "shown", "saved"),
    [
        pytest.param(under_torchrun, "raises", "ValueError: planted on rank 1", 2, marks=pytest.mark.full),
        pytest.param(under_torchrun, "SIGKILL", "SIGKILL", 2, marks=pytest.mark.full),
        pytest.param(under_torchrun, "SIGTERM", "stopped   at step 3 of 5", 3, marks=pytest.mark.full),
    ],
)
def test_one_ranks_end_ends_the_job_and_the_checkpoint_is_whole(
    launch, fault, shown, saved, tmp_path, monkeypatch, forks
):
    (tmp_path / "faulty.py").write_text(FAULTY)
    arguments = make_config(tmp_path), *SGD, f"objective.kind={tmp_path}/faulty.py:sft", "train.steps=5"
    monkeypatch.setenv("FAULT", fault)
    keys = "execution.shard=true", "checkpoint.every=2", "checkpoint.background=false"
    statuses, printed = launch(forks, ROOT / "scripts/train.py", *arguments, *keys)
    assert all(statuses)
    assert shown in printed
    assert len(history(tmp_path / "run")) == saved
    assert (tmp_path / f"run/checkpoints/step-{saved:06d}").is_dir()
    train(*arguments)
    train(*arguments, f"output={tmp_path / 'alone'}")
    assert_same_result(tmp_path / "run", tmp_path / "alone")


def verdicts(printed):
    return {line[:34].strip(): line[77:] for line in printed.splitlines()[2:-1]}


def test_verify_fails_on_a_planted_fault_and_leaves_the_runs_folder_alone(tmp_path, capsys, monkeypatch, forks):
    monkeypatch.setattr(subprocess, "run", lambda command, **_: forks.python(*command[1:]))
    (tmp_path / "faulty.py").write_text(FAULTY)
    objective = f"objective.kind={tmp_path}/faulty.py:mean_of_means"
    assert run_command("verify", make_config(tmp_path), objective, "--ranks", 1, "--steps", 1) == 1
    assert verdicts(capsys.readouterr().out) == {
        "one example a microbatch": "DIFFERENT",
        "in chunks, with offload": "DIFFERENT",
        "the plain path": "same",
    }
    assert not (tmp_path / "run").exists()


@pytest.mark.full
def test_verify_passes_a_sound_recipe_and_reports_a_refused_layout(tmp_path, capsys, monkeypatch, forks):
    def run(command, real=subprocess.run, **options):
        return forks.python(*command[1:]) if command[1:3] == ["-m", "fstep"] else real(command, **options)

    monkeypatch.setattr(subprocess, "run", run)
    assert run_command("verify", make_config(tmp_path), "lora.dora=true", "train.epochs=2") == 0
    found = verdicts(capsys.readouterr().out)
    assert found.pop("2 ranks, tensor parallel").startswith("refused: execution.tensor_parallel: DoRA")
    assert found.pop("stopped and resumed") == "same bits"
    assert list(found.values()) == ["same"] * 6


@pytest.mark.full
def test_verify_divides_a_mixtures_experts(tmp_path, capsys, monkeypatch, forks):
    def run(command, real=subprocess.run, **options):
        return forks.python(*command[1:]) if command[1:3] == ["-m", "fstep"] else real(command, **options)

    monkeypatch.setattr(subprocess, "run", run)
    assert run_command("verify", make_config(tmp_path, "qwen3_moe"), "--steps", 1) == 0
    found = verdicts(capsys.readouterr().out)
    assert found["2 ranks, expert parallel"] == found["2 sharded, expert parallel"] == "same"


@pytest.mark.full
def test_verify_demands_equal_bits_of_an_exact_run(tmp_path, capsys):
    (tmp_path / "nudged.py").write_text(
        "import fstep\n"
        "def nudged(model):\n"
        "    sft, factor = fstep.objectives.sft(model), 1 + 1e-6 * model.ranks.shard\n"
        "    def loss_fn(params, batch, context):\n"
        "        (term,) = sft(params, batch, context).terms.values()\n"
        "        return fstep.Sum(factor * term.total, term.count)\n"
        "    return loss_fn\n"
    )
    keys = "execution.exact=true", "execution.microbatch_tokens=25", f"objective.kind={tmp_path}/nudged.py:nudged"
    assert run_command("verify", make_config(tmp_path), *keys, "--steps", 2) == 1
    assert verdicts(capsys.readouterr().out) == {
        **dict.fromkeys(["one example a microbatch", "in chunks, with offload", "the plain path"], "same"),
        **dict.fromkeys(["recomputed, with offload", "one thread", "stopped and resumed"], "same bits"),
        "2 ranks, replicated": "same bits",
        "2 ranks, sharded": "DIFFERENT bits",
    }


@pytest.mark.full
def test_the_documented_script_gives_one_result_on_one_rank_and_two(tmp_path):
    script = ROOT / "docs/examples/distributed.py"
    options = {"capture_output": True, "text": True, "check": True, "cwd": tmp_path}
    one, two = (subprocess.run([*launch, script], **options).stdout.split() for launch in ([sys.executable], TORCHRUN))
    assert len(one) == 5
    assert list(map(float, two)) == pytest.approx(list(map(float, one)), rel=1e-5)


LEAVING = """
import sys
from pathlib import Path

from fstep.cli.main import main

status = main(sys.argv[1:])
left = [name for path in Path("/proc/self/task").glob("*/comm") if "gloo" in (name := path.read_text())]
sys.exit(status or (f"left: {left}" if left else 0))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("layout", ["context_parallel=2", full("shard=true"), full("tensor_parallel=2")])
def test_no_thread_of_gloo_is_left_to_abort_the_exit(layout, tmp_path, forks):
    (script := tmp_path / "leaving.py").write_text(LEAVING)
    statuses, printed = without_a_launcher(forks, script, "train", make_config(tmp_path), f"execution.{layout}")
    assert statuses == [0, 0], printed


def loss_with_whole_weights(folder):
    model, _ = fstep.models.load(folder, mesh=Mesh(tensor_parallel=2))
    with pytest.raises(ValueError, match="not split as this model is") as raised:
        model(fstep.models.load(folder)[1], model.batch([]))
    return str(raised.value)


def test_whole_weights_do_not_enter_split_blocks(groups, tmp_path):
    assert all("like=params" in error for error in groups(2).call(loss_with_whole_weights, save_model(tmp_path)))


def train_in_own_folder(folder, config):
    with contextlib.chdir(folder / str(Mesh().rank)):
        return command("train", config, "output=run")


def test_an_output_that_the_ranks_do_not_share_is_refused_at_the_start(groups, tmp_path):
    for rank in "01":
        (tmp_path / rank).mkdir()
    results = groups(2).call(train_in_own_folder, tmp_path, make_config(tmp_path))
    assert all(status == 2 and "rank 1 does not see" in text for status, text in results)
