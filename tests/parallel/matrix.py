"""The features that users combine, the combinations that are refused, and seeded sets of cases over the rest."""

import itertools
import random

_SHARD, _TENSOR = "execution.shard=true", "execution.tensor_parallel=2"
_LAYOUTS = {
    "one process": (1, ()),
    "replicated": (2, ()),
    "sharded": (2, (_SHARD,)),
    "tensor parallel": (2, (_TENSOR,)),
    "sharded x tensor parallel": (4, (_SHARD, _TENSOR)),
    "context parallel": (2, ("execution.context_parallel=2",)),
    "shard groups": (4, ("execution.shard_group=2",)),
}
RANKS = {name: ranks for name, (ranks, _) in _LAYOUTS.items()}
FEATURES = {
    "objective": dict.fromkeys(("sft", "dpo", "kto", "reward", "distill", "grpo", "ppo"), ()),
    "weights": {
        "full": (),
        "LoRA": ("lora.rank=4",),
        "DoRA": ("lora.rank=4", "lora.dora=true"),
        "QLoRA": ("lora.rank=4", "model.quantize=nf4"),
    },
    "layout": {name: keys for name, (_, keys) in _LAYOUTS.items()},
    "path": {"packed": (), "plain": ("execution.packed=false",)},
    "activations": {
        "kept": ("execution.recompute=false",),
        "recomputed": ("execution.recompute=true",),
        "in chunks": ("execution.chunked=true", "execution.microbatch_tokens=8", "execution.offload=true"),
    },
    "compile": {"eager": (), "compiled": ("execution.compile=true",)},
    "precision": {"fp32": ("execution.precision=fp32",), "bf16": ("execution.precision=bf16",)},
    "resume": {"unbroken": (), "resumed": ()},
}
BOUNDS = {"fp32": 1e-3, "bf16": 0.05}
REFUSED = {
    (weights, layout): reason
    for weights, reason in (("DoRA", "DoRA needs the norm of whole rows"), ("QLoRA", "cannot split 4-bit weights"))
    for layout in ("tensor parallel", "sharded x tensor parallel")
} | dict.fromkeys([("context parallel", "plain"), ("plain", "in chunks")], "cannot split an example")
ALLOWED = [c for c in itertools.product(*FEATURES.values()) if not REFUSED.keys() & set(itertools.combinations(c, 2))]


def covering(size, cases):
    """A few of `cases` that hold every `size` values that any of them holds together. Compiled ones are slow, so they
    are taken only for what the others cannot give."""
    cases, chosen = random.Random(0).sample(cases, len(cases)), []
    parts = {case: set(itertools.combinations(case, size)) for case in cases}
    missing = set().union(*parts.values())
    while missing:
        slow = {part for part in missing if "compiled" in part}
        pool = [case for case in cases if ("compiled" in case) == bool(slow)]
        chosen.append(max(pool, key=lambda case: (len(parts[case] & slow), len(parts[case] & missing))))
        missing -= parts[chosen[-1]]
    return chosen


def _quick(case):
    """In bf16 another CPU may break a tie in sampling the other way, and compiling is slow on several ranks."""
    simple = {"sft", "full", "one process", "kept", "fp32", "unbroken"} <= {*case}
    return not ("bf16" in case and case[0] in ("grpo", "ppo")) and ("eager" in case or simple)


QUICK = covering(1, list(filter(_quick, ALLOWED)))
PAIRS = covering(2, ALLOWED)
SAMPLE = random.Random(1).sample([case for case in ALLOWED if "eager" in case], 20)


def table():
    """For docs/support.md."""
    lines = ["| feature | values | refused with |", "|---|---|---|"]
    for feature, values in FEATURES.items():
        refusals = {value: [b if a == value else a for a, b in REFUSED if value in (a, b)] for value in values}
        cell = "; ".join(f"{value}: {', '.join(others)}" for value, others in refusals.items() if others)
        lines.append(f"| {feature} | {', '.join(values)} | {cell or 'nothing'} |")
    return "\n".join(lines)
