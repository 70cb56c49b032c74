from hypothesis import given
from hypothesis import strategies as st

from fstep.data import Example, Tokens
from fstep.data.batch import _common, forest, pack

sequences = st.lists(st.tuples(st.sampled_from([0, 1, 256]), st.sampled_from([0, 1, 0.5])), min_size=1, max_size=7)
windows = st.lists(st.lists(sequences, min_size=1, max_size=2), max_size=7).map(
    lambda rows: [Example(tuple(Tokens(*zip(*s, strict=True)) for s in row), id=i) for i, row in enumerate(rows)]
)


def prefixes(examples):
    return [tuple(s.ids[: n + 1]) for example in examples for s in example.sequences for n in range(len(s))]


@given(windows)
def test_a_forest_has_one_node_for_each_distinct_prefix(examples):
    batch, expected = forest(examples), prefixes(examples)
    node_of = dict(zip(expected, batch.paths.tolist(), strict=True))
    assert [node_of[prefix] for prefix in expected] == batch.paths.tolist()
    assert sorted(node_of.values()) == list(range(len(batch.tokens)))
    for prefix, node in node_of.items():
        found = batch.tokens[node], batch.depth[node], batch.multiplicity[node]
        assert found == (prefix[-1], len(prefix) - 1, expected.count(prefix))
    records = [
        (node_of[tuple(s.ids[:n])], s.ids[n], index, s.weights[n])
        for index, s in enumerate(s for example in examples for s in example.sequences)
        for n in range(1, len(s))
        if s.weights[n]
    ]
    targets = batch.targets
    assert list(zip(targets.node, targets.token, targets.sequence, targets.weight, strict=True)) == records


@given(windows, st.sampled_from(["all", "long", "example", "none"]))
def test_the_trimmed_form_has_the_same_targets_and_nothing_after_the_last_of_them(examples, sharing):
    def reached(batch):
        """For each sequence its tokens, and for each target the tokens that predict it."""
        paths = [path.tolist() for path in batch.paths.split([span.length for span in batch.spans] or [0])]
        texts = [batch.tokens[path].tolist() for path in paths][: len(batch.spans)]
        targets = zip(batch.targets.sequence.tolist(), batch.targets.node.tolist(), strict=True)
        return texts, [texts[sequence][: paths[sequence].index(node) + 1] for sequence, node in targets]

    whole = forest(examples, sharing=sharing, trim=True)
    written = [(list(s.ids), [n for n in range(1, len(s)) if s.weights[n]]) for e in examples for s in e.sequences]
    texts, contexts = reached(whole.computed)
    assert texts == [ids[: max(targets, default=1)] for ids, targets in written]
    assert contexts == reached(whole)[1] == [ids[:n] for ids, targets in written for n in targets]
    assert set(whole.computed.paths.tolist()) == set(range(len(whole.computed.tokens)))


@given(windows, st.integers(1, 20))
def test_packing_keeps_every_example_and_only_a_lone_one_exceeds_the_budget(examples, budget):
    groups = pack(examples, budget)
    assert sorted(example.id for group in groups for example in group) == list(range(len(examples)))
    assert all(len(set(prefixes(group))) <= budget or len(group) == 1 for group in groups)
    assert len(groups) <= 1 or len(set(prefixes(examples))) > budget


def test_neither_a_first_token_nor_the_next_documents_start_is_a_target():
    examples = [Example((Tokens(ids, [1, 1, 1]),)) for ids in ([1, 2, 3], [4, 5, 6])]
    assert len(forest(examples).targets) == 4


def test_the_sequences_of_one_example_are_each_compared_with_at_most_two_others(monkeypatch):
    compared = []
    monkeypatch.setattr("fstep.data.batch._common", lambda *pair: compared.append(1) or _common(*pair))
    batch = forest([Example(tuple(Tokens([*range(n), 999], [0] * n + [1]) for n in range(1, 101)))], trim=True)
    assert len(batch.tokens) == 200
    assert len(compared) <= 200


def test_only_a_long_prefix_is_shared_between_examples_where_that_is_asked():
    def shared(header):
        pairs = [[[*header, n, 7, last] for last in (8, 9)] for n in range(2)]
        examples = [Example(tuple(Tokens(ids, [0] * len(ids)) for ids in pair)) for pair in pairs]
        return [span.shared for span in forest(examples, sharing="long").spans]

    assert shared([5] * 3) == [0, 5, 0, 5]
    assert shared([5] * 16) == [0, 18, 16, 18]
