"""What a callback is given after each step, and what it may ask for."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from fstep.core.state import TrainState
from fstep.data.example import Example
from fstep.models.model import Model
from fstep.run.reports.metrics import Measured


def _flag(value: object) -> bool:
    return bool(value)


@attrs.frozen(kw_only=True)
class Control:
    """What a callback may return. A `stop` or a `save` on any rank holds for all.

    Args:
        stop: Save and stop after this step. Training again goes on from there.
        save: Write a checkpoint of this step.
        metrics: Numbers to add to the step's row, for `metrics.jsonl` and the trackers.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> config = {"output": "run", "model": {"name": "tiny"}, "train": {"batch_size": 4}}
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(12)]
        >>> result = fstep.train(config, data=rows, callbacks=[lambda info: fstep.Control(stop=info.step == 2)])
        >>> result.state.step, result.finished
        (2, False)
    """

    stop: bool = attrs.field(default=False, converter=_flag)
    save: bool = attrs.field(default=False, converter=_flag)
    metrics: Mapping[str, Any] = attrs.field(factory=dict)


@attrs.frozen(kw_only=True)
class Findings(Control):
    """What only the built-in callbacks return."""

    samples: Sequence[Mapping[str, Any]] = ()
    evaluated: bool = False
    error: BaseException | None = None
    """The run raises it once the step is logged and saved. Every rank must have one, or none."""


@attrs.frozen(eq=False)
class StepInfo:
    """What a callback is given, after a step and its evaluation, and before it is logged and saved.

    Attributes:
        step: The steps taken so far.
        metrics: The step's row, with the `eval/` metrics if it evaluated.
        state: The state after the step. The next step reuses its tensors, so clone those that you keep.
        model: The model that `state.params` belong to.

    Example:
        >>> fstep.models.export(*fstep.testing.tiny_model(), "tiny")
        >>> config = {"output": "run", "model": {"name": "tiny"}, "train": {"batch_size": 4}}
        >>> rows = [{"prompt": f"{n} + {n} =", "completion": f" {2 * n}"} for n in range(12)]
        >>> result = fstep.train(config, data=rows, callbacks=[lambda info: print(info.step, info.metrics["examples"])])
        1 4
        2 4
        3 4
    """

    step: int
    metrics: Mapping[str, Any]
    state: TrainState
    model: Model = attrs.field(repr=False)
    # The rest is for the built-in callbacks.
    measured: Measured = attrs.field(repr=False)
    window: Sequence[Example] = attrs.field(default=(), repr=False)
    samples: Sequence[Mapping[str, Any]] = attrs.field(default=(), repr=False)
    evaluated: bool = attrs.field(default=False, repr=False)
    stop: bool = attrs.field(default=False, repr=False)
    save: bool = attrs.field(default=False, repr=False)
    error: BaseException | None = attrs.field(default=None, repr=False)

    def after(self, control: Control | None) -> "StepInfo":
        """What the next callback is given."""
        if control is None:
            return self
        found = control if isinstance(control, Findings) else Findings()
        return attrs.evolve(
            self,
            metrics={**self.metrics, **control.metrics},
            samples=[*self.samples, *found.samples],
            evaluated=self.evaluated or found.evaluated,
            stop=self.stop or control.stop or found.error is not None,
            save=self.save or control.save,
            error=self.error or found.error,
        )


Callback = Callable[[StepInfo], Control | None]
