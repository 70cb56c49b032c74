"""Starting, watching and checking jobs whose output is in an object store."""

import json
import socket
import sys
import time

from tests.runs import ROOT, assert_same_run, fstep


def output_of(capsys, *arguments, status=0):
    capsys.readouterr()
    assert fstep(*arguments) == status
    captured = capsys.readouterr()
    return captured.err if status or arguments[0] == "train" else captured.out


def checkpoints(run):
    return {path.relative_to(run): path.read_bytes() for path in run.glob("checkpoints/*/*")}


def assert_stored_as(bucket, unbroken, folder, run="run"):
    copy = bucket.download(run, folder / f"copy-of-{run}")
    assert_same_run(copy, unbroken)
    assert checkpoints(copy) == checkpoints(unbroken)
    assert json.loads((copy / "run.json").read_text())["exported"]["step"] == 6


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def at_step(step, action):
    def callback(info):
        if info.step == step:
            action()

    return callback


def job(forks, cache, *arguments, env=None):
    return forks.Python(ROOT / "tests/stores.py", "train", *arguments, env={"FSTEP_CACHE": str(cache), **(env or {})})


def launch(forks, cache, ranks, *arguments):
    if ranks == 1:
        return [job(forks, cache, *arguments)]
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {"WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    return [job(forks, cache, *arguments, env=shared | {"RANK": str(n), "LOCAL_RANK": str(n)}) for n in range(ranks)]


def finish(jobs):
    for done in [each.wait(120) for each in jobs]:
        assert done.returncode == 0, done.stderr
