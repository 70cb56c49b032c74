"""A classifier in your own loop, with two weighted terms, an EMA and a resumable loader.

python own_loop.py FOLDER STEPS trains up to STEPS. Run it again with more, and it ends as one unbroken run would.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import fstep
from fstep import Loss, Sum

folder, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
x = torch.randn(100, 8)
labels = torch.where(torch.rand(100) < 0.6, (x[:, 0] > 0).long(), -1)  # -1: this row has no label
params, call = fstep.functional(nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 2)))


def loss_fn(params, ids, context):
    logits = call(params, x[ids], key=context.key, ids=ids)
    with torch.no_grad():
        steady = call(context.extra["ema"], x[ids], ids=ids)
    known = labels[ids] >= 0
    fit = Sum(nn.functional.cross_entropy(logits[known], labels[ids][known], reduction="sum"), known.sum())
    consistency = Sum((logits - steady).square().sum(), len(ids))
    right = Sum((logits.argmax(1) == labels[ids]).sum(), known.sum())
    return Loss({"fit": fit, "consistency": 0.1 * consistency}, metrics={"accuracy": right})


step = fstep.accumulate(loss_fn)
state = fstep.load(folder) if folder.exists() else fstep.init(params, fstep.optim.AdamW(0.01), extra={"ema": params})
while state.step < steps:
    epoch = state.cursor.epoch
    shuffling = fstep.Key(state.seed).fold("epoch", epoch).generator()
    loader = StatefulDataLoader(range(len(x)), batch_size=16, shuffle=True, generator=shuffling)
    if state.cursor.window:
        loader.load_state_dict(state.extra["loader"])
    for ids in loader:
        ended = state.cursor.window + 1 == len(loader)
        state, metrics = step(state, ids.split(5), cursor=fstep.Cursor(epoch + 1, 0) if ended else None)
        ema = {name: torch.lerp(state.extra["ema"][name], p, 0.1) for name, p in state.params.items()}
        state = state.with_extra({"ema": ema, "loader": loader.state_dict()})
        print(metrics)
        if state.step == steps:
            break
fstep.save(state, folder)
