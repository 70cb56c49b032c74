"""Every public function and class documents its arguments, and has an example that runs."""

import doctest
import inspect
import itertools
import math
import os
import re
import warnings

import msgspec
import pytest
import torch

import fstep
from fstep.cli.init import meanings
from tests.sharing import shared_probes
from tests.surface import MADE, PINNED


def public(module):
    for name in module.__all__:
        value = getattr(module, name)
        if inspect.ismodule(value):
            yield from public(value)
        elif inspect.isfunction(value) or (inspect.isclass(value) and value.__module__.startswith("fstep")):
            yield f"{module.__name__}.{name}", value


PUBLIC = dict(public(fstep))


def arguments(function):
    return {name for name in inspect.signature(function).parameters if name != "self"}


def described(text):
    return {
        *re.findall(r"^\s*\**(\w+): \S", text, re.MULTILINE),
        *re.findall(r"\w+", " ".join(re.findall("`(.*?)`", text))),
    }


@pytest.mark.parametrize("name", PUBLIC)
def test_each_argument_and_attribute_is_described(name):
    value = PUBLIC[name]
    text = value.__doc__.partition("Example:")[0]
    members = re.findall(rf"^{re.escape(name)}\.(\w+)$", PINNED.read_text(), re.MULTILINE)
    methods = [member for member in members if inspect.isfunction(getattr(value, member, None))]
    for method in set(methods) - {"__add__", "__mul__"}:
        assert arguments(getattr(value, method)) <= described(getattr(value, method).__doc__), method
    if value.__name__ in MADE:
        assert set(members) - set(methods) <= described(text)
    elif not (getattr(value, "_is_protocol", False) or value is fstep.SplitWarning):
        fields = meanings(value) if isinstance(value, type) and issubclass(value, msgspec.Struct) else {}
        assert arguments(value) <= described(text) | fields.keys()


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    imported = {module.__name__: module for module in (fstep, itertools, math, os, torch, warnings)}
    example = doctest.DocTestParser().get_doctest(PUBLIC[name].__doc__, imported, name, None, 0)
    with shared_probes():
        failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert (failed, tried > 0) == (0, True)
