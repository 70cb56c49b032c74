"""`fstep check-gpu`, from a clone in which fstep need not be installed. With --simulated it needs no GPU either."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parent.parent))

from fstep.cli import arguments, process
from fstep.errors import InputError
from fstep.gpu_check.check import Job, Simulation, check

if __name__ == "__main__":
    parser = arguments.parsers()[1]["check-gpu"]
    parser.prog = "scripts/gpu.py"
    parser.add_argument(
        "--simulated", action="store_true", help="run small checks on a simulated device, for up to 60 minutes"
    )
    asked = parser.parse_args()
    timing = [key for key in ("works", "shape") if getattr(asked, key) != parser.get_default(key)]
    if asked.simulated and (timing or asked.only == ["peers"]):
        parser.error("a simulated device times nothing, so leave out --works, --shape and --only peers")
    if asked.simulated:
        from tests import simulator  # only a clone has it

        if obstacle := simulator.obstacle():
            sys.exit(f"error: {obstacle}.")
    estimates = [
        Job("speed", name, "tests.simulator.estimate:traced", name) for name in ("SFT", "LoRA", "shared prompt")
    ]
    process.avoid_gpu_fragments()
    try:
        sys.exit(check(asked, Simulation("tests.simulator.preloaded", estimates) if asked.simulated else None))
    except InputError as error:
        no_device = "no CUDA device" in str(error) and not asked.simulated
        sys.exit(f"error: {error}{' To check fstep on a simulated one, add --simulated.' if no_device else ''}")
