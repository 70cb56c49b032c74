"""What each trainer's keys become. The expected values are worked out by hand, from each trainer's source."""

from pathlib import Path

import pytest

from tests.convert.theirs import AXOLOTL, CHATS, LLAMA_FACTORY, SWIFT, TORCHTUNE, TRL, convert

GRPO = f"trl grpo {TRL} --reward_funcs my.checks.short --per_device_train_batch_size 8"
ALPACA = "dataset: {_component_: torchtune.datasets.alpaca_dataset}\n"
CASES = {
    "Axolotl's defaults": (
        AXOLOTL,
        {"train.batch_size": 1, "train.epochs": 1, "optimizer.lr": 0.001, "optimizer.schedule": "cosine"}
        | {"optimizer.warmup_ratio": 0.03, "data.max_length": 512, "data.truncation": "drop", "lora": None},
    ),
    "LLaMA-Factory's defaults": (
        LLAMA_FACTORY,
        {"train.batch_size": 8, "train.epochs": 3, "optimizer.lr": 5e-5, "optimizer.schedule": "linear"}
        | {"lora.rank": 8, "lora.alpha": 16, "lora.targets": None, "data.max_length": 2048, "data.chat": True},
    ),
    "TRL's defaults": (
        f"trl sft {TRL} --use_peft",
        {"train.batch_size": 8, "train.epochs": 3, "optimizer.lr": 2e-5, "optimizer.schedule": "linear"}
        | {"lora.rank": 16, "lora.alpha": 32, "lora.dropout": 0.05, "lora.targets": ["q_proj", "v_proj"]}
        | {"data.targets": "all", "data.max_length": 1024, "data.truncation": "right"},
    ),
    "ms-swift's defaults": (
        f"swift sft {SWIFT}",
        {"train.batch_size": 16, "train.epochs": 3, "optimizer.lr": 1e-4, "optimizer.weight_decay": 0.1}
        | {"optimizer.betas": [0.9, 0.95], "lora.alpha": 32, "lora.dropout": 0.05, "data.truncation": "drop"},
    ),
    "torchtune's defaults": (
        TORCHTUNE + ALPACA,
        {"optimizer.schedule": "constant", "optimizer.clip_norm": 0, "optimizer.weight_decay": 0.01}
        | {"model.name": "./model", "data.path": "tatsu-lab/alpaca", "data.targets": "all"},
    ),
    "the rate of ms-swift without an adapter": (f"swift sft {SWIFT} --tuner_type full", {"optimizer.lr": 1e-5}),
    "the rate of TRL's reward trainer": (f"trl reward {TRL}", {"optimizer.lr": 1e-4, "data.truncation": "drop"}),
    "Axolotl's batch_size": (AXOLOTL + "micro_batch_size: 2\nbatch_size: 6", {"train.batch_size": 6}),
    "a script's processes on two hosts": (
        f"n=4\nNNODES=2 NPROC_PER_NODE=$n \\\nswift sft {SWIFT} --gradient_accumulation_steps $(expr 12 / $n)",
        {"train.batch_size": 24},
    ),
    "a launcher's processes": (
        f"accelerate launch --num_processes 3 trl/scripts/sft.py {TRL}",
        {"train.batch_size": 24},
    ),
    "Megatron's names": (
        f"megatron sft {SWIFT} --global_batch_size 48 --lr 4e-5 --min_lr 1e-5 --train_iters 9 --lr_warmup_iters 2",
        {"train.batch_size": 48, "train.steps": 9, "optimizer.final_lr_ratio": 0.25, "optimizer.warmup_steps": 2},
    ),
    "steps before epochs": (f"trl sft {TRL} --max_steps 7", {"train.steps": 7, "train.epochs": None}),
    "a fraction of an epoch": (AXOLOTL + "num_epochs: 0.5", {"train.epochs": 0.5}),
    "a warm-up below one step is a share": (AXOLOTL + "warmup_steps: 0.2", {"optimizer.warmup_ratio": 0.2}),
    "transformers' constant schedule has no warm-up": (
        f"trl sft {TRL} --lr_scheduler_type constant --warmup_steps 5",
        {"optimizer.schedule": "constant", "optimizer.warmup_steps": None},
    ),
    "Axolotl's warmup_steps of 0 decides": (
        AXOLOTL + "warmup_steps: 0\nwarmup_ratio: 0.1",
        {"optimizer.warmup_ratio": 0},
    ),
    "KTO beside a loss for DPO": (LLAMA_FACTORY + "stage: kto\npref_loss: sigmoid", {"objective.kind": "kto"}),
    "a floor at the peak": (AXOLOTL + "cosine_min_lr_ratio: 1.0", {"optimizer.schedule": "constant"}),
    "TRL without a limit on length": (
        "model_name_or_path: a/b\ndataset_name: imdb\nmax_length: null",
        {"data.max_length": None, "data.path": "hf:imdb"},
    ),
    "Axolotl's train_on_inputs": (AXOLOTL + "train_on_inputs: true", {"data.targets": "all"}),
    "LLaMA-Factory's mask_history": (LLAMA_FACTORY + "mask_history: true", {"data.targets": "last"}),
    "TRL's assistant_only_loss": (f"trl sft {TRL} --assistant_only_loss", {"data.targets": "assistant"}),
    "ms-swift's loss_scale": (f"swift sft {SWIFT} --loss_scale last_round", {"data.targets": "last"}),
    "QLoRA with a pattern for targets": (
        AXOLOTL + "adapter: qlora\nload_in_4bit: true\nlora_r: 4\nlora_alpha: 2\nlora_target_modules: .*(q|v)_proj",
        {"model.quantize": "nf4", "lora.rank": 4, "lora.alpha": 2, "lora.targets": ["q_proj", "v_proj"]},
    ),
    "torchtune's targets": (
        TORCHTUNE
        + CHATS
        + "model: {_component_: a.qlora_b, lora_attn_modules: [output_proj], apply_lora_to_mlp: true}",
        {"lora.targets": ["o_proj", "gate_proj", "up_proj", "down_proj"], "model.quantize": "nf4"},
    ),
    "an adapter that goes on": (
        LLAMA_FACTORY + "adapter_name_or_path: saves/first\nlora_rank: 4",
        {"model.name": "saves/first", "lora": True, "lora.rank": None},
    ),
    "dataset_info.json": (
        LLAMA_FACTORY + "max_samples: 50",
        {"data.path.path": "data/menus.jsonl", "data.max_rows": 50}
        | {"data.path.columns.prompt": "dish", "data.path.columns.completion": "blurb"},
    ),
    "pre-training on a hub set": (
        LLAMA_FACTORY.replace("menus", "web") + "stage: pt",
        {"data.path.subset": "en", "data.path.max_rows": 7, "data.path.columns.text": "page"}
        | {"data.truncation": "split"},
    ),
    "ms-swift's subsets and rows": (
        "swift sft --model a/b --dataset 'hf::c/d:x/y#10' own.jsonl#3",
        {
            "data.path": [
                {"path": "c/d", "subset": "x", "max_rows": 5},
                {"path": "c/d", "subset": "y", "max_rows": 5},
                {"path": "own.jsonl", "max_rows": 3},
            ]
        },
    ),
    "the first rows of a local file": (
        AXOLOTL.replace("type:", "split: 'train[:9]', type:"),
        {"data.path.max_rows": 9},
    ),
    "each epoch": (
        AXOLOTL + "val_set_size: 0.1\nevals_per_epoch: 1\nsaves_per_epoch: 1",
        {"eval.fraction": 0.1, "eval.every": "epoch", "checkpoint.every": "epoch"},
    ),
    "SimPO": (
        LLAMA_FACTORY + "stage: dpo\npref_loss: simpo\npref_beta: 2\nsimpo_gamma: 0.3",
        {"objective.kind": "dpo", "objective.loss": "simpo", "objective.beta": 2, "objective.gamma": 0.3},
    ),
    "GRPO counts prompts": (
        f"{GRPO} --gradient_accumulation_steps 3 --num_generations 4 --max_prompt_length 100",
        {"train.batch_size": 6, "objective.group_size": 4, "data.max_length": 612, "optimizer.lr": 1e-6}
        | {"objective.rewards": ["my/checks.py:short"]},
    ),
    "GRPO counts rollouts": (
        f"{GRPO} --steps_per_generation 4 --num_iterations 2 --max_steps 80 --warmup_steps 16",
        {"train.batch_size": 4, "objective.minibatches": 4, "objective.epochs": 2}
        | {"train.steps": 10, "optimizer.warmup_steps": 2},
    ),
    "on-policy distillation": (
        f"swift rlhf {SWIFT} --rlhf_type gkd --teacher_model a/t --lmbda 1 --beta 1",
        {"objective.teacher": "a/t", "objective.divergence": "reverse_kl", "objective.max_new_tokens": 512},
    ),
}


@pytest.mark.parametrize(("text", "expected"), CASES.values(), ids=CASES)
def test_their_keys_become_ours(text, expected):
    ours, _ = convert(text)
    assert {key: ours.get(key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "size"),
    [
        (AXOLOTL + "micro_batch_size: 3\ngradient_accumulation_steps: 5", 60),
        (AXOLOTL + "micro_batch_size: 3\ncontext_parallel_size: 2", 6),
        (LLAMA_FACTORY, 32),
        (TORCHTUNE + CHATS + "tensor_parallel_dim: 4", 2),
        (f"NPROC_PER_NODE=2 swift sft {SWIFT} --per_device_train_batch_size 3", 24),
        (f"megatron sft {SWIFT} --num_train_epochs 1", 16),
    ],
)
def test_the_batch_is_that_of_all_gpus(text, size):
    ours, comments = convert(text, "--gpus", "4")
    assert ours["train.batch_size"] == size
    assert "--gpus" not in comments


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (AXOLOTL, "Differs: train.batch_size is that of a run on 1 GPU"),
        (AXOLOTL + "sample_packing: true\nmicro_batch_size: 4", "sample_packing: the batch was 4 packs, up to 2,048"),
        (LLAMA_FACTORY + "stage: pt", "the batch was 8 packs"),
        (TORCHTUNE + ALPACA.replace("}", ", packed: true}"), "Differs: dataset.packed: the batch was 2 packs"),
        (AXOLOTL + "roles_to_train: [user]", "Differs: roles_to_train: not carried over"),
        (AXOLOTL + "brand_new: {depth: 3}", "Differs: brand_new.depth: not carried over"),
        (AXOLOTL + "plugins: [mine.Plugin]", "Differs: plugins: no plugin is run"),
        (AXOLOTL + "lr_scheduler: rex", "To do: lr_scheduler: the rate follows fstep's cosine schedule, not rex"),
        (AXOLOTL + "val_set_size: 200", "To do: val_set_size: no rows are held out"),
        (AXOLOTL.replace("chat_template", "jeopardy"), "To do: datasets[0].type"),
        (AXOLOTL + "liger_rope: true", "Left out: liger_rope"),
        (f"trl sft {TRL}", "If the rows have a prompt and a completion"),
        (f"trl grpo {TRL} --reward_funcs accuracy_reward", "To do: reward_funcs: define or import accuracy_reward"),
        (f"MAX_PIXELS=900 swift sft {SWIFT}", "Differs: MAX_PIXELS"),
    ],
)
def test_what_is_not_carried_over_is_named_in_the_file_and_on_the_console(text, warning, capsys):
    _, comments = convert(text)
    assert warning in comments
    assert warning.partition(": ")[2] in " ".join(capsys.readouterr().err.split())


def test_a_command_overrides_the_config_that_it_names():
    Path("base.yaml").write_text(LLAMA_FACTORY + "learning_rate: 0.5\nnum_train_epochs: 2")
    ours, _ = convert("llamafactory-cli train base.yaml learning_rate=0.25")
    assert (ours["optimizer.lr"], ours["train.epochs"]) == (0.25, 2)


def test_tune_run_gives_the_gpus_and_overrides():
    Path("base.yaml").write_text(TORCHTUNE + CHATS)
    ours, _ = convert("tune run --nproc_per_node 4 full_finetune_distributed --config base.yaml optimizer.lr=0.5")
    assert (ours["optimizer.lr"], ours["train.batch_size"]) == (0.5, 8)
