"""Where a step's time goes on a CPU: `parts.py SFT_ROWS PAIRS`, with the files of compare.py.

Each kernel is timed where it is called, without the kernels that it calls. The second step is the one that counts.
"""

import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from fstep.cli import process

process.keep_freed_memory()  # as the command does, before torch is imported

import fstep  # noqa: E402
from fstep.kernels import decoding, head, linear, matmul  # noqa: E402
from fstep.kernels.cpu import attention, elementwise  # noqa: E402
from fstep.kernels.cpu import linear as cpu_linear  # noqa: E402
from fstep.models import sampler  # noqa: E402

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PARTS: dict[str, list[tuple[Any, str]]] = {
    "The weights' matmuls": [(matmul, "blas onednn in_bf16")],
    "Attention": [(attention, "attend forward backward"), (decoding, "attend_on_cpu")],
    "Norms, gates and rotations": [(elementwise, "rms_norm rotate gate _gated backward")],
    "Adapters, and the rest of the linear maps": [(cpu_linear, "linear backward"), (linear, "backward")],
    "The head's softmax, or drawing tokens": [(head, "forward backward"), (sampler, "draw")],
    "Clipping and AdamW": [(fstep, "apply")],
}
spent: Counter[str] = Counter()
running = ["Python, residuals, embeddings and the gradient's norm"]


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        running.append(part)
        started = time.perf_counter_ns()
        result = function(*args, **kwargs)
        taken = time.perf_counter_ns() - started
        spent[running.pop()] += taken
        spent[running[-1]] -= taken
        return result

    return call


def watch(part: str, module: Any, names: Sequence[str]) -> None:
    """Time the functions of these names in `module`, and the static ones in its own classes."""
    for name in names:
        if hasattr(module, name):
            setattr(module, name, timed(part, getattr(module, name)))
        for kind in (x for x in vars(module).values() if isinstance(x, type) and x.__module__ == module.__name__):
            if isinstance(vars(kind).get(name), staticmethod):
                setattr(kind, name, staticmethod(timed(part, getattr(kind, name))))


def shares(work: str, path: str) -> dict[str, float]:
    model, params = fstep.models.load(MODEL, lora=fstep.models.LoraConfig(rank=8) if work == "LoRA" else None)
    kind: Any = {"DPO": "pair", "sampling": "prompt"}.get(work, "sequence")
    examples = fstep.data.load(path, model.tokenizer, kinds=(kind,))[:8]
    objective = fstep.objectives.dpo(model, params) if work == "DPO" else fstep.objectives.sft(model)
    step = fstep.accumulate(objective)
    state = fstep.init({name: param.clone() for name, param in params.items()}, fstep.optim.AdamW(lr=1e-6))
    for _ in range(2):
        spent.clear()
        started = time.perf_counter_ns()
        if work == "sampling":
            prompts = [example.sequences[0] for example in examples[:4]]
            fstep.models.sample(model, params, prompts, 8, fstep.models.Decoding(32), fstep.Key(0))
        else:
            state = fstep.apply(state, step.gradient(state, model.microbatches(examples)), donate=True)
        spent[running[0]] += time.perf_counter_ns() - started
    return {part: taken / spent.total() for part, taken in spent.items()} | {"": spent.total() / 1e9}


def main(rows: str, pairs: str) -> None:
    process.quieten_libraries()
    for part, modules in PARTS.items():
        for module, names in modules:
            watch(part, module, names.split())
    columns = {work: shares(work, pairs if work == "DPO" else rows) for work in ("SFT", "LoRA", "DPO", "sampling")}
    print("| part | " + " | ".join(columns) + " |\n" + "|---" * (len(columns) + 1) + "|")
    for part in (*PARTS, running[0]):
        print(f"| {part} | " + " | ".join(f"{column.get(part, 0):.0%}" for column in columns.values()) + " |")
    print("| The whole, s | " + " | ".join(f"{column['']:.1f}" for column in columns.values()) + " |")


if __name__ == "__main__":
    main(*sys.argv[1:])
