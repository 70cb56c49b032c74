"""Compare fstep with a plain transformers loop on every causal language model family, at tiny size.

    python -m tests.sweeps.architectures [FAMILY ...] [--jobs N] [--verbose]

It checks SFT, DPO on pairs that share their prompts, two splits with dropout, and cached sampling. Each family is right
on one of the paths, refused, or cannot be built by transformers itself. The status is 1 if any is wrong or crashes.
"""

import argparse
import copy
import functools
import os
import sys
import tempfile
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import fstep
from fstep.data import Example, Tokens
from tests.sweeps import forking, published
from tests.sweeps.tiny_configs import VOCABULARY, tiny_config

VERDICTS = (
    "packed",
    "packed when short",
    "padded",
    "padded when short",
    "plain",
    "only without dropout",
    "refused",
    "not built",
    "wrong",
    "crashed",
)
TOLERANCE = 1e-3
BETA = 0.1
UNCACHED = "it samples without a cache"
Result = tuple[str, str]
Tensors = dict[str, Tensor]
Step = tuple[float, Tensors]
"""A loss and its gradient."""


def examples() -> list[Example]:
    """Ragged, with shared prefixes. The long ones are longer than every window, and the short ones shorter."""
    generator = np.random.default_rng(0)
    stem, a, b, c = (generator.integers(4, VOCABULARY - 32, length).tolist() for length in (26, 19, 7, 13))
    rows = [(stem + a, 20), (c, 1), (stem + b, 28), (stem[:6] + c[:9], 3)]
    return [
        Example((Tokens(ids, np.arange(len(ids)) >= start),), id=number) for number, (ids, start) in enumerate(rows)
    ]


def build(family: str, folder: str) -> Any:
    """The saved model, as transformers loads it."""
    torch.manual_seed(0)
    config = tiny_config(family)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():  # gates that start at zero would hide what they gate
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    config.save_pretrained(folder)  # where the model kept only its text part
    published.tokenizer().save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def pairs() -> list[Example]:
    """Each prompt is shared by its pair's sides, and the first one's beginning by both pairs."""
    first, stranger, third, fourth = (example.sequences[0].ids.tolist() for example in examples())
    rows = [(first[:26], first[26:], third[26:]), (fourth[:8], fourth[8:], stranger[:2])]
    return [
        Example(tuple(Tokens(prompt + side, [0] * len(prompt) + [1] * len(side)) for side in sides), id=number)
        for number, (prompt, *sides) in enumerate(rows)
    ]


def _logits(peer: Any, ids: Sequence[int]) -> Tensor:
    logits: Tensor = peer(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0]
    return logits


def _logprobs(peer: Any, rows: Sequence[Example]) -> list[Tensor]:
    """Of each sequence's targets."""
    found = []
    for sequence in (sequence for example in rows for sequence in example.sequences):
        ids = sequence.ids.tolist()
        every = -functional.cross_entropy(_logits(peer, ids)[:-1], torch.tensor(ids[1:]), reduction="none")
        found.append(every[torch.tensor(sequence.weights[1:]) > 0])
    return found


def _backward(peer: Any, loss: Tensor) -> Step:
    if not loss.isfinite():
        raise ValueError("its loss is not finite")
    trained = {name: weight for name, weight in peer.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
    return loss.item(), dict(zip(trained, grads, strict=True))


def plain_sft(peer: Any) -> Step:
    return _backward(peer, -torch.cat(_logprobs(peer, examples())).mean())


def plain_dpo(peer: Any, reference: Tensors) -> Step:
    with torch.no_grad():
        (before := copy.deepcopy(peer)).load_state_dict(reference, strict=False)
        theirs = torch.stack([each.sum() for each in _logprobs(before, pairs())])
    chosen, rejected = (torch.stack([each.sum() for each in _logprobs(peer, pairs())]) - theirs).view(-1, 2).T
    return _backward(peer, -functional.logsigmoid(BETA * (chosen - rejected)).mean())


@torch.no_grad()
def looks_ahead(peer: Any) -> bool:
    first, second = (_logits(peer, examples()[n].sequences[0].ids.tolist())[:6] for n in (0, 3))
    return not torch.allclose(first, second, atol=TOLERANCE * first.abs().max().item())


def fstep_step(model: Any, params: Tensors, tokens: int, reference: Tensors | None = None) -> Step:
    """Of SFT, or of DPO against `reference`."""
    objective = fstep.objectives.dpo(model, reference, beta=BETA) if reference else fstep.objectives.sft(model)
    batches = model.microbatches(pairs() if reference else examples(), tokens)
    found = fstep.accumulate(objective).gradient(fstep.init(params, fstep.optim.SGD(lr=0.1)), batches)
    return float(found.metrics["loss"] or "nan"), dict(found.grads)


def difference(found: Step, loss: float, grads: Tensors) -> str:
    """What differs, if anything."""
    if not abs(found[0] - loss) <= 1e-5 * loss:
        return f"the loss is {found[0]:.6f}, not {loss:.6f}"
    grads = {name: grad for name, grad in grads.items() if name in found[1] or grad.any()}  # fstep holds no tower
    if others := found[1].keys() ^ grads.keys():
        return f"only one of them trains {min(others)}"
    return published.difference(found[1], grads)


def judge(family: str, verbose: bool = False) -> Result:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        stage = "not built"
        try:
            peer = build(family, folder)
            stage = "crashed"
            model, params = fstep.models.load(folder, device="cpu", dropout=False, router_balance=0.0)
            stage = "not built"
            expected = plain_sft(peer)
            stage = "crashed"
            return _compare(folder, model, params, peer, expected)
        except fstep.InputError as error:
            return "refused", str(error).replace(folder, "FOLDER")
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            return stage, traceback.format_exc(-4) if verbose else f"{error!r:.160} in {frame.name}:{frame.lineno}"


def _compare(folder: str, model: Any, params: Tensors, peer: Any, expected: Step) -> Result:
    if looks_ahead(peer):
        return "wrong", "it looks ahead, and was accepted"
    if fault := difference(fstep_step(model, params, 999), *expected):
        return "wrong", f"{model.path}: {fault}"
    reference = {name: 0.9 * weight for name, weight in params.items()}
    if fault := difference(fstep_step(model, params, 999, reference), *plain_dpo(peer, reference)):
        return "wrong", f"{model.path}: in DPO, {fault}"
    if fault := _sampling_fault(model, params, peer):
        return "wrong", f"{model.path}: {fault}"
    # As a run would load it, with its own dropout and balancing. No peer draws those masks, so splits are compared.
    try:
        noisy, params = fstep.models.load(folder, device="cpu", recompute=True)
    except fstep.InputError as error:
        return "only without dropout", str(error)
    if fault := difference(fstep_step(noisy, params, 50), *fstep_step(noisy, params, 999)):
        return "wrong", f"{noisy.path}, with dropout and recomputation: between two splits, {fault}"
    can, (path, _, reason) = model.capabilities, model.path.partition(" (")
    notes = [reason.removesuffix(")"), "" if can.own_cache or (can.packed and not can.pads) else UNCACHED]
    return path.split()[0] + " when short" * ("up to" in path), "; ".join(filter(None, notes))


@torch.no_grad()
def _sampling_fault(model: Any, params: Tensors, peer: Any) -> str:
    """Each greedy token must be the likeliest by the peer, which has no cache. Some cross a window's edge."""
    prompts = [example.sequences[0].ids[:n].tolist() for example, n in zip(examples(), (17, 11, 9, 1), strict=True)]
    found = fstep.models.sample(model, params, prompts, 2, fstep.models.Decoding(8, temperature=0), fstep.Key(0))
    for prompt, (_, tokens) in zip(prompts, found, strict=True):
        for at, token in enumerate(tokens):
            logits = _logits(peer, prompt + tokens[:at])[-1, : model.info.vocab_size]
            if logits.max() - logits[token] > 1e-4:
                return f"sampled token {at} after a prompt of {len(prompt)} is not the likeliest"
    return ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("families", nargs="*", metavar="FAMILY", help="a model_type (default: all)")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="the families to run at once")
    parser.add_argument("--verbose", action="store_true", help="show tracebacks")
    arguments = parser.parse_args()
    if unknown := set(arguments.families) - MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.keys():
        parser.error(f"transformers {transformers.__version__} has no causal language model {min(unknown)}")
    found: dict[str, list[str]] = {verdict: [] for verdict in VERDICTS}
    uncached = []
    families = arguments.families or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    for family, (verdict, reason) in forking.sweep(
        functools.partial(judge, verbose=arguments.verbose), families, arguments.jobs
    ):
        print(f"{family:26} {verdict:18} {reason}", file=sys.stderr, flush=True)
        found[verdict].append(family)
        uncached += [family] * (UNCACHED in reason)
    print(f"transformers {transformers.__version__}\n\n| result | count | families |\n|---|---|---|")
    for verdict, names in found.items():
        print(f"| {verdict} | {len(names)} | {', '.join(sorted(names))} |")
    print(f"\nThese sample without a cache: {', '.join(sorted(uncached)) or 'none'}.")
    return int(bool(found["wrong"] or found["crashed"]))


if __name__ == "__main__":
    sys.exit(main())
