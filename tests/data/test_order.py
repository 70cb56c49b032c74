import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fstep.core.state import Cursor
from fstep.data import Corpus, Order, load
from fstep.data.dataset import mix, permute
from fstep.errors import InputError
from tests.data.examples import TOKENIZER, write_jsonl


def walk(order, steps, cursor=Cursor()):  # noqa: B008
    windows = []
    for _ in range(steps):
        window, cursor = order.window(cursor)
        windows.append(window)
    return windows, cursor


def epoch(order, number):
    return [example for window in walk(order, order.steps_per_epoch, Cursor(number))[0] for example in window]


def corpus(folder, name, size, weight=None):
    rows = [{"text": f"{name} {number}", "number": number} for number in range(size)]
    return Corpus(path=str(write_jsonl(folder / f"{name}.jsonl", rows)), weight=weight)


@given(st.integers(1, 300), st.integers(1, 40), st.integers(-5, 2**70), st.integers(0, 10**9))
def test_each_example_is_seen_exactly_once_an_epoch(size, batch_size, seed, number):
    order = Order(range(size), batch_size, seed=seed)
    windows, cursor = walk(order, order.steps_per_epoch, Cursor(number))
    assert sorted(itertools.chain(*windows)) == list(range(size))
    assert all(len(window) == batch_size for window in windows[:-1])
    assert cursor == Cursor(number + 1, 0)


def test_without_shuffling_the_order_is_the_files_and_the_short_window_is_kept():
    assert walk(Order(range(5), 2, shuffle=False), 4)[0] == [[0, 1], [2, 3], [4], [0, 1]]


def test_each_seed_and_epoch_has_its_own_order():
    assert len({tuple(epoch(Order(range(20), 3, seed=seed), n)) for seed in range(4) for n in range(4)}) == 16


@pytest.mark.parametrize("cap", [None, 2])
def test_a_new_order_resumes_from_any_cursor(cap):
    def fresh():
        return Order(range(8), 3, seed=1, max_steps_per_epoch=cap)

    unbroken, _ = walk(fresh(), 9)
    for stop in range(9):
        before, cursor = walk(fresh(), stop)
        assert before + walk(fresh(), 9 - stop, cursor)[0] == unbroken


def test_max_steps_per_epoch_leaves_out_the_rest_of_the_epoch():
    whole, capped = Order(range(10), 2), Order(range(10), 2, max_steps_per_epoch=2)
    windows, cursor = walk(capped, 4)
    assert [*itertools.chain(*windows)] == epoch(whole, 0)[:4] + epoch(whole, 1)[:4]
    assert cursor == Cursor(2, 0)
    assert Order(range(10), 2, max_steps_per_epoch=99).steps_per_epoch == 5
    with pytest.raises(InputError, match="outside this data"):
        capped.window(Cursor(0, 2))


def test_a_window_deep_in_a_vast_set_is_found_without_listing_the_set():
    window, _ = Order(range(10**15), 4).window(Cursor(10**6, 10**14))
    assert len(set(window)) == 4


def test_the_mixer_is_splitmix64():
    assert mix(0x9E3779B97F4A7C15) == 0xE220A8397B1DCDAF  # its published first output for seed 0


def test_the_order_is_the_one_that_saved_runs_were_trained_in():
    # A record, not a derivation: changing the shuffle would silently change every resumed run.
    assert epoch(Order(range(10), 4, seed=0), 0) == [1, 7, 4, 0, 6, 9, 8, 2, 3, 5]


def test_every_order_of_a_small_set_is_about_equally_likely():
    counts = Counter(tuple(permute(np.arange(3), 3, mix(key))) for key in range(600))
    assert len(counts) == 6
    assert sum((count - 100) ** 2 / 100 for count in counts.values()) < 20.5  # chi-squared, 5 degrees, p = 0.001


def test_corpora_without_weights_are_shuffled_together_once_each(tmp_path):
    dataset = load([corpus(tmp_path, "a", 7), corpus(tmp_path, "b", 13)], TOKENIZER)
    seen = epoch(Order(dataset, 3), 0)
    assert dataset.corpora == ("a", "b")
    assert sorted(example.id for example in seen) == list(range(20))
    assert Counter(example.corpus for example in seen) == {"a": 7, "b": 13}


@pytest.mark.parametrize("shuffle", [True, False])
def test_weights_set_each_corpus_share_and_no_example_repeats_early(tmp_path, shuffle):
    tables = [corpus(tmp_path, "a", 4, 2.0), corpus(tmp_path, "b", 25), corpus(tmp_path, "c", 11, 1)]
    order = Order(load(tables, TOKENIZER), 4, shuffle=shuffle)
    windows, _ = walk(order, 5 * order.steps_per_epoch)
    assert all(Counter(example.corpus for example in window) == {"a": 2, "b": 1, "c": 1} for window in windows)
    for name, size in {"a": 4, "b": 25, "c": 11}.items():
        numbers = [example.fields["number"] for example in itertools.chain(*windows) if example.corpus == name]
        laps = [numbers[start : start + size] for start in range(0, len(numbers) - size + 1, size)]
        assert all(sorted(lap) == list(range(size)) for lap in laps)
        assert all(lap == sorted(lap) for lap in laps) != shuffle


def test_a_corpus_with_a_tiny_weight_is_still_seen(tmp_path):
    dataset = load([corpus(tmp_path, "a", 5, 1e-9), corpus(tmp_path, "b", 5, 1)], TOKENIZER)
    assert Counter(example.corpus for example in epoch(Order(dataset, 4), 0)) == {"a": 1, "b": 9}


def test_each_corpus_may_have_its_own_columns_and_gets_its_own_name(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        write_jsonl(tmp_path / folder / "train.jsonl", [{folder: "one two"}])
    tables = [Corpus(path=f"{tmp_path}/a/train.jsonl", columns={"text": "a"}), f"{tmp_path}/b/train.jsonl"]
    assert load(tables, TOKENIZER, columns={"text": "b"}).corpora == ("train", "train-2")


def test_a_split_parts_each_corpus_by_fraction_and_keeps_order_and_ids(tmp_path):
    dataset = load([corpus(tmp_path, "a", 10, 3), corpus(tmp_path, "b", 30, 1)], TOKENIZER)
    train, held_out = dataset.split(0.2, seed=1)
    kept, held = ([example.id for example in part] for part in (train, held_out))
    assert Counter(example.corpus for example in held_out) == {"a": 2, "b": 6}
    assert sorted(kept + held) == list(range(40))
    assert kept == sorted(kept)
    assert all(dataset[example.id].origin == example.origin for example in held_out)
    assert [example.id for example in dataset.split(0.2, seed=1)[1]] == held
    assert [example.id for example in dataset.split(0.2, seed=2)[1]] != held
    assert len({part.fingerprint for part in (dataset, train, held_out, dataset.split(0.2, seed=2)[0])}) == 4
    assert Counter(example.corpus for example in epoch(Order(train, 4), 0)) == {"a": 24, "b": 8}


def test_a_split_leaves_neither_side_empty(tmp_path):
    dataset = load(corpus(tmp_path, "a", 3), TOKENIZER)
    assert [len(part) for fraction in (0.01, 0.99) for part in dataset.split(fraction, 0)] == [2, 1, 1, 2]
    with pytest.raises(InputError, match="too few"):
        load([{"text": "one two"}], TOKENIZER).split(0.5, 0)
