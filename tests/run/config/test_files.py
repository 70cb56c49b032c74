import json
import random

import msgspec
import pytest
import yaml

from fstep.errors import InputError
from fstep.run.config.parsing import MAX_BYTES, known_keys, to_config
from tests.fuzzing import ODD_VALUES, damaged_bytes, damaged_value, read_or_refused
from tests.runs import read_config

TOML = b"""output = "run"
lora = { rank = 4, targets = ["q_proj"] }
eval.fraction = 0.1
[model]
name = "model"
[data]
path = [{ path = "rows.jsonl", weight = 2.0, function = "own.py:row" }, "*.jsonl"]
columns = { prompt = "question" }
[objective]
kind = "grpo"
rewards = ["own.py:reward", { source = "length", options = { target = 2 } }]
[optimizer]
lr = 2e-5
betas = [0.9, 0.99]
groups = [{ pattern = "*norm*", weight_decay = 0 }]
"""
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 10))]


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """The settings of config.toml, in a working directory that holds what they name."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    for name, content in {"rows.jsonl": b"", "own.py": b"", "config.toml": TOML}.items():
        (tmp_path / name).write_bytes(content)
    return json.loads(msgspec.json.encode(read_config("config.toml")))


def read_and_store(path, overrides=()):
    """A config that is accepted can be stored, and is accepted again by a resume."""
    stored = json.loads(msgspec.json.encode(read_config(path, overrides)))
    try:
        to_config(stored)
    except InputError as error:
        raise AssertionError from error
    return stored


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_config_is_read_or_refused(seed, tree, tmp_path):
    generator, names = random.Random(seed), sorted({key.rpartition(".")[2] for key in known_keys()})
    texts = {"c.toml": TOML, "c.json": json.dumps(tree).encode(), "c.yaml": yaml.safe_dump(tree).encode()}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text)
        stored = read_and_store(name)
        assert (stored["lora"]["rank"], stored["optimizer"]["lr"], stored["data"]["path"][1]) == (4, 2e-5, "*.jsonl")
    for _ in range(40 if seed == 0 else 150):
        cases = [(name, damaged_bytes(text, generator)) for name, text in texts.items()]
        cases += [("c.json", json.dumps(damaged_value(tree, generator, names)).encode()) for _ in range(4)]
        for name, content in cases:
            (tmp_path / name).write_bytes(content)
            with read_or_refused((name, content)):
                read_and_store(name)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_damaged_override_is_read_or_refused(seed, tree):
    generator, keys = random.Random(seed), sorted(known_keys())
    stored = read_and_store("config.toml", ["seed=7", "lora.targets=[a,b]", "optimizer.lr=1e-3"])
    assert (stored["seed"], stored["lora"]["targets"], stored["optimizer"]["lr"]) == (7, ["a", "b"], 1e-3)
    for _ in range(200 if seed == 0 else 1000):
        override = f"{generator.choice(keys)}={generator.choice([str, json.dumps])(generator.choice(ODD_VALUES))}"
        if generator.random() < 0.4:
            override = damaged_bytes(override.encode(errors="replace"), generator).decode(errors="surrogateescape")
        with read_or_refused(override):
            read_and_store("config.toml", [override])


def _bomb(template):
    levels = (f"a{n}: &a{n} {template.format(', '.join([f'*a{n - 1}'] * 9))}\n" for n in range(1, 30))
    return "a0: &a0 {x: 1}\n" + "".join(levels)


HOSTILE = {
    "aliases": ("c.yaml", _bomb("[{}]"), "by line 6 it holds over 50,000 values"),
    "merges": ("c.yaml", _bomb("{{<<: [{}]}}"), "over 50,000 values"),
    "a cycle": ("c.yaml", "data: &a {path: [*a]}", "over 50,000 values"),
    "a call": ("c.yaml", "seed: !!python/object/apply:os.mkdir [called]", "cannot be read as YAML"),
    "a wrong tag": ("c.yaml", "seed: !!bool maybe", "cannot be read as YAML"),
    "bytes": ("c.yaml", "data: {template_options: {a: !!binary aGk=}}", "data.template_options.a cannot be a bytes"),
    "a number as a key": ("c.yaml", "data: {1: 2}", "data has a key that is not text"),
    "a large file": ("c.json", " " * MAX_BYTES + "{}", "over a config's limit of 256 KB"),
    "a repeated key": ("c.json", '{"seed": 1, "seed": 2}', "a key appears twice: 'seed'"),
    "deep lists": ("c.json", '{"data": ' + "[" * 40 + "]" * 40 + "}", "data is nested more than 32 deep"),
    "a deep key": ("c.toml", "a" + ".a" * 100_000 + " = 1", "a key is nested more than 32 deep"),
    "a zero byte": ("c.json", '{"output": "a\\u0000"}', "output holds '\\x00'"),
}


@pytest.mark.parametrize(("name", "text", "message"), HOSTILE.values(), ids=HOSTILE)
def test_a_config_cannot_exhaust_the_machine_or_run_code(name, text, message, tree, tmp_path):
    (tmp_path / name).write_text(text)
    with read_or_refused(name), pytest.raises(InputError) as refusal:
        read_config(name)
    assert message in str(refusal.value)
    assert not (tmp_path / "called").exists()


def test_yaml_may_use_anchors_and_merges(tree, tmp_path):
    (tmp_path / "c.yaml").write_text(
        "output: run\nmodel: {name: model}\n"
        "data: {path: [&one {path: rows.jsonl, weight: 1e1}, {<<: *one, weight: 3}]}\neval: {path: *one}\n"
    )
    config = read_config("c.yaml")
    assert [corpus.weight for corpus in (*config.data.path, config.eval.path)] == [10, 3, 10]


@pytest.mark.parametrize("key", ["output", "model.name", "data.path"])
@pytest.mark.parametrize("path", ["x" * 300, "~nobody9/x"], ids=["too long", "no home"])
def test_a_path_that_the_system_rejects_is_refused_by_its_key(key, path, tree):
    with pytest.raises(InputError, match=f"{key}: "):
        read_config("config.toml", [f"{key}={path}"])
