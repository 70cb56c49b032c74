"""Checkpoints that are damaged, hostile or cannot be written."""

import contextlib
import hashlib
import json
import os

import attrs
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from safetensors.torch import load_file

import fstep
from fstep import optim
from fstep.storage import checkpoint
from fstep.storage.files import write_file, write_folder
from tests.damage import SPOIL, files, mutated, reseal, size_limit

FILES = ("SHA256SUMS", "manifest.json", "tensors-0.safetensors")


def saved(path, size=6, **options):
    params = {"w": torch.arange(float(size)).view(2, -1), "b": torch.ones(1)}
    fstep.save(fstep.init(params, optim.AdamW(0.1), **options), path)
    return path


def test_the_files_are_plain_safetensors_and_checksums(tmp_path):
    kinds = torch.bool, torch.float64, torch.uint8, torch.bfloat16, torch.int64, torch.float16
    extra = {str(kind): torch.arange(15).view(3, 5).to(kind) for kind in kinds}
    extra |= {"empty": torch.zeros(0, 3), "scalar": torch.tensor(2.5), "é": torch.ones(1)}
    folder = saved(tmp_path / "c", extra=extra)
    stored = load_file(folder / "tensors-0.safetensors")
    torch.testing.assert_close({name: stored[f"extra/{name}"] for name in extra}, extra, rtol=0, atol=0)
    assert (folder / "SHA256SUMS").read_text().splitlines() == [
        f"{hashlib.sha256((folder / name).read_bytes()).hexdigest()}  {name}" for name in FILES[1:]
    ]


@attrs.frozen
class Average:
    weights: dict[str, torch.Tensor]
    decay: float = 0.9
    _seen: tuple[int, ...] = ()


def test_attrs_classes_are_stored_as_plain_dicts_and_come_back_by_their_type(tmp_path):
    average, plain = Average({"w": torch.ones(2)}, 0.5, (1, 2)), {"weights": {"w": torch.ones(2)}, "decay": 0.5}
    folder, twin = saved(tmp_path / "c", extra=[average]), saved(tmp_path / "d", extra=[plain | {"seen": [1, 2]}])
    assert (folder / "SHA256SUMS").read_text() == (twin / "SHA256SUMS").read_text()
    (loaded,) = fstep.load(folder, extra_type=list[Average]).extra
    assert (loaded.weights["w"].tolist(), loaded.decay, loaded._seen) == ([1, 1], 0.5, (1, 2))
    with pytest.raises(fstep.InputError, match="does not fit extra_type"):
        fstep.load(folder, extra_type=Average)


@pytest.mark.parametrize("damage", SPOIL)
@pytest.mark.parametrize("file", FILES)
def test_any_spoiled_file_is_noticed(file, damage, tmp_path):
    SPOIL[damage](saved(tmp_path / "c") / file)
    with pytest.raises(fstep.InputError, match="is damaged"):
        fstep.load(tmp_path / "c")


def test_a_manifest_that_is_still_valid_json_is_checked_too(tmp_path):
    path = saved(tmp_path / "c") / "manifest.json"
    path.write_text(path.read_text().replace('"step":0', '"step":8'))
    with pytest.raises(fstep.InputError, match=r"manifest\.json does not match its checksum"):
        fstep.load(tmp_path / "c")
    assert fstep.load(tmp_path / "c", check=False).step == 8


@pytest.mark.parametrize("check", [True, False])
@pytest.mark.parametrize("way", ["../other/", "absolute", "link", "pipe"])
def test_a_checkpoint_cannot_lead_out_of_its_folder(way, check, tmp_path):
    folder, other = saved(tmp_path / "c"), saved(tmp_path / "other")
    manifest, tensors = folder / FILES[1], folder / FILES[2]
    if way in ("link", "pipe"):
        tensors.unlink()
        tensors.symlink_to(other / tensors.name) if way == "link" else os.mkfifo(tensors)
    else:
        manifest.write_text(
            manifest.read_text().replace("tensors-0", way.replace("absolute", f"{other}/") + "tensors-0")
        )
        reseal(folder)
    with pytest.raises(fstep.InputError, match="is damaged"):
        fstep.load(folder, check=check)


@pytest.mark.parametrize("columns", [2, 4])
def test_params_of_another_shape_are_refused_and_not_cropped(columns, tmp_path):
    with pytest.raises(fstep.InputError, match="disagree on the weight w"):
        checkpoint.load_params(saved(tmp_path / "c"), "cpu", like={"w": torch.zeros(2, columns)})


def test_a_newer_format_is_refused_and_not_taken_for_damage(tmp_path):
    (saved(tmp_path / "c") / "manifest.json").write_text('{"format": 99, "new": 1}')
    (tmp_path / "c/SHA256SUMS").unlink()
    with pytest.raises(fstep.InputError, match=r"has format 99.*Upgrade fstep"):
        fstep.load(tmp_path / "c")


@pytest.mark.parametrize("examples", [300, pytest.param(3000, marks=pytest.mark.full)])
def test_any_manifest_loads_or_is_refused(examples, tmp_path):
    extra = {"a": (np.ones(2), np.float32(1), b"x", float("inf")), (1, 2): [torch.zeros(0, 2), torch.tensor(1)]}
    folder = saved(tmp_path / "c", extra=extra, schedule=optim.Cosine(9), groups=[optim.Group("b", lr=0.5)])
    whole = fstep.load(folder, check=False)
    assert (whole.params["w"].tolist(), whole.extra["a"][1:]) == ([[0, 1, 2], [3, 4, 5]], extra["a"][1:])

    @settings(max_examples=examples)
    @given(mutated(json.loads((folder / "manifest.json").read_text())))
    def check(manifest):
        (folder / "manifest.json").write_text(json.dumps(manifest))
        with contextlib.suppress(fstep.InputError):
            state = fstep.load(folder, check=False)
            assert sum(param.numel() for param in state.params.values()) <= 20, "more than the file holds"
            assert state.opt_state.keys() <= state.params.keys()

    check()


@pytest.mark.parametrize(
    "extra",
    ["[" * 100_000 + "]" * 100_000, "[" * 900 + "]" * 900 + "]", json.dumps([{"tensor": "params/w"}] * 1000)],
    ids=["deep", "unbalanced", "repeated"],
)
def test_a_small_manifest_cannot_exhaust_the_stack_or_the_memory(extra, tmp_path):
    path = saved(tmp_path / "c") / "manifest.json"
    path.write_text(path.read_text().replace('"extra":null', f'"extra":{extra}'))
    reseal(path.parent)
    with pytest.raises(fstep.InputError, match="is damaged"):
        fstep.load(path.parent)


@pytest.mark.parametrize(("size", "extra"), [(10_000, None), (6, "x" * 10_000)], ids=["tensors", "manifest"])
def test_a_refused_write_says_why_and_leaves_the_last_checkpoint(size, extra, tmp_path):
    before = files(saved(tmp_path / "c"))
    with size_limit(5000), pytest.raises(fstep.InputError, match=r"Cannot write .*/c: File too large"):
        saved(tmp_path / "c", size, extra=extra)
    assert files(tmp_path) == before


@pytest.mark.skipif(not os.access("/dev/full", os.W_OK), reason="needs a device that is always full")
def test_a_full_device_says_so_and_leaves_the_old_file(tmp_path):
    (tmp_path / "run.json").write_text("old")
    (tmp_path / ".run.json.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"Cannot write .* No space left on device"):
        write_file(tmp_path / "run.json", b"new")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("run.json", "old")]


def test_a_bug_in_a_write_is_not_taken_for_a_full_disk(tmp_path):
    with pytest.raises(ZeroDivisionError), write_folder(tmp_path / "c"):
        print(1 / 0)
    assert not list(tmp_path.iterdir())
