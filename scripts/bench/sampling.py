"""How the time to sample from a hybrid grows with the tokens. The two lengths take turns."""

import statistics
import tempfile
import time
from pathlib import Path

import random_models

import fstep
from fstep.cli.process import quieten_libraries

LENGTHS, SAMPLES, ROUNDS = (32, 320), 4, 3


def main() -> None:
    quieten_libraries()
    with tempfile.TemporaryDirectory() as folder:
        base = random_models.save("hybrid", fstep.testing.tiny_model()[0].tokenizer, Path(folder))
        model, params = fstep.models.load(base, device="cpu")

    def seconds(tokens: int) -> float:
        started = time.perf_counter()
        fstep.models.sample(model, params, [range(3, 35)], SAMPLES, fstep.models.Decoding(tokens), fstep.Key(0))
        return time.perf_counter() - started

    seconds(2)
    rounds = [[seconds(tokens) for tokens in LENGTHS] for _ in range(ROUNDS)]
    short, long = map(statistics.median, zip(*rounds, strict=True))
    ratios = sorted(b / a for a, b in rounds)
    print(f"{LENGTHS[0]} tokens: {short:.2f} s. {LENGTHS[1]} tokens: {long:.2f} s.")
    print(f"Ratio: {statistics.median(ratios):.1f} ({ratios[0]:.1f} to {ratios[-1]:.1f})")


if __name__ == "__main__":
    main()
