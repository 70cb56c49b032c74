import collections
import math
import shutil

import attrs
import numpy as np
import pytest
import torch

import fstep
from fstep import Sum, accumulate, optim


def loss_fn(params, batch):
    return Sum((params["w"].float() * batch).square().sum(), 1)


def trained(dtype=torch.float32, **options):
    state = fstep.init({"w": torch.arange(1.0, 4, dtype=dtype)}, optim.AdamW(0.1), seed=7, **options)
    return accumulate(loss_fn)(state, [1.0])[0]


def test_a_step_leaves_its_input_and_the_callers_tensors_alone():
    mine = torch.ones(3)
    first = fstep.init({"w": mine}, optim.AdamW(0.1))
    second, _ = accumulate(loss_fn)(first, [1.0])
    accumulate(loss_fn, donate=True)(second, [1.0])
    assert first.params["w"].tolist() == [1, 1, 1]
    assert not first.opt_state["w"]["exp_avg"].any()
    accumulate(loss_fn, donate=True)(first, [1.0])
    assert mine.tolist() == [1, 1, 1]
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        first.step = 3


def test_donation_reuses_the_buffers_and_ends_the_old_state(tmp_path):
    state = trained()
    twin, address = state.with_extra({"a": 1}), state.params["w"].data_ptr()
    expected, _ = accumulate(loss_fn)(state, [2.0])
    after, _ = accumulate(loss_fn, donate=True)(state, [2.0])
    assert after.params["w"].data_ptr() == address
    assert torch.equal(after.params["w"], expected.params["w"])
    for use in (lambda s: s.params, lambda s: fstep.save(s, tmp_path), lambda s: accumulate(loss_fn)(s, [1.0])):
        for old in (state, twin):
            with pytest.raises(RuntimeError, match="donated"):
                use(old)


def test_gradient_then_apply_is_a_step_and_leaves_the_gradient_whole():
    state, step = trained(clip_norm=0.1), accumulate(loss_fn)
    gradient = step.gradient(state, [2.0])
    after = fstep.apply(state, gradient, cursor=fstep.Cursor(1, 0))
    assert torch.equal(after.params["w"], step(state, [2.0])[0].params["w"])
    torch.testing.assert_close(gradient.grads["w"], 8 * state.params["w"])
    assert (after.step, after.cursor) == (2, (1, 0))


def test_a_checkpoint_returns_every_dtype_and_bit(tmp_path):
    shared = torch.arange(6).view(2, 3)
    plain = {1: (None, True, "é", b"\0"), "big": 2**80, "floats": [0.1, -math.inf], "a/b": {}, (1, 2): []}
    extra = {"plain": plain, "t": collections.OrderedDict(a=shared, b=shared.T), "np": np.arange(3, dtype=np.uint32)}
    state = trained(torch.bfloat16, extra=extra, schedule=optim.Cosine(9, warmup_steps=2), clip_norm=0.3)
    fstep.save(state, tmp_path / "c")
    loaded = fstep.load(tmp_path / "c")
    shutil.rmtree(tmp_path / "c")
    assert (loaded.params["w"].dtype, loaded.opt_state["w"]["exp_avg"].dtype) == (torch.bfloat16, torch.float32)
    torch.testing.assert_close((loaded.params, loaded.opt_state), (state.params, state.opt_state), rtol=0, atol=0)
    assert (loaded.seed, loaded.step, loaded.updates, loaded.cursor) == (7, 1, 1, fstep.Cursor(0, 1))
    assert loaded.extra["plain"] == plain
    assert torch.equal(loaded.extra["t"]["b"], shared.T)
    np.testing.assert_array_equal(loaded.extra["np"], extra["np"], strict=True)
    assert accumulate(loss_fn)(loaded, [3.0])[1] == accumulate(loss_fn)(state, [3.0])[1]


def test_a_custom_schedule_is_asked_for_on_load(tmp_path):
    fstep.save(trained(schedule=math.cos), tmp_path)
    with pytest.raises(fstep.InputError, match=r"schedule cos.*schedule=\.\.\."):
        fstep.load(tmp_path)
    assert accumulate(loss_fn)(fstep.load(tmp_path, schedule=math.cos), [1.0])[1]["lr"] == 0.1 * math.cos(1)


def test_a_failed_save_leaves_the_last_checkpoint_whole(tmp_path):
    fstep.save(trained(), tmp_path / "c")
    with pytest.raises(TypeError, match="extra/x is a object"):
        fstep.save(trained(extra={"x": object()}), tmp_path / "c")
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        fstep.save(trained(extra=torch.zeros(2, device="meta")), tmp_path / "c")
    assert fstep.load(tmp_path / "c").extra is None
    assert [path.name for path in tmp_path.iterdir()] == ["c"]


def test_a_crash_between_the_renames_of_a_save_loses_nothing(tmp_path):
    fstep.save(trained(), tmp_path / "c")
    (tmp_path / "c").rename(tmp_path / ".c.old")
    assert fstep.load(tmp_path / "c").step == 1


def test_saving_never_replaces_a_users_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(fstep.InputError, match="not a checkpoint"):
        fstep.save(trained(), tmp_path)
    assert (tmp_path / "notes.txt").read_text() == "mine"
