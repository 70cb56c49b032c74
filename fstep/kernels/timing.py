"""Picking the fastest of several GPU kernels by timing them.

Kernels round differently, so a pick must not change from one run to the next. Each is timed once and kept in the
machine's cache. A job's ranks share their picks, and a run stores them for its resume.
"""

import contextlib
import hashlib
import json
from collections.abc import Callable, Mapping
from pathlib import Path

import torch
from filelock import FileLock

from fstep.storage.cache_home import cache_home

Work = Callable[[], object]

PICKS: dict[str, str] = {}
"""The name of the kernel that this process uses, by contest."""
_MARGIN = 1.05  # a later contender must win by more than the noise, so that cards of one kind pick alike


def fastest(device: torch.device, what: str, names: list[str], works: Callable[[], Mapping[str, Work]]) -> str:
    """Return the one of `names` that is fastest at `what` on this kind of card.

    `works` gives each contender's work, and is called only if nothing is known. It may leave out any that cannot run.
    """
    contest = f"{torch.cuda.get_device_name(device)}: {what}"
    if PICKS.get(contest) not in names:
        PICKS[contest] = _kept([contest, names], lambda: _winner(device, works()))
    return PICKS[contest]


def picks_for(device: torch.device) -> dict[str, str]:
    """The picks that apply to this device."""
    if device.type != "cuda":
        return {}
    card = torch.cuda.get_device_name(device)
    return {contest: name for contest, name in sorted(PICKS.items()) if contest.startswith(f"{card}: ")}


def milliseconds(work: Work) -> float:
    """The median time of `work` on the current device."""
    from triton.testing import do_bench

    return float(do_bench(work, warmup=5, rep=30, return_mode="median"))


def _winner(device: torch.device, works: Mapping[str, Work]) -> str:
    with torch.cuda.device(device):
        times = {name: milliseconds(work) for name, work in works.items()}
    return next(name for name, time in times.items() if time <= _MARGIN * min(times.values()))


def _kept(question: object, answer: Callable[[], str]) -> str:
    """Look the answer up in the machine's cache, or else add it. One process answers, and the others wait for it."""
    sources = [file.read_text() for file in sorted(Path(__file__).with_name("cuda").glob("*.py"))]
    digest = hashlib.sha256(json.dumps([question, torch.__version__, sources]).encode()).hexdigest()
    file = cache_home() / "kernels" / digest
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a cache, each process times for itself
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
            if name := file.read_text():
                return name
        name = answer()
        with contextlib.suppress(OSError):
            file.write_text(name)
        return name
