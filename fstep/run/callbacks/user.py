"""The user's callbacks. What one of them asks for, on any rank, holds for all."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence

import attrs

from fstep.core.ranks import Ranks
from fstep.run.callbacks.interface import Callback, Control, Findings, StepInfo
from fstep.validation.errors import InputError


def listed(callbacks: Iterable[Callback]) -> list[Callback]:
    """Refuse what could only fail after the first step."""
    if not isinstance(callbacks, Iterable):
        raise InputError("callbacks must be a list of functions. For one, pass [callback].")
    found = list(callbacks)
    for callback in found:
        try:
            inspect.signature(callback).bind(None)
            if inspect.iscoroutinefunction(callback):
                raise TypeError("it is async")
        except TypeError as error:
            raise InputError(
                f"callbacks: {_name(callback)} cannot be called with the step's info ({error}). Write it as "
                "function(info), returning None or a fstep.Control."
            ) from None
        except ValueError:  # a built-in, such as print, may have no signature
            continue
    return found


class UserCallbacks:
    """Every rank makes one. Each may have other callbacks, or none."""

    def __init__(self, callbacks: Sequence[Callback], ranks: Ranks) -> None:
        self._callbacks, self._ranks = callbacks, ranks
        self._anywhere = ranks.all_reduce_max(len(callbacks), everyone=True) > 0

    def __call__(self, info: StepInfo) -> Findings | None:
        if not self._anywhere:
            return None
        seen, error = info, None
        try:
            for callback in self._callbacks:
                control = callback(attrs.evolve(seen, metrics=dict(seen.metrics)))
                seen = seen.after(_checked(control, callback, seen))
        except BaseException as raised:  # even sys.exit waits for the save
            error = raised
        added = {name: value for name, value in seen.metrics.items() if name not in info.metrics}
        asked = self._ranks.all_gather_json([seen.stop, seen.save, added, error and f"{error!r:.300}"])
        stops, saves, metrics, errors = zip(*asked, strict=True)
        if error is None and (failed := [(rank, text) for rank, text in enumerate(errors) if text]):
            error = InputError("A callback on rank {} raised {}. The run is saved.".format(*failed[0]))
        first = {name: value for own in reversed(metrics) for name, value in own.items()}
        return Findings(stop=any(stops), save=any(saves), metrics=first, error=error)


def _checked(control: object, callback: Callback, info: StepInfo) -> Control | None:
    if control is None:
        return None
    if not isinstance(control, Control) or not isinstance(control.metrics, Mapping):
        raise InputError(
            f"The callback {_name(callback)} returned {control!r:.60}. Return None, or "
            "fstep.Control(stop=..., save=..., metrics={...})."
        )
    metrics = {}
    for name, value in control.metrics.items():
        where = f"The callback {_name(callback)} reports {name!r}"
        if not isinstance(name, str) or name in info.metrics or name == "skipped":
            raise InputError(f"{where}, which is taken or is not text. Give your metric another name.")
        number = value.tolist() if hasattr(value, "tolist") else value
        if not isinstance(number, int | float | None):
            raise InputError(f"{where} as {value!r:.60}. A metric is one number, or None.")
        metrics[name] = None if isinstance(number, float) and not math.isfinite(number) else number
    return attrs.evolve(control, metrics=metrics)


def _name(callback: object) -> str:
    return str(getattr(callback, "__name__", type(callback).__name__))
