"""Does the default adapter train on this checkpoint, and is its export the model that trained?"""

import tempfile
from collections.abc import Mapping
from typing import Any

import msgspec
import peft
import torch
import transformers
from torch import Tensor

import fstep
from fstep.data import Example, Tokens
from fstep.hf import lora_targets, weights
from fstep.hf.pretrained import open_pretrained
from tests.sweeps import published
from tests.sweeps.forking import expect

FAMILIES = published.EVERY
_LONG, _SHORT = 140, 23  # the first fills a block of every layer that compresses tokens


def check(family: str, folder: str) -> None:
    published.build(family, folder)
    expect((found := fault(folder)) == "ok", found)


def fault(folder: str) -> str:
    """What is wrong with default LoRA on the tiny checkpoint in `folder`, or "ok".

    Every adapter tensor must get a gradient, and plain peft, on the class that the config names, must give the loss and
    the gradients that fstep gives. With dropout, two splits must agree. A model that fstep refuses raises InputError.
    """
    if wrong := fault_on_resume(weights.build_on_meta(open_pretrained(str(folder)), reward=False)):
        return wrong
    model, start = fstep.models.load(folder, lora=fstep.models.LoraConfig(rank=2), **published.OPTIONS)
    generator = torch.Generator().manual_seed(0)
    params = {name: param + 0.1 * torch.randn(param.shape, generator=generator) for name, param in start.items()}
    plain = _plain(folder)
    rows = [torch.randint(4, 200, (length,), generator=generator) for length in (_longest(plain), _SHORT)]
    examples = [Example((Tokens(ids.tolist(), [1] * len(ids)),), id=number) for number, ids in enumerate(rows)]
    found = _step(model, params, examples)
    if idle := [name for name, grad in found.grads.items() if not grad.norm() > 0]:
        return f"{len(idle)} of {len(params)} tensors get no gradient, such as {idle[0]}"
    with tempfile.TemporaryDirectory() as scratch:
        fstep.models.export(model, params, f"{scratch}/adapter")
        peft.PeftModel.from_pretrained(plain, f"{scratch}/adapter", is_trainable=True)
    trained = {name: weight for name, weight in plain.eval().named_parameters() if weight.requires_grad}
    if others := trained.keys() ^ params.keys():
        return f"only one of fstep and peft trains {min(others)}"
    ours, theirs = float(found.metrics["loss"] or "nan"), _loss(plain, rows)
    if not abs(theirs.item() - ours) <= 1e-5 * ours:
        return f"the loss in peft is {theirs.item():.6f}, not {ours:.6f}"
    grads = torch.autograd.grad(theirs, list(trained.values()), materialize_grads=True)
    if wrong := published.difference(found.grads, dict(zip(trained, grads, strict=True))):
        return wrong
    noisy, _ = fstep.models.load(
        folder, lora=fstep.models.LoraConfig(rank=2, dropout=0.2), recompute=True, **published.OPTIONS
    )
    wrong = published.difference(*(_step(noisy, params, examples, tokens).grads for tokens in (_SHORT, 999)))
    return f"with dropout and recomputation, between two splits, {wrong}" if wrong else "ok"


def fault_on_resume(meta: Any) -> str:
    """A run stores the ends of the default targets, and a resume gives them as `lora.targets`. They must agree."""
    for lora in (fstep.models.LoraConfig(), fstep.models.LoraConfig(dora=True)):
        default = lora_targets.choose(meta, lora)
        try:
            again = lora_targets.choose(meta, msgspec.structs.replace(lora, targets=default.ends))
        except fstep.InputError as error:
            return f"with dora = {lora.dora}, a resume is refused: {error}"
        if others := default.names ^ again.names:
            return f"with dora = {lora.dora}, only one of a run and its resume adapts {min(others)}"
    return ""


def _step(model: Any, params: Mapping[str, Tensor], examples: list[Example], tokens: int = 999) -> Any:
    state = fstep.init(params, fstep.optim.SGD(lr=0.1))
    return fstep.accumulate(fstep.objectives.sft(model)).gradient(state, model.microbatches(examples, tokens))


def _plain(folder: str) -> Any:
    named = transformers.AutoConfig.from_pretrained(folder).architectures
    kind = getattr(transformers, named[0]) if named else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def _longest(model: Any) -> int:
    try:
        _loss(model, [torch.full((_LONG,), 5)])
    except (IndexError, RuntimeError, ValueError):  # its table of positions is shorter
        return 3 * _SHORT
    return _LONG


def _loss(model: Any, rows: list[Tensor]) -> Tensor:
    logits = torch.cat([model(input_ids=ids[None], use_cache=False).logits[0, :-1] for ids in rows])
    return torch.nn.functional.cross_entropy(logits, torch.cat([ids[1:] for ids in rows]))
