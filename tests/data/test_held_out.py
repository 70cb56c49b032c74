import itertools
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fstep.data import load
from fstep.run.migrate import draw_with_dropped
from tests.data.examples import TOKENIZER, write_jsonl

DOCUMENTS = [{"text": " ".join(f"{n}-{word}" for word in range(10 + n))} for n in range(20)]


def test_all_the_pieces_of_a_document_lie_on_one_side():
    dataset = load(DOCUMENTS, TOKENIZER, max_length=32)
    train, held_out = dataset.split(0.2)
    trained, held = ({example.origin for example in side} for side in (train, held_out))
    assert (len(trained), len(held), trained & held) == (16, 4, set())
    assert len(train) + len(held_out) == len(dataset) > 40
    assert [len({example.origin for example in side}) for side in train.split(0.25)] == [12, 4]


def test_the_rows_that_a_function_makes_of_one_lie_on_one_side(tmp_path):
    (tmp_path / "rows.py").write_text("def thrice(row):\n    return [row] * 3\n")
    train, held_out = load(DOCUMENTS, TOKENIZER, function=f"{tmp_path}/rows.py:thrice").split(0.2)
    assert not {example.origin for example in train} & {example.origin for example in held_out}
    assert "also in the training data: 0 of 4 evaluation rows" in held_out.summary()


def test_held_out_rows_that_repeat_a_trained_one_are_counted():
    rows = [{"text": "one two", "id": number} for number in range(20)] + [row | {"id": 20} for row in DOCUMENTS[:10]]
    _, held_out = load(rows, TOKENIZER).split(0.3)
    repeats = sum(example.fields["id"] < 20 for example in held_out)
    assert 0 < repeats < 9
    assert held_out.summary().endswith(f"also in the training data: {repeats} of 9 evaluation rows")


def test_where_no_prompt_is_shared_the_draw_is_that_of_rows():
    dataset = load(DOCUMENTS, TOKENIZER, max_length=32)
    for fraction, seed in itertools.product((0.01, 0.3, 0.99), range(4)):
        assert dataset.draw(fraction, seed, "prompt") == dataset.draw(fraction, seed, "row")


@pytest.mark.parametrize(("unit", "twice"), [("example", False), ("row", False), ("row", True)])
def test_a_draw_with_the_dropped_answers_holds_out_what_it_would_if_they_fitted(unit, twice, tmp_path):
    (tmp_path / "rows.py").write_text("def twice(row):\n    return [row, row | {'completion': ' no' * row['n']}]\n")
    rows = [{"prompt": "one", "completion": " yes" * (1 + n * 7 % 10), "n": 1 + n % 9} for n in range(60)]
    function = f"{tmp_path}/rows.py:twice" if twice else None
    whole, cut = (load(rows, TOKENIZER, max_length=length, function=function) for length in (None, 8))
    held_out = {whole[index].origin for index in whole.draw(0.3, 5, unit)[0]}
    assert len(cut) < 0.7 * len(whole)
    assert draw_with_dropped(cut, 0.3, 5, unit) == [[example.id for example in cut if example.origin in held_out]]


def test_rows_that_a_chain_of_prompts_links_lie_on_one_side(tmp_path):
    (tmp_path / "rows.py").write_text(
        "def both(row):\n    return [{'prompt': f'q{row[key]}', 'completion': ' a'} for key in 'ab']\n"
    )
    rows = [{"a": 10 * chain + link, "b": 10 * chain + link + 1} for chain in range(8) for link in (3, 0, 4, 1, 2)]
    dataset = load(rows, TOKENIZER, function=f"{tmp_path}/rows.py:both")
    for seed in range(4):
        _, held_out = dataset.split(0.25, seed)
        assert list(Counter(example.id // 10 for example in held_out).values()) == [10, 10]


@given(st.lists(st.lists(st.integers(0, 5), min_size=1, max_size=12), min_size=1, max_size=3), st.floats(0.01, 0.99))
def test_every_corpus_keeps_rows_to_train_on_and_some_are_held_out(corpora, fraction):
    corpora[0] += [0]
    with tempfile.TemporaryDirectory() as folder:
        paths = [
            write_jsonl(Path(folder, f"{number}.jsonl"), [{"prompt": f"q{n}", "completion": " a"} for n in prompts])
            for number, prompts in enumerate(corpora)
        ]
        train, held_out = load(paths, TOKENIZER).split(fraction)
    assert min(train.sizes) > 0 and len(held_out) > 0


def test_of_a_single_document_the_end_is_held_out():
    dataset = load(DOCUMENTS[:1], TOKENIZER, max_length=5)
    train, held_out = dataset.split(0.2)
    assert [example.id for example in (*train, *held_out)] == list(range(len(dataset)))
    assert len(held_out) == round(0.2 * len(dataset)) > 1
    assert "its end is held out" in train.summary()
