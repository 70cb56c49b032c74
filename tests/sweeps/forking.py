"""Running a check on many families, each in a fork of this process under a cap on time and memory."""

import argparse
import functools
import gc
import multiprocessing
import os
import resource
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
import transformers

import fstep

VERDICTS = ("right", "right, plain", "refused", "not built", "wrong", "crashed")
CPU_SECONDS = 200
BYTES = 4 * 2**30
Check = Callable[[str, str], str | None]
"""Given a family and an empty folder, it raises WrongError if something is. It may say why it ran plain."""
Result = tuple[str, str]


class WrongError(Exception):
    pass


class NotBuiltError(Exception):
    """transformers itself cannot build, save, load or run the tiny model on text."""


def expect(condition: object, fault: str) -> None:
    if not condition:
        raise WrongError(fault)


def judge(check: Check, family: str, verbose: bool = False) -> Result:
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        try:
            plain = check(family, folder)
        except Exception as error:
            kinds = {fstep.InputError: "refused", NotBuiltError: "not built", WrongError: "wrong"}
            verdict = next((name for kind, name in kinds.items() if isinstance(error, kind)), "crashed")
            reason = " ".join((repr(error) if verdict == "crashed" else str(error)).replace(folder, "").split())
            return verdict, traceback.format_exc(-6) if verbose else reason[:240]
    return ("right, plain", plain) if plain else ("right", "")


def _child(judged: Callable[[str], Result], family: str, parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_DATA, (BYTES, BYTES))
    parent.send(judged(family))


def sweep(judged: Callable[[str], Result], families: Sequence[str], jobs: int) -> Iterator[tuple[str, Result]]:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a fork cannot use CUDA
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # nor start a thread pool of torch's safely
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    judged("llama")  # it does the imports
    gc.freeze()
    context, waiting = multiprocessing.get_context("fork"), list(families)
    running: dict[Any, tuple[str, Any]] = {}
    while waiting or running:
        while waiting and len(running) < max(jobs, 1):
            ours, theirs = context.Pipe(duplex=False)
            process = context.Process(target=_child, args=(judged, waiting[0], theirs))
            process.start()
            theirs.close()
            running[ours] = waiting.pop(0), process
        for ready in wait(list(running)):
            assert isinstance(ready, Connection)
            family, process = running.pop(ready)
            try:
                yield family, ready.recv()
            except EOFError:
                yield family, ("crashed", "its process died, or ran out of time")
            process.join()


def main(parser: argparse.ArgumentParser, check: Check, every: Sequence[str], arguments: argparse.Namespace) -> int:
    """It prints a table, and gives 1 if a family is wrong or crashes."""
    if unknown := set(arguments.families).difference(every):
        parser.error(f"with transformers {transformers.__version__}, this sweep has no family {min(unknown)}")
    found: dict[str, list[str]] = {verdict: [] for verdict in VERDICTS}
    judged = functools.partial(judge, check, verbose=arguments.verbose)
    for family, (verdict, reason) in sweep(judged, arguments.families or every, arguments.jobs):
        print(f"{family:26} {verdict:10} {reason}", file=sys.stderr, flush=True)
        found[verdict].append(family)
    print(f"transformers {transformers.__version__}\n\n| result | count | families |\n|---|---|---|")
    for verdict, names in ((v, names) for v, names in found.items() if names or v != "right, plain"):
        print(f"| {verdict} | {len(names)} | {'all others' if verdict == 'right' else ', '.join(sorted(names))} |")
    return int(bool(found["wrong"] or found["crashed"]))
