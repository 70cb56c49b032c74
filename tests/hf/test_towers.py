"""Multimodal checkpoints, tuned on text."""

import peft
import pytest
import transformers

from fstep.data import Example, Tokens
from tests.families import plain_sft_loss
from tests.published import save_published
from tests.runs import exported, history, make_config, make_rows, train, write_rows
from tests.sweeps import forking, published, wrappers

FAMILIES = ["qwen3_5", *(pytest.param(name, marks=pytest.mark.full) for name in ("gemma3", "gemma4", "smolvlm"))]


@pytest.mark.parametrize("family", ["llava", *(pytest.param(n, marks=pytest.mark.full) for n in ("qwen3_5", "gemma4"))])
def test_a_wrapper_trains_without_its_towers_and_shares_adapters_with_peft(family):
    assert forking.judge(wrappers.check, family) == ("right", "")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_runs_adapter_gives_its_evaluated_loss_on_the_class_that_the_base_names(family, tmp_path):
    base, rows = save_published(tmp_path / "base", family), make_rows(count=3, seed=1)
    keys = f"model.name={base}", f"eval.path={write_rows(tmp_path / 'eval.jsonl', rows)}", "execution.packed=false"
    train(make_config(tmp_path), *keys, "lora.rank=2", "optimizer.lr=0.05", "train.steps=2")
    assert all(".language_model." in key or ".text_model." in key for key in exported(tmp_path / "run"))
    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(base), []
    for row in rows:
        prompt, whole = (tokenizer.encode(row["prompt"] + end) for end in ("", row["completion"] + tokenizer.eos_token))
        examples.append(Example((Tokens(whole, [at >= len(prompt) for at in range(len(whole))]),)))
    before = plain_sft_loss(peer := published.load(base), examples).item()
    after = plain_sft_loss(peft.PeftModel.from_pretrained(peer, tmp_path / "run/export"), examples).item()
    assert history(tmp_path / "run")[-1]["eval/loss"] == pytest.approx(after, rel=1e-5) != before
