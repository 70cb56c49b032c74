"""Recording a step of decoding on a CPU, and replaying its tensor operations without the model's Python.

As in a CUDA graph, every tensor of the step keeps its memory, and each operation writes where it first did. So views
cost nothing, and nor does work on the weights alone. The mixers are called anew, since their cache grows, and so are a
mixture's experts, since their rows vary.
"""

import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from fstep.hf.hub import first_line
from fstep.kernels import recurrence
from fstep.kernels.attention import Kernel
from fstep.kernels.joined_linear import Map, Product, joined
from fstep.kernels.linear import Matrix, Update
from fstep.models.layout import Cache, Decoding, Layout

Step = Callable[[Layout, Tensor, Tensor], Tensor]
"""The logits that follow some tokens at some positions."""
Action = Callable[[], object]

_aten = torch.ops.aten
_SPARE_ROWS = 12  # with fewer to drop, a new recording would cost more than it saves
_SIZES_KEPT = 5
_TOLERANCES = {torch.float32: 2e-3, torch.bfloat16: 0.1}  # of the logits' norm, after the rounding of every layer
_READS = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__}  # the dispatcher does not see these
_UNREPEATABLE = {
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
    torch.Tag.nondeterministic_seeded,
    torch.Tag.inplace_view,
}
_BY_SHAPE = {_aten.empty_like, _aten.full_like, _aten.zeros_like, _aten.new_empty, _aten.new_full, _aten.new_zeros}
_WITH_OUT: dict[Any, Any] = {
    _aten.cat.default: torch.cat,
    _aten.mean.dim: torch.mean,
    _aten.linalg_vector_norm.default: torch.linalg.vector_norm,
    _aten.silu.default: _aten.silu.out,
}


class Replays:
    """Runs the steps of one turn of sampling, each batch's from a recording. They share their copies of the weights."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._tolerance = _TOLERANCES[dtype]
        self._products: dict[tuple[int, ...], tuple[Product, list[Map]]] = {}
        self._possible = True

    def of(self, step: Step, cache: Cache) -> Callable[[Tensor, Tensor], Tensor]:
        """`step` on `cache`, for rows that only get fewer. Each result is overwritten by the next call."""
        recording: Recording | None = None

        def run(tokens: Tensor, positions: Tensor) -> Tensor:
            nonlocal recording
            size = _rounded(len(tokens))
            if recording and recording.size - size < max(_SPARE_ROWS, recording.size // 4):
                return recording.replay(tokens, positions)
            recording = None  # so that two are never held
            if self._possible:
                recording = self._proven(step, cache, tokens, positions)
                self._possible = recording is not None
            return recording.logits[: len(tokens)] if recording else step(Decoding(cache), tokens, positions)

        return run

    def of_changing_rows(self, step: Step, cache: Cache) -> Callable[[Tensor, Tensor], Tensor]:
        """As `of`, for rows that come and go. It keeps a recording for each of the last few sizes."""
        recordings: dict[int, Recording] = {}

        def run(tokens: Tensor, positions: Tensor) -> Tensor:
            size = _rounded(len(tokens))
            if size in recordings:
                recordings[size] = recordings.pop(size)
                return recordings[size].replay(tokens, positions)
            if len(recordings) == _SIZES_KEPT:
                del recordings[next(iter(recordings))]
            if self._possible and (recording := self._proven(step, cache, tokens, positions)):
                recordings[size] = recording
                return recording.logits[: len(tokens)]
            self._possible = False
            return step(Decoding(cache), tokens, positions)

        return run

    def _proven(self, step: Step, cache: Cache, tokens: Tensor, positions: Tensor) -> "Recording | None":
        """Record `step` on other inputs, and replay it on these. If that is not right, the cache is as it was."""
        rewind = cache.mark()
        expected = step(Decoding(cache), tokens, positions).float()
        try:
            rewind()
            recording = Recording(cache, len(tokens))
            if recording.record(step, self._product):
                rewind()
                error = float((recording.replay(tokens, positions) - expected).norm() / expected.norm())
                if error <= self._tolerance:
                    return recording
                raise ValueError(f"it is {error:.0%} off the model's own.")
        except Exception as failure:  # a model's code may raise anything, and a true fault shows in the plain step
            warnings.warn(f"The recorded step of sampling is not used: {first_line(failure):.200}", stacklevel=1)
        rewind()
        self._products.clear()
        return None

    def _product(self, maps: list[Map]) -> Product:
        key = tuple(id(weight.param) for weight, _, _ in maps)
        if key not in self._products:
            self._products[key] = joined(maps), maps  # held, so that no other tensor takes one of these ids
        return self._products[key][0]


def _rounded(rows: int) -> int:
    """The rows to compute. There are few such sizes, since oneDNN builds and keeps a kernel for each."""
    power = 1 << (rows - 1).bit_length()
    return rows + -rows % max(min(power, 8), power // 8)


class _Mixer:
    """A call of a mixer. It gets only the live rows, and the others keep what they held."""

    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], output: Tensor) -> None:
        self._function = function
        self._tensors = output, *inputs

    def on(self, rows: int) -> Action:
        output, *inputs = (x[:rows] for x in self._tensors)
        return lambda: output.copy_(self._function(*inputs))


class _Maps:
    """The linear maps that read one input, which run together when the first is due."""

    def __init__(self, x: Tensor) -> None:
        self.x = x
        self.maps: list[Map] = []
        self.outputs: list[Tensor] = []

    def by(self, product: Product) -> Action:
        x, *outputs = (x.view(-1, x.shape[-1]) for x in (self.x, *self.outputs))
        widths = [output.shape[1] for output in outputs]
        if len(outputs) == 1:
            return lambda: outputs[0].copy_(product(x))
        return lambda: torch.split_with_sizes_copy(product(x), widths, 1, out=outputs)


class Recording:
    """One step for up to `size` rows. While it records, it is the step's layout and the kernel of its linear maps."""

    logits: Tensor

    def __init__(self, cache: Cache, rows: int) -> None:
        self.size = _rounded(rows)
        self._rows = rows
        self._decoding = Decoding(cache)
        self._inputs = [torch.zeros(self.size, dtype=torch.long) for _ in ("tokens", "positions")]
        self._tape = _Tape(self._inputs)
        self._open: dict[tuple[int, int], tuple[Tensor, _Maps]] = {}
        self._bound: list[Action] = []

    def record(self, step: Step, product: Callable[[list[Map]], Product]) -> bool:
        """Return whether it can be replayed, which it cannot if the model's Python reads a value that varies."""
        with self._tape, _Reads(self._tape):
            self.logits = step(self, *self._inputs)
        if self._tape.repeatable:
            self._tape.actions = [a.by(product(a.maps)) if isinstance(a, _Maps) else a for a in self._tape.actions]
        return self._tape.repeatable

    @torch.inference_mode()
    def replay(self, tokens: Tensor, positions: Tensor) -> Tensor:
        rows = len(tokens)
        if rows != self._rows or not self._bound:
            self._rows = rows
            self._bound = [a.on(rows) if isinstance(a, _Mixer) else a for a in self._tape.actions]
        self._inputs[0][:rows] = tokens
        self._inputs[1][:rows] = positions
        for action in self._bound:
            action()
        return self.logits[:rows]

    def linear(self, x: Tensor, weight: Matrix, bias: Tensor | None, update: Update | None) -> Tensor:
        """Note a linear map. It gives zeros for now, since no value of the recorded step is used."""
        key = id(x), self._tape.writes(x)
        if key not in self._open:
            self._open[key] = x, _Maps(x.to(weight.cast.dtype).contiguous())
            self._tape.actions.append(self._open[key][1])
        _, group = self._open[key]
        group.maps.append(Map(weight, bias, update))
        with self._tape.paused():
            group.outputs.append(group.x.new_zeros(*x.shape[:-1], len(weight.cast)))
        return self._tape.varying(group.outputs[-1])

    def attend(self, kernel: Kernel, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A replay has no autocast.
        return self.anew(functools.partial(self._decoding.attend, kernel), *map(self._decoding.cache.cast, (q, k, v)))

    def convolve(self, x: Tensor, taps: Tensor, dilation: int) -> Tensor:
        return self.anew(functools.partial(self._decoding.convolve, taps=taps, dilation=dilation), x)

    def scan(self, rule: recurrence.Recurrence, inputs: Sequence[Tensor], gates: Sequence[Tensor]) -> Tensor:
        scan = self._decoding.scan  # not `self`, whose memory would then wait for the collector
        count = len(inputs)
        return self.anew(lambda *rows: scan(rule, rows[:count], rows[count:]), *inputs, *gates)

    def anew(self, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Note a function of the live rows, which each replay calls anew."""
        with self._tape.paused():
            live = function(*(x[: self._rows] for x in inputs))
            output = live.new_zeros(self.size, *live.shape[1:])
        self._tape.actions.append(_Mixer(function, inputs, output))
        return self._tape.varying(output)


class _Tape(TorchDispatchMode):
    """Notes each operation that depends on the inputs. It sees them after autocast, so casts are among them."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.actions: list[Any] = []
        self.repeatable = True
        self._paused = False
        self._writes: dict[int, int] = {}
        """How often each storage that varies has been written in place. The actions keep them all alive."""
        for x in inputs:
            self.varying(x)

    def varying(self, x: Tensor) -> Tensor:
        self._writes.setdefault(_storage(x), 0)
        return x

    def writes(self, x: Tensor) -> int:
        return self._writes.get(_storage(x), 0)

    def varies(self, x: Tensor) -> bool:
        return not self._paused and _storage(x) in self._writes

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._paused or op.is_view or op.overloadpacket in _BY_SHAPE:
            return op(*args, **kwargs)
        read = _tensors([*args, *kwargs.values()])
        if not any(map(self.varies, read)):
            self.repeatable &= torch.Tag.nondeterministic_seeded not in op.tags
            return op(*args, **kwargs)
        # Indexing is tagged for its masks alone.
        by_numbers = op is _aten.index.Tensor and all(x.dtype != torch.bool for x in read)
        self.repeatable &= by_numbers or _UNREPEATABLE.isdisjoint(op.tags)
        written = _written(op, args, kwargs)
        for x in written:
            self._write(x)
        result = op(*args, **kwargs)
        sources = set(map(_storage, read))
        outputs = _tensors(result)
        if written:
            self.actions.append(_in_place(op, args, kwargs))
        elif any(_storage(x) not in sources for x in outputs):  # or it is a view after all
            self.actions.append(_into(outputs, op, args, kwargs))
        for x in outputs:
            self.varying(x)
        return result

    def _write(self, x: Tensor) -> None:
        """Count a write. A constant that is written to must first be restored in each replay."""
        if not self.varies(x):
            whole = torch.empty(0, dtype=torch.uint8).set_(x.untyped_storage())
            self.actions.append(functools.partial(whole.copy_, whole.clone()))
        self._writes[_storage(x)] = self.writes(x) + 1


class _Reads(TorchFunctionMode):
    """Watches for values that reach Python around the dispatcher."""

    def __init__(self, tape: _Tape) -> None:
        self._tape = tape

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READS and self._tape.varies(args[0]):
            self._tape.repeatable = False
        return function(*args, **kwargs or {})


def _in_place(op: Any, args: Any, kwargs: dict[str, Any]) -> Action:
    """An action that repeats an `op` which writes in place.

    Here and in `_into`, torch's own function is taken where it is known to be alike, as it is quicker to call.
    """
    name = op.overloadpacket.__name__
    alike = name == "copy_" or (name.endswith("_") and torch.Tag.pointwise in op.tags)
    return functools.partial(getattr(Tensor, name, op) if alike else op, *args, **kwargs)


def _into(outputs: list[Tensor], op: Any, args: Any, kwargs: dict[str, Any]) -> Action:
    """`op` again, with its results in `outputs`."""
    if op in (_aten._to_copy.default, _aten.clone.default):  # noqa: SLF001
        return functools.partial(outputs[0].copy_, args[0])
    name = op.overloadpacket.__name__
    if function := _WITH_OUT.get(op) or (torch.Tag.pointwise in op.tags and getattr(torch, name, None)):
        action = functools.partial(function, *args, **kwargs, out=outputs[0] if len(outputs) == 1 else outputs)
        with suppress(TypeError):  # not all of them take `out`
            action()
            return action
    return lambda: [x.copy_(new) for x, new in zip(outputs, _tensors(op(*args, **kwargs)), strict=True)]


def _written(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    schema = op._schema  # noqa: SLF001
    if not schema.is_mutable:
        return []
    values = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    return _tensors([values.get(argument.name) for argument in schema.arguments if argument.is_write])


def _tensors(value: Any) -> list[Tensor]:
    """Those among an operation's arguments or results. pytree would take a quarter of a recording's time."""
    if isinstance(value, Tensor):
        return [value]
    return [x for part in value for x in _tensors(part)] if isinstance(value, (list, tuple)) else []


def _storage(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)
