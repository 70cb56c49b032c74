"""Streams without a model."""

import json

from fstep.core.rank_group import SINGLE
from fstep.data.loader import dataset_of, resolve
from fstep.data.read.columns import KINDS
from fstep.data.stream import Stream
from fstep.data.windows import Place
from tests.data.examples import TOKENIZER


def stream_of(source, batch_size=4, seed=0, **options):
    config, corpora = resolve(source, None, "data.path", {"stream": True, **options})
    return Stream(
        config, corpora, dataset_of(config, corpora, TOKENIZER, KINDS, "data.path"), TOKENIZER, batch_size, seed
    )


def plain(example):
    sequences = [(tokens.ids.tolist(), tokens.weights.tolist()) for tokens in example.sequences]
    return sequences, example.id, dict(example.fields), example.corpus, example.origin


def walk(windows, steps, place=Place(), group=SINGLE):  # noqa: B008
    """Each step's examples and the place after it, which has been through JSON as a checkpoint's has."""
    results = []
    with windows.reading(group) as read:
        for _ in range(steps):
            window, place = read(place)
            results.append((list(map(plain, window)), Place(place.cursor, json.loads(json.dumps(place.position)))))
    return results


def one_epoch(windows):
    examples = []
    place = Place()
    with windows.reading() as read:
        while not place.cursor.epoch:
            window, place = read(place)
            examples += window
    return examples
