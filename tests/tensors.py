"""Seeded tensors, and an output with its gradients."""

import torch


def drawn(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def with_gradients(output, inputs, upstream):
    return [output, *torch.autograd.grad(output, [x for x in inputs if x.requires_grad], upstream)]
