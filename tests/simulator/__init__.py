"""A device called "cuda" on a CPU build of torch. Call `install` before torch is imported.

Its tensors are ordinary ones, so autocast, pinned memory and autograd's device thread are torch's own. The CPU does the
arithmetic, and Triton's interpreter runs the kernels. It shows what a step asks of a GPU, and never how fast that is.
"""

import ctypes
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

_SOURCE = Path(__file__).with_name("device.cpp")


def obstacle() -> str | None:
    """Why it cannot run here, if it cannot."""
    if not shutil.which("g++"):
        return "the simulated device needs g++"
    if list((_torch() / "lib").glob("libtorch_cuda.*")):
        return "the simulated device needs a CPU build of torch, and this one has CUDA's operators"
    if not importlib.util.find_spec("triton"):
        return "the simulated device needs Triton: pip install triton"
    return None


def install() -> None:
    ctypes.CDLL(str(built()))
    os.environ["TRITON_INTERPRET"] = "1"
    for part in ("operators", "runtime", "interpreter"):
        importlib.import_module(f"{__name__}.{part}").install()
    # The interpreter would take minutes on the rows that kernels are timed on.
    vars(importlib.import_module("fstep.kernels.attention")).update(TIMED_LENGTHS=[[3, 5]])


def built() -> Path:
    digest = hashlib.sha256(_SOURCE.read_bytes() + f"{_torch()}{importlib.metadata.version('torch')}".encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache"), "fstep-simulated").expanduser()
    if not (library := cache / f"{digest.hexdigest()[:16]}.so").exists():
        cache.mkdir(parents=True, exist_ok=True)
        linking = [f"-L{_torch()}/lib", f"-Wl,-rpath,{_torch()}/lib", "-ltorch_cpu", "-lc10"]
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            compiling = ["g++", "-std=c++20", "-shared", "-fPIC", f"-I{_torch()}/include", str(_SOURCE)]
            subprocess.run([*compiling, "-o", f"{folder}/device.so", *linking], check=True)
            Path(folder, "device.so").replace(library)
    return library


def _torch() -> Path:
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin
    return Path(spec.origin).parent
