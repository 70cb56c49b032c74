"""`fstep.train(model=, tokenizer=)`. The expected run is the command's, on what `save_pretrained` wrote."""

import copy
import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM

import fstep
from tests.families import FAMILIES, MIXTURES
from tests.runs import assert_same_run, call, exported, make_config, settings, stop_at, train
from tests.runs import fstep as command


def loaded(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder / "model", **options)


def snapshot(model):
    weights = {name: (w.tolist(), w.dtype, w.requires_grad, w.grad) for name, w in model.named_parameters()}
    modules = [(type(module), module.training, sorted(vars(module))) for module in model.modules()]
    return weights, modules, model.config.to_dict(), model.config._attn_implementation


def changed(model):
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(1.5)
    return model


def test_a_model_that_its_files_hold_is_not_copied(tmp_path):
    file = make_config(tmp_path)
    train(file, "lora={}")
    model, config = loaded(tmp_path), settings(file, tmp_path / "given", model={}, lora={})
    before = snapshot(model)
    call(config, model=model, callbacks=[stop_at(1)])
    assert_same_run(call(config, model=model).output, tmp_path / "run")
    assert (snapshot(model), (tmp_path / "given/start").exists()) == (before, False)


QUICK = ("llama", "gpt2")


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.full] * (name not in QUICK)) for name in FAMILIES | MIXTURES]
)
def test_a_changed_model_trains_as_it_is_in_memory(family, tmp_path):
    file, run = make_config(tmp_path, family), tmp_path / "given"
    model, tokenizer = changed(loaded(tmp_path)), AutoTokenizer.from_pretrained(tmp_path / "model")
    for part in (copy.deepcopy(model), tokenizer):
        part.save_pretrained(tmp_path / "changed")
    train(file, f"model.name={tmp_path / 'changed'}")

    before = snapshot(model)
    call(settings(file, run), model=model, callbacks=[stop_at(1)])
    with pytest.raises(fstep.InputError, match=r"not the one in .*start that the run started from"):
        call(settings(file, run), model=loaded(tmp_path))
    assert_same_run(call(settings(file, run), model=model).output, tmp_path / "run")
    assert snapshot(model) == before


def test_an_adapter_on_a_model_from_memory_loads_in_peft_and_the_run_needs_no_program(tmp_path):
    from peft import AutoPeftModelForCausalLM

    file, tokenizer = make_config(tmp_path), AutoTokenizer.from_pretrained(tmp_path / "model")
    model = AutoModelForCausalLM.from_config(loaded(tmp_path).config)
    shutil.rmtree(tmp_path / "model")
    result = call(settings(file, tmp_path / "run", lora={}), model=model, tokenizer=tokenizer)
    ids = torch.arange(3, 12)
    batch = result.model.batch([fstep.data.Example((fstep.data.Tokens(ids.tolist(), [0] + [1] * 8),))])
    expected = result.model(result.state.params, batch).logprobs()
    assert command("export", result.output, tmp_path / "merged", "--merge") == 0
    for plain in (
        AutoPeftModelForCausalLM.from_pretrained(result.output / "export"),
        AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        found = plain(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_weights_that_the_caller_froze_stay_as_they_are(tmp_path):
    file = make_config(tmp_path)
    model = loaded(tmp_path)
    model.model.layers[0].requires_grad_(False)
    found = exported(call(settings(file, tmp_path / "run"), model=model).output)
    same = {name for name, weight in model.named_parameters() if found[name].equal(weight)}
    assert same == {name for name in found if name.startswith("model.layers.0.")}


def test_a_given_tokenizer_encodes_the_rows_and_is_in_the_export(tmp_path):
    rows = [{"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]}] * 4
    file, tokenizer = make_config(tmp_path, rows=rows), AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.chat_template = "{% for m in messages %}{{ m.role }} says {{ m.content }}{{ eos_token }}{% endfor %}"
    result = call(settings(file, tmp_path / "run"), tokenizer=tokenizer)
    assert AutoTokenizer.from_pretrained(result.output / "export").chat_template == tokenizer.chat_template
    assert result.metrics["input_tokens"] == 4 * len(tokenizer.apply_chat_template(rows[0]["messages"])["input_ids"])


def with_peft(model):
    import peft

    return peft.get_peft_model(model, peft.LoraConfig())


def hooked(model):
    model.model.layers[1].mlp.register_forward_hook(lambda module, inputs, output: output * 2)
    return model


def replaced(model):
    model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
    return model


class Own(LlamaForCausalLM):
    pass


def smaller(model):
    model.resize_token_embeddings(20)
    return model


def nameless(model):
    model.name_or_path = ""
    return model


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_peft, "holds a peft adapter"),
        (torch.nn.DataParallel, "no wrapper"),
        (lambda model: AutoModel.from_pretrained(model.name_or_path), "no head"),
        (lambda model: model.to("meta"), "does not hold all of its weight"),
        (lambda model: Own.from_pretrained(model.name_or_path), "of your own"),
        (hooked, r"hooked part, model\.layers\.1\.mlp"),
        (replaced, r"hooked part, model\.layers\.0\.mlp\.act_fn"),
        (smaller, "the model has rows for 20"),
        (nameless, "Pass tokenizer="),
    ],
)
def test_a_model_that_a_run_cannot_use_is_refused_with_the_reason(spoil, message, tmp_path):
    file = make_config(tmp_path)
    with pytest.raises(fstep.InputError, match=message):
        call(settings(file, tmp_path / "run"), model=spoil(loaded(tmp_path)))
    assert not (tmp_path / "run").exists()


def test_a_run_that_fails_after_taking_the_model_leaves_it_as_it_was_and_can_start_again(tmp_path):
    file = make_config(tmp_path)
    model = changed(loaded(tmp_path, dtype=torch.bfloat16)).train()
    before = snapshot(model)
    with pytest.raises(fstep.InputError, match="no_such_layer"):
        call(settings(file, tmp_path / "run", lora={"targets": ["no_such_layer"]}), model=model)
    assert snapshot(model) == before
    assert call(settings(file, tmp_path / "run"), model=changed(model)).finished
    start = AutoModelForCausalLM.from_pretrained(tmp_path / "run/start")
    assert start.get_input_embeddings().weight.equal(model.get_input_embeddings().weight)
