"""Tiny runs through the command line."""

import json
import random
import string
import subprocess
import sys
import warnings
from pathlib import Path

from safetensors.torch import load_file

from fstep.cli import main as cli
from fstep.run import api, request
from fstep.run.callbacks import Control
from tests.families import save_model
from tests.sharing import shared_probes

ROOT = Path(__file__).parent.parent
RATES = ("tokens_per_second", "target_tokens_per_second", "tokens_per_second_per_device")
TIMINGS = ("step_seconds", *RATES, "sampling_seconds", "eval/sampling_seconds", "mfu")


def words(generator, most):
    return " ".join(
        generator.choices(["one", "two", "three", "four", "five", "yes", "no"], k=generator.randint(1, most))
    )


def make_rows(kind="sft", count=10, seed=0):
    generator = random.Random(seed)
    rows = [
        {"prompt": f"what is {words(generator, 6)}?", "completion": f" {words(generator, 7)}"} for _ in range(count)
    ]
    if kind in ("dpo", "reward"):
        return [
            {"prompt": r["prompt"], "chosen": r["completion"], "rejected": f" the {words(generator, 5)}"} for r in rows
        ]
    return [row | {"label": index % 3 > 0} for index, row in enumerate(rows)] if kind == "kto" else rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def make_config(folder, family="llama", kind="sft", rows=None, **changes):
    """A config file, with its model and data. Runs go to folder/run."""
    config = {
        "output": str(folder / "run"),
        "model": {"name": save_model(folder / "model", family, **changes)},
        "data": {"path": write_rows(folder / "rows.jsonl", rows or make_rows(kind))},
        "objective": {"kind": kind},
        "optimizer": {"lr": 0.01},
        "train": {"batch_size": 4},
    }
    if kind == "distill":
        config["objective"]["teacher"] = save_model(folder / "teacher", seed=1)
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


def read_config(path, overrides=()):
    return request.from_file(path, overrides).config


def fstep(*arguments):
    with warnings.catch_warnings(), shared_probes():  # the command changes how they are shown
        return cli.main(list(map(str, arguments)))


def train(*arguments):
    assert fstep("train", *arguments) == 0


def settings(file, output, **sections):
    """The config in `file`, with another output and with whole sections replaced."""
    return json.loads(Path(file).read_text()) | {"output": str(output)} | sections


def call(config, **arguments):
    with shared_probes():
        return api.train(config, **arguments)


def stop_at(step):
    return lambda info: Control(stop=info.step == step)


def train_in_new_process(*arguments):
    command = [sys.executable, ROOT / "scripts/train.py", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def history(run, without=TIMINGS):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in row.items() if key not in without} for row in rows]


def exported(run):
    (file,) = (run / "export").glob("*.safetensors")
    return load_file(file)


def assert_same_run(run, unbroken):
    assert history(run) == history(unbroken)
    found, expected = exported(run), exported(unbroken)
    assert found.keys() == expected.keys()
    assert all(found[name].equal(expected[name]) for name in expected)


ON_POLICY = {
    "grpo": ("objective.group_size=3", "objective.beta=0.1", "objective.minibatches=2"),
    "ppo": ("objective.epochs=2",),
    "distill": ("objective.divergence=reverse_kl",),
}


def on_policy(folder, method, family="llama", **changes):
    """The arguments of a short run that samples. The reward `low` is the share of tokens with a low id."""
    (folder / "rewards.py").write_text(
        "def low(prompts, completions, completion_ids, **columns):\n"
        "    return [sum(token < 100 for token in ids) / len(ids) for ids in completion_ids]\n"
    )
    keys = [*ON_POLICY[method], "objective.max_new_tokens=4", "eval.fraction=0.3", "train.steps=2"]
    if method != "distill":
        rewards = [f"{folder}/rewards.py:low", {"source": "length", "weight": 0.5, "options": {"target": 2}}]
        keys += [f"objective.rewards={json.dumps(rewards)}", f"objective.stop={json.dumps(list(string.ascii_letters))}"]
    return make_config(folder, family, method, **changes), *keys
