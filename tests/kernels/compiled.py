"""`python -m tests.kernels.compiled ARCH PART...` compiles fstep's Triton kernels for a GPU that need not be here.

The kernels' own examples are run with launches that only compile. It prints a line of JSON for each kernel.
"""

import json
import os
import pkgutil
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fstep.gpu_check.kernels import cases
from fstep.kernels import attention, choice, fp8
from fstep.kernels.cuda import tiles


def resources(kernel, architecture):
    with tempfile.NamedTemporaryFile("w", suffix=".ptx") as file:
        file.write(kernel.asm["ptx"])
        file.flush()
        target = f"-arch=sm_{architecture}{'a' * (architecture == 90)}"
        command = [triton.knobs.nvidia.ptxas.path, "-v", target, file.name, "-o", os.devnull]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers, spilled = (int(re.search(rf"(\d+) {what}", log)[1]) for what in ("registers", "bytes spill stores"))
    return {"kernel": kernel.name, "registers": registers, "spilled": spilled, "shared": kernel.metadata.shared}


def main(architecture, parts):
    target = GPUTarget("cuda", architecture, 32)
    compiled = {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )

    def compiling(kernel, grid):
        return lambda *args, **options: compiled.setdefault(kernel.warmup(*args, grid=grid, **options), part)

    triton.JITFunction.__getitem__ = compiling
    torch.cuda.get_device_capability = lambda _: divmod(architecture, 10)
    attention.TIMED_LENGTHS = [[3]]

    def try_each(device, what, names, works):
        """So that every tile is compiled."""
        if what not in tried:
            tried.add(what)
            works()
        return names[-1]

    tried = set()
    tiles.fastest = try_each
    torch.addmm = lambda x, *_, **__: x  # a CPU has no matmul from bf16 to fp32, and no value matters here
    fp8.has_fp8 = lambda _: architecture >= 89
    for part in parts:
        for _, op, sizes in cases(part, simulated=False):
            for candidate in (candidate for candidate in op.candidates if candidate.name == "triton"):
                shapes = choice.Shapes(torch.device("cpu"), torch.bfloat16, sizes)
                choice.difference(op, pkgutil.resolve_name(candidate.source), shapes)
    for kernel, part in compiled.items():
        print(json.dumps({"part": part, **resources(kernel, architecture)}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
