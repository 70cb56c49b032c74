"""`fstep.train` in a real Jupyter kernel, reached through sockets in a folder of the test's own."""

import sys
import tempfile

import pytest

from tests.runs import assert_same_run, make_config, train
from tests.saves import kept

CELL = """
import pathlib, time, fstep

def slowly(model):
    sound = fstep.objectives.sft(model)

    def loss_fn(params, batch, context):
        if context.step == 1 and not pathlib.Path("waited").exists():
            pathlib.Path("waited").touch()
            print("interrupt now", flush=True)
            time.sleep(2)
        return sound(params, batch, context)

    return loss_fn

print(fstep.train("config.json", objective=slowly).finished)
"""


@pytest.mark.full
def test_a_notebook_shows_a_bar_and_its_interrupt_saves(tmp_path):
    from jupyter_client.manager import KernelManager

    file, shown = make_config(tmp_path), []

    def watch(message):
        shown.append(message["content"].get("text", ""))
        if "interrupt now" in shown[-1]:
            kernel.interrupt_kernel()

    with tempfile.TemporaryDirectory() as sockets:  # a socket's path must be short
        kernel = KernelManager(transport="ipc", ip=f"{sockets}/kernel", connection_file=f"{sockets}/kernel.json")
        kernel.kernel_spec.argv[0] = sys.executable
        kernel.start_kernel(cwd=str(tmp_path))
        client = kernel.client()
        try:
            client.start_channels()
            client.wait_for_ready(60)
            interrupted = client.execute_interactive(CELL, output_hook=watch, timeout=200)["content"]
            assert (interrupted.get("ename"), kept(tmp_path / "run")) == ("KeyboardInterrupt", ["2"])
            assert client.execute_interactive(CELL, output_hook=watch, timeout=200)["content"]["status"] == "ok"
        finally:
            client.stop_channels()
            kernel.shutdown_kernel(now=True)
    assert "\rstep 3/3 |" in "".join(shown)
    train(file, f"output={tmp_path / 'unbroken'}")
    assert_same_run(tmp_path / "run", tmp_path / "unbroken")
