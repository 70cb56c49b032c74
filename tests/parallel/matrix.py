"""The features that users combine, the combinations that are refused, and seeded sets of cases over the rest.

A new value takes a line in `FEATURES` or `_LAYOUTS`, and one in `REFUSED` for the values that it does not go with.
The cases follow from those.
"""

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
    "expert parallel": (2, ("execution.expert_parallel=2",)),
}
RANKS = {layout: ranks for layout, (ranks, _) in _LAYOUTS.items()}
FEATURES = {
    "objective": dict.fromkeys(("sft", "dpo", "kto", "reward", "distill", "grpo", "ppo", "own head"), ()),
    "model": dict.fromkeys(("dense", "hybrid", "experts"), ()),
    "rows": dict.fromkeys(("text", "pictures"), ()),
    "reading": {"stored": (), "streamed": ("data.stream=true",)},
    "episodes": dict.fromkeys(("no tools", "tools", "agent"), ()),
    "rollouts": {"no lag": (), "lag": ("objective.lag=1",)},
    "weights": {
        "full": (),
        "LoRA": ("lora.rank=4",),
        "DoRA": ("lora.rank=4", "lora.dora=true"),
        "QLoRA": ("lora.rank=4", "model.quantize=nf4"),
    },
    "optimizer": {
        "SGD": ("optimizer.kind=sgd", "optimizer.lr=0.1"),
        "Muon": ("optimizer.kind=muon", "optimizer.lr=0.005"),
    },
    "layout": {layout: keys for layout, (_, keys) in _LAYOUTS.items()},
    "path": {"packed": (), "plain": ("execution.packed=false",)},
    "activations": {
        "kept": ("execution.recompute=false",),
        "recomputed": ("execution.recompute=true",),
        "in chunks": ("execution.chunked=true", "execution.offload=true"),
    },
    "compile": {"eager": (), "compiled": ("execution.compile=true",)},
    "precision": {name: (f"execution.precision={name}",) for name in ("fp32", "bf16", "fp16", "fp8")},
    "bits": {"to rounding": (), "exact": ("execution.exact=true",)},
    "output": dict.fromkeys(("folder", "object store"), ()),
    "resume": {"unbroken": (), "resumed": ()},
}
_VALUES = [value for values in FEATURES.values() for value in values]
SAMPLING = ("grpo", "ppo")
_SPLIT = ("tensor parallel", "sharded x tensor parallel")
_OF_ROLLOUTS = ("tools", "agent", "lag")


def _each(lefts, rights, words):
    """Each pair, in the order of the features, with words that its message must have."""
    return {
        tuple(sorted((left, right), key=_VALUES.index)): words.format(right=right) for left in lefts for right in rights
    }


# These objectives never sample, so they have no such key.
SENSELESS = _each(["sft", "dpo", "kto", "reward", "own head"], _OF_ROLLOUTS, "objective.{right}")
SENSELESS |= _each(["dense", "hybrid"], ["expert parallel"], "has no experts to divide")
REFUSED = {
    **_each(["distill"], _OF_ROLLOUTS, "objective.{right}"),
    **_each(["pictures"], ["tools", "agent"], "objective.{right} does not work with pictures"),
    **_each(["pictures"], ["context parallel"], "context_parallel does not work with pictures"),
    **_each(["DoRA"], _SPLIT, "DoRA needs the norm of whole rows"),
    **_each(["QLoRA"], _SPLIT, "cannot split 4-bit weights"),
    **_each(["plain"], ["context parallel", "in chunks"], "cannot split an example"),
    **_each(["fp8"], _SPLIT, "fp8 does not work with tensor_parallel"),
    **_each(["fp8"], ["plain"], "fp8 does not work with packed = false"),
    **_each(["fp8"], ["compiled"], "fp8 does not work with compile"),
    **_each(["exact"], _SPLIT, "exact cannot hold with execution.tensor_parallel"),
    **_each(["exact"], ["context parallel"], "exact cannot hold with execution.context_parallel"),
    **_each(["exact"], ["compiled"], "exact cannot hold with execution.compile"),
}
EXCLUDED = SENSELESS | REFUSED


def case_of(*values):
    """A value for each feature: the one that is given, or else its first that goes with those."""
    assert set(values) <= set(_VALUES)

    def rank(value):
        clashes = any((value, given) in EXCLUDED or (given, value) in EXCLUDED for given in values)
        return value not in values, value not in values and clashes

    return tuple(min(known, key=rank) for known in FEATURES.values())


def name(case):
    return "-".join([case[0], *(value for value in case[1:] if value not in case_of())])


def pairs(case):
    return set(itertools.combinations(case, 2))


def _can_run(case):
    """Of the three models that see, transformers has a classifier only for the hybrid."""
    has_no_class = "reward" in case and "pictures" in case and "hybrid" not in case
    return not (has_no_class or pairs(case) & EXCLUDED.keys())


def _with_every_value(cases, *beside):
    """`cases`, and one more for each value that goes with `beside` and that they lack."""
    held = {value for case in cases for value in case}
    others = [value for known in FEATURES.values() if not known.keys() & beside for value in known]
    further = [case_of(value, *beside) for value in others if value not in held]
    return cases + list(filter(_can_run, further))


QUICK = _with_every_value(
    [
        case_of("sft", "compiled"),
        case_of("dpo", "LoRA", "sharded x tensor parallel"),
        case_of("kto", "streamed", "shard groups", "plain", "fp16"),
        case_of("reward", "DoRA", "replicated", "recomputed", "bf16", "object store"),
        case_of("distill", "experts", "context parallel", "in chunks", "fp8"),
        case_of("grpo", "tools", "QLoRA", "exact"),
        case_of("ppo", "agent", "lag", "Muon", "tensor parallel", "resumed"),
        case_of("own head", "hybrid", "pictures", "sharded"),
    ]
)
# Every rank traces for itself, so what is slow to trace goes with few ranks.
COMPILED = _with_every_value(
    [
        case_of("sft", "sharded x tensor parallel", "compiled", "object store"),
        case_of("dpo", "tensor parallel", "in chunks", "compiled", "fp16"),
        case_of("kto", "streamed", "replicated", "plain", "compiled", "bf16"),
        case_of("reward", "shard groups", "compiled"),
        case_of("distill", "Muon", "context parallel", "compiled", "resumed"),
        case_of("grpo", "experts", "tools", "QLoRA", "compiled"),
        case_of("ppo", "pictures", "DoRA", "compiled"),
        case_of("grpo", "hybrid", "agent", "lag", "compiled"),
        case_of("own head", "LoRA", "sharded", "recomputed", "compiled"),
    ],
    "compiled",
)
_EAGER = [list(values) for values in (FEATURES | {"compile": ["eager"]}).values()]


def _completed(cases):
    """`cases`, and then as many as it takes to hold every pair of values that is not excluded."""
    every = [pair for a, b in itertools.combinations(_EAGER, 2) for pair in itertools.product(a, b)]
    missing = set(every).difference(EXCLUDED, *map(pairs, cases))
    cases = list(cases)
    generator = random.Random(0)

    def worth(case, at, value):
        """What `value` adds as feature number `at`. Of equals `max` takes the first, which is the cheapest to run."""
        own = [(other, value) for other in case[:at]] + [(value, other) for other in case[at + 1 :]]
        return -sum(pair in EXCLUDED for pair in own), sum(pair in missing for pair in own)

    def improved(wanted):
        case = list(case_of(*wanted))
        for at in generator.sample(range(len(case)), len(case)) * 2:
            if case[at] not in wanted:
                case[at] = max(_EAGER[at], key=lambda value: worth(case, at, value))
        return tuple(case)

    # Objectives and layouts have the most values, so their pairs set the least number of cases. Those come first.
    every.sort(key=lambda pair: not (pair[0] in FEATURES["objective"] and pair[1] in RANKS))
    while missing:
        wanted = next(pair for pair in every if pair in missing)
        tries = itertools.islice(filter(_can_run, map(improved, [wanted] * 100)), 4)
        case = max(tries, key=lambda case: len(pairs(case) & missing))
        cases.append(case)
        missing -= pairs(case)
    return cases


def _drawn(generator):
    while True:
        yield tuple(map(generator.choice, _EAGER))


PAIRS = _completed(QUICK + COMPILED)
SAMPLE = list(itertools.islice(filter(_can_run, _drawn(random.Random(1))), 20))


def table():
    """For docs/support.md. Each refusal stands in the row of its later feature."""
    lines = ["| feature | values | refused with |", "|---|---|---|"]
    for feature, values in FEATURES.items():
        by_others = {}
        for value in values:
            if others := sorted((a for a, b in REFUSED if b == value), key=_VALUES.index):
                by_others.setdefault(", ".join(others), []).append(value)
        cell = "; ".join(f"{', '.join(refused)}: {others}" for others, refused in by_others.items())
        lines.append(f"| {feature} | {', '.join(values)} | {cell} |")
    return "\n".join(lines)
