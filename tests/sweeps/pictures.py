"""Train every image-text-to-text family of transformers on pictures, at tiny size, and compare with a plain loop.

    python -m tests.sweeps pictures [FAMILY ...] [--jobs N] [--verbose]

The rows have the same words with different pictures, one picture with different words, two pictures, and none. The
towers are frozen once and train once. Greedy sampling must draw the tokens that the model's own forward prefers.
"""

from typing import Any

import torch
from transformers import CONFIG_MAPPING

import fstep
from fstep.hf.pretrained import check_config, why_no_pictures
from fstep.models.capabilities import alone
from tests.sweeps import published, seeing
from tests.sweeps.forking import NotBuiltError, expect

FAMILIES = seeing.FAMILIES


def check(family: str, folder: str) -> str | None:
    _refuse_by_config(family, folder)
    try:
        seeing.save(family, folder)
        peer = seeing.Peer(folder)
        if not peer.sft(most=1).isfinite():
            raise ValueError("its loss is not finite")
    except Exception as error:
        if isinstance(error, fstep.InputError) and not error.__cause__:  # the processor opens, and has no such token
            fstep.models.load(folder, pictures=True, **published.OPTIONS)
        raise NotBuiltError(repr(error)) from error
    plain = []
    for options in (
        {**published.OPTIONS, "dropout": None, "pictures": True},
        published.OPTIONS | {"train_vision": "all"},
    ):
        model, params = fstep.models.load(folder, **options)
        most = len(model.capabilities.seeing().processor.sample.media)  # rows with more are refused
        plain.append(_check_gradient(model, params, peer, most))
    _check_sampling(model, params, most)
    return next(filter(None, plain), None)


def _refuse_by_config(family: str, folder: str) -> None:
    """A family of a kind that fstep does not train must be refused in a folder with no weights and no processor."""
    config = CONFIG_MAPPING[family]()
    if hasattr(config, "image_token_id"):  # some defaults leave it unset
        config.image_token_id = config.image_token_id or 1
    try:
        check_config(config, family, "model.name", trust=False)
        why = why_no_pictures(config)
    except fstep.InputError as error:
        why = str(error).rpartition(family)[2]
    if why:
        config.save_pretrained(folder)
        published.tokenizer().save_pretrained(folder)
        try:
            fstep.models.load(folder, pictures=True, **published.OPTIONS)
        except fstep.InputError as error:
            expect(why in str(error), f"it is refused for another cause: {error}")
            raise


def _check_gradient(model: Any, params: Any, peer: seeing.Peer, most: int) -> str | None:
    """It gives the path, if that is not the packed one."""
    loss, rows = peer.sft(most), [row for row in seeing.chats() if len(row["images"]) <= most]
    examples = fstep.data.load(rows, model.tokenizer)
    found = fstep.accumulate(fstep.objectives.sft(model)).gradient(
        fstep.init(params, fstep.optim.SGD(0.1)), model.microbatches(examples, 100_000)
    )
    ours = float(found.metrics["loss"])
    expect(abs(ours - loss.item()) <= 1e-5 * loss.item(), f"the loss is {ours:.6f} here, and {loss.item():.6f} there")
    name, worst = max(peer.errors(loss, found.grads), key=lambda pair: pair[1])
    expect(worst <= 1e-3, f"the gradient of {name} is off by {worst:.1e}")
    return None if model.capabilities.packs(examples) else str(model.path)


def _check_sampling(model: Any, params: Any, most: int) -> None:
    row = seeing.pairs()[3 if most > 1 else 0]
    (example,) = fstep.data.load(
        [{"prompt": row["prompt"], "images": row["images"]}], model.tokenizer, kinds=["prompt"]
    )
    greedy = fstep.models.Decoding(3, temperature=0)
    ((drawn,),) = fstep.models.sample(model, params, example.sequences, 1, greedy, fstep.Key(0))
    (prompt,) = example.sequences
    for count, token in enumerate(drawn):  # each at its own length, by which sparse attention breaks its ties
        seen = fstep.data.Tokens([*prompt.ids, *drawn[:count]], [0] * (len(prompt) + count), prompt.media)
        with torch.no_grad():
            can, call = model.capabilities, model.forward_pass(params)
            (features,) = alone(can, call, seen, ids := torch.from_numpy(seen.ids), ids)
            best = can.logits(torch.float32, can.head_weights(call), features[-1:])[0, : model.info.vocab_size].argmax()
        expect(best == token, "sampling and the model's own forward give different tokens")
