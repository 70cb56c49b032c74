"""One long example on a small model, on CPU: the activations' peak and the step's time, in chunks and whole.

What must be kept is each layer's input, and one layer's keys and values with their gradients. It fails if chunks peak
over 1.25 times that, if they take over 1.4 times as long as the whole example with recomputation, or if each of two
context-parallel ranks holds over 60% of what one rank does.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import torch
from tracing import Trace
from transformers import LlamaConfig, LlamaForCausalLM

import fstep
from fstep.cli import process
from fstep.data import Example, Tokens

WIDTH = 128
KEYS = 32  # a quarter of the width, as in Llama 3, but one head saves time
VOCABULARY = 1024


def save(folder: str, layers: int, tokens: int) -> None:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 7 * WIDTH // 2, "vocab_size": VOCABULARY}
    attention = {"num_attention_heads": 1, "head_dim": KEYS, "max_position_embeddings": tokens}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **attention)).save_pretrained(folder)
    fstep.testing.tiny_model()[0].tokenizer.save_pretrained(folder)


class Step:
    def __init__(self, folder: str, tokens: int, budget: int, ranks: int = 1) -> None:
        self.mesh = mesh = fstep.parallel.Mesh(context_parallel=ranks, device="cpu")
        self.model, params = fstep.models.load(folder, recompute=True, microbatch_tokens=budget, mesh=mesh)
        self.state = fstep.init(params, fstep.optim.SGD(0.1), mesh=mesh)
        self.tokens = tokens
        self.gradient(min(tokens, 2 * ranks * budget + 2, 4096))  # the kernels prove themselves

    def gradient(self, tokens: int) -> fstep.Gradient:
        ids = torch.randint(VOCABULARY, (tokens,), generator=fstep.Key(0).generator()).tolist()
        batches = self.model.microbatches([Example((Tokens(ids, [1] * tokens),))])
        return fstep.accumulate(fstep.objectives.sft(self.model)).gradient(self.state, batches)

    def timed(self) -> tuple[float, float]:
        """The seconds, and the gradient's norm."""
        start = time.perf_counter()
        norm = self.gradient(self.tokens).norm
        return time.perf_counter() - start, norm

    def peak(self) -> int:
        """The most bytes that a rank's tensors took beside the weights. Their gradients count too."""
        with Trace(self.state.params.values()) as seen:
            self.gradient(self.tokens)
        return self.mesh.all_reduce_max(seen.peak, everyone=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("tokens", 32768), ("budget", 1024), ("layers", 16)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    asked = parser.parse_args()
    process.quieten_libraries()
    process.keep_freed_memory()
    if asked.rank_of:
        step = Step(asked.rank_of, asked.tokens, asked.budget, ranks=2)
        if (peak := step.peak()) and step.mesh.rank == 0:
            print(peak)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        save(folder, asked.layers, asked.tokens)
        chunks, whole = (Step(folder, asked.tokens, budget) for budget in (asked.budget, asked.tokens))
        (seconds, norm), (whole_seconds, whole_norm) = chunks.timed(), whole.timed()
        peak, whole_peak = chunks.peak(), whole.peak()
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
        command = [sys.executable, *launcher, *sys.argv, "--rank-of", folder]
        split = int(subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout)
    kept = 4 * asked.tokens * (asked.layers * WIDTH + 4 * KEYS)
    print("| | peak, MB | of what must be kept | seconds |\n" + "|---" * 4 + "|")
    for name, held, took in (
        ("whole, with recomputation", whole_peak, f"{whole_seconds:.0f}"),
        (f"a budget of {asked.budget:,}", peak, f"{seconds:.0f}"),
        ("the same, each of 2 context-parallel ranks", split, ""),
    ):
        print(f"| {name} | {held / 1e6:.0f} | {held / kept:.2f} | {took} |")
    print(f"Chunks take {seconds / whole_seconds:.2f} times as long. A rank of two holds {split / peak:.0%}.")
    same = abs(norm / whole_norm - 1) < 1e-3
    return int(not same or peak > 1.25 * kept or seconds > 1.4 * whole_seconds or split > 0.6 * peak)


if __name__ == "__main__":
    sys.exit(main())
