"""Write the stopped runs in tests/fixtures/ that every later fstep must resume, and how each ends if unbroken.

Run it once for a new format. Writing those of a released format again would defeat their purpose.
"""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import fstep
from fstep.cli import main as cli
from fstep.storage.checkpoint import FORMAT

ROOT = Path(__file__).resolve().parent.parent
# A wide eps keeps Adam from magnifying the rounding in a gradient that is nearly 0.
CONFIG = """\
output = "run"
seed = 3
model.name = "model"
data.path = "rows.jsonl"
optimizer = { lr = 0.02, eps = 1e-3, weight_decay = 0.1, warmup_steps = 2 }
train = { batch_size = 4, epochs = 2 }
eval = { fraction = 0.2, every = 2 }
checkpoint.lowest = "eval/loss"
execution = { device = "cpu", microbatch_tokens = 40, shard = true }
"""
KINDS = {"full": ("", 1), "lora": ("lora = { rank = 2, dropout = 0.1 }\n", 1), "two-ranks": ("", 2)}


def write_inputs(more: str) -> None:
    tokenizer = fstep.testing.tiny_model()[0].tokenizer
    sizes = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, tie_word_embeddings=True, **sizes)
    torch.manual_seed(0)
    LlamaForCausalLM(config).save_pretrained("model")
    tokenizer.save_pretrained("model")
    rows = ({"prompt": f"{n} doubled is", "completion": f" {2 * n}" + "!" * (n % 4)} for n in range(13))
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    Path("config.toml").write_text(CONFIG + more)


def train(ranks: int, *arguments: str) -> None:
    command = ["train", "config.toml", *arguments]
    if ranks > 1:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
        subprocess.run([sys.executable, "-m", *torchrun, "-m", "fstep", *command], check=True)
    elif status := cli.main(command):
        sys.exit(status)


def write_expected() -> None:
    train(1, "output=unbroken")
    rows = map(json.loads, Path("unbroken/metrics.jsonl").read_text().splitlines())
    keys = "step", "loss", "grad_norm", "lr", "examples", "input_tokens", "target_tokens", "eval/loss"
    Path("expected.jsonl").write_text("".join(json.dumps({k: r[k] for k in keys if k in r}) + "\n" for r in rows))
    (weights,) = Path("unbroken/export").glob("*.safetensors")
    shutil.copyfile(weights, "expected.safetensors")
    shutil.rmtree("unbroken")


def main() -> None:
    for kind, (more, ranks) in KINDS.items():
        with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
            write_inputs(more)
            write_expected()
            train(ranks, "--stop-after=2")
            Path("run/.lock").unlink()
            record = Path("run/run.json")
            record.write_text(record.read_text().replace(f"{Path.cwd()}/", ""))  # it is resumed from elsewhere
            target = ROOT / f"tests/fixtures/format-{FORMAT}" / kind
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(name, target)


if __name__ == "__main__":
    main()
