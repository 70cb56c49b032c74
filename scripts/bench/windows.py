"""The time that a rank spends on a window before the model runs, as the ranks and the sequences grow.

One process plays the first rank of each job in turn, so that it has a core to itself. It goes from the cursor to the
forests, on random rows, as a run does and as a user's own loop does. The small all-reduce that follows is not timed.
"""

import argparse
import functools
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping

import attrs

import fstep
from fstep.cli import process
from fstep.core.fingerprint import fingerprint
from fstep.core.ranks import Ranks
from fstep.data import Example, Order, Tokens
from fstep.data.windows import Place, StoredWindows
from fstep.models.batcher import Microbatches
from fstep.models.model import Model
from fstep.models.weights import Placement
from fstep.run.supply import read_window


def side_by_side(label: str, works: Mapping[int, Callable[[int], object]], rounds: int) -> None:
    """Each work gets the round's number. The first round is left out, and ratios are taken round by round."""
    seconds: dict[int, list[float]] = {size: [] for size in works}
    for number in range(rounds + 1):
        for size, work in works.items():
            started = time.perf_counter()
            work(number)
            if number:
                seconds[size].append(time.perf_counter() - started)
    print(f"\n| {label} | ms | over the first (quartiles) |\n|---|---|---|")
    for size, times in seconds.items():
        low, ratio, high = statistics.quantiles(t / base for t, base in zip(times, seconds[min(works)], strict=True))
        print(f"| {size} | {1000 * statistics.median(times):.1f} | {ratio:.2f} ({low:.2f} to {high:.2f}) |")


def main(arguments: argparse.Namespace) -> None:
    generator = random.Random(0)
    model, _ = fstep.testing.tiny_model()

    def tokens(count: int) -> list[int]:
        return generator.choices(range(3, 256), k=count)

    rows = [{"input_ids": tokens(generator.randint(32, 224))} for _ in range(arguments.rows * max(arguments.ranks))]
    dataset = fstep.data.load(rows, model.tokenizer)

    def on_first_of(size: int) -> Model:
        placement = Placement()
        placement.ranks = Ranks()
        placement.ranks.size = placement.ranks.data_size = size
        return attrs.evolve(model, placement=placement)

    def in_a_run(size: int, epoch: int) -> object:
        windows = StoredWindows(dataset, Order(dataset, arguments.rows * size))
        return read_window(windows.read, Place(fstep.Cursor(epoch, 0)), on_first_of(size).batcher, 2048)

    def in_own_loop(size: int, epoch: int) -> object:
        on_rank = on_first_of(size)
        window, _ = Order(dataset, arguments.rows * size).window(fstep.Cursor(epoch, 0))
        microbatches = on_rank.microbatches(window)
        fingerprint(microbatches)  # a step compares the ranks' windows
        return microbatches.local_share(on_rank.ranks) if isinstance(microbatches, Microbatches) else microbatches

    def one_example(sequences: int) -> Callable[[int], object]:
        prompt = tokens(256)
        example = Example(tuple(Tokens(prompt + tokens(64), [0] * 256 + [1] * 64) for _ in range(sequences)))
        return lambda _: model.microbatches([example])

    for label, work in (("a run", in_a_run), ("your own loop", in_own_loop)):
        jobs = {size: functools.partial(work, size) for size in arguments.ranks}
        side_by_side(f"ranks of {label}, with {arguments.rows} rows each", jobs, arguments.rounds)
    side_by_side("sequences in one example", {n: one_example(n) for n in (100, 200, 400, 800)}, arguments.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512, help="a rank's rows in a step")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 6, 64])
    parser.add_argument("--rounds", type=int, default=20)
    process.keep_freed_memory()
    process.quieten_libraries()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["FSTEP_CACHE"] = cache
        main(parser.parse_args())
