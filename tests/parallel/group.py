"""Real gloo process groups that stay up, so that many cases pay for one launch."""

import contextlib
import faulthandler
import io
import multiprocessing.connection
import os
import traceback
from datetime import timedelta

import torch.distributed as dist

from tests import forks
from tests.runs import fstep


def _serve(rank, size, store, pipe, environment):
    faulthandler.enable()  # a rank that aborts shows what its threads were doing
    os.environ.update(environment)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), size, rank)
    while task := pipe.recv():
        try:
            pipe.send((True, task[0](*task[1])))
        except BaseException:
            pipe.send((False, traceback.format_exc()))


class Group:
    def __init__(self, size, folder):
        self.size, self._folder, self._launches, self._workers = size, folder, 0, []

    def call(self, function, *arguments):
        """Each rank's result. After a failure the group starts afresh, as its collectives may be out of step."""
        if not self._workers:
            self._launch()
        for _, pipe in self._workers:
            pipe.send((function, arguments))
        results, waiting = {}, {pipe: rank for rank, (_, pipe) in enumerate(self._workers)}
        while waiting:
            for pipe in multiprocessing.connection.wait(list(waiting), timeout=300) or [None]:
                try:
                    succeeded, result = pipe.recv() if pipe else (False, f"ranks {list(waiting.values())} hang")
                except (EOFError, ConnectionResetError):
                    succeeded, result = False, f"rank {waiting[pipe]} died"
                if not succeeded:
                    self.close()
                    raise AssertionError(result)
                results[waiting.pop(pipe)] = result
        return [results[rank] for rank in range(self.size)]

    def train(self, *arguments):
        """What the first rank printed. The others must print nothing."""
        (status, printed), *others = self.call(command, "train", *arguments)
        assert (status, others) == (0, [(0, "")] * (self.size - 1)), printed
        return printed

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []

    def _launch(self):
        self._launches += 1
        context = forks.context()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = rank, self.size, self._folder / f"store-{self._launches}", theirs, dict(os.environ)
            self._workers.append((process := context.Process(target=_serve, args=arguments, daemon=True), ours))
            process.start()


def command(*arguments):
    """An argument that is a list holds one value for each rank."""
    own = [argument[dist.get_rank()] if isinstance(argument, list) else argument for argument in arguments]
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        return fstep(*own), printed.getvalue()
