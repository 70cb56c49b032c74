"""Fine-tune a small model, and show its answers to unseen prompts before and after. Arguments go to `fstep train`."""

import json
import sys
from pathlib import Path
from typing import Any

import fstep
from fstep.cli import main as cli
from fstep.run.request import from_file

CONFIG = "scripts/configs/demo.toml"
UNSEEN = Path("scripts/data/bookings_unseen.jsonl")


def answers(name: str, prompts: list[Any]) -> list[str]:
    model, params = fstep.models.load(name)
    tokenizer = model.tokenizer
    ids = tokenizer.apply_chat_template(prompts, add_generation_prompt=True, return_dict=False)
    greedy = fstep.models.Decoding(max_new_tokens=40, temperature=0, stop={tokenizer.eos_token_id})
    groups = fstep.models.sample(model, params, ids, 1, greedy, fstep.Key(0))
    return [" ".join(tokenizer.decode(tokens, skip_special_tokens=True).split()) for (tokens,) in groups]


def main(overrides: list[str]) -> int:
    chats = [json.loads(line)["messages"] for line in UNSEEN.read_text().splitlines()]
    prompts = [chat[:-1] for chat in chats]
    wanted = [chat[-1]["content"] for chat in chats]
    print(f"The task: {chats[0][0]['content']}\n", flush=True)
    if status := cli.main(["train", CONFIG, *overrides]):
        return status
    config = from_file(CONFIG, overrides).config
    before, after = (answers(name, prompts) for name in (config.model.name, f"{config.output}/export"))
    for prompt, old, new in zip(prompts, before, after, strict=True):
        print(f"\nprompt  {prompt[-1]['content']}\nbefore  {old}\nafter   {new}")
    right = [sum(map(str.__eq__, given, wanted)) for given in (before, after)]
    print(f"\nExactly right: {right[0]} of {len(chats)} before, {right[1]} of {len(chats)} after.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
