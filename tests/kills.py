"""Kill tiny runs with SIGKILL, resume them, and check that each ends bit for bit like the unbroken run.

Some kills come after a random time. The rest are aimed: a rank is killed at, or just after, a randomly chosen file
operation of a save, a pruning, an export, the run's records, a stream, a tool or an agent. Each run is forked from
this process, which has imported everything. The kills during an upload are in tests/run/stores/test_outages.py.
"""

import argparse
import contextlib
import faulthandler
import gc
import json
import os
import random
import re
import signal
import sys
import tempfile
import threading
import time
import traceback
import uuid
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from tqdm import tqdm

import fstep
from fstep.cli import main as cli
from fstep.cli import process
from tests.sweeps import calling

STEPS, PATIENCE = 6, 120
RECIPES = ("stored", "stream", "tools", "lag", "agent")
TIMES = re.compile("second|mfu")
# The audit events of each phase's file operations.
AIMS = {
    "save": r"(open|os\.mkdir|os\.rename) .*/\.step-\d+\.partial",
    "pruning": r"os\.rename .*/step-\d+$|os\.remove (tensors-|manifest|SHA256)|os\.rmdir .*/\.step-",
    "export": r"(open|os\.mkdir|os\.rename) .*/\.export\.(partial|replaced)",
    "records": r"(open|os\.rename) .*/((metrics|samples)\.jsonl|\.\w+\.jsonl?\.partial)",
    "reading": r"open .*part-\d\.jsonl$",
    "tool call": r"open tool-was-called$",
    "agent's call": r"open agent-is-calling$",
}
# A kill lands in the first of these that is on any thread's stack.
PLACES = {
    "pruning": r"saving:_prune",
    "save": r"saving:_(commit|start)",
    "export": r"publishing:publish",
    "records": r"folder:(write_record|rewind|log)",
    "an episode": r"rl\.(agent_)?player:",
    "a stream's reading": r"fstep\.data\.stream:",
    "a step or an evaluation": r"run:steps",
    "starting or ending": r"",
}


class Kill(NamedTuple):
    aim: str
    rank: int
    event: int
    delay: float


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100, help="for each recipe and number of ranks")
    parser.add_argument("--recipes", nargs="+", choices=RECIPES, default=RECIPES)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)  # a thread pool does not survive a fork
    tqdm.set_lock(threading.RLock())  # forks would share its default lock, and a killed one may hold it for good
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        os.environ.update(FSTEP_CACHE=f"{name}/cache", TOKENIZERS_PARALLELISM="false", CUDA_VISIBLE_DEVICES="")
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
        process.quieten_libraries()
        fstep.models.export(*fstep.testing.tiny_model(), "model")
        wrong = 0
        for recipe in options.recipes:
            prepare(recipe)
            for ranks in options.ranks:
                wrong += sweep(recipe, ranks, options.kills, random.Random(f"{options.seed} {ranks}"))
        return int(wrong > 0)


def prepare(recipe: str) -> None:
    """Write the recipe, and train once here, for the imports that only training makes."""
    rows = [{"prompt": f"{n} doubled is", "completion": f" {2 * n}" + "!" * (n % 4)} for n in range(14)]
    config = {
        "model": {"name": "model"},
        "data": {"path": write("rows.jsonl", rows)},
        "optimizer": {"lr": 0.05},
        "train": {"batch_size": 4, "steps": STEPS},
        "eval": {"fraction": 0.2, "every": 3},
        "checkpoint": {"every": 2, "keep": 1, "highest": "eval/loss"},
        "execution": {"shard": True, "microbatch_tokens": 40},
    }
    variants = {"stream": streamed, "tools": with_tools, "lag": with_a_lag, "agent": with_an_agent}
    changes = variants[recipe](rows) if recipe in variants else {}
    Path("config.json").write_text(json.dumps(config | changes))
    with Path("log").open("w") as log, contextlib.redirect_stderr(log):
        status = cli.main(["train", "config.json", f"output={recipe}-first"])
    if status:
        raise SystemExit(Path("log").read_text())
    gc.freeze()  # or each fork would walk, and so copy, all that is here


def streamed(rows: list[Any]) -> dict[str, Any]:
    """Its checkpoints lie inside a buffer and at an epoch's end."""
    for number in range(3):
        write(f"part-{number}.jsonl", rows[number::3])
    data = {"path": "part-*.jsonl", "stream": True, "shuffle_buffer": 6}
    return {"data": data, "eval": {"path": write("held-out.jsonl", [{"text": "14 doubled is 28"}]), "every": 3}}


def with_tools(rows: list[Any]) -> dict[str, Any]:
    calling.save("model", "caller")
    Path("tools.py").write_text(calling.TOOL.replace("return", 'open("tool-was-called", "w").close()\n    return'))
    prompts = [{"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows[:5]]
    episodes = {"tools": ["tools.py:double"], "max_turns": 2, "max_new_tokens": 200, "group_size": 3, "beta": 0.1}
    return {
        "model": {"name": "caller"},
        "data": {"path": write("prompts.jsonl", prompts)},
        "objective": {"kind": "grpo", "rewards": [{"source": "length", "options": {"target": 4}}], **episodes},
        "optimizer": {"lr": 0.001},
        "train": {"batch_size": 2, "steps": STEPS},
        "checkpoint": {"every": 2, "keep": 1},
        "execution": {"shard": True},
    }


def with_a_lag(rows: list[Any]) -> dict[str, Any]:
    """It also refills, and its tool and its reward take a random time."""
    config = with_tools(rows)
    delay = "time.sleep(random.SystemRandom().random() / 50)"
    tool = Path("tools.py").read_text().replace("return", f"{delay}\n    return")
    reward = f"def odd(completion_ids):\n    {delay}\n    return [len(ids) % 2 for ids in completion_ids]\n"
    Path("slow.py").write_text(f"import random, time\n{tool}\n{reward}")
    config["objective"] |= {"tools": ["slow.py:double"], "rewards": ["slow.py:odd"], "lag": 2, "refill": True}
    return config


def with_an_agent(rows: list[Any]) -> dict[str, Any]:
    """It has a lag, so a kill also finds agents of later steps waiting for their answers."""
    from tests.parallel.recipes import AGENT  # its imports would slow the other recipes

    Path("agent.py").write_text(AGENT.replace("body = ", 'open("agent-is-calling", "w").close()\n        body = '))
    episodes = {"agent": "agent.py:agent", "lag": 1, "max_new_tokens": 4, "group_size": 3, "beta": 0.1}
    return with_tools(rows) | {
        "data": {"path": write("prompts.jsonl", [{"prompt": row["prompt"]} for row in rows[:5]])},
        "objective": {"kind": "grpo", **episodes},
    }


def write(name: str, rows: list[Any]) -> str:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def sweep(recipe: str, ranks: int, kills: int, generator: random.Random) -> int:
    """How many runs ended unlike the unbroken one."""
    started = time.monotonic()
    launch(unbroken := Path(f"{recipe}-{ranks}"), ranks, None)
    seconds, expected = time.monotonic() - started, result(unbroken)
    events = [json.loads(Path(f"events-{rank}").read_text()) for rank in range(ranks)]
    every = [aim for aim in AIMS if any(aim in own for own in events)]
    every.insert(3, "random")
    aims, landings, runs, wrong = Counter[str](), Counter[str](), 0, 0
    while aims.total() < kills:
        run, runs = Path(f"{recipe}-{ranks}-{runs}"), runs + 1
        for earlier in range(min(4, kills - aims.total())):
            aim = min(every, key=aims.__getitem__)
            if aim == "random":
                kill = Kill(aim, generator.randrange(ranks), 0, generator.uniform(0, seconds / (1 + earlier)))
            else:
                rank = generator.choice([rank for rank in range(ranks) if aim in events[rank]])
                left = events[rank][aim] if aim == "export" else max(1, events[rank][aim] // (1 + earlier))
                kill = Kill(aim, rank, generator.randrange(left), generator.choice([0, generator.random() / 1000]))
            if not (place := launch(run, ranks, kill)):
                break
            aims[aim] += 1
            landings[place] += 1
        launch(run, ranks, None)
        if differing := [name for name, found in result(run).items() if found != expected[name]]:
            print(f"{run} differs in its {', '.join(differing)}")
            wrong += 1
    print(f"{recipe}, {ranks} rank(s): {aims.total()} kills in {runs} runs, of which {runs - wrong} ended bit for bit")
    for title, counts in (("aimed at", aims), ("landed in", landings)):
        print(f"  {title}: {', '.join(f'{name} {count}' for name, count in counts.most_common())}")
    return wrong


def launch(run: Path, ranks: int, kill: Kill | None) -> str | None:
    """Where the kill landed, if it came before the end. The other ranks then go too, as under a launcher."""
    sys.stdout.flush()
    store = Path(f"store-{uuid.uuid4().hex}").resolve()
    alive = {os.fork() or be_rank(run, rank, ranks, store, kill) for rank in range(ranks)}
    statuses: list[int] = []
    deadline = time.monotonic() + PATIENCE
    while alive:
        child, status = os.waitpid(-1, os.WNOHANG)
        if child:
            alive.remove(child)
            statuses.append(os.waitstatus_to_exitcode(status))
        if (late := time.monotonic() > deadline) or any(statuses):
            for other in alive:
                os.kill(other, signal.SIGKILL)
        time.sleep(0.002)
    killed = store.with_suffix(".killed").read_text() if store.with_suffix(".killed").exists() else None
    if late or (any(statuses) and not killed):
        raise SystemExit(f"{run} {'hung' if late else 'failed'} with {statuses}:\n{Path('log').read_text()[-9000:]}")
    return killed


def be_rank(run: Path, rank: int, ranks: int, store: Path, kill: Kill | None) -> int:
    status = 1
    try:
        os.dup2(os.open("log", os.O_WRONLY | os.O_APPEND), 2)
        faulthandler.dump_traceback_later(PATIENCE - 5, file=2)  # so that a hang says where it is
        if ranks > 1:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
            dist.init_process_group("gloo", store.as_uri(), world_size=ranks, rank=rank)
        events = arm(kill if kill and kill.rank == rank else None, store.with_suffix(".killed"))
        status = cli.main(["train", "config.json", f"output={run}"])
        Path(f"events-{rank}").write_text(json.dumps(events))
    except BaseException:
        traceback.print_exc()
    os._exit(status)


def arm(kill: Kill | None, mark: Path) -> Counter[str]:
    """The count of each phase's file operations, which grows as they happen."""
    events = Counter[str]()

    def die() -> None:
        frames = (frame for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top))
        stacks = " ".join(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}" for frame in frames)
        mark.write_text(next(place for place, pattern in PLACES.items() if re.search(pattern, stacks)))
        os.kill(os.getpid(), signal.SIGKILL)

    def fire(delay: float) -> None:
        threading.Timer(delay, die).start() if delay else die()

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        for aim, pattern in AIMS.items() if event.startswith(("open", "os.")) and arguments else ():
            if re.match(pattern, f"{event} {arguments[0]}"):
                events[aim] += 1
                if kill and (kill.aim, kill.event) == (aim, events[aim] - 1):
                    fire(kill.delay)

    sys.addaudithook(watch)
    if kill and kill.aim == "random":
        fire(kill.delay)
    return events


def result(run: Path) -> dict[str, Any]:
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return {
        "metrics": [{key: value for key, value in row.items() if not TIMES.search(key)} for row in rows],
        "samples": [path.read_bytes() for path in run.glob("samples.jsonl")],
        "export": {path.name: path.read_bytes() for path in run.glob("export/*.safetensors")},
        "checkpoints": {path.relative_to(run): path.read_bytes() for path in run.glob("checkpoints/*/*")},
    }


if __name__ == "__main__":
    sys.exit(main())
