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
RANKS = {layout: ranks for layout, (ranks, _) in _LAYOUTS.items()}
FEATURES = {
    "objective": dict.fromkeys(("sft", "dpo", "kto", "reward", "distill", "grpo", "ppo", "own head"), ()),
    "model": dict.fromkeys(("dense", "hybrid", "experts"), ()),
    "rows": dict.fromkeys(("text", "pictures"), ()),
    "reading": {"stored": (), "streamed": ("data.stream=true",)},
    "episodes": dict.fromkeys(("no tools", "tools"), ()),
    "weights": {
        "full": (),
        "LoRA": ("lora.rank=4",),
        "DoRA": ("lora.rank=4", "lora.dora=true"),
        "QLoRA": ("lora.rank=4", "model.quantize=nf4"),
    },
    "optimizer": {
        "SGD": ("optimizer.kind=sgd", "optimizer.lr=0.1"),
        # At the default eps, the AdamW that takes the vectors would make a whole update of a gradient's rounding.
        "Muon": ("optimizer.kind=muon", "optimizer.lr=0.005", "optimizer.eps=1e-3"),
    },
    "layout": {layout: keys for layout, (_, keys) in _LAYOUTS.items()},
    "path": {"packed": (), "plain": ("execution.packed=false",)},
    "activations": {
        "kept": ("execution.recompute=false",),
        "recomputed": ("execution.recompute=true",),
        "in chunks": ("execution.chunked=true", "execution.offload=true"),
    },
    "compile": {"eager": (), "compiled": ("execution.compile=true",)},
    "precision": {"fp32": ("execution.precision=fp32",), "bf16": ("execution.precision=bf16",)},
    "resume": {"unbroken": (), "resumed": ()},
}
SAMPLING = ("grpo", "ppo")
_SPLIT = ("tensor parallel", "sharded x tensor parallel")
REFUSED = {
    **{(objective, "tools"): "objective.tools" for objective in FEATURES["objective"] if objective not in SAMPLING},
    **{("pictures", other): "does not work with pictures" for other in ("tools", "context parallel")},
    **{("DoRA", layout): "DoRA needs the norm of whole rows" for layout in _SPLIT},
    **{("QLoRA", layout): "cannot split 4-bit weights" for layout in _SPLIT},
    ("context parallel", "plain"): "cannot split an example",
    ("plain", "in chunks"): "cannot split an example",
}


def case_of(*values):
    """A value for each feature: the one that is given, or else its first."""
    assert set(values) <= {value for known in FEATURES.values() for value in known}
    return tuple(next(value for value in (*values, *known) if value in known) for known in FEATURES.values())


def name(case):
    return "-".join([case[0], *(value for value in case[1:] if value not in case_of())])


def pairs(case):
    return set(itertools.combinations(case, 2))


# Each value once. In bf16 another CPU may break a tie in sampling the other way, so no case here samples in it.
QUICK = [
    case_of("sft", "compiled"),
    case_of("dpo", "LoRA", "sharded x tensor parallel"),
    case_of("kto", "streamed", "shard groups", "plain"),
    case_of("reward", "DoRA", "replicated", "recomputed", "bf16"),
    case_of("distill", "experts", "context parallel", "in chunks"),
    case_of("grpo", "tools", "QLoRA"),
    case_of("ppo", "Muon", "tensor parallel", "resumed"),
    case_of("own head", "hybrid", "pictures", "sharded"),
]
# Each value once more. Every rank traces for itself, so what is slow to trace goes with few ranks.
COMPILED = [
    case_of("sft", "sharded x tensor parallel", "compiled"),
    case_of("dpo", "tensor parallel", "in chunks", "compiled"),
    case_of("kto", "streamed", "replicated", "plain", "compiled", "bf16"),
    case_of("reward", "shard groups", "compiled"),
    case_of("distill", "Muon", "context parallel", "compiled", "resumed"),
    case_of("grpo", "experts", "tools", "QLoRA", "compiled"),
    case_of("ppo", "pictures", "DoRA", "compiled"),
    case_of("sft", "hybrid", "compiled"),
    case_of("own head", "LoRA", "sharded", "recomputed", "compiled"),
]
_EAGER = list((FEATURES | {"compile": ["eager"]}).values())


def _completed(cases):
    """`cases`, and then as many as it takes to hold every pair of values that is not refused."""
    every = [pair for a, b in itertools.combinations(_EAGER, 2) for pair in itertools.product(a, b)]
    cases, generator = list(cases), random.Random(0)
    missing = set(every).difference(REFUSED, *map(pairs, cases))

    def worth(case):
        fragile = "bf16" in case and case[0] in SAMPLING
        return -len(pairs(case) & REFUSED.keys()), len(pairs(case) & missing) - 3 * fragile

    while missing:
        wanted = next(pair for pair in every if pair in missing)
        case = case_of(*wanted, *["grpo"] * ("tools" in wanted))
        for at in generator.sample(range(len(case)), len(case)):
            if case[at] not in wanted:
                case = max(((*case[:at], value, *case[at + 1 :]) for value in _EAGER[at]), key=worth)
        cases.append(case)
        missing -= pairs(case)
    return cases


def _drawn(generator):
    while True:
        case = tuple(generator.choice(list(values)) for values in _EAGER)
        if not pairs(case) & REFUSED.keys():
            yield case


PAIRS = _completed(QUICK + COMPILED)
SAMPLE = list(itertools.islice(_drawn(random.Random(1)), 20))


def table():
    """For docs/support.md."""
    lines = ["| feature | values | refused with |", "|---|---|---|"]
    for feature, values in FEATURES.items():
        refusals = {value: [b if a == value else a for a, b in REFUSED if value in (a, b)] for value in values}
        cell = "; ".join(f"{value}: {', '.join(others)}" for value, others in refusals.items() if others)
        lines.append(f"| {feature} | {', '.join(values)} | {cell or 'nothing'} |")
    return "\n".join(lines)
