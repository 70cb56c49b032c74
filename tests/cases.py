"""Choosing the cases of a matrix that the quick suite runs. `make test-full` runs them all."""

import itertools

import pytest


def full(*values):
    return pytest.param(*values, marks=pytest.mark.full)


def in_turn(*axes):
    """Every combination of the axes. The quick ones go along a diagonal, so that each value is in one of them."""
    axes = [list(axis) for axis in axes]
    quick = {tuple(n % len(axis) for axis in axes) for n in range(max(map(len, axes)))}
    return [
        (pytest.param if at in quick else full)(*(axis[n] for axis, n in zip(axes, at, strict=True)))
        for at in itertools.product(*(range(len(axis)) for axis in axes))
    ]
