"""`fstep serve` beside `transformers serve`, with many clients on loopback, and a load test of fstep's.

Each client streams greedy answers to one question after another. A server is timed once it has answered a first round.
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import openai
import psutil

BOOKINGS = Path(__file__).parents[1] / "data/bookings.jsonl"
PEERS = {
    "one at a time, bf16": ["--dtype", "bfloat16"],
    "continuous batching, bf16": ["--dtype", "bfloat16", "--continuous-batching", "--cb-num-blocks", "128"],
    "continuous batching, fp32": ["--dtype", "float32", "--continuous-batching", "--cb-num-blocks", "128"],
}
Request = dict[str, Any]


def questions(path: Path) -> list[str]:
    rows = map(json.loads, path.read_text().splitlines())
    return [row.get("question") or f"Write a reply to this booking: {row['messages'][1]['content']}" for row in rows]


def requests(arguments: argparse.Namespace, count: int, first: int) -> list[Request]:
    """No question comes twice until all have come. The answers' limits differ, so that the clients drift apart."""
    asked = questions(arguments.questions)
    draw = random.Random(first)
    system = [{"role": "system", "content": " ".join(asked[-arguments.examples :])}] if arguments.examples else []
    return [
        {
            "model": arguments.model,
            "messages": [*system, {"role": "user", "content": asked[number % len(asked)]}],
            "max_tokens": draw.randint(arguments.tokens // 2, arguments.tokens),
            "temperature": 0,
        }
        for number in range(first, first + count)
    ]


@contextlib.contextmanager
def started(*command: str) -> Iterator[tuple[str, psutil.Process]]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_UPDATE_CHECK": "1"}
    whole = [str(Path(sys.executable).with_name(command[0])), *command[1:], "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(whole, stdout=log, stderr=log, env=os.environ | quiet)
        try:
            while not _is_listening(port):
                if process.poll() is not None:
                    log.seek(0)
                    raise ChildProcessError(log.read()[-3000:])
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}/v1", psutil.Process(process.pid)
        finally:
            process.kill()
            process.wait()


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def ask_all(url: str, asked: list[Request], clients: int, hang_up: float = 0) -> int:
    """Return the tokens that were sampled. A failed request raises. A share of the clients `hang_up` early."""
    waiting = iter(asked)
    draw = random.Random(0)
    tokens = 0

    async def ask_in_turn(client: openai.AsyncOpenAI) -> None:
        nonlocal tokens
        for request in waiting:
            leaves = draw.random() < hang_up
            stream = await client.chat.completions.create(
                **request, stream=True, stream_options={"include_usage": True}
            )
            async with stream:
                usage = None
                async for chunk in stream:
                    usage = chunk.usage or usage
                    if leaves:
                        break
            if not (usage or leaves):
                raise RuntimeError("A stream ended early.")
            tokens += usage.completion_tokens if usage else 0

    async with openai.AsyncOpenAI(base_url=url, api_key="none", max_retries=0, timeout=3600) as client:
        await asyncio.gather(*(ask_in_turn(client) for _ in range(clients)))
    return tokens


def race(arguments: argparse.Namespace) -> None:
    commands = {"fstep": ["fstep", "serve", arguments.model]}
    commands |= {f"transformers, {n}": ["transformers", "serve", arguments.model, *PEERS[n]] for n in arguments.peers}
    print("| server | tokens | s | tokens a second | fstep's over that |", "|---" * 5 + "|", sep="\n")
    rates = []
    for name, command in commands.items():
        with started(*command) as (url, _):
            warm_up = [
                request | {"max_tokens": 4 + n} for n, request in enumerate(requests(arguments, arguments.clients, 0))
            ]
            asyncio.run(ask_all(url, warm_up, arguments.clients))
            start = time.perf_counter()
            timed = requests(arguments, arguments.clients * arguments.rounds, arguments.clients)
            tokens = asyncio.run(ask_all(url, timed, arguments.clients))
            seconds = time.perf_counter() - start
            rates.append(tokens / seconds)
            figures = f"{tokens} | {seconds:.1f} | {rates[-1]:.0f} | {rates[0] / rates[-1]:.2f}"
            print(f"| {name} | {figures} |", flush=True)


def load_test(arguments: argparse.Namespace) -> None:
    """One client in ten hangs up after its first chunk."""
    print("| requests | tokens a second | GB |", "|---" * 3 + "|", sep="\n")
    part = arguments.load // 10
    with started("fstep", "serve", arguments.model) as (url, process):
        for first in range(0, 10 * part, part):
            start = time.perf_counter()
            tokens = asyncio.run(ask_all(url, requests(arguments, part, first), arguments.clients, 0.1))
            rate = tokens / (time.perf_counter() - start)
            print(f"| {first + part} | {rate:.0f} | {process.memory_info().rss / 1e9:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="it must be on this machine")
    parser.add_argument("--questions", type=Path, default=BOOKINGS, help="JSON lines, each with a question")
    parser.add_argument("--examples", type=int, default=0, help="so many questions make a system prompt that all share")
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=3, help="the requests for each client")
    parser.add_argument("--tokens", type=int, default=128, help="an answer's limit lies between half of this and all")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--load", type=int, metavar="N", help="run the load test, with so many requests")
    given = parser.parse_args()
    (load_test if given.load else race)(given)
