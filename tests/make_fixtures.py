"""Write the stopped runs in tests/fixtures/ that every later fstep must resume, and how each went on.

Name the kinds to write. One that exists is never replaced. RELEASE is a checkout of the fstep that is to write them:

    PYTHONPATH=RELEASE:. python -P tests/make_fixtures.py KIND ...
"""

import argparse
import contextlib
import io
import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import fstep
from fstep.cli import main as cli
from tests import pictures
from tests.objectives.rl import agents
from tests.runs import write_rows
from tests.sweeps import seeing

ROOT = Path(__file__).resolve().parent.parent
# A wide eps keeps Adam from magnifying the rounding in a gradient that is nearly 0.
CONFIG = """\
output = "run"
seed = 3
model.name = "model"
data.path = "rows.jsonl"
optimizer.eps = 1e-3
optimizer.weight_decay = 0.1
optimizer.warmup_steps = 2
train = { batch_size = 4, steps = 6 }
eval.every = 2
"""
PROMPT = "7 doubled is"
LORA = "lora = { rank = 2, dropout = 0.1 }\n"
MUON = """\
optimizer.kind = "muon"
optimizer.schedule = "wsd"
optimizer.cooldown_ratio = 0.5
optimizer.groups = [{ pattern = "*down_proj*", kind = "adamw", eps = 1e-3, moments = "8bit" }]
"""
SIZES = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
HYBRID = TEXT | {
    "layer_types": ["linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 1.0, "mrope_section": [2, 1, 1]},
    **{f"linear_{part}_head_dim": 4 for part in ("key", "value")},
    **{f"linear_num_{part}_heads": 2 for part in ("key", "value")},
}
MIXTURE = TEXT | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 4}
TOWER = {"hidden_size": 8, "intermediate_size": 8, "patch_size": 2}
QWEN_TOWER = TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 8, "num_position_embeddings": 4}
GEMMA_TOWER = TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 4}
FUNCTIONS = '''\
def double(n: int):
    """Double.

    Args:
        n: It.
    """
    return 2 * n


def varied(completion_ids):
    return [sum(ids) % 5 / 4 for ids in completion_ids]
'''
AGENT_CODE = """\
import http.client
import json
from urllib.parse import urlsplit


def agent(base_url, api_key, model, prompt):
    address = urlsplit(base_url)
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    messages = []
    for text in (prompt, "Sure?"):
        messages.append({"role": "user", "content": text})
        body = json.dumps({"model": model, "messages": messages})
        connection = http.client.HTTPConnection(address.netloc)
        connection.request("POST", f"{address.path}/chat/completions", body, headers)
        messages.append(json.load(connection.getresponse())["choices"][0]["message"])
        connection.close()
    return sum(messages[-1]["content"].encode()) % 5 / 4
"""
AGENT = 'objective = { kind = "grpo", agent = "agent.py:agent", max_new_tokens = 3, group_size = 2 }\n'
SAMPLING = 'objective.rewards = ["functions.py:varied"]\nobjective.kind = "{}"\nobjective.max_new_tokens = {}\n'
TOOLS = 'objective.tools = ["functions.py:double"]\nobjective.group_size = 4\noptimizer.lr = 0.002\n'
LAG = "objective.lag = 2\nobjective.refill = true\nobjective.group_size = 2\n"


def with_functions() -> None:
    Path("functions.py").write_text(FUNCTIONS)


def with_an_agent() -> None:
    Path("agent.py").write_text(AGENT_CODE)


def with_a_caller() -> None:
    with_functions()
    shutil.rmtree("model")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(agents.save_caller(Path(scratch)), "model", ignore=shutil.ignore_patterns("*.md", "fstep.json"))
    write_rows(Path("rows.jsonl"), [agents.ask("go", number=n) for n in range(13)])


def with_pictures() -> None:
    shutil.rmtree("model")
    seeing.save("llava", "model")
    pictures.write_pictured(".", seeing.chats())


def with_new_tokens() -> None:
    write_rows(
        Path("rows.jsonl"), [{"prompt": f"{n} doubled is", "completion": f"<sum>{2 * n}</sum>"} for n in range(13)]
    )


def with_shared_prompts() -> None:
    write_rows(Path("rows.jsonl"), [{"prompt": f"{n % 4} is below", "completion": f" {n + 4}"} for n in range(16)])


class Kind(NamedTuple):
    settings: str = ""
    family: str = "llama"
    text: dict[str, Any] = SIZES
    tower: dict[str, Any] | None = None
    ranks: int = 1
    overrides: tuple[str, ...] = ()
    """For the stored steps alone, such as a layout that needs `ranks`. The run goes on in one process, without them."""
    execution: str = "microbatch_tokens = 40, shard = true"
    precision: str = "auto"
    rewrite: Callable[[], None] = lambda: None
    """It changes the usual model or rows."""
    held_out: str = "eval.fraction = 0.2\n"


KINDS = {
    "full": Kind(),
    "lora": Kind(LORA),
    "two-ranks": Kind(ranks=2),
    "mixture": Kind(LORA, "qwen3_moe", MIXTURE),
    "text-class": Kind(LORA, "qwen3_5", HYBRID, QWEN_TOWER),
    "text-class-full": Kind("", "qwen3_5", HYBRID, QWEN_TOWER),
    "tower": Kind(LORA, "gemma3", TEXT, GEMMA_TOWER),
    "four-bit": Kind(LORA + 'model.quantize = "nf4"\n', "qwen3_5_text", HYBRID),
    "muon": Kind(MUON),
    "pictures": Kind(LORA + 'model.train_vision = "projector"\n', rewrite=with_pictures),
    "tools": Kind(LORA + SAMPLING.format("grpo", 150) + TOOLS, rewrite=with_a_caller),
    "ppo": Kind(SAMPLING.format("ppo", 6), rewrite=with_functions),
    "new-tokens": Kind(LORA + 'model.add_tokens = ["<sum>", "</sum>"]\n', rewrite=with_new_tokens),
    "shared-prompts": Kind(rewrite=with_shared_prompts),
    "fp16": Kind(LORA, precision="fp16"),
    "lag": Kind(LORA + SAMPLING.format("grpo", 6) + LAG, rewrite=with_functions),
    "exact": Kind(ranks=2, overrides=("execution.exact=true",), execution="shard = true"),
    "experts": Kind("", "qwen3_moe", MIXTURE, ranks=2, overrides=("execution.expert_parallel=2",)),
    "agent": Kind(LORA + AGENT, rewrite=with_an_agent),
    "stream": Kind(LORA + "data.stream = true\n", "qwen3_moe", MIXTURE, held_out='eval.path = "rows.jsonl"\n'),
}


def write_inputs(kind: Kind) -> None:
    tokenizer = fstep.testing.tiny_model()[0].tokenizer
    shared = {"initializer_range": 0.2, "tie_word_embeddings": True}
    text = kind.text | shared | {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    if kind.tower:
        more = {"mm_tokens_per_image": 4} if kind.family == "gemma3" else {}
        config = AutoConfig.for_model(kind.family, text_config=text, vision_config=kind.tower, **shared, **more)
        AutoModelForImageTextToText.from_config(config).save_pretrained("model")
    else:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind.family, **text)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    rows = ({"prompt": f"{n} doubled is", "completion": f" {2 * n}" + "!" * (n % 4)} for n in range(13))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    execution = f'device = "cpu", {kind.execution}, precision = "{kind.precision}"'
    rate = "" if "optimizer.lr" in kind.settings else "optimizer.lr = 0.02\n"
    best = 'highest = "eval/reward"' if "max_new_tokens" in kind.settings else 'lowest = "eval/loss"'
    varying = f"{rate}checkpoint.{best}\nexecution = {{ {execution} }}\n"
    Path("config.toml").write_text(CONFIG + varying + kind.held_out + kind.settings)
    kind.rewrite()


def train(ranks: int, *arguments: str) -> None:
    command = ["train", "config.toml", *arguments]
    if ranks > 1:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        subprocess.run([sys.executable, "-m", *torchrun, "-m", "fstep", *command], check=True)
    elif status := cli.main(command):
        sys.exit(status)


def write_expected() -> None:
    """What a copy of the stopped run answers, and how it goes on."""
    shutil.copytree("run", "resumed")
    with contextlib.redirect_stdout(io.StringIO()) as answer:
        if status := cli.main(["generate", "resumed", PROMPT, "--max-new-tokens=8"]):
            sys.exit(status)
    Path("expected.json").write_text(json.dumps({PROMPT: answer.getvalue()}) + "\n")
    train(1, "output=resumed")
    rows = map(json.loads, Path("resumed/metrics.jsonl").read_text().splitlines())
    keys = (
        "step",
        "loss",
        "grad_norm",
        "lr",
        "examples",
        "input_tokens",
        "target_tokens",
        "reward",
        "turns",
        "eval/loss",
        "eval/reward",
    )
    Path("expected.jsonl").write_text("".join(json.dumps({k: r[k] for k in keys if k in r}) + "\n" for r in rows))
    weights = max(Path("resumed/export").glob("*.safetensors"), key=lambda file: file.stat().st_size)  # no value head
    shutil.copyfile(weights, "expected.safetensors")
    shutil.rmtree("resumed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="+", choices=KINDS)
    for kind in parser.parse_args().kinds:
        with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
            write_inputs(KINDS[kind])
            train(KINDS[kind].ranks, *KINDS[kind].overrides, "--stop-after=2")
            write_expected()
            Path("run/.lock").unlink()
            shutil.rmtree("__pycache__", ignore_errors=True)
            record = Path("run/run.json")
            record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))  # it is resumed from elsewhere
            shutil.copytree(name, ROOT / f"tests/fixtures/format-{json.loads(record.read_text())['format']}" / kind)


if __name__ == "__main__":
    main()
