"""Runs alone, or under torchrun with any number of processes, and prints the same losses."""

import torch

import fstep

mesh = fstep.parallel.Mesh()  # the first added line
torch.manual_seed(0)
microbatches = torch.randn(100, 4).to(mesh.device).split(7)


def loss_fn(params, x):
    return fstep.Sum((x @ params["w"] - x[:, 0]).square().sum(), len(x))


step = fstep.accumulate(loss_fn)
state = fstep.init({"w": torch.zeros(4, device=mesh.device)}, fstep.optim.SGD(lr=0.1), mesh=mesh)  # and the second
for _ in range(5):
    state, metrics = step(state, microbatches)
    if mesh.rank == 0:
        print(metrics["loss"])
fstep.save(state, "checkpoint")
