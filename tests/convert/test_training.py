"""Converted configs train a tiny model as they are written."""

import json
from pathlib import Path

import pytest

from tests.convert.theirs import AXOLOTL, CHATS, LLAMA_FACTORY, SWIFT, TORCHTUNE, TRL, convert
from tests.families import save_model
from tests.runs import make_rows, train, write_rows

full = pytest.mark.full
LORA = "adapter: lora\nlora_r: 2\nlora_alpha: 4\nlora_target_linear: true\nloraplus_lr_ratio: 4\n"
PAIRS = "type: chat_template.default, field_messages: talk, field_chosen: good, field_rejected: bad"
GRPO = "--reward_funcs rewards.short --num_generations 2 --max_completion_length 4 --steps_per_generation 2"


def write_data():
    """Twelve rows in each form."""
    rows = make_rows(count=12)
    asked = [{"role": "user", "content": row["prompt"]} for row in rows]
    answers = [{"role": "assistant", "content": row["completion"].strip()} for row in rows]
    chats = [{"messages": [*turns]} for turns in zip(asked, answers, strict=True)]
    bad = {"role": "assistant", "content": "the end"}
    Path("data").mkdir()
    write_rows(Path("chats.jsonl"), chats)
    write_rows(Path("data/menus.jsonl"), [{"dish": row["prompt"], "blurb": row["completion"]} for row in rows])
    votes = [{"talk": chat["messages"][:1], "good": chat["messages"][1], "bad": bad} for chat in chats]
    write_rows(Path("data/votes.jsonl"), votes)
    Path("splits").mkdir()
    write_rows(Path("splits/train.jsonl"), chats)
    write_rows(Path("splits/test.jsonl"), chats[:6])
    Path("rewards.py").write_text("def short(completion_ids):\n    return [sum(ids) % 3 for ids in completion_ids]\n")


@pytest.mark.parametrize(
    ("text", "steps", "first_rate"),
    [
        (LLAMA_FACTORY + "per_device_train_batch_size: 4\nmax_samples: 8\nnum_train_epochs: 1.5", 3, 5e-5),
        pytest.param(LLAMA_FACTORY.replace("menus", "votes") + "stage: dpo", 6, 5e-5, marks=full),
        pytest.param(AXOLOTL + LORA + "micro_batch_size: 2\ngradient_accumulation_steps: 3", 2, 1e-3, marks=full),
        pytest.param(
            AXOLOTL.replace("chats.jsonl, type: chat_template", f"data/votes.jsonl, {PAIRS}") + "rl: dpo\nmax_steps: 2",
            2,
            1e-3,
            marks=full,
        ),
        pytest.param(TORCHTUNE + CHATS + "gradient_accumulation_steps: 2", 3, 3e-4, marks=full),
        pytest.param(f"swift sft {SWIFT}#4 --deepspeed zero3 --split_dataset_ratio 0.25", 3, 1e-4, marks=full),
        pytest.param(f"trl sft {TRL.replace('chats.jsonl', 'splits')} --eval_strategy epoch", 6, 2e-5, marks=full),
        pytest.param(f"trl grpo {TRL} {GRPO} --max_steps 4", 2, 1e-6, marks=full),
    ],
)
def test_a_converted_config_trains_for_their_steps_at_their_rate(text, steps, first_rate):
    save_model(Path("model"), "llama")
    write_data()
    convert(text)
    train("ours.toml", "data.max_length=64")  # their defaults are over the tiny model's context
    rows = [json.loads(line) for line in Path("runs/theirs/metrics.jsonl").read_text().splitlines()]
    rates = [row["lr"] for row in rows if "lr" in row]
    assert len(rates) == steps
    assert rates[0] == pytest.approx(first_rate)
