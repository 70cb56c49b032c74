"""TRL's side of compare.py: `peer.py JOB` trains as the JSON file says, and logs each step as `fstep train` does."""

import dataclasses
import json
import sys
import time
from pathlib import Path
from typing import Any

import episodes
import peft
import torch
import trl
from datasets import Dataset, Image, List
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    TrainerCallback,
)
from works import odd_tokens, recorded

_TRIMMED = "{{ all if add_generation_prompt else all.rstrip() }}"


class Log(TrainerCallback):  # type: ignore[misc]
    def __init__(self, path: Path, ahead: list[float]) -> None:
        self._path, self._ahead = path, ahead

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_log(self, _: Any, state: Any, *__: Any, logs: dict[str, Any], **___: Any) -> None:
        if "loss" in logs:
            row = {key: float(logs[key]) for key in ("loss", "grad_norm")}
            row |= {"step_seconds": time.perf_counter() - self._started, "ahead": sum(self._ahead) / state.max_steps}
            row |= {"peak_memory_bytes": torch.cuda.max_memory_allocated()} if torch.cuda.is_initialized() else {}
            with self._path.open("a") as stream:
                stream.write(json.dumps(row) + "\n")


def train(job: dict[str, Any]) -> None:
    config, settings, ahead = job["config"], dict(job["settings"]), list[float]()
    kind, execution = config["objective"]["kind"], config["execution"]
    attention = settings.pop("attn_implementation", None)

    class Dpo(trl.DPOTrainer):  # type: ignore[misc]
        def _prepare_dataset(self, dataset: Any, *_: Any, **__: Any) -> Any:
            return dataset  # it holds fstep's token ids

        def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
            started = time.perf_counter()
            dataset = super()._precompute_ref_logps(*args, **kwargs)
            ahead.append(time.perf_counter() - started)
            return dataset

    class Grpo(trl.GRPOTrainer):  # type: ignore[misc]
        def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
            """It samples, for the time, and then trains on fstep's samples, so that the gradients can be compared."""
            _, *rest = super()._generate_single_turn(*args, **kwargs)
            return recorded(job["samples"], self.state.global_step), *rest

    class Agent(trl.GRPOTrainer):  # type: ignore[misc]
        turn = 0

        def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
            """It samples as many tokens as the script has, for the time, and then takes the script's."""
            scripts = [episodes.script(reader, n, self.turn % episodes.TURNS) for n in range(len(prompt_ids))]
            self.turn, length = self.turn + 1, max(map(len, scripts))
            self.generation_config.update(min_new_tokens=length, max_new_tokens=length)
            _, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
            return scripts, *rest

    examples, extra = config["train"]["batch_size"], dict[str, Any]()
    if kind == "grpo":
        group, extra = config["objective"]["group_size"], {"reward_funcs": odd_tokens}
        settings |= {"num_generations": group, "max_completion_length": config["objective"]["max_new_tokens"]}
        settings, examples = settings | {"shuffle_dataset": False}, examples * group
        if "tools" in config["objective"]:
            extra = {"reward_funcs": episodes.last_number, "tools": [episodes.tables_free]}
    else:
        settings |= {"max_length": None, "train_sampling_strategy": "sequential"}
        settings |= {"completion_only_loss": True} if kind == "sft" else {}
    if "adapter" in job and "lora" in config:
        adapter = peft.LoraConfig.from_pretrained(job["adapter"])  # the same targets
        extra["peft_config"] = dataclasses.replace(adapter, inference_mode=False)
    elif rank := config.get("lora", {}).get("rank"):
        extra["peft_config"] = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    trainer_class, config_class = {
        "sft": (trl.SFTTrainer, trl.SFTConfig),
        "dpo": (Dpo, trl.DPOConfig),
        "grpo": (Agent if "tools" in extra else Grpo, trl.GRPOConfig),
    }[kind]
    arguments = config_class(
        config["output"],
        gradient_accumulation_steps=examples // settings.get("per_device_train_batch_size", 8),
        bf16=execution["precision"] == "bf16",
        use_cpu=execution["device"] == "cpu",
        learning_rate=config["optimizer"]["lr"],
        lr_scheduler_type="constant",
        max_steps=config["train"]["steps"],
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    # As in fstep, weights that train are held in fp32, and the others in the dtype of the matmuls.
    name, frozen = config["model"]["name"], torch.bfloat16 if arguments.bf16 else torch.float32
    rows, auto, reader = Dataset.from_list(job["rows"]), AutoModelForCausalLM, AutoTokenizer.from_pretrained(name)
    if template := config["model"].get("chat_template"):
        reader.chat_template = Path(template).read_text()
    if "images" in rows.column_names:
        rows, auto = rows.cast_column("images", List(Image())), AutoModelForImageTextToText
        reader = AutoProcessor.from_pretrained(name, **config["model"]["processor"])
        # The line break after the last turn is no target for fstep.
        reader.chat_template = "{% set all %}" + reader.chat_template + "{% endset %}" + _TRIMMED
    if kind == "dpo" and "lora" not in config and not settings.get("precompute_ref_log_probs"):
        extra["ref_model"] = AutoModelForCausalLM.from_pretrained(name, dtype=frozen, attn_implementation=attention)
    dtype = frozen if "lora" in config else torch.float32
    trainer = trainer_class(
        model=auto.from_pretrained(name, dtype=dtype, attn_implementation=attention),
        args=arguments,
        train_dataset=rows,
        processing_class=reader,
        callbacks=[Log(Path(config["output"], "metrics.jsonl"), ahead)],
        **extra,
    )
    if "adapter" in job and "lora" in config:
        peft.set_peft_model_state_dict(trainer.model, peft.load_peft_weights(job["adapter"]))
    trainer.train()


if __name__ == "__main__":
    train(json.loads(Path(sys.argv[1]).read_text()))
