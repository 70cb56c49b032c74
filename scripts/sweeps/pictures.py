"""Train every image-text-to-text family of transformers on pictures, at tiny size, and compare with a plain loop.

    python scripts/sweep.py pictures [FAMILY ...] [--jobs N] [--verbose]

The rows have the same words with different pictures, one picture with different words, two pictures, and none. The
towers train too. Greedy sampling must draw the tokens that the model's own forward prefers.
"""

import torch
from transformers import CONFIG_MAPPING

import fstep
from fstep.models.forward.features import alone
from fstep.models.loading.supported import check_config
from sweeps import published, seeing
from sweeps.forking import NotBuiltError, expect

FAMILIES = seeing.FAMILIES


def check(family: str, folder: str) -> str | None:
    try:
        check_config(CONFIG_MAPPING[family](), family, "model.name", trust=False)
        seeing.save(family, folder)
        peer = seeing.Peer(folder)
        if not peer.sft().isfinite():
            raise ValueError("its loss is not finite")
    except fstep.InputError:
        raise
    except Exception as error:
        raise NotBuiltError(repr(error)) from error
    model, params = fstep.models.load(folder, train_vision="all", **published.OPTIONS)
    most = len(model.capabilities.seeing().processor.sample.media)  # rows with more are refused
    loss, rows = peer.sft(most), [row for row in seeing.chats() if len(row["images"]) <= most]
    microbatches = model.microbatches(fstep.data.load(rows, model.tokenizer), 100_000)
    found = fstep.accumulate(fstep.objectives.sft(model)).gradient(
        fstep.init(params, fstep.optim.SGD(0.1)), microbatches
    )
    ours = float(found.metrics["loss"])
    expect(abs(ours - loss.item()) <= 1e-5 * loss.item(), f"the loss is {ours:.6f} here, and {loss.item():.6f} there")
    name, worst = max(peer.errors(loss, found.grads), key=lambda pair: pair[1])
    expect(worst <= 1e-3, f"the gradient of {name} is off by {worst:.1e}")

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
    return None if model.capabilities.packs([example]) else model.path
