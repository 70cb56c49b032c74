"""Train on two hosts, kill one, start the job again, and check that it ends as an unbroken job does, bit for bit.

The hosts are network namespaces on this machine, joined by a cable, with a shared folder. It needs Linux, root and
iproute2.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import fstep

HOSTS = {f"fstep-{os.getpid()}-{n}": f"10.77.0.{n + 1}" for n in range(2)}
STEPS, PATIENCE = 60, 300


def ip(command: str) -> str:
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


def kill(host: str) -> None:
    """Everything on the host, which holds only what this script started there."""
    for pid in ip(f"netns pids {host}").split():
        try:
            os.kill(int(pid), signal.SIGKILL)
        except ProcessLookupError:
            continue


@contextmanager
def network() -> Iterator[None]:
    with ExitStack() as stack:
        for host in HOSTS:
            ip(f"netns add {host}")
            stack.callback(ip, f"netns delete {host}")
            stack.callback(kill, host)
        ip("link add cable netns {} type veth peer name cable netns {}".format(*HOSTS))
        for host, address in HOSTS.items():
            for command in (f"address add {address}/24 dev cable", "link set cable up", "link set lo up"):
                ip(f"-n {host} {command}")
        yield


def launch(folder: Path, output: str) -> list[subprocess.Popen[bytes]]:
    first = next(iter(HOSTS.values()))
    processes = []
    for rank, host in enumerate(HOSTS):
        torchrun = f"-m torch.distributed.run --nnodes=2 --node-rank={rank} --nproc-per-node=1 --master-addr={first}"
        train = ["-m", "fstep", "train", str(folder / "config.json"), f"output={folder / output}"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "cable", "OMP_NUM_THREADS": "1", "FSTEP_CACHE": str(folder)}
        with (folder / f"host-{rank}.log").open("w") as log:
            command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split(), *train]
            processes.append(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
    return processes


def finish(folder: Path, output: str) -> None:
    if any([process.wait(PATIENCE) for process in launch(folder, output)]):  # noqa: C419 - wait for both
        sys.exit("".join(log.read_text() for log in folder.glob("host-*.log")))


def losses(run: Path) -> list[float]:
    path = run / "metrics.jsonl"
    return [json.loads(line)["loss"] for line in path.read_text().splitlines()] if path.exists() else []


def main(folder: Path) -> int:
    fstep.models.export(*fstep.testing.tiny_model(), folder / "model")
    config = {
        "model": {"name": str(folder / "model")},
        "data": {"path": str(Path(__file__).parents[1] / "scripts/data/bookings.jsonl")},
        "train": {"steps": STEPS},
        "checkpoint": {"every": 7},
        "execution": {"shard": True, "device": "cpu"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    finish(folder, "unbroken")

    survivor, victim = launch(folder, "run")
    deadline = time.monotonic() + PATIENCE
    while not (folder / "run/checkpoints/step-000014").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.2)
    kill(list(HOSTS)[1])
    killed = time.monotonic()
    victim.wait()
    status, reached = survivor.wait(PATIENCE), len(losses(folder / "run"))
    print(f"Killed the second host after step {reached}. The first ended {time.monotonic() - killed:.1f} s later.")

    finish(folder, "run")
    weights = {(folder / run / "export/model.safetensors").read_bytes() for run in ("run", "unbroken")}
    same = len(weights) == 1 and losses(folder / "run") == losses(folder / "unbroken")
    print(f"The restarted job's weights and losses are {'those of' if same else 'NOT those of'} the unbroken job.")
    return int(not (same and status and 0 < reached < STEPS))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, network():
        sys.exit(main(Path(scratch)))
