"""The public surface, a line for each thing that a program may rely on. `python -m tests.surface` adds what is new."""

import functools
import inspect
import re
import typing
from pathlib import Path

import attrs
import msgspec

import fstep
from fstep.cli.arguments import parsers
from fstep.data.config import Corpus
from fstep.objectives.config import BUILT_IN, CustomConfig, RewardEntry
from fstep.run.config.sections import KINDS, Config, GroupConfig
from fstep.run.tracking import TrackedRun
from fstep.settings import Section
from tests.tokenizer import small_tokenizer

PINNED = Path(__file__).with_name("surface.txt")
# fstep makes these, so only the members that the reference lists are public.
MADE = ("Dataset", "Forest", "Gradient", "Model", "ModelInfo", "Objective", "Prediction", "Result", "Step", "StepInfo")
MADE += ("TrainState", "Actor", "Episode")
REFERENCE = (PINNED.parent.parent / "docs/reference.md").read_text()


@functools.cache
def instances():
    """Of the classes whose attributes exist only on an instance."""
    dataset = fstep.data.load([{"text": "one two"}], small_tokenizer())
    return {type(made): made for made in (dataset, fstep.data.Order(dataset, 1), fstep.parallel.Mesh())}


def parameters(name, function):
    """A line each, so that one more keyword adds a line and removes none."""
    yield name
    given = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    for place, p in enumerate(given):
        where = f"position {place}" if p.kind <= p.POSITIONAL_OR_KEYWORD else p.kind.description
        plain = p.default is None or type(p.default) in (bool, int, float, str, tuple)
        default = "" if p.default is p.empty else f", default {p.default!r}" if plain else ", optional"
        yield f"{name}({p.name}): {where}{default}"
        if typing.get_origin(p.annotation) is typing.Unpack:
            yield from (f"{name}({key}=)" for key in typing.get_args(p.annotation)[0].__annotations__)


def members(name, cls, given=()):
    """Those that the class's row in the reference lists, and the arguments `given` that it keeps as attributes."""
    (row,) = re.findall(rf"^\| [^|]*`{cls.__name__}\b[^|]*\|(.*)", REFERENCE, re.MULTILINE)
    row = re.sub(r"`(\w+)` \((`.*?`)\)", lambda m: f"`{m[1]}` " + re.sub(r"`(\w+)`", rf"`{m[1]}.\1`", m[2]), row)
    for member in sorted({*re.findall(r"`\.?(\w[\w.]*)", row), *given, "__call__", "__add__", "__mul__"}):
        outer, dot, inner = member.partition(".")
        value = next((vars(owner)[outer] for owner in cls.__mro__ if outer in vars(owner)), None)
        if dot:  # a field of a field, written as `targets` (`node`, ...)
            field = attrs.fields_dict(cls).get(outer) if attrs.has(cls) else None
            yield from [f"{name}.{member}"] * bool(field and hasattr(field.type, inner))
        elif inspect.isfunction(value):
            yield from parameters(f"{name}.{member}", value)
        elif member[0] != "_" and (value is not None or member in getattr(instances().get(cls), "__dict__", ())):
            yield f"{name}.{member}"


def names(module):
    for public in module.__all__:
        name, value = f"{module.__name__}.{public}", getattr(module, public)
        own = inspect.isclass(value) and value.__module__.startswith("fstep")
        if inspect.ismodule(value):
            yield from names(value)
        elif inspect.isfunction(value):
            yield from parameters(name, value)
        elif own and not issubclass(value, BaseException | Section):
            made = public in MADE or getattr(value, "_is_protocol", False)
            yield from [name] if made else parameters(name, value)
            yield from members(name, value, () if made else inspect.signature(value).parameters)
        else:
            yield name


def keys(prefix, section):
    for field in msgspec.inspect.type_info(section).fields:
        options = getattr(field.type, "types", [field.type])
        tables = [option.cls for option in options if isinstance(option, msgspec.inspect.StructType)]
        default = "required" if field.required else "" if field.default is msgspec.NODEFAULT else repr(field.default)
        yield f"key {prefix}{field.name} {default}".rstrip()
        yield from (f"key {prefix}{field.name} takes {v!r}" for o in options for v in getattr(o, "values", ()))
        if (prefix, field.name) == ("optimizer.", "kind"):  # a string, since it may name a user's function
            yield from (f"key optimizer.kind takes {kind!r}" for kind in KINDS)
        if tables and not prefix and field.name != "objective":
            yield from keys(f"{field.name}.", tables[0])


def surface():
    lines = [*names(fstep), *keys("", Config[BUILT_IN["sft"]])]
    lines += [f"tracker's run.{field.name}" for field in attrs.fields(TrackedRun)]
    tables = {f"objective[{kind}]": section for kind, section in (BUILT_IN | {"own": CustomConfig}).items()}
    tables |= {"objective.rewards[]": RewardEntry, "optimizer.groups[]": GroupConfig, "data.path[]": Corpus}
    lines += [line for name, section in tables.items() for line in keys(f"{name}.", section)]
    for command, parser in parsers()[1].items():
        lines += [f"command {command} {flag}" for a in parser._actions for flag in a.option_strings or [a.dest.upper()]]
    # tests/parallel/test_metrics.py holds this table to what runs log.
    table = (PINNED.parent.parent / "docs/metrics.md").read_text().split("\n##")[1]
    cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    return sorted({*lines, *(f"metric {key}" for key in re.findall(r"`(.*?)`", cells))})


def pin(path=PINNED):
    """It only adds, so a name that was removed from the code still fails the test."""
    path.write_text("".join(f"{line}\n" for line in sorted({*path.read_text().splitlines(), *surface()})))


if __name__ == "__main__":
    pin()
