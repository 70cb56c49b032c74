"""What a run says about its rows before it trains."""

import pytest
from transformers import AutoTokenizer

import fstep as library
from tests.runs import fstep, make_config, make_rows, write_rows


def test_the_summary_counts_the_evaluation_rows_that_are_also_trained_on(tmp_path, capsys):
    config = make_config(tmp_path, rows=make_rows(count=8))
    held_out = write_rows(tmp_path / "held.jsonl", make_rows(count=3) + make_rows(count=2, seed=1))
    assert fstep("train", config, f"eval.path={held_out}", "train.steps=1") == 0
    said = capsys.readouterr().err
    assert "also in the training data: 3 of 5 evaluation rows" in said
    assert "set data.chat = true" in said


def test_a_token_beyond_the_models_embedding_is_refused_with_its_row(tmp_path, capsys):
    config = make_config(tmp_path, rows=[*make_rows(count=3), {"prompt": "one", "completion": "<far99>"}])
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    tokenizer.add_tokens([f"<far{number}>" for number in range(100)])
    tokenizer.save_pretrained(tmp_path / "model")
    assert fstep("train", config) == 2
    assert "rows.jsonl:4 has the token '<far99>'" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_model_refuses_an_example_with_an_id_beyond_its_embedding():
    model, _ = library.testing.tiny_model()
    size = model.config.vocab_size
    last, beyond = (library.data.Example((library.data.Tokens([5, i], [0, 1]),), 7) for i in (size - 1, size))
    model.batch([last])
    with pytest.raises(library.InputError, match=f"Example 7 has the token .*id {size}"):
        model.batch([beyond])
