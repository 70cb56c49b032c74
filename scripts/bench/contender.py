"""A training process that runs only when it is asked for a step, so that several can take turns step by step."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import Any


class Contender:
    """A process whose command appends a row to `output`/metrics.jsonl after each step. It is paused between steps."""

    def __init__(self, name: str, command: list[str], output: Path, **options: Any) -> None:
        """`options` are those of `subprocess.Popen`."""
        self.output = output
        self._options = options
        self.name = name
        self.rows: list[dict[str, Any]] = []
        self.seconds: list[float] = []
        self.start_up = self.peak = 0.0
        self._command = command
        self._metrics = output / "metrics.jsonl"
        self._log = output.with_suffix(".log")
        self._pid: int | None = None

    def step(self) -> None:
        """Run one step.

        Its time is all that passed since the last row, and this step's share of any work that was done ahead.
        """
        started = time.perf_counter()
        if self._pid is None:
            self._process = self._start()
            self._pid = self._process.pid
        os.kill(self._pid, signal.SIGCONT)
        while len(lines := self._lines()) <= len(self.rows):
            if self._process.poll() is not None:
                self._pid = None
                raise self._failure()
            time.sleep(0.01)
        os.kill(self._pid, signal.SIGSTOP)
        row = json.loads(lines[len(self.rows)])
        seconds = time.perf_counter() - started
        if not self.rows:
            self.start_up = seconds - row["step_seconds"]
            seconds = row["step_seconds"]
        self.rows.append(row)
        self.seconds.append(seconds + row.get("ahead", 0.0))

    def run(self, steps: int) -> None:
        """Run to the end without pauses, and take its own times. This is for steps too short to time from outside."""
        started = time.perf_counter()
        if self._start().wait():
            raise self._failure()
        rows = [json.loads(line) for line in self._lines()]
        self.start_up = time.perf_counter() - started - sum(row["step_seconds"] for row in rows)  # saving too
        self.rows = rows[:steps]
        self.seconds = [row["step_seconds"] + row.get("ahead", 0.0) for row in rows[:steps]]

    def memory(self, field: str) -> int:
        """The bytes in a field of the process's status, such as VmRSS. It is 0 without Linux."""
        status = Path(f"/proc/{self._pid}/status")
        match = re.search(rf"{field}:\s*(\d+)", status.read_text()) if status.exists() else None
        return 1024 * int(match[1]) if match else 0

    def end(self) -> None:
        """Kill it before it saves, so that the peak is that of loading and training."""
        if self._pid is not None:
            peak = self.memory("VmHWM")  # Linux's ru_maxrss starts from the parent's
            os.kill(self._pid, signal.SIGKILL)
            usage = os.wait4(self._pid, 0)[2]
            self.peak = peak or usage.ru_maxrss
            self._pid = None
            self._process.returncode = -signal.SIGKILL

    def _start(self) -> subprocess.Popen[bytes]:
        with self._log.open("w") as log:
            return subprocess.Popen([sys.executable, *self._command], stdout=log, stderr=log, **self._options)

    def _failure(self) -> ChildProcessError:
        return ChildProcessError(f"{self.name} failed:\n{self._log.read_text()[-3000:]}")

    def _lines(self) -> list[str]:
        return self._metrics.read_text().split("\n")[:-1] if self._metrics.exists() else []
