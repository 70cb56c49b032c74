"""Convert every example of training that five other trainers publish, and check what decides the result.

    python -m tests.sweeps.converting --axolotl CLONE --llamafactory CLONE --trl CLONE --swift CLONE --torchtune CLONE

Each example is read a second time here, with no code of the converter's, for its batch size, its rate and the tokens
that it trains: the run's length, the longest row, the targets, the limit on rows and packing. Each must be the same in
the written file, or else a warning must name it. So must every key. Nothing in a clone is run.
"""

import argparse
import contextlib
import itertools
import math
import re
import shlex
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path

import yaml

from fstep.convert import conversion
from fstep.convert.draft import LackingError
from fstep.errors import InputError
from fstep.run.config.parsing import to_config

MANY_GPUS = 16
SWIFT_COMMAND = r"^[^#\n]*?((?:swift|megatron) (?:sft|pt|rlhf)\b|swift/cli/(?:sft|pt|rlhf))"
TRL_COMMAND = r"^[ \t]*(?:\w+=\S+ )*(?:trl|python3?|accelerate launch|torchrun) (?:.*\\\n)*.*"


def files(folder, *suffixes):
    return sorted(path for path in folder.rglob("*") if path.suffix in suffixes)


def having(paths, pattern):
    return [path for path in paths if re.search(pattern, path.read_text(), re.MULTILINE)]


def examples(trainer, clone, scratch):
    """The files that set up a training run, and not inference, an export or a launcher."""
    if trainer == "axolotl":
        return having(files(clone / "examples", ".yml", ".yaml"), r"^base_model:")
    if trainer == "llamafactory":
        return having(files(clone / "examples", ".yml", ".yaml"), r"^(do_train: true|train_dataset:)")
    if trainer == "torchtune":
        return having(files(clone / "recipes/configs", ".yaml"), r"^ *optimizer:")
    if trainer == "swift":
        configs = having(files(clone / "examples", ".yaml", ".json"), r'^ *"?(learning_rate|lr)"?:')
        return having(files(clone / "examples", ".sh"), SWIFT_COMMAND) + configs
    return having(files(clone / "examples", ".yaml"), r"^model_name_or_path:") + list(trl_snippets(clone, scratch))


def trl_snippets(clone, scratch):
    """Save the commands and the configs in TRL's docs and scripts, wherever they name a model."""
    pages = [clone / "README.md", *files(clone / "docs", ".md")]
    for page in pages + files(clone / "examples", ".py") + files(clone / "trl/scripts", ".py"):
        text = page.read_text().replace("\\\\\n", "\\\n")
        commands = [(".sh", command) for command in re.findall(TRL_COMMAND, text, re.MULTILINE)]
        blocks = [(".yaml", block) for block in re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)]
        for index, (suffix, snippet) in enumerate(commands + blocks):
            names_model = re.search(r"--model(_name_or_path)?[ =]|^model_name_or_path:", snippet, re.MULTILINE)
            if names_model and not re.search(r"vllm.serve|_eval\.py|evals?/", snippet):
                title = re.match(r"# (\w+)\.yaml", snippet)
                path = scratch / f"{page.stem}-{index}" / ((title[1] if title else "example") + suffix)
                path.parent.mkdir(exist_ok=True)
                path.write_text(snippet + "\n")
                yield path


def read(path):
    """An example's settings, its command's text, and the processes that it starts if it says."""
    text = path.read_text()
    if path.suffix != ".sh":
        return yaml.safe_load(text), path.stem, None
    text = re.sub(r"^\s*#.*\n", "", text, flags=re.MULTILINE)
    for _ in range(2):
        for name, value in re.findall(r"\b(\w+)=([\w./-]+)", text):
            text = re.sub(rf"\${name}\b|\$\{{{name}\}}", value, text)
    text = re.sub(r"\$\(expr ([\d /]+)\)", lambda match: str(divide(*map(int, match[1].split("/")))), text)
    lines = re.sub(r"\\ *\n", " ", text).splitlines()
    starting = [line for line in lines if re.search(SWIFT_COMMAND, line)]
    command = next(iter(starting or [line for line in lines if "--model" in line]))
    words = shlex.split(re.sub(r"\s#.*", "", command))
    settings = {}
    for before, word in itertools.pairwise(words):
        if word.endswith(".yaml") and before in ("sft", "pt", "rlhf", "--config"):
            settings |= yaml.safe_load(
                (Path(word) if Path(word).exists() else path.with_name(Path(word).name)).read_text()
            )
    starts = [index for index, word in enumerate(words) if word.startswith("--")]
    for start, end in zip(starts, [*starts[1:], None], strict=False):
        key, *values = words[start].split("=", 1) + words[start + 1 : end]
        value = values if len(values) > 1 else {"": True, "true": True, "false": False}.get("".join(values).lower())
        settings[key[2:].replace("-", "_")] = values[0] if value is None else value
    settings.pop("config", None)
    processes = re.findall(r"(?:NPROC_PER_NODE=|--nproc_per_node[ =]|--num_processes[ =])(\d+)", text)
    hosts = re.findall(r"(?:NNODES=|--nnodes[ =])(\d+)", text)
    gpus = int(processes[-1]) * int(hosts[-1] if hosts and "num_processes" not in text else 1) if processes else None
    return settings, command, gpus or (int(settings["num_processes"]) if "num_processes" in settings else None)


def divide(first, *others):
    return first // math.prod(others)


def number(settings, key, default=None):
    return default if settings.get(key) in (None, "None") else float(settings[key])


def duration(steps, epochs):
    return {"train.steps": steps, "train.epochs": None} if steps and steps > 0 else {"train.epochs": epochs}


def axolotl(their, _, gpus):
    sharing = number(their, "tensor_parallel_size", 1) * number(their, "context_parallel_size", 1)
    gpus = gpus or sharing * number(their, "dp_shard_size", 1) * number(their, "dp_replicate_size", 1)
    micro = number(their, "micro_batch_size", 1)
    steps = number(their, "gradient_accumulation_steps") or number(their, "batch_size", micro) // micro
    return duration(number(their, "max_steps"), number(their, "num_epochs", 1)) | {
        "train.batch_size": micro * steps * gpus / sharing,
        "optimizer.lr": number(their, "learning_rate"),
        "data.max_length": number(their, "sequence_len", 512),
        "data.targets": "all" if their.get("train_on_inputs") else "assistant",
        "packs": bool(their.get("sample_packing") or their.get("pretraining_dataset")),
    }


def llamafactory(their, _, gpus):
    splits = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    sharing = math.prod(number(their, key, 1) for key in splits)
    batch = number(their, "per_device_train_batch_size", 8) * number(their, "gradient_accumulation_steps", 1)
    is_text = their.get("stage") == "pt"
    targets = "last" if their.get("mask_history") else "assistant"
    return duration(number(their, "max_steps"), number(their, "num_train_epochs", 3)) | {
        "train.batch_size": batch * (gpus or sharing) / sharing,
        "optimizer.lr": number(their, "learning_rate", 5e-5),
        "data.max_length": number(their, "cutoff_len", 2048),
        "data.max_rows": number(their, "max_samples"),
        "data.targets": "all" if is_text or their.get("train_on_prompt") else targets,
        "packs": bool(their.get("packing", is_text) or their.get("neat_packing")),
    }


def rollout(their, update, accumulation, group, prompt):
    """What GRPO's settings come to, where a step is one rollout and the batch counts its prompts."""
    sampled = number(their, "generation_batch_size") or update / accumulation * number(their, "steps_per_generation", 0)
    sampled = max(sampled, update)
    updates = sampled / update * number(their, "num_iterations", 1)
    completion = number(their, "max_completion_length", 512)
    steps = number(their, "max_steps") or ("num_train_epochs" not in their and number(their, "train_iters"))
    return {
        "train.batch_size": sampled / number(their, "num_generations", group),
        "objective.group_size": number(their, "num_generations", group),
        "objective.max_new_tokens": completion,
        "data.max_length": prompt and prompt + completion,
    } | ({"train.steps": math.ceil(steps / updates)} if steps else {})


def trl(their, command, gpus):
    named = re.search(
        r"(?:trl |/|^)(sft|dpo|kto|reward|grpo|gspo|rloo|orpo|cpo|gkd|distillation)[\w]*(?:\.py| |$)", command
    )
    method = named[1] if named else "sft"
    accumulation = number(their, "gradient_accumulation_steps", 1)
    batch = number(their, "per_device_train_batch_size", 8) * accumulation * (gpus or 1)
    old_length = number(their, "max_seq_length", 1024)
    masked = their.get("assistant_only_loss") or their.get("completion_only_loss")
    expected = duration(number(their, "max_steps"), number(their, "num_train_epochs", 3)) | {
        "train.batch_size": batch,
        "optimizer.lr": number(their, "learning_rate", {"sft": 2e-5, "gkd": 2e-5, "reward": 1e-4}.get(method, 1e-6)),
        "data.max_length": number(their, "max_length", None if "max_length" in their else old_length),
        "data.targets": "all" if method == "sft" and not masked else "assistant",
        "packs": bool(their.get("packing")),
    }
    if method in ("grpo", "gspo", "rloo"):
        group = 2 if method == "rloo" else 8
        expected |= rollout(their, batch, accumulation, group, number(their, "max_prompt_length"))
    if method == "distillation":
        expected["data.max_length"] = number(their, "max_length")
    return expected


def swift(their, command, gpus):
    their = their | their.get("train", {})
    is_megatron = "megatron " in command or "global_batch_size" in their
    method = their.get("rlhf_type", "pt" if re.search(r"(swift|megatron) pt", command) else "sft")
    is_full = their.get("tuner_type", "full" if is_megatron else "lora") == "full"
    sharing = number(their, "sequence_parallel_size", 1)
    gpus = gpus or sharing
    micro = number(their, "per_device_train_batch_size", 1)
    accumulation = number(their, "gradient_accumulation_steps", 1 if method == "grpo" else math.ceil(16 / micro / gpus))
    batch = micro * accumulation * (gpus if method == "grpo" else gpus / sharing)
    steps = number(their, "max_steps")
    if is_megatron:
        batch = number(their, "global_batch_size", 16)
        steps = None if "num_train_epochs" in their else number(their, "train_iters")
    scale = their.get("loss_scale", {"pt": "all", "gkd": "last_round"}.get(method, "default")).split("+")[0]
    targets = {"all": "all", "last_round": "last"}.get(scale, "assistant")
    sets = their["dataset"] if isinstance(their["dataset"], list) else [their["dataset"]]
    expected = duration(steps, number(their, "num_train_epochs", 3)) | {
        "train.batch_size": batch,
        "optimizer.lr": number(their, "lr" if is_megatron else "learning_rate", 1e-5 if is_full else 1e-4),
        "data.max_length": number(their, "max_length"),
        "data.targets": targets if method in ("sft", "pt", "gkd") else "assistant",
        "packs": bool(their.get("packing")),
        "limited rows": any("#" in name for name in sets),
    }
    return expected | (rollout(their, batch, accumulation, 8, number(their, "max_length")) if method == "grpo" else {})


def torchtune(their, _, gpus):
    sharing = number(their, "tensor_parallel_dim", 1) * number(their, "context_parallel_dim", 1)
    batch = number(their, "batch_size") * number(their, "gradient_accumulation_steps", 1)
    data = their.get("dataset") or their["datasets"][0]
    return {
        "train.batch_size": batch * (gpus or sharing) / sharing,
        "train.epochs": number(their, "epochs"),
        "train.max_steps_per_epoch": number(their, "max_steps_per_epoch"),
        "optimizer.lr": number(their["optimizer"], "lr"),
        "data.max_length": number(their["tokenizer"], "max_seq_len"),
        "data.targets": "all" if data.get("train_on_input", "alpaca" in data.get("_component_", "")) else "assistant",
        "packs": bool(data.get("packed")),
    }


EXPECTED = {function.__name__: function for function in (axolotl, llamafactory, trl, swift, torchtune)}


def silent_changes(trainer, path, gpus):
    """Convert an example. Return the file's text, and what differs from the example without a warning."""
    text = conversion.to_toml(conversion.convert(path, None, gpus), path)
    config = to_config(tomllib.loads(text))
    warnings = " ".join(text.partition("\n\n")[0].replace("#  ", "").split())
    their, command, stated = read(path)
    expected = EXPECTED[trainer](their, command, gpus or stated)
    named = set(re.findall(r"\w+", " ".join(re.findall(r"#.*", text))))
    launcher = before_script(command)
    keys = [*(key for key in their if key != "train"), *their.get("train", ())]
    changes = [f"{key} is not named" for key in keys if key not in named and f"--{key}" not in launcher]
    if expected.pop("packs") != ("packs" in warnings):
        changes.append("packing")
    if expected.pop("limited rows", False) and not re.search("max_rows|no limit on its rows", warnings):
        changes.append("the limit on rows")
    if not (gpus or stated or "global_batch_size" in their or "megatron " in command) and "--gpus" not in warnings:
        changes.append("the number of GPUs")
    for key, wanted in expected.items():
        section, name = key.split(".")
        written = getattr(getattr(config, section), name)
        if written != wanted and not (key == "data.targets" and "trains only the answers" in warnings):
            changes.append(f"{key} is {written}, not {wanted}")
    return text, changes


def before_script(command):
    """The part of a command that holds the launcher's own options."""
    return command.partition(".py")[0] if ".py" in command.partition("--model")[0] else ""


def sweep(trainer, clone, scratch):
    counts = Counter()
    for path in examples(trainer, clone, scratch):
        name = path.relative_to(clone if path.is_relative_to(clone) else scratch)
        counts["examples"] += 1
        try:
            text, changes = silent_changes(trainer, path, None)
        except InputError as error:
            outcome = "lacking" if isinstance(error, LackingError) else "failed"
            counts[outcome] += 1
            print(f"{outcome}: {trainer} {name}: {str(error).removeprefix(str(path)).strip(',: ')}", file=sys.stderr)
            continue
        with contextlib.suppress(InputError):  # its groups or its splits may not suit that many
            changes += silent_changes(trainer, path, MANY_GPUS)[1]
        counts.update(["valid", *(["to do"] if "# To do" in text else []), *(["silent"] if changes else [])])
        if changes:
            print(f"silent: {trainer} {name}: {'; '.join(dict.fromkeys(changes))}", file=sys.stderr)
    return counts


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for trainer in EXPECTED:
        parser.add_argument(f"--{trainer}", type=lambda name: Path(name).absolute(), metavar="CLONE")
    rows = {}
    for trainer, clone in vars(parser.parse_args(arguments)).items():
        if clone:
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(clone):
                rows[trainer] = sweep(trainer, clone, Path(scratch))
    rows["all"] = total = sum(rows.values(), Counter())
    columns = ("examples", "lacking", "valid", "to do", "failed", "silent")
    print(f"{'':14}" + "".join(f"{column:>10}" for column in (*columns, "share")))
    for trainer, counts in rows.items():
        share = counts["valid"] / max(counts["examples"] - counts["lacking"], 1)
        print(f"{trainer:14}" + "".join(f"{counts[column]:10}" for column in columns) + f"{share:10.0%}")
    return int(total["silent"] > 0 or total["valid"] < 0.8 * (total["examples"] - total["lacking"]))


if __name__ == "__main__":
    sys.exit(main())
