"""The CPU's matmuls, against float64, and the run's choice between them."""

import json
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fstep.kernels import matmul
from fstep.models.execution import find_precision
from tests.runs import assert_same_run, history, make_config, make_rows, train
from tests.tensors import drawn

SIZES = st.sampled_from([1, 3, 8, 13, 130, 256, 301, 390])


@pytest.fixture(autouse=True)
def _two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kernel", [matmul.blas, matmul.onednn])
@settings(suppress_health_check=["function_scoped_fixture"])
@given(SIZES, SIZES, SIZES, st.booleans(), st.booleans(), st.sampled_from(["new", "written", "added"]))
def test_a_matmul_is_the_product_at_any_size_and_layout(kernel, rows, inner, columns, left_turned, right_turned, way):
    left, right, room = drawn((rows, inner), (inner, columns), (rows, columns + 3))
    left, right = (x.T.contiguous().T if turned else x for x, turned in ((left, left_turned), (right, right_turned)))
    wanted = left.double() @ right.double() + (way == "added") * room[:, :-3]
    beside = room[:, -3:].clone()
    found = kernel(left, right) if way == "new" else kernel(left, right, room[:, :-3], way == "added")
    torch.testing.assert_close((found if way == "new" else room[:, :-3]).double(), wanted, rtol=1e-4, atol=1e-3)
    assert room[:, -3:].equal(beside)
    assert way != "new" or found.is_contiguous()


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize(
    ("rows", "columns"), [(9001, 20), (21, 9001), pytest.param(4099, 4100, marks=pytest.mark.full)]
)
def test_onednn_fills_a_large_product_a_block_at_a_time(rows, columns, add, shapes):
    left, right, room = drawn((rows, 19), (19, columns), (rows, columns))
    wanted = left @ right + add * room
    assert matmul.onednn(left, right, room, add) is room
    assert (room - wanted).abs().max() < 1e-4
    assert max(map(max, shapes)) == 4096


@pytest.fixture
def shapes(monkeypatch):
    """Those that oneDNN is given."""
    seen = set()
    original = torch.ops.mkldnn._linear_pointwise

    def watched(left, right, *rest):
        seen.add((*left.shape, len(right)))
        return original(left, right, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", watched)
    return seen


def test_onednn_sees_few_shapes_over_ragged_lengths(shapes):
    for tokens in (*range(8, 1024, 7), 1024):
        x = torch.ones(tokens, 256)
        matmul.onednn(x, torch.ones(256, 2)), matmul.onednn(x.T, x[:, :2])
    rounded = [*range(8, 128, 8), *range(128, 256, 16), *range(256, 512, 32), *range(512, 1025, 64)]
    assert shapes == {shape for n in rounded for shape in ((n, 256, 2), (256, n, 2))}


@pytest.mark.parametrize(
    ("processor", "library", "precision"),
    [
        ({"cpu_name": "AMD EPYC", "avx512_f": True, "avx512_bf16": True}, "onednn", "bf16"),
        ({"cpu_name": "AMD EPYC"}, "torch", "fp32"),
        ({"cpu_name": "Intel Xeon", "avx512_f": True}, "torch", "fp32"),
        ({"cpu_name": "Intel Xeon", "avx512_f": True, "avx512_bf16": True}, "torch", "bf16"),
    ],
)
def test_the_library_and_the_precision_follow_from_the_processor(processor, library, precision, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: processor)
    cpu = torch.device("cpu")
    assert (matmul.fastest(512), find_precision("auto", cpu, 512)) == (library, precision)
    assert (matmul.fastest(64), find_precision("auto", cpu, 64)) == ("torch", "fp32")


def test_a_resume_keeps_the_matmul_that_the_run_began_with(shapes, tmp_path, monkeypatch):
    config = make_config(tmp_path, rows=make_rows("sft", 9))
    runs = {}
    for name in ("torch", "onednn"):
        shapes.clear()
        train(config, "train.steps=3", f"execution.matmul={name}", f"output={tmp_path / name}")
        runs[name] = [row["loss"] for row in history(tmp_path / name)]
        assert bool(shapes) == (name == "onednn")
    assert runs["onednn"] == pytest.approx(runs["torch"], rel=1e-5)

    for stop, faster in ((1, "onednn"), (3, "torch")):
        monkeypatch.setattr(matmul, "fastest", lambda width, faster=faster: faster)
        train(config, "train.steps=3", "--stop-after", stop)
    assert json.loads((tmp_path / "run/config.json").read_text())["execution"]["matmul"] == "onednn"
    assert_same_run(tmp_path / "run", tmp_path / "onednn")


FIRST_SHAPE_AGAIN = """
import torch
from fstep.kernels import matmul
for columns in (777, *range(100, 300), 777):
    matmul.onednn(torch.ones(8, 8), torch.ones(8, columns))
"""


@pytest.mark.full
def test_onednn_forgets_old_shapes():
    env = {key: value for key, value in os.environ.items() if not key.endswith("_CACHE_CAPACITY")}
    command = [sys.executable, "-c", FIRST_SHAPE_AGAIN]
    log = subprocess.check_output(command, env=env | {"ONEDNN_VERBOSE": "profile_create"}, text=True)
    assert sum("cache_miss" in line and "oc777" in line for line in log.splitlines()) == 2


@pytest.mark.parametrize("library", ["torch", "onednn"])
def test_fp16_is_added_in_fp32_and_rounded_once(library):
    multiply = matmul.of(library, torch.float16)
    left, right, total = (tensor.detach().half() for tensor in drawn((13, 390), (390, 130), (13, 130)))
    product = left.double() @ right.double()
    once = {"rtol": 2**-11, "atol": 1e-4}  # half a step of fp16, and the rounding of the sums in fp32
    assert multiply(left, right).dtype == torch.float16
    torch.testing.assert_close(multiply(left, right).double(), product, **once)
    torch.testing.assert_close(multiply(left, right, total.clone()).double(), product, **once)
    torch.testing.assert_close(multiply(left, right, total.clone(), add=True).double(), product + total, **once)
    torch.testing.assert_close(multiply(left, right, total.float(), True).double(), product + total, rtol=0, atol=1e-4)
