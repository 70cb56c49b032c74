import json
import math

import pytest
import torch
from transformers import AutoTokenizer, GenerationConfig

from fstep.data import Example, Tokens
from tests.families import FAMILIES, assert_same_tensors, plain_model, plain_sft_loss
from tests.runs import exported, fstep, history, make_config, make_rows, train, write_rows
from tests.tokenizer import small_tokenizer

SGD = ("optimizer.kind=sgd", "optimizer.lr=0.1", "optimizer.schedule=constant", "data.shuffle=false")


def encode(row):
    tokenizer = small_tokenizer()
    prompt, completion = tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), tokenizer.eos_token_id]
    return Example((Tokens(prompt + completion, [0] * len(prompt) + [1] * len(completion)),))


@pytest.mark.parametrize("family", [pytest.param(f, marks=[] if f == "gemma2" else pytest.mark.full) for f in FAMILIES])
@pytest.mark.parametrize(("budget", "clip_norm"), [(8, 0), (999, 0.5)])
def test_a_run_equals_a_plain_transformers_loop(family, budget, clip_norm, tmp_path):
    config = make_config(tmp_path, family)
    train(config, *SGD, f"execution.microbatch_tokens={budget}", f"optimizer.clip_norm={clip_norm}")
    peer, examples = plain_model(tmp_path / "model"), list(map(encode, make_rows()))
    optimizer = torch.optim.SGD(peer.parameters(), lr=0.1)
    windows, total = [examples[:4], examples[4:8], examples[8:]], 0
    for step, (row, window) in enumerate(zip(history(tmp_path / "run", without=()), windows, strict=True), 1):
        optimizer.zero_grad()
        (loss := plain_sft_loss(peer, window)).backward()
        norm = torch.nn.utils.clip_grad_norm_(peer.parameters(), clip_norm or math.inf)
        sequences = [example.sequences[0] for example in window]
        guesses = [peer(torch.tensor(s.ids)[None]).logits[0].argmax(-1).numpy() for s in sequences]
        right = sum(
            (guess[s.targets - 1] == s.ids[s.targets]).sum() for guess, s in zip(guesses, sequences, strict=True)
        )
        optimizer.step()
        prefixes = {tuple(s.ids[: n + 1]) for s in sequences for n in range(s.targets[-1])}
        tokens, seconds = sum(map(len, sequences)), row.pop("step_seconds")
        expected = {"step": step, "loss": loss.item(), "grad_norm": norm.item(), "lr": 0.1, "examples": len(window)}
        expected |= {"input_tokens": tokens, "target_tokens": sum(s.weights.sum() for s in sequences)}
        expected |= {"computed_tokens": len(prefixes) if budget > 99 else sum(s.targets[-1] for s in sequences)}
        expected |= {"tokens_per_second": tokens / seconds}
        total, targets = total + tokens, expected["target_tokens"]
        expected |= {"epoch": step / 3, "total_tokens": total, "tokens_per_second_per_device": tokens / seconds}
        expected |= {"target_tokens_per_second": targets / seconds, "accuracy": right / targets}
        expected |= {"cross_entropy": loss.item(), "perplexity": loss.exp().item()}
        assert row == pytest.approx(expected, rel=1e-4)
    assert_same_tensors(plain_model(tmp_path / "run/export").state_dict(), peer.state_dict())


def test_the_export_has_the_source_dtype_unless_a_key_says_otherwise(tmp_path):
    chats = [{"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]}]
    config = make_config(tmp_path, rows=chats, dtype=torch.bfloat16, eos_token_id=0)
    train(config)
    assert {tensor.dtype for tensor in exported(tmp_path / "run").values()} == {torch.bfloat16}
    assert AutoTokenizer.from_pretrained(tmp_path / "run/export").chat_template == small_tokenizer().chat_template
    assert GenerationConfig.from_pretrained(tmp_path / "run/export").eos_token_id == [2, 0]
    train(config, "export.dtype=fp32")
    assert {tensor.dtype for tensor in exported(tmp_path / "run").values()} == {torch.float32}
    assert len(history(tmp_path / "run")) == 1


def test_evaluation_is_the_plain_loss_over_the_held_out_rows(tmp_path):
    rows = make_rows(count=5, seed=1)
    held_out = write_rows(tmp_path / "eval.jsonl", rows)
    train(make_config(tmp_path), f"eval.path={held_out}", "eval.every=2", "execution.microbatch_tokens=20")
    found = history(tmp_path / "run")
    assert ["eval/loss" in row for row in found] == [False, True, True]
    expected = plain_sft_loss(plain_model(tmp_path / "run/export"), list(map(encode, rows)))
    assert found[-1]["eval/loss"] == pytest.approx(expected.item(), rel=1e-5)


def test_mixed_corpora_are_counted_by_name(tmp_path):
    config, other = make_config(tmp_path), write_rows(tmp_path / "b.jsonl", make_rows(count=10, seed=1))
    corpora = [{"path": str(tmp_path / "rows.jsonl"), "name": "a", "weight": 3}, {"path": other, "name": "b"}]
    train(config, f"data.path={json.dumps(corpora)}")
    assert [sum(row[f"examples/{name}"] for row in history(tmp_path / "run")) for name in "ab"] == [15, 5]


def test_frozen_weights_and_groups_reach_the_update(tmp_path):
    groups = 'optimizer.groups=[{pattern = "*.mlp.*", lr = 0}]'
    train(make_config(tmp_path), "model.freeze=[*embed*]", groups, "checkpoint.every=1")
    before = plain_model(tmp_path / "model").state_dict()
    for name, tensor in exported(tmp_path / "run").items():
        assert tensor.equal(before[name]) == ("embed" in name or "mlp" in name), name
    assert sorted(path.name for path in (tmp_path / "run/checkpoints").iterdir()) == ["step-000002", "step-000003"]
    assert "embed" not in (tmp_path / "run/checkpoints/step-000003/manifest.json").read_text()


def test_preview_needs_no_weights_and_writes_no_run(tmp_path, capsys):
    config = make_config(tmp_path)
    (tmp_path / "model/model.safetensors").unlink()
    assert fstep("preview", config, "--examples", 1, "data.max_length=9") == 0
    assert "rows.jsonl:1" in capsys.readouterr().out
    assert not (tmp_path / "run").exists()
