import dataclasses
import inspect
import re
import runpy

import pytest
import transformers

from fstep.errors import InputError
from fstep.run.config.equivalents import EQUIVALENTS, TRAINERS
from fstep.run.config.parsing import known_keys
from tests.runs import ROOT, fstep, read_config

ROWS = [row for rows in EQUIVALENTS.values() for row in rows]


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.jsonl").touch()

    def message(*overrides, text="{output: run, model: {name: .}, data: {path: rows.jsonl}}"):
        (tmp_path / "c.yaml").write_text(text)
        try:
            read_config("c.yaml", overrides)
        except InputError as error:
            return str(error)
        return None

    return message


def test_every_equivalent_is_a_key_of_fstep():
    for advice in [row.advice for row in ROWS] + [a for trainer in TRAINERS.values() for a in trainer.advice.values()]:
        named = {text.split()[0].strip("[]") for text in re.findall("`(.*?)`", advice)}
        assert named, advice
        assert named <= known_keys()


def test_each_key_has_one_row_and_the_page_is_current():
    keys = [key for row in ROWS for key in {*row.torchtune.split(), *row.trl.split()}]
    assert len(keys) == len(set(keys))
    script = runpy.run_path(ROOT / "tests/moving_docs.py")
    assert script["PAGE"].read_text() == script["page"]()


@pytest.mark.filterwarnings("ignore:You are importing")
def test_trls_keys_are_those_of_the_installed_trl():
    import trl
    from trl.experimental.cpo import CPOConfig

    configs = [trl.SFTConfig, trl.DPOConfig, trl.RewardConfig, trl.GRPOConfig, trl.DistillationConfig, CPOConfig]
    configs += [trl.KTOConfig, trl.ModelConfig, trl.ScriptArguments, trl.DatasetMixtureConfig]
    theirs = {field.name for config in configs for field in dataclasses.fields(config)}
    earlier = {"max_seq_length", "max_prompt_length", "warmup_ratio", "torch_dtype"}
    owners = trl.GRPOTrainer, transformers.EarlyStoppingCallback
    theirs |= {name for owner in owners for name in inspect.signature(owner).parameters}
    assert {key for row in ROWS for key in row.trl.split()} - earlier - theirs == set()


@pytest.mark.parametrize("form", ["{}=1", "train.{}=1", "optimizer.groups=[{{{}=1}}]", "--{}=1", "--{}"])
def test_a_foreign_key_gets_its_equivalent_wherever_it_stands(form, refusal):
    for row in ROWS:
        for key in f"{row.torchtune} {row.trl}".split():
            if form.format(key).partition("=")[0] not in known_keys():
                assert f"{key} -> {row.advice.replace('`', '')}." in refusal(form.format(key))


def test_a_whole_foreign_config_gets_all_its_equivalents_at_once(refusal):
    text = "model: {_component_: a.b, lora_rank: 8}\ntokenizer: {max_seq_len: null}\ndataset: [{packed: true}]\nseed:\n"
    lines = refusal(text=text + "batch_size: 2\ngradient_accumulation_steps: 8\n").splitlines()
    assert "  model.lora_rank -> lora.rank." in lines
    assert "  tokenizer.max_seq_len -> data.max_length." in lines
    assert any(line.startswith("  dataset.packed -> packing is on") for line in lines)
    assert any(line.startswith("  batch_size, gradient_accumulation_steps -> train.batch_size") for line in lines)


@pytest.mark.parametrize(
    ("trainer", "text", "lines"),
    [
        (
            "Axolotl",
            "base_model: a/b\ndatasets: [{path: a, type: alpaca}]\nsequence_len: 8\noptimizer: adamw_8bit\nlora_r: 8",
            ["base_model -> model.name", "sequence_len -> data.max_length", "optimizer -> optimizer.kind", "lora.rank"],
        ),
        ("LLaMA-Factory", "stage: sft\ncutoff_len: 8\nlora_rank: 8", ["cutoff_len -> data.max_length", "lora.rank"]),
        ("LLaMA-Factory", "lora_target: all\nimage_max_pixels: 9", ["image_max_pixels -> model.processor"]),
        ("Axolotl", "base_model: a/b\ntrl: {use_vllm: true}", ["trl.use_vllm -> objective.engine"]),
        ("ms-swift", "model: a/b\ntuner_type: lora\nlora_rank: 8", ["model -> model.name", "lora.rank"]),
    ],
)
def test_another_trainers_config_is_named_as_such_with_our_keys(trainer, text, lines, refusal):
    message = refusal(text=text)
    assert f"these keys are {trainer}'s" in message
    assert "torchtune" not in message
    assert [line for line in lines if line not in message] == []


def test_the_same_names_are_free_where_they_are_fsteps_or_the_users(refusal):
    assert refusal("execution.packed=false", "export.dtype=bf16", "data.template_options.max_steps=3") is None
    assert "no dashes" in refusal("--train.steps=3")


def test_trls_flags_get_their_equivalents(capsys):
    assert fstep("train", "c.yaml", "--learning_rate", "2e-5", "--max-steps=3") == 2
    assert "  learning_rate -> optimizer.lr.\n  max-steps -> train.steps.\n" in capsys.readouterr().err
