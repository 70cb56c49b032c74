"""Five steps of GRPO against a running vLLM server, with an adapter and then with full weights.

It prints the largest difference between the server's log-probability of a sampled token and ours, for the weights at
the start and after each update, and fails above --tolerance. docs/rl.md says how to start the server.
"""

import argparse
import sys

import torch

import fstep

WAYS = {"adapter": (fstep.models.LoraConfig(), 2e-4), "weights": (None, 1e-5)}


def odd_tokens(completion_ids: list[list[int]]) -> list[float]:
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]


def largest_gap(arguments: argparse.Namespace, lora: fstep.models.LoraConfig | None, lr: float) -> float:
    model, params = fstep.models.load(arguments.model, lora=lora, precision="fp32")
    rows = [{"prompt": [{"role": "user", "content": "Name a fruit."}]}]
    prompts = list(fstep.data.load(rows, model.tokenizer, kinds=("prompt",)))
    objective = fstep.objectives.grpo(model, [odd_tokens], engine=arguments.url, group_size=4, max_new_tokens=6)
    state, step, gaps = fstep.init(params, fstep.optim.AdamW(lr=lr)), fstep.accumulate(objective), []
    for number in range(6):
        (examples,) = objective.prepare(state.params, prompts, state.key)
        batch, theirs = model.batch(examples), torch.tensor([x for e in examples for x in e.fields["sampled"]])
        with torch.no_grad():
            gap, moved = (
                (model(p, batch).logprobs().cpu() - theirs).abs().max().item() for p in (state.params, params)
            )
        print(f"| {'adapter' if lora else 'full weights'} | {number} | {gap:.1e} | {moved:.1e} |", flush=True)
        gaps.append(gap)
        state = step(state, [batch])[0] if number < 5 else state
    return max(gaps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tolerance", type=float, default=1e-3, help="for a server in fp32")
    parser.add_argument("--send", nargs="+", choices=WAYS, default=list(WAYS))
    given = parser.parse_args()
    print("| sent | updates | from our weights | from the starting weights |\n|---|---|---|---|")
    worst = max(largest_gap(given, *WAYS[way]) for way in given.send)
    sys.exit(f"FAILED: the log-probabilities differ by {worst:.1e}." if worst > given.tolerance else 0)
