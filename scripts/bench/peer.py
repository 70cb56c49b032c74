"""TRL's side of compare.py: `peer.py JOB` trains as the JSON file says, and logs each step as `fstep train` does."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import episodes
import peft
import trl
from datasets import Image, List
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

from fstep.gpu_check import trl_peer

_TRIMMED = "{{ all if add_generation_prompt else all.rstrip() }}"


class Agent(trl.GRPOTrainer):  # type: ignore[misc]
    turn = 0

    def _generate_single_turn(self, prompt_ids: list[list[int]], *args: Any, **kwargs: Any) -> Any:
        """It samples as many tokens as the script has, for the time, and then takes the script's."""
        turn = self.turn % episodes.TURNS
        scripts = [episodes.script(self.processing_class, n, turn) for n in range(len(prompt_ids))]
        self.turn += 1
        length = max(map(len, scripts))
        self.generation_config.update(min_new_tokens=length, max_new_tokens=length)
        _, *rest = super()._generate_single_turn(prompt_ids, *args, **kwargs)
        return scripts, *rest


def train(job: dict[str, Any]) -> None:
    config = job["config"]
    name = config["model"]["name"]
    trainer_class, arguments = trl_peer.trainer(job)
    auto = AutoModelForCausalLM
    reader = AutoTokenizer.from_pretrained(name)
    if "tools" in config["objective"]:
        trainer_class = Agent
        arguments |= {"reward_funcs": episodes.last_number, "tools": [episodes.tables_free]}
    if template := config["model"].get("chat_template"):
        reader.chat_template = Path(template).read_text()
    if "images" in arguments["train_dataset"].column_names:
        arguments["train_dataset"] = arguments["train_dataset"].cast_column("images", List(Image()))
        auto = AutoModelForImageTextToText
        reader = AutoProcessor.from_pretrained(name, **config["model"]["processor"])
        # The line break after the last turn is no target for fstep.
        reader.chat_template = "{% set all %}" + reader.chat_template + "{% endset %}" + _TRIMMED
    arguments |= trl_peer.models(job, auto)
    if "adapter" in job:
        adapter = peft.LoraConfig.from_pretrained(job["adapter"])
        arguments["peft_config"] = dataclasses.replace(adapter, inference_mode=False)
    trl_peer.train(trainer_class(processing_class=reader, **arguments), job)


if __name__ == "__main__":
    train(json.loads(Path(sys.argv[1]).read_text()))
