"""What happens on one rank is decided alike on all."""

import contextlib
import io
import signal
import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch.distributed as dist

import fstep
from fstep.models import exporting
from fstep.parallel import Mesh
from fstep.run import callbacks, recovery, saving
from fstep.run.config.sections import CheckpointConfig, TrainConfig
from fstep.run.folder import RunFolder
from fstep.storage import files as checksums
from fstep.storage import tensors
from tests.damage import SPOIL, files, size_limit
from tests.parallel.group import command
from tests.runs import make_config
from tests.saves import count, counter, kept, made_up, run, saver


def save(path, steps):
    run(path, [{}] * steps, every=1)


def resume(path):
    with mock.patch.object(checksums, "digest", wraps=checksums.digest) as digest:
        try:
            with contextlib.redirect_stderr(io.StringIO()):
                found = saving.latest(RunFolder(path), Mesh())[0]
        except fstep.InputError as error:
            found = str(error)
    return found, [call.args[0].name for call in digest.call_args_list]


def test_a_resume_hashes_each_file_once(groups, tmp_path):
    groups(2).call(save, tmp_path, 2)
    assert groups(2).call(resume, tmp_path) == [
        (2, ["tensors-0.safetensors", "manifest.json"]),
        (2, ["tensors-1.safetensors"]),
    ]


@pytest.mark.parametrize("how", ["cut", "altered at the end", "missing"])
@pytest.mark.parametrize("file", ["SHA256SUMS", "manifest.json", "tensors-0.safetensors", "tensors-1.safetensors"])
def test_damage_that_one_rank_finds_sends_all_back(file, how, groups, tmp_path):
    groups(2).call(save, tmp_path, 2)
    SPOIL[how](tmp_path / "checkpoints/step-000002" / file)
    assert [step for step, _ in groups(2).call(resume, tmp_path)] == [1, 1]
    assert kept(tmp_path) == ["1", "damaged-2"]
    SPOIL[how](tmp_path / "checkpoints/step-000001" / file)
    assert all("Every checkpoint" in error for error, _ in groups(2).call(resume, tmp_path))


def fail_to_write(path, limited, background, text):
    mesh, folder = Mesh(), RunFolder(path)
    state, each = counter(mesh, 5000), saving.Saver(CheckpointConfig(every=3, background=background), folder, mesh)
    limit = size_limit(5000) if mesh.rank == limited else contextlib.nullcontext()
    with pytest.raises(fstep.InputError) as raised, each, limit:
        for step in range(1, 100):
            state, _ = count(state, [None])
            if mesh.rank == 0:
                folder.log("metrics", {"step": step, "text": text})
            each(made_up(state))
    return state.step, str(raised.value)


@pytest.mark.parametrize(
    ("limited", "background", "text", "named"),
    [
        (0, True, "", "step-000003"),
        (1, True, "", "step-000003"),
        (1, False, "", "step-000003"),
        (0, True, "x" * 3000, "metrics.jsonl"),
    ],
    ids=["first", "second", "foreground", "metrics"],
)
def test_a_write_that_fails_on_one_rank_stops_all_at_one_step(limited, background, text, named, groups, tmp_path):
    groups(2).call(save, tmp_path, 1)
    before = files(tmp_path / "checkpoints")
    ends = groups(2).call(fail_to_write, tmp_path, limited, background, text)
    assert ends[0][0] == ends[1][0] <= 6
    assert all(f"{named}: File too large" in error for _, error in ends)
    assert files(tmp_path / "checkpoints") == before


def train_while_one_writer_is_held(path):
    mesh, gate, write, strays = Mesh(), threading.Event(), tensors.ShardWriter.write, []
    state, most = counter(mesh), Mesh.all_reduce_max

    def held(*arguments):
        assert mesh.rank == 0 or gate.wait(60)
        return write(*arguments)

    def watched(*arguments, **options):
        strays.extend([] if threading.current_thread() is threading.main_thread() else ["most"])
        return most(*arguments, **options)

    with (
        mock.patch.object(tensors.ShardWriter, "write", held),
        mock.patch.object(Mesh, "all_reduce_max", watched),
        saver(path, mesh, every=5, keep=1) as each,
    ):
        for _ in range(9):
            state, _ = count(state, [None])
            each(made_up(state))
        early = list(RunFolder(path).checkpoints())
        mesh.barrier()
        gate.set()
    return early, strays


def test_training_goes_on_while_a_rank_writes_and_the_commit_waits_for_it(groups, tmp_path):
    groups(2).call(save, tmp_path, 1)
    assert groups(2).call(train_while_one_writer_is_held, tmp_path) == [([1], [])] * 2
    assert kept(tmp_path) == ["5"]
    params = fstep.load(tmp_path / "checkpoints/step-000005").params
    assert [param.tolist() for param in params.values()] == [[5] * 4] * 2


def save_by_a_clock_that_runs_on_one_rank(path):
    mesh = Mesh()
    state = counter(mesh)
    clock = SimpleNamespace(monotonic=lambda: 30 * state.step * mesh.rank)
    with mock.patch.object(saving, "time", clock), saver(path, mesh, minutes=1, keep=9, background=False) as each:
        for _ in range(5):
            state, _ = count(state, [None])
            each(made_up(state))


def test_one_ranks_clock_makes_all_save(groups, tmp_path):
    groups(2).call(save_by_a_clock_that_runs_on_one_rank, tmp_path)
    assert kept(tmp_path) == ["2", "4"]


def stop_on_the_second_rank(cause):
    now, second, mesh = 0, dist.get_rank() == 1, Mesh()
    step = made_up(counter(mesh))
    with mock.patch.object(callbacks, "time", SimpleNamespace(monotonic=lambda: now)):
        stopper = callbacks.Stopper(TrainConfig(max_minutes=1), mesh)
        with contextlib.redirect_stderr(io.StringIO()), recovery.listening(stopper, signal.SIG_DFL):
            due = [stopper(step).stop]
            if second and cause.startswith("SIG"):
                signal.raise_signal(getattr(signal, cause))
            elif second:
                now = 60
            return [*due, stopper(step).stop], stopper.reason, f"by {cause}" in stopper.explain(2, 9)


@pytest.mark.parametrize("cause", ["SIGUSR1", "SIGTERM", "train.max_minutes"])
def test_one_ranks_reason_stops_all_for_that_reason(cause, groups):
    assert groups(2).call(stop_on_the_second_rank, cause) == [([False, True], cause, True)] * 2


def export_within(limit, *arguments):
    """The limit holds only while exporting, since the test group's own store is a file too."""
    export = exporting.export

    def limited(*own, **options):
        with size_limit(limit):
            export(*own, **options)

    with mock.patch.object(exporting, "export", limited):
        return command("train", *arguments)


@pytest.mark.parametrize("limit", [5000, 60_000], ids=["while gathering", "while writing"])
def test_an_export_that_the_first_rank_cannot_write_stops_all(limit, groups, tmp_path):
    ends = groups(2).call(export_within, limit, make_config(tmp_path), "execution.shard=true", "train.steps=1")
    assert all(status == 2 and "export: File too large" in printed for status, printed in ends)
    assert (kept(tmp_path / "run"), list(tmp_path.glob("run/*export*"))) == (["1"], [])
