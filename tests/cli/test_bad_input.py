import subprocess
import sys

import pytest
from safetensors.torch import load_file, save_file

from fstep.hf import weights
from tests.families import save_model
from tests.runs import fstep, make_config, make_rows, read_config, write_rows
from tests.tokenizer import small_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bad")
    make_config(folder)
    write_rows(folder / "pairs.jsonl", make_rows("dpo"))
    (folder / "broken.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "a", \n')
    (folder / "own.py").write_text("def loss(model, gamma):\n    return None\n")
    other = small_tokenizer()
    other.add_tokens(["<new>"])
    other.save_pretrained(save_model(folder / "other"))
    for name, file in (("untokenized", "tokenizer*"), ("weightless", "model.safetensors")):
        save_model(folder / name)
        for path in (folder / name).glob(file):
            path.unlink()
    return folder


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer.warmup_step=3", "optimizer.warmup_step is not a key. Did you mean optimizer.warmup_steps?"),
        ("optimiser.lr=3", "optimiser is not a key. Did you mean optimizer?"),
        ("train.lr=0.1", "train.lr is not a key. Did you mean optimizer.lr?"),
        ("train.batch_size=2.9", "train.batch_size cannot be 2.9. Expected int."),
        ("train.batch_size=0", "train.batch_size cannot be 0. Expected int >= 1."),
        ("optimizer.lr=nan", "optimizer.lr cannot be nan"),
        ("optimizer.schedule=cosin", "Did you mean cosine?"),
        ("optimizer.groups=[{patern='a'}]", "optimizer.groups[0].patern is not a key. Did you mean"),
        ("optimizer.momentum=0.9", "optimizer.momentum is not used by adamw"),
        ("train=3", "train cannot be 3. Expected a table"),
        ("model.name=null", "model.name is required"),
        ("seed", "Write section.key=value"),
        ("eval.every=3", "eval.path and eval.fraction"),
        ("execution.tensor_parallel=2", "the job has 1 process"),
        ("data.path=absent.jsonl", "absent.jsonl"),
        ("eval.path=absent.jsonl", "eval.path"),
        ("data.path=broken.jsonl", "broken.jsonl:2"),
        ("model.name=./absent", "there is no folder ./absent"),
        ("model.name=..", "has no config.json"),
        ("model.name=untokenized", "tokenizer"),
        ("model.name=weightless", "has no safetensors weights"),
        ("output=model", "not an fstep run"),
        ("objective.kind=dop", "Did you mean dpo?"),
        ("objective.beta=0.2", "objective.beta is not used by kind = 'sft'. It is for dpo, kto"),
        ("objective.kind=dpo", "chosen"),
        ("objective.kind=kto data.path=pairs.jsonl", "label"),
        ("objective.kind=dpo objective.loss=hinge objective.label_smoothing=0.1", "not used by loss = 'hinge'"),
        ("objective.kind=distill objective.teacher=other", "objective.teacher has another token map: '<new>'"),
        ("objective.kind=own.py:los", "Did you mean loss?"),
        ("objective.kind=own.py:loss", "missing a required argument: 'gamma'"),
        ("lora.targets=[q_proj,v_prj]", "lora.targets: 'v_prj' matches no module. Did you mean v_proj?"),
        ("lora.train=[nrm]", "lora.train: 'nrm' matches no module"),
        ("model.quantize=nf4", "needs an adapter"),
    ],
)
def test_bad_input_gets_one_message_before_weights_load(overrides, message, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    if "weightless" not in overrides:
        monkeypatch.setattr(weights, "read_model", lambda *_: pytest.fail("weights were read"))
    assert fstep("train", "config.json", *overrides.split()) == 2
    (error,) = capsys.readouterr().err.split("error: ")[1:]
    assert message in error
    assert not (folder / "run").exists()


def test_a_model_with_a_missing_weight_is_refused(tmp_path, capsys):
    config, file = make_config(tmp_path), tmp_path / "model/model.safetensors"
    save_file({name: t.clone() for name, t in load_file(file).items() if name != "model.norm.weight"}, file)
    assert fstep("train", config) == 2
    assert "such as model.norm.weight" in capsys.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        "--help",
        "train --help",
        "train config.json trian.steps=1",
        "train absent.toml",
        "train config.json data.path=absent.jsonl",
        "train config.json output=model",
    ],
)
def test_help_and_config_errors_do_not_import_torch(arguments, folder):
    command = [sys.executable, "-X", "importtime", "-m", "fstep", *arguments.split()]
    done = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == (0 if "help" in arguments else 2)
    assert "fstep.errors" in imported
    assert not imported & {"torch", "transformers", "numpy"}


CONFIGS = {
    "toml": 'output = "7"\n[lora]\n[model]\nname = "model"\n[data]\npath = "rows.jsonl"\n[optimizer]\nlr = 2e-5\n',
    "yaml": "output: '7'\nlora:\nmodel: {name: model}\ndata:\n  path: rows.jsonl\noptimizer:\n  lr: 2e-5\n",
    "json": '{"output": "7", "lora": {}, "model": {"name": "model"}, "data": {"path": "rows.jsonl"}, '
    '"optimizer": {"lr": 2e-5}}',
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("suffix", CONFIGS)
def test_every_format_and_overrides_give_the_same_config(suffix, encoding, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder)
    (tmp_path / f"c.{suffix}").write_text(CONFIGS[suffix], encoding=encoding, newline="\r\n")
    overrides = ["output=7", "lora={}", "model.name=model", "data.path=rows.jsonl", "optimizer.lr=2e-5", "train=null"]
    config = read_config(tmp_path / f"c.{suffix}")
    assert config == read_config("config.json", overrides)
    assert (config.output, config.optimizer.lr, config.lora is not None) == ("7", 2e-5, True)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.toml", "output = \n", "line 1"),
        ("c.yaml", "seed: 1\nseed: 2\n", "line 2 repeats the key seed"),
        ("c.yaml", "seed: !!python/name:math.pi ''\n", "cannot be read as YAML"),
        ("c.json", "[]", "holds no keys"),
        ("c.ini", "", "ends in .toml"),
    ],
)
def test_an_unreadable_config_says_where(name, text, message, tmp_path, capsys):
    (tmp_path / name).write_text(text)
    assert fstep("train", tmp_path / name) == 2
    assert message in capsys.readouterr().err
