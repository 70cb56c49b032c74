"""Every ordinary way of stopping saves on several ranks too, in processes that nothing ends but themselves."""

from types import SimpleNamespace

import pytest

from tests.parallel.test_faults import under_torchrun, without_a_launcher
from tests.runs import assert_same_run, make_config
from tests.saves import kept

FAULTY = """
import os, signal, fstep

def sft(model):
    sound = fstep.objectives.sft(model)

    def loss_fn(params, batch, context):
        fault, rank = os.environ.get("FAULT", " ").split(" ")
        if os.environ["RANK"] in rank and context.step == 2 and (context.key is None) == (fault == "evaluation"):
            if not fault.startswith("SIG"):
                raise KeyError("a fault of the user's")
            signal.raise_signal(getattr(signal, fault))
            os.environ.pop("FAULT")
        return sound(params, batch, context)

    return loss_fn
"""
PIPED = """
import os, sys
from fstep.cli.main import main

if "SIG" in os.environ["FAULT"]:
    reader, writer = os.pipe()
    os.close(reader), os.dup2(writer, 1), os.dup2(writer, 2)
    sys.stdout, sys.stderr = (open(number, "w", closefd=False) for number in (1, 2))
sys.exit(main(sys.argv[1:]))
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory, groups):
    folder = tmp_path_factory.mktemp("stopping")
    (folder / "faulty.py").write_text(FAULTY)
    (folder / "piped.py").write_text(PIPED)
    keys = "train.steps=4", "execution.shard=true", "eval.fraction=0.3", "eval.every=2"
    arguments = make_config(folder), f"objective.kind={folder}/faulty.py:sft", *keys
    groups(2).train(*arguments)
    return SimpleNamespace(arguments=arguments, unbroken=folder / "run", script=folder / "piped.py")


@pytest.mark.parametrize(
    ("launch", "fault", "statuses", "saved"),
    [
        (without_a_launcher, "SIGINT 01", [130, 130], "3"),
        (without_a_launcher, "SIGHUP 1", [75, 75], "3"),
        (without_a_launcher, "step 1", [1, 1], "2"),
        (without_a_launcher, "evaluation 1", [1, 1], "2"),
        pytest.param(without_a_launcher, "step 0", [1, 1], "2", marks=pytest.mark.full),
        pytest.param(without_a_launcher, "step 01", [1, 1], "2", marks=pytest.mark.full),
        pytest.param(under_torchrun, "step 1", [1], "2", marks=pytest.mark.full),
    ],
)
def test_a_stop_or_an_error_on_any_rank_saves_and_resumes_to_the_same_bits(
    launch, fault, statuses, saved, made, groups, forks, tmp_path, monkeypatch
):
    monkeypatch.setenv("FAULT", fault)
    found, printed = launch(forks, made.script, "train", *made.arguments, f"output={tmp_path}")
    assert (found, kept(tmp_path)) == (statuses, [saved]), printed
    assert "SIG" in fault or "a fault of the user's" in printed
    groups(2).train(*made.arguments, f"output={tmp_path}")
    assert_same_run(tmp_path, made.unbroken)
