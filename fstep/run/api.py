"""`fstep.train`: a whole run, from a program or a notebook."""

import os
import signal
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import attrs

from fstep.core.state import Params, TrainState
from fstep.errors import InputError
from fstep.models.model import Model
from fstep.run import announcement, console, history, setup, tracking
from fstep.run.callbacks import DIVERGED, Callback, Stopper, listed
from fstep.run.preflight import Preflight, preflight
from fstep.run.request import from_python
from fstep.run.run import Run
from fstep.run.run import train as train_run


@attrs.frozen(eq=False)
class Result:
    """What `fstep.train` returns.

    Attributes:
        state: The state after the last step taken, which is saved.
        metrics: That step's row of metrics.
        params: The weights that the run stands for, as in its export: the best ones with early stopping, and
            otherwise `state.params`.
        output: The run's folder. For a run in an object store, it is the copy in fstep's cache.
        finished: Whether the run reached its end, and so has `export/` in its folder.
        model: The model that the params belong to, for `fstep.models.sample` and `export`.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> config = {"output": "run", "model": {"name": "tiny"}, "train": {"batch_size": 4}}
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(12)]
        >>> result = fstep.train(config, data=rows)
        >>> result.finished, result.metrics["step"], (result.output / "export").is_dir()
        (True, 3, True)
    """

    state: TrainState
    metrics: Mapping[str, Any]
    output: Path
    finished: bool
    model: Model = attrs.field(repr=False)
    params: Params = attrs.field(repr=False)


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    *,
    data: Any = None,
    eval_data: Any = None,
    model: Any = None,
    tokenizer: Any = None,
    objective: Callable[..., Any] | None = None,
    callbacks: Iterable[Callback] = (),
) -> Result:
    """Train as `fstep train` does, or go on with the run in the config's output folder.

    An interrupt, SIGTERM, SIGHUP or SIGUSR1 waits for the end of the step and a save, and then reaches the program's
    own handler. Under torchrun, every rank makes the call. Bad input raises `fstep.InputError`.

    Args:
        config: The path of a TOML, YAML or JSON config, or the same keys as a mapping.
        data: In place of `data.path`: anything that `fstep.data.load` takes, such as a list of rows.
        eval_data: The same, in place of `eval.path`.
        model: In place of `model.name`: a transformers model that is already loaded. It is not changed.
        tokenizer: In place of the model's own.
        objective: In place of `objective.kind`: a `function(model, **options)` that returns the loss function.
        callbacks: Functions that get a `StepInfo` after each step, and return None or a `Control`.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> config = {"output": "run", "model": {"name": "tiny"}, "train": {"batch_size": 4}}
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(12)]
        >>> fstep.train(config, data=rows).state.step
        3
    """
    request = from_python(config, data=data, eval_data=eval_data, model=model, tokenizer=tokenizer, objective=objective)
    callbacks = listed(callbacks)
    tracking.check(request.located.log)
    # The mesh stays open: the result's tensors may lie on it, and torchrun's group cannot be made a second time.
    mesh = setup.make_mesh(request.config.execution)
    stopper = Stopper(request.config.train, mesh)
    with (
        mesh.process_settings,
        console.showing() if mesh.rank == 0 else nullcontext(),
        preflight(request, mesh) as ready,
    ):
        if ready.finished:
            return _reopened(ready)
        run, row, signals = train_run(ready, stopper, signal.default_int_handler, callbacks)
        if stopper.reason == DIVERGED:
            raise InputError(f"The run stopped {stopper.explain(run.state.step, ready.inputs.steps)}")
        result = _result(ready, run, run.finish(stopper), row)
    for number in dict.fromkeys(signals):  # the run is saved, so each now does what it does in this program
        signal.raise_signal(number)
    return result


def _reopened(ready: Preflight) -> Result:
    if ready.latest is None:
        raise InputError(
            f"{ready.folder.shown()} is finished, and has no checkpoint left to give a state from. Load "
            f"{ready.folder.shown(ready.folder.export)}, or choose a new output folder."
        )
    announcement.already_finished(ready)
    return _result(ready, Run(ready), True, None)


def _result(ready: Preflight, run: Run, finished: bool, row: Mapping[str, Any] | None) -> Result:
    if row is None:  # this call took no step
        row = next((row for row in history.read(ready.folder) if row["step"] == run.state.step), {})
    return Result(run.state, dict(row), ready.folder.path, finished, run.model, run.result()[1])
