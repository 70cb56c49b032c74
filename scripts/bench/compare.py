"""`fstep train` beside TRL and Unsloth: the same model, token ids, AdamW, clipping and threads.

Each side runs in its default precision. For each work, a peer's settings are first ranked by their last warm-up step.
Each peer's best then takes turns with fstep, a step at a time, each in its own process. It fails if their tokens, their
losses or their gradients' norms differ by more than their precisions explain.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
import works
from contender import Contender
from huggingface_hub import snapshot_download
from trial import Trial, add_inputs, gemm_rate

import fstep
from fstep.cli.process import quieten_libraries
from fstep.models.execution import find_precision

HEADER = (
    "contender | precision | s a step | range | over fstep's | peak GB | start-up s | of the floor | loss gap "
    "| norm gap"
)
# bf16 holds 8 bits, so no two ways of adding agree to 1e-3 in it. At a low rate the losses of DPO and GRPO barely move,
# so the gradients' norms must agree too.
BOUNDS = {"fp32": {"loss": 1e-3, "norm": 1e-2, "token": 0}, "16 bits": {"loss": 5e-2, "norm": 0.2, "token": 0}}

Result = dict[str, Any]
Start = Callable[..., Contender]
"""Makes a peer's contender from the name of a setting."""


def peers_precision(arguments: argparse.Namespace) -> str:
    """Both peers default to bf16. TRL would even emulate it, so on a CPU without its instructions they get fp32."""
    if arguments.precision != "auto" or arguments.device != "cpu":
        return find_precision(arguments.precision, torch.device(arguments.device))
    return "bf16" if any(has for name, has in torch.cpu.get_capabilities().items() if "bf16" in name) else "fp32"


def write_job(arguments: argparse.Namespace, trial: Trial, setting: str) -> tuple[Path, str]:
    settings = (works.SETTINGS | trial.work.settings)[setting]
    job = {"rows": trial.work.rows, "settings": settings, "samples": f"{trial.folder}/samples.jsonl"}
    if "lora" in trial.config:
        job["adapter"] = f"{trial.folder}/adapter"
    output, path = trial.write({"precision": peers_precision(arguments), "device": arguments.device}, job)
    output.mkdir()
    return output, path


def trl(arguments: argparse.Namespace, trial: Trial, setting: str) -> Contender:
    output, path = write_job(arguments, trial, setting)
    return Contender(f"TRL, {setting}", [str(Path(__file__).with_name("peer.py")), path], output)


def unsloth(arguments: argparse.Namespace, trial: Trial, setting: str, compiled: bool = False) -> Contender:
    """Left alone, Unsloth compiles only a long run. So `compiled` makes it do as it would in one."""
    output, path = write_job(arguments, trial, setting)
    paths = [arguments.unsloth_folder.resolve(), Path(fstep.__file__).parents[1]]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    if compiled:
        environment["UNSLOTH_CPU_COMPILE"] = "1"
    name = f"Unsloth, {setting}, compiled" if compiled else f"Unsloth, {setting}"
    command = ["-m", "fstep.gpu_check.unsloth_peer", path]
    return Contender(name, command, output, cwd=trial.folder, env=environment)


def peers(arguments: argparse.Namespace, trial: Trial, work: str) -> Iterator[tuple[str, Start, list[str]]]:
    """Each peer that runs this work, with the settings to try."""
    padded = [] if arguments.device == "cpu" else works.PADDED  # on CPU, padding only ever costs time
    settings = ["default", *dict.fromkeys([*trial.work.settings, *padded])]
    if "trl" in arguments.peers:
        yield "TRL", partial(trl, arguments, trial), arguments.trl or settings
    if "unsloth" in arguments.peers and work in works.WITH_UNSLOTH:
        yield "Unsloth", partial(unsloth, arguments, trial), arguments.unsloth or settings
    elif "unsloth" in arguments.peers:
        print(f"Unsloth is timed only in {', '.join(works.WITH_UNSLOTH)}.")


def warmed_up(contender: Contender, steps: int, stack: ExitStack) -> bool:
    """Take its first steps, and leave it paused. One that fails, for memory say, has lost."""
    stack.callback(contender.end)
    try:
        for _ in range(steps):
            contender.step()
    except ChildProcessError as error:
        print(error, file=sys.stderr)
        return False
    print(f"{contender.name}: warmed up in {' + '.join(f'{s:.3g}' for s in contender.seconds)} s", flush=True)
    return True


def search(start: Start, settings: list[str], steps: int, stack: ExitStack) -> dict[str, Contender]:
    """The setting whose last warm-up step is fastest, paused after that step. Empty if all have failed."""
    running: dict[str, Contender] = {}
    for setting in settings:
        if warmed_up(contender := start(setting), steps, stack):
            running[setting] = contender
        if len(running) > 1:
            running.pop(max(running, key=lambda name: running[name].seconds[-1])).end()
    return running


def in_turns(arguments: argparse.Namespace, trial: Trial, work: str, ours: Start) -> tuple[list[Contender], float]:
    """On CPU, whose speed drifts: a step each, round after round. It also gives the matmul rate between the steps."""
    variants = trial.work.variants if arguments.variants is None else arguments.variants
    contenders = [ours(), *map(ours, variants)]
    with ExitStack() as stack:
        # First, since the peers need GRPO's samples.
        if not all(warmed_up(contender, arguments.warm_up, stack) for contender in contenders):
            sys.exit("FAILED: fstep did not run.")
        for peer, start, settings in peers(arguments, trial, work):
            best = search(start, settings, arguments.warm_up, stack)
            if not best:
                print(f"{peer} did not run this work in any setting.")
            for setting, contender in best.items():
                contenders.append(contender)
                if peer == "Unsloth" and work in arguments.compiled:
                    compiled = start(setting, compiled=True)
                    contenders += [compiled] if warmed_up(compiled, arguments.warm_up, stack) else []
        rates = []
        for contender in contenders * arguments.steps:
            contender.step()
            rates.append(gemm_rate("cpu", precision_of(contenders[0])))
    return contenders, statistics.median(rates)


def one_by_one(arguments: argparse.Namespace, trial: Trial, work: str, ours: Start) -> tuple[list[Contender], float]:
    """On a GPU each needs all the memory, and a first step is mostly warm-up. So every setting runs to the end."""
    steps = arguments.warm_up + arguments.steps
    contenders = [ours()]
    contenders[0].run(steps)
    for _, start, settings in peers(arguments, trial, work):
        for contender in map(start, settings):
            try:
                contender.run(steps)
                contenders.append(contender)
            except ChildProcessError as error:
                print(error, file=sys.stderr)
    return contenders, gemm_rate(arguments.device, precision_of(contenders[0]))


def precision_of(contender: Contender) -> str:
    """What it really ran in: a peer logs it, and fstep has it in the run's plan."""
    if "precision" in contender.rows[0]:
        return str(contender.rows[0]["precision"])
    record = json.loads((contender.output / "run.json").read_text())
    return str(record["plan"]["config"]["execution"]["precision"])


def race(arguments: argparse.Namespace, trial: Trial, work: str) -> list[Result]:
    """A result for each contender, with fstep's defaults first."""
    start = partial(trial.fstep, {"precision": arguments.precision, "device": arguments.device}, *arguments.keys)
    contenders, rate = (in_turns if arguments.device == "cpu" else one_by_one)(arguments, trial, work, start)
    ours = contenders[0]
    timed = slice(arguments.warm_up, None)
    rows = ours.rows[timed]
    floor = sum(map(trial.useful, rows)) / rate
    sharing = sum(row["input_tokens"] for row in rows) / sum(row["computed_tokens"] for row in rows)
    print(
        f"Matmuls ran at {rate / 1e9:.0f} GFLOP/s in {precision_of(ours)}. fstep computes 1 token in {sharing:.2f}.\n"
    )
    return [result(trial, contender, ours, timed, floor) for contender in contenders]


def result(trial: Trial, contender: Contender, ours: Contender, timed: slice, floor: float) -> Result:
    pairs = list(zip(contender.rows, ours.rows, strict=True))
    if not contender.name.startswith("fstep") and precision_of(contender) != "fp32" and "lora" not in trial.config:
        # A peer rounds its weights to the nearest, which hides the first updates. So it takes another course than fp32.
        pairs = pairs[:1]
    seconds = contender.seconds[timed]
    gaps = {
        "loss": max(abs(a["loss"] - b["loss"]) for a, b in pairs),
        "norm": max(abs(a["grad_norm"] / b["grad_norm"] - 1) for a, b in pairs),
    }
    if "input_ids" in trial.work.rows[0]:  # of other rows, each side has its own way of counting
        gaps["token"] = abs(contender.rows[-1]["total_tokens"] - ours.rows[-1]["total_tokens"])
    return {
        "work": trial.work.title,
        "name": contender.name,
        "precision": precision_of(contender),
        "seconds": seconds,
        "ratios": [theirs / own for theirs, own in zip(seconds, ours.seconds[timed], strict=True)],
        "floor": floor / sum(seconds),
        "peak": contender.rows[-1].get("peak_memory_bytes", contender.peak) / 1e9,
        "start_up": contender.start_up,
        "gaps": gaps,
    }


def line(r: Result) -> str:
    seconds, ratios = r["seconds"], r["ratios"]
    spread = f" ({min(ratios):.2f} to {max(ratios):.2f})" if set(ratios) != {1} else ""
    return (
        f"| {r['name']} | {r['precision']} | {statistics.median(seconds):.3g} "
        f"| {min(seconds):.3g} to {max(seconds):.3g} | {statistics.median(ratios):.2f}{spread} | {r['peak']:.2f} "
        f"| {r['start_up']:.0f} | {r['floor']:.0%} | {r['gaps']['loss']:.0e} | {r['gaps']['norm']:.0e} |"
    )


def faults(results: list[Result]) -> Iterator[str]:
    """Why one work's results cannot be compared."""
    ours = results[0]
    if all(r["name"].startswith("fstep") for r in results):
        yield f"{ours['work']}: no peer ran"
    for r in results:
        bounds = BOUNDS["fp32" if r["precision"] == ours["precision"] == "fp32" else "16 bits"]
        for kind, gap in r["gaps"].items():
            if not gap <= bounds[kind]:  # so that NaN fails
                yield f"{r['work']}: the {kind} gap of {r['name']} is {gap:.2g}, over {bounds[kind]:g}"


def main(arguments: argparse.Namespace) -> int:
    quieten_libraries()
    if "unsloth" in arguments.peers:  # it runs offline and in another folder, and would swap a hub name for its own
        local = Path(arguments.model)
        files = ["*.json", "*.jinja", "*.txt", "*.model", "*.safetensors"]
        folder = local.resolve() if local.exists() else snapshot_download(arguments.model, allow_patterns=files)
        arguments.model = str(folder)
    results = []
    failures: list[str] = []
    for work in arguments.works:
        with tempfile.TemporaryDirectory(prefix="fstep-bench-") as folder:
            trial = Trial(arguments, work, arguments.batch, arguments.warm_up + arguments.steps, Path(folder))
            if arguments.device != "cpu":
                trial.config["log"] = {"peak_memory": True}
            print(f"\n## {trial.work.title}\n", flush=True)
            table = race(arguments, trial, work)
        print(f"| {HEADER} |", "|---" * (HEADER.count("|") + 1) + "|", *map(line, table), sep="\n", flush=True)
        results += table
        failures += faults(table)
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1))
    for failure in failures:
        print(f"FAILED: {failure}.", file=sys.stderr)
    return int(bool(failures))


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_inputs(parser)
    parser.add_argument("--works", nargs="+", choices=works.COMPARED, default=works.COMPARED)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto", help="auto: each its default")
    parser.add_argument("--batch", type=int, default=8, help="examples a step: a multiple of 8")
    parser.add_argument("--warm-up", type=int, choices=range(1, 10), default=2, metavar="N", help="steps left out")
    parser.add_argument("--steps", type=int, default=3, help="the steps that are timed")
    parser.add_argument(
        "--peers", nargs="+", choices=("trl", "unsloth"), help="default: TRL, and Unsloth if it is given"
    )
    parser.add_argument("--trl", nargs="+", metavar="SETTING", help='in place of the search, such as "batch 1"')
    parser.add_argument("--unsloth", nargs="+", metavar="SETTING", help="the same for Unsloth")
    parser.add_argument("--unsloth-folder", type=Path, help="where `pip install --no-deps --target` has put Unsloth")
    parser.add_argument(
        "--compiled",
        nargs="*",
        choices=works.WITH_UNSLOTH,
        default=["lora"],
        help="on CPU: the works in which Unsloth's best setting also runs compiled",
    )
    parser.add_argument(
        "--variants", nargs="*", metavar="section.key=value", help="on CPU: fstep also runs with each of these"
    )
    parser.add_argument("--json", type=Path, help="where to write the results, for chart.py")
    arguments = parser.parse_args()
    arguments.peers = arguments.peers or (["trl", "unsloth"] if arguments.unsloth_folder else ["trl"])
    installed = arguments.unsloth_folder and (arguments.unsloth_folder / "unsloth").is_dir()
    if "unsloth" in arguments.peers and not installed:
        parser.error("Unsloth needs an --unsloth-folder that holds it. `make bench` installs one.")
    for peer in ("trl", "unsloth"):
        if getattr(arguments, peer) and peer not in arguments.peers:
            parser.error(f"--{peer} names settings of a peer that does not run")
    return arguments


if __name__ == "__main__":
    sys.exit(main(parse()))
