"""A whole model's export is its base, with the trained tensors replaced."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoProcessor, AutoTokenizer

import fstep
from fstep.models import LoraConfig
from tests import pictures, runs
from tests.families import plain_model, plain_sft_loss, ragged, save_model
from tests.published import edit_tensors
from tests.sweeps import exports, forking


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def export(base, folder, **options):
    how = {key: options.pop(key) for key in ("merge", "dtype", "shard_size") if key in options}
    fstep.models.export(*fstep.models.load(base, **options), folder, **how)
    return folder


@pytest.mark.parametrize("family", ["mixtral", *(pytest.param(f, marks=pytest.mark.full) for f in ("qwen3_5", "phi"))])
def test_each_kind_of_export_is_the_model_that_trained(family):
    assert forking.judge(exports.check, family) == ("right", "")


@pytest.mark.parametrize(("rounding", "kept"), [("stochastic", 1), ("nearest", 0)])
def test_a_step_far_below_bf16s_own_is_kept_only_by_stochastic_rounding(rounding, kept, tmp_path):
    base = save_model(tmp_path / "base", dtype=torch.bfloat16, hidden_size=128, intermediate_size=512)
    model, start = fstep.models.load(base)
    step, state = fstep.accumulate(fstep.objectives.sft(model)), fstep.init(start, fstep.optim.SGD(0.0))
    grads = step.gradient(state, [model.batch(ragged())]).grads
    params = {name: weight - 5e-4 * weight.abs() * grads[name].sign() for name, weight in start.items()}
    fstep.models.export(model, params, tmp_path / "out", rounding=rounding)
    trained = step.evaluate(fstep.init(params, fstep.optim.SGD(0.0)), [model.batch(ragged())])["loss"]
    before, after = (plain_sft_loss(plain_model(folder), ragged()).item() for folder in (base, tmp_path / "out"))
    assert (after - before) / (trained - before) == pytest.approx(kept, abs=0.1)


def test_a_bf16_export_has_the_margin_that_ten_steps_of_dpo_at_the_default_rate_were_evaluated_at(tmp_path):
    config = runs.make_config(tmp_path, kind="dpo", dtype=torch.bfloat16, hidden_size=128, intermediate_size=512)
    runs.train(config, "optimizer.lr=null", "train.steps=10", f"eval.path={tmp_path / 'rows.jsonl'}")
    assert {tensor.dtype for tensor in runs.exported(tmp_path / "run").values()} == {torch.bfloat16}
    pairs = fstep.data.load(tmp_path / "rows.jsonl", AutoTokenizer.from_pretrained(tmp_path / "model"), kinds=["pair"])

    def preference(folder):
        def logprob(tokens):
            ids, at = torch.tensor(tokens.ids.tolist()), torch.tensor(tokens.targets.tolist())
            return module(input_ids=ids[None]).logits[0].log_softmax(-1)[at - 1, ids[at]].sum().item()

        module = plain_model(folder)
        return sum(logprob(pair.sequences[0]) - logprob(pair.sequences[1]) for pair in pairs) / len(pairs)

    margin = 0.1 * (preference(tmp_path / "run/export") - preference(tmp_path / "model"))
    assert margin == pytest.approx(runs.history(tmp_path / "run")[-1]["eval/reward/margin"], rel=0.15)


def test_a_model_that_was_tuned_on_text_keeps_its_processor_and_its_sentencepiece_file(tmp_path):
    base = shutil.copytree(pictures.saved("gemma3"), tmp_path / "base")
    (base / "tokenizer.model").write_bytes(b"what llama.cpp's converter reads")
    out = export(base, tmp_path / "out", packed=False)
    found, published = (AutoProcessor.from_pretrained(folder) for folder in (out, base))
    assert type(found).__name__ == "Gemma3Processor"
    assert found.image_processor.to_dict() == published.image_processor.to_dict()
    assert (out / "tokenizer.model").read_bytes() == (base / "tokenizer.model").read_bytes()


def test_a_wider_tensor_and_one_that_the_class_has_no_place_for_keep_their_bits(tmp_path):
    odd = {"model.norm.weight": torch.rand(32) + 1, "mtp.head.weight": torch.rand(3, 5).bfloat16()}
    edit_tensors(base := save_model(tmp_path / "base", dtype=torch.bfloat16), lambda tensors: tensors.update(odd))
    out = export(base, tmp_path / "out", lora=LoraConfig(), merge=True, shard_size="20KB")
    files = read(out, "model.safetensors.index.json")["weight_map"]
    assert len({*files.values()}) > 2
    for name, tensor in load_file(f"{base}/model.safetensors").items():
        torch.testing.assert_close(load_file(out / files[name])[name], tensor, atol=0, rtol=0)


def test_the_bases_files_come_along_as_they_are_and_nothing_else_does(tmp_path):
    base = Path(save_model(tmp_path / "base"))
    config = read(base, "config.json")
    config |= {"rope_theta": 5e5, "torch_dtype": config.pop("dtype"), "rope_parameters": None, "a_makers_note": 1}
    generation = {"do_sample": False, "temperature": 0, "length_penalty": 2.0, "pad_token_id": -1, "eos_token_id": 2}
    files = {"config.json": config, "generation_config.json": generation, "preprocessor_config.json": {"size": 7}}
    for name in ("LICENSE", "pytorch_model.bin", "model.gguf", "hf_token.txt", "README.md", *files):
        (base / name).write_text(json.dumps(files.get(name, name)))
    out = export(base, tmp_path / "out")
    assert {name: read(out, name) for name in files} == files
    copied = {file.name for file in base.iterdir() if file.name.startswith(("tokenizer", "chat_template", "LICENSE"))}
    assert {file.name for file in out.iterdir()} == {*files, *copied, "model.safetensors", "fstep.json"}
    assert all((out / name).read_bytes() == (base / name).read_bytes() for name in copied)


def test_an_exports_files_have_the_mode_that_the_umask_gives(tmp_path):
    (ordinary := tmp_path / "ordinary").touch()
    out = export(save_model(tmp_path / "base"), tmp_path / "out", packed=False)
    assert {file.stat().st_mode for file in out.iterdir()} == {ordinary.stat().st_mode}


def test_new_tokens_and_a_new_template_are_edited_into_the_published_files(tmp_path):
    base = Path(save_model(tmp_path / "base"))
    old = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "{{ 'old' }}", "eos_token": "<|im_end|>"}
    (base / "chat_template.jinja").unlink()
    (base / "tokenizer_config.json").write_text(json.dumps(old))
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|im_end|>"}))
    names = [f"<{n}>" for n in range(80)]
    out = export(base, tmp_path / "out", add_tokens=names, eos_token="<stop>", chat_template="{{ 'new' }}")
    tokenizer, config = AutoTokenizer.from_pretrained(out), read(out, "config.json")
    assert read(out, "tokenizer_config.json") == {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<stop>"}
    assert (tokenizer.eos_token, tokenizer.chat_template, tokenizer.tokenize("<79>")) == (
        "<stop>",
        "{{ 'new' }}",
        ["<79>"],
    )
    assert (config["eos_token_id"], config["vocab_size"]) == (len(tokenizer) - 1, len(tokenizer))


def test_a_base_that_is_gone_is_named_and_the_earlier_export_stays(tmp_path):
    model, params = fstep.models.load(base := save_model(tmp_path / "base"))
    fstep.models.export(model, params, tmp_path / "out")
    shutil.rmtree(base)
    with pytest.raises(fstep.InputError, match=f"{base}, which are gone"):
        fstep.models.export(model, params, tmp_path / "out")
    assert (tmp_path / "out/model.safetensors").is_file()
