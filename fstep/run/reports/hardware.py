"""What a device can do, and how much of its memory a run has used."""

import math
import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch

# Dense TFLOP/s in 16 bits, as their makers state them. The first name that matches wins.
_PEAKS = {
    "H[12]00 NVL": 835,
    "H100 PCIe": 756,
    "G?H[12]00": 989,
    "B200": 2250,
    "A100": 312,
    "A10": 125,
    "L40S": 362,
    "L4": 121,
    "T4": 65,
    "MI3(00|25)X": 1307,
}


def peak_flops(device: torch.device, precision: str) -> float | None:
    """The peak in 16 bits, which a run in FP8 is also measured against."""
    return known_peak(torch.cuda.get_device_name(device)) if device.type == "cuda" and precision != "fp32" else None


def known_peak(name: str) -> float | None:
    """A slice of a GPU (MIG) has only some of its peak."""
    found = (peak * 1e12 for pattern, peak in _PEAKS.items() if re.search(rf"\b{pattern}\b", name))
    return None if "MIG" in name else next(found, None)


def free_host_memory() -> float:
    """The bytes that this host, or its container, can still give. Unlimited where the system does not say."""
    free = math.inf
    with suppress(OSError, IndexError):
        free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    with suppress(OSError, ValueError, IndexError):
        group = Path("/sys/fs/cgroup")
        used = int((group / "memory.stat").read_text().partition("anon ")[2].split()[0])
        free = min(free, int((group / "memory.max").read_text()) - used)
    return free


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held: in tensors on a GPU, and resident on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # getrusage would begin at the peak of the process that launched this one
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
