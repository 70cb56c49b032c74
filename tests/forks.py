"""New processes from a fork server, which saves each of them several seconds of imports."""

import functools
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

from tests.runs import ROOT


@functools.cache
def context():
    forkserver.set_forkserver_preload(["tests.preload"])
    with mock.patch.dict(os.environ, PYTHONPATH=str(ROOT)):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _python(arguments, environment, cwd, folder):
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(cwd)
    for number, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(folder / name, os.O_WRONLY), number)
    as_module = arguments[0] == "-m"
    sys.argv = arguments[as_module:]
    (runpy.run_module if as_module else runpy.run_path)(sys.argv[0], run_name="__main__")


class Python:
    """`python SCRIPT ...` or `python -m MODULE ...`, under way."""

    def __init__(self, *arguments, cwd=".", env=None):
        self._arguments, self._folder = list(map(str, arguments)), tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        for name in ("stdout", "stderr"):
            (folder / name).touch()
        given = self._arguments, {**os.environ, **(env or {})}, Path(cwd).resolve(), folder
        self.process = context().Process(target=_python, args=given)
        self.process.start()

    def output(self, name):
        return Path(self._folder.name, name).read_text()

    def wait(self, timeout=300):
        self.process.join(timeout)
        self.process.kill()
        self.process.join()
        with self._folder:
            return subprocess.CompletedProcess(
                self._arguments, self.process.exitcode, *map(self.output, ("stdout", "stderr"))
            )


def python(*arguments, **options):
    return Python(*arguments, **options).wait()
