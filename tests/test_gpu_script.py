"""The GPU path without a GPU: on the simulated device, and through Triton's compiler."""

import importlib.util
import inspect
import json
import os
import pkgutil
import subprocess
import sys

import pytest

from fstep.gpu_check import check
from tests import simulator
from tests.runs import ROOT

needs_the_device = pytest.mark.skipif(bool(simulator.obstacle()), reason=str(simulator.obstacle()))
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is not installed")


def run(*arguments, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=ROOT, env=environment, capture_output=True, text=True
    )


@needs_the_device
@pytest.mark.parametrize("marks", ["not full", pytest.param("full", marks=pytest.mark.full)])
def test_the_tests_on_the_simulated_device_pass(marks):
    done = run("-m", "pytest", "-q", "-m", marks, "-p", "tests.simulator.preloaded", "tests/simulated")
    assert done.returncode == 0, done.stdout + done.stderr


@needs_triton
@pytest.mark.parametrize("architecture", [pytest.param(80, marks=pytest.mark.full), 90])
@pytest.mark.parametrize("parts", [["Qwen3", "head", "layer"], pytest.param(check.KERNELS, marks=pytest.mark.full)])
def test_the_kernels_compile_without_spilling_registers(architecture, parts):
    done = run("-m", "tests.kernels.compiled", architecture, *parts)
    assert done.returncode == 0, done.stderr
    kernels = [json.loads(line) for line in done.stdout.splitlines()]
    names = {
        "_output",
        "_by_queries",
        "_by_keys",
        "_decode",
        "_score",
        "_to_gradient",
        "_draw",
        "_drop",
        "_round",
        "_normalize",
        "_by_rows",
    }
    names |= {"_to_fp8"} if architecture >= 89 else set()
    assert {kernel["kernel"] for kernel in kernels} == names
    # A tile that does not fit is passed over, and one that spills loses on time. One must be left that does neither.
    room = {80: 64, 90: 227}[architecture] * 1024
    good = [kernel for kernel in kernels if not kernel["spilled"] and kernel["shared"] <= room]
    assert {(k["part"], k["kernel"]) for k in good} == {(k["part"], k["kernel"]) for k in kernels}
    assert [k for k in kernels if k["spilled"] and k["kernel"] not in ("_output", "_by_queries", "_by_keys")] == []


def test_every_job_names_a_function_that_exists(tmp_path, monkeypatch):
    monkeypatch.setattr(check, "_installed_peers", lambda: list(check._PEERS))
    timings = check.timings(check.SECTIONS, ["sft"], tmp_path, {"fp8": True, "flash": True, "gb": 80})
    for job in [check.preparation(["sft"], "qwen3-0.6b", tmp_path), *check.checks(check.SECTIONS, False), *timings]:
        inspect.signature(pkgutil.resolve_name(job.function)).bind(*job.arguments)


@pytest.mark.full
def test_without_a_device_the_script_names_the_simulated_one():
    done = run("scripts/gpu.py", CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "no CUDA device" in done.stderr and "--simulated" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        pytest.param([], "no CUDA device", marks=pytest.mark.full),
        (["--json", "no/such/folder/out.json"], "cannot be written"),
    ],
)
def test_the_command_says_in_one_line_why_it_cannot_check(arguments, said):
    done = run("-m", "fstep", "check-gpu", *arguments, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and said in done.stderr


@needs_the_device
@pytest.mark.full
def test_the_whole_script_passes_on_the_simulated_device_and_meets_the_targets(tmp_path):
    done = run("scripts/gpu.py", "--simulated", "--json", tmp_path / "out.json", HF_HOME=str(tmp_path / "empty"))
    assert done.returncode == 0, done.stdout + done.stderr
    results = {result["name"]: result for result in json.loads((tmp_path / "out.json").read_text())["results"]}
    assert all(result["estimate"] for result in results.values())
    assert results["SFT, 16,384 tokens"]["matmuls"] >= 0.8
    assert results["LoRA, 16,384 tokens"]["matmuls"] >= 0.72
    assert results["LoRA's dropout"]["added_time"] < 0.15
