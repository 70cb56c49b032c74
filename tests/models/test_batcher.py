"""A rank reads and builds only what it runs, once, and ahead of the step."""

import copy
import threading
from types import SimpleNamespace
from unittest import mock

import attrs
import pytest

import fstep
from fstep.data.dataset import StoredCorpus
from fstep.models import batcher
from tests.families import ragged, save_model
from tests.parallel.group import command
from tests.runs import make_config, make_rows, train


def counted(run, *arguments):
    """The rows of each forest built, with its thread's name; those of each forest run; and the rows read."""
    built, ran, read = [], [], []
    forest, call, example = batcher.forest, fstep.models.Model.__call__, StoredCorpus.example

    def rows(examples):
        return sorted(each.origin for each in examples if each.origin)

    def building(examples, **options):
        built.append((rows(examples), threading.current_thread().name))
        return forest(examples, **options)

    def running(self, params, batch, key=None, **options):
        ran.append(rows(batch.examples))
        return call(self, params, batch, key, **options)

    def reading(self, index):
        read.append((found := example(self, index)).origin)
        return found

    with (
        mock.patch.object(batcher, "forest", building),
        mock.patch.object(fstep.models.Model, "__call__", running),
        mock.patch.object(StoredCorpus, "example", reading),
    ):
        run(*arguments)
    return [each for each in built if each[0]], list(filter(None, ran)), read


KEYS = "train.batch_size=8", "execution.microbatch_tokens=24"


@pytest.mark.parametrize("kind", ["sft", "dpo"])
def test_a_rank_builds_each_forest_that_it_runs_once_and_no_other(kind, groups, tmp_path):
    config, trained = make_config(tmp_path, kind=kind, rows=make_rows(kind, 24)), []
    for built, ran, _ in groups(2).call(counted, command, "train", config, *KEYS):
        assert len(built) >= 6
        passes = 1 if kind == "sft" else 2  # the reference runs the same forest
        assert sorted(rows for rows, _ in built for _ in range(passes)) == sorted(ran)
        trained += [row for rows, _ in built for row in rows]
    assert len(set(trained)) == 24


def test_each_window_but_the_first_is_built_during_the_step_before(tmp_path):
    built, _, _ = counted(train, make_config(tmp_path, rows=make_rows(count=24)), *KEYS)
    ahead = [row for rows, thread in built if thread.startswith("fstep-window") for row in rows]
    assert len(ahead) == len(set(ahead)) == 16


def test_a_rank_reads_only_its_own_rows(groups, tmp_path):
    config = make_config(tmp_path, rows=make_rows(count=240))
    for built, _, read in groups(2).call(counted, command, "train", config, "train.batch_size=80"):
        own = {row for rows, _ in built for row in rows}
        assert len(set(read) - own) <= 8 < len(own) < 160  # the run's start looks at a few


@pytest.mark.parametrize("use", [list, copy.copy, lambda found: found[:], lambda found: found + []])  # noqa: RUF005
def test_on_a_mesh_the_microbatches_are_still_a_list_of_every_ranks(use, tmp_path):
    model, _ = fstep.models.load(save_model(tmp_path))
    ranks = SimpleNamespace(context_size=1, data_size=3, data_rank=1, exact=False)
    found = use(batcher.Microbatches(attrs.evolve(model.batcher, ranks=ranks)(ragged(), 20)))
    assert len(found) % 3 == 0
    assert sorted(example.id for batch in found if not batch.filler for example in batch.examples) == list(range(8))
