import copy
import random

import datasets
import pytest

from fstep.data import Corpus
from fstep.data.buffers import from_stored
from fstep.data.read import files
from fstep.data.windows import Place
from tests.data.examples import write_jsonl
from tests.data.read.test_fuzzed_rows import SEEDS
from tests.data.streams import stream_of, walk
from tests.data.test_stream import WRITERS, _small_parts, generate, rows, shards  # noqa: F401 - a fixture
from tests.fuzzing import ODD_VALUES, damaged_value, read_or_refused

NAMES = ["spots", "start", "lanes", "mark", "drawn", "reports", "tallies", "first", "chat_template", "format"]
ODD = [*ODD_VALUES, 2**63 - 1, "-1", *(str(2**bits - 1) for bits in (63, 64, 96, 127, 160, 400)), "lines", "values"]
FILES = ["a.jsonl", "windows.jsonl", "a.jsonl.gz", "a.csv", "array.json", "wrapped.json", "a.parquet", "saved"]


def source_of(name, folder):
    """There is one for each kind of mark."""
    if name in FILES:
        WRITERS[name](rows(22), folder / name)
        return folder / name
    if name == "a.txt":
        (folder / name).write_text("\n".join(row["text"] for row in rows(40)))
        return folder / name
    if name == "iterable":
        return datasets.IterableDataset.from_generator(generate, gen_kwargs={"parts": [0, 1, 2]})
    empty = write_jsonl(folder / "b.jsonl", [{"text": ""}, *rows(2)] * 4)  # so that a report has a tally
    return [Corpus(path=str(shards(folder / "a", 9, 13, 8)), weight=2), Corpus(path=str(empty))]


@pytest.mark.parametrize("seed", SEEDS[:3])
@pytest.mark.parametrize("name", [*FILES, "a.txt", "iterable", "weighted"])
def test_a_damaged_position_is_read_or_refused(name, seed, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "DOCUMENT_CHARACTERS", 60)
    stream, generator = stream_of(source_of(name, tmp_path), shuffle_buffer=5), random.Random(seed)
    *_, (_, place), (window, _) = walk(stream, 4)
    assert any(lane.mark for spot in from_stored(place.position).spots for lane in spot.start.lanes)
    for number in range(200 if seed else 10):
        stored = copy.deepcopy(place.position)
        if number % 2:
            stored = damaged_value(stored, generator, NAMES, ODD)
        else:
            lane = generator.choice([lane for spot in stored["spots"] for lane in spot["start"]["lanes"]])
            lane["mark"] = damaged_value(lane["mark"], generator, NAMES, ODD)
        with read_or_refused(stored):
            stream.is_unchanged(stored)
        with read_or_refused(stored):
            _, (_, later) = walk(stream, 2, Place(place.cursor, stored))
            for corpus, report in enumerate(from_stored(later.position).reports):
                stream.describe(corpus, report)
    assert walk(stream, 1, place)[0][0] == window
