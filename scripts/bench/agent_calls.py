"""An update on an agent's episodes, beside TRL's with each of the agent's calls as a row of its own.

The agent asks ten things in one conversation, after a long system prompt. TRL gets the very tokens of the last step's
calls, and takes SFT's loss on them, which costs no more than GRPO's. Neither side's time includes sampling.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import openai
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

import fstep
from fstep.cli.process import quieten_libraries

BOOKINGS = Path(__file__).parents[1] / "data/bookings.jsonl"
CALLS = 10
SETTINGS: dict[str, dict[str, Any]] = {
    f"batch {size}, {precision}": {"per_device_train_batch_size": size, "bf16": precision == "bf16"}
    for precision in ("fp32", "bf16")
    for size in (1, 2)
}
Row = dict[str, list[int]]


def ours(arguments: argparse.Namespace, folder: str) -> tuple[dict[str, Any], list[Row], bool]:
    """The last step's metrics and calls, and whether it ran in bf16."""
    requests = [json.loads(line)["messages"][1]["content"] for line in BOOKINGS.read_text().splitlines()]
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    system = tokenizer.decode(tokenizer.encode("\n".join(["Earlier bookings:", *requests]))[: arguments.system_tokens])
    rows: list[Row] = []
    steps: list[tuple[dict[str, Any], list[Row]]] = []

    def agent(base_url: str, api_key: str, model: str, prompt: str) -> float:
        messages: list[Any] = [{"role": "system", "content": system}]
        with openai.OpenAI(base_url=base_url, api_key=api_key) as client:
            for number in range(CALLS):
                messages.append({"role": "user", "content": f"{prompt} Is that like booking {number + 1}?"})
                answer: Any = client.chat.completions.create(
                    model=model, messages=messages, extra_body={"return_token_ids": True}
                )
                context = answer.prompt_token_ids
                tokens = answer.choices[0].token_ids
                rows.append({"input_ids": context + tokens, "completion_mask": [0] * len(context) + [1] * len(tokens)})
                messages.append(answer.choices[0].message)
        return float(sum(tokens) % 5)

    def watch(info: fstep.StepInfo) -> fstep.Control:
        steps.append((dict(info.metrics), rows.copy()))
        rows.clear()
        return fstep.Control(stop=info.step == 2)

    config = {
        "output": f"{folder}/run",
        "model": {"name": arguments.model},
        "objective": {"kind": "grpo", "agent": agent, "group_size": arguments.episodes, "max_new_tokens": 24},
        "train": {"batch_size": 1, "steps": 3},
    }
    result = fstep.train(config, data=[{"prompt": text} for text in requests[-3:]], callbacks=[watch])
    return *steps[-1], result.model.execution.precision == "bf16"


def theirs(model: str, rows: list[Row], settings: dict[str, Any], folder: str) -> float:
    """The seconds of one update on all the rows. An update on two of them warms up."""
    times = []

    class Clock(TrainerCallback):  # type: ignore[misc]
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            times.append(time.perf_counter())

        on_step_end = on_step_begin

    for part in rows[:2], rows:
        options = trl.SFTConfig(
            folder,
            max_steps=1,
            gradient_accumulation_steps=len(part) // settings["per_device_train_batch_size"],
            gradient_checkpointing=False,
            completion_only_loss=True,
            max_length=None,
            use_cpu=True,
            save_strategy="no",
            report_to=[],
            **settings,
        )
        peer = AutoModelForCausalLM.from_pretrained(model, dtype="float32")
        trl.SFTTrainer(peer, options, train_dataset=Dataset.from_list(part), callbacks=[Clock()]).train()
    return times[-1] - times[-2]


def main(arguments: argparse.Namespace) -> None:
    quieten_libraries()
    with tempfile.TemporaryDirectory(prefix="fstep-bench-") as folder:
        metrics, rows, bf16 = ours(arguments, folder)
        update = metrics["step_seconds"] - metrics["sampling_seconds"]
        tokens = sum(len(row["input_ids"]) for row in rows)
        lines = [f"| fstep | {metrics['computed_tokens']:,} | {update:.1f} | |"]
        for name in arguments.trl:
            seconds = theirs(arguments.model, rows, SETTINGS[name], folder)
            lines.append(f"| TRL, {name} | {tokens:,} | {seconds:.1f} | {seconds / update:.1f} |")
    print("| contender | tokens computed | s an update | over fstep's |", "|---" * 4 + "|", *lines, sep="\n")
    print(f"In {'bf16' if bf16 else 'fp32'}. The episodes took {metrics['sampling_seconds']:.1f} s to play.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--episodes", type=int, default=2)
    parser.add_argument("--system-tokens", type=int, default=1000)
    parser.add_argument("--trl", nargs="*", choices=SETTINGS, default=["batch 1, bf16"])
    main(parser.parse_args())
