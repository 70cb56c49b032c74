"""How long a save holds up training, against a plain copy of the state.

The state is AdamW's for a stack of square matrices. Each figure is the median of several rounds, taken in turn.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import fstep
from fstep.cli import process
from fstep.parallel import Mesh
from fstep.run import saving
from fstep.run.config.sections import CheckpointConfig
from fstep.run.folder import RunFolder


def loss_fn(params: fstep.Params, batch: Tensor) -> fstep.Sum:
    for weight in params.values():
        batch = batch + (batch @ weight).tanh()
    return fstep.Sum(batch.square().sum(), len(batch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--matrices", type=int, default=128, help="of 1024 x 1024")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    options = parser.parse_args()
    process.keep_freed_memory()
    mesh = Mesh()
    times = defaultdict[str, list[float]](list)
    params = {str(n): torch.randn(1024, 1024, device=mesh.device) / 100 for n in range(options.matrices)}
    state = fstep.init(params, fstep.optim.AdamW(1e-4))
    step = fstep.accumulate(loss_fn, donate=True)
    tensors = [*state.params.values(), *(slot for slots in state.opt_state.values() for slot in slots.values())]
    unused: Any = None  # a save needs no model and no metrics
    batch = torch.randn(128, 1024, device=mesh.device)

    @contextmanager
    def timed(name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        times[name].append(time.perf_counter() - started)

    for _ in range(1 + options.rounds):  # the first warms up
        with timed("a copy of the state"):
            copy = [tensor.to("cpu", copy=True) for tensor in tensors]
        del copy
        with timed("a step"):
            state, _ = step(state, [batch])
        for background in (True, False):
            with tempfile.TemporaryDirectory(dir=options.folder) as name:
                config = CheckpointConfig(every=1, background=background)
                folder = RunFolder(Path(name))
                with saving.Saver(config, folder, mesh) as saver:
                    with timed(f"the stall of a {'background' if background else 'foreground'} save"):
                        saver(fstep.StepInfo(state.step, {}, state, unused, unused))
                    if background:
                        with timed("a step beside the writer"):
                            state, _ = step(state, [batch])
                if not background:
                    with timed("checking a checkpoint, from the page cache"):
                        saving.latest(folder, mesh)

    print(
        f"{sum(tensor.nbytes for tensor in tensors) / 1e9:.2f} GB on {mesh.device}, {torch.get_num_threads()} threads"
    )
    for name, (_, *seconds) in times.items():
        print(f"{name:<44}{statistics.median(seconds):7.3f} s  ({min(seconds):.3f} to {max(seconds):.3f})")


if __name__ == "__main__":
    main()
