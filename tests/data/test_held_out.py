from fstep.data import load
from tests.data.examples import TOKENIZER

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
    rows = [row | {"id": number} for number, row in enumerate(DOCUMENTS + DOCUMENTS[:10])]
    sides = load(rows, TOKENIZER, max_length=32).split(0.4)
    trained, held = ({example.fields["id"] for example in side} for side in sides)
    repeats = sum(number % 20 in {other % 20 for other in trained} for number in held)
    assert 0 < repeats < 12
    assert f"also in the training data: {repeats} of 12 evaluation rows" in sides[1].summary()


def test_of_a_single_document_the_end_is_held_out():
    dataset = load(DOCUMENTS[:1], TOKENIZER, max_length=5)
    train, held_out = dataset.split(0.2)
    assert [example.id for example in (*train, *held_out)] == list(range(len(dataset)))
    assert len(held_out) == round(0.2 * len(dataset)) > 1
    assert "its end is held out" in train.summary()
