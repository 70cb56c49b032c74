"""Triton's interpreter on the simulated device, with the repairs that version 3.6 needs."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.runtime import interpreter

from tests.simulator.operators import bare, on_host
from tests.simulator.trace import NOW, Launch, execute, launched, size

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_touched: set[tuple[str, int]] = set()  # an address of each load and store in the running kernel


def _wide(x: Any) -> Any:
    """The interpreter holds bf16 as 16-bit integers, and would compute with those."""
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32) if x.dtype.scalar == tl.bfloat16 else x


def _narrow(x: Any) -> Any:
    return Handle(torch.tensor(x.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _repair() -> None:
    cast, binary, dot, patch = Builder.cast_impl, Builder.binary_op, Builder.create_dot, interpreter._patch_lang
    convert, patched = interpreter._implicit_cvt, set[str]()

    def cast_impl(self: Any, x: Any, to: Any) -> Any:
        return _narrow(cast(self, _wide(x), tl.float32)) if to.scalar == tl.bfloat16 else cast(self, _wide(x), to)

    def binary_op(self: Any, a: Any, b: Any, op: Any) -> Any:
        result = binary(self, _wide(a), _wide(b), op)
        return _narrow(result) if a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def patch_once(function: Any) -> Any:
        """It would patch the whole language for each call of each function, which takes most of its time."""
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            tl.tensor.__index__ = lambda x: int(x.handle.data.item())  # numpy 2.4 makes no scalar of an array
        return SimpleNamespace(restore=lambda: None)

    def argument(x: Any) -> Any:
        """A compiled kernel gets a float as a tensor."""
        return tl.tensor(Handle(np.array([x], np.float32), tl.float32), tl.float32) if type(x) is float else convert(x)

    def fp_to_fp(self: Any, x: Any, to: Any, rounding: Any) -> Any:
        """Its own rounding to FP8 drops a carry into the exponent."""
        if to.scalar != tl.float8e4nv:
            return narrowed(self, x, to, rounding)
        return Handle(torch.tensor(x.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), to.scalar)

    narrowed, Builder.create_fp_to_fp = Builder.create_fp_to_fp, fp_to_fp
    interpreter._implicit_cvt = argument
    libdevice.rsqrt, libdevice.tanh = (lambda x: 1 / tl.sqrt(x)), (lambda x: 2 / (1 + tl.exp(-2 * x)) - 1)
    Builder.cast_impl, Builder.binary_op, interpreter._patch_lang = cast_impl, binary_op, patch_once
    Builder.create_dot = lambda self, a, b, *others: dot(self, _wide(a), _wide(b), *others)


def _watched(access: Any, kind: str, mask_at: int) -> Any:
    def watch(self: Any, *args: Any) -> Any:
        addresses = args[0].data[args[mask_at].data.astype(bool)]
        _touched.update((kind, int(end(addresses))) for end in (np.min, np.max) if addresses.size)
        return access(self, *args)

    return watch


def _launch(run: Any, kernel: Any, *args: Any, grid: Any, **kwargs: Any) -> None:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if not all(x.is_cuda for x in tensors):
        raise ValueError(f"{kernel.__name__}: a pointer argument cannot be accessed from Triton (cpu tensor?)")

    def work() -> None:
        _touched.clear()
        with bare(), np.errstate(all="ignore"):
            run(kernel, *args, grid=(1,) * len(grid) if NOW.counts_only else grid, **kwargs)
        spans = [(x.data_ptr(), x.data_ptr() + _extent(x), x) for x in tensors]
        used = {}
        for kind, address in _touched:
            if (owner := next((x for start, end, x in spans if start <= address < end), None)) is None:
                raise RuntimeError(f"CUDA error: an illegal memory access was encountered in {kernel.__name__}")
            used[kind, id(owner)] = owner
        launched(Launch(kernel.__name__, size(used.values()), variant=_variant(kernel, args, kwargs)))

    if not NOW.dry:
        execute(work, tensors)


def _variant(kernel: Any, args: Any, kwargs: dict[str, Any]) -> tuple[object, ...]:
    """Triton specializes on constants, on dtypes, on whether an integer is 1, and on multiples of 16."""
    parameters = inspect.signature(kernel.fn).parameters
    plain = kernel.kwargs.get("do_not_specialize") or ()
    unaligned = kernel.kwargs.get("do_not_specialize_on_alignment") or ()

    def seen(name: str, x: Any) -> object:
        if isinstance(x, Tensor):
            return x.dtype, name in unaligned or x.data_ptr() % 16 == 0
        if name not in parameters or parameters[name].annotation is tl.constexpr:
            return x
        return (x == 1, x % 16 == 0) if isinstance(x, int) and name not in plain else type(x)

    return tuple(seen(name, x) for name, x in (dict(zip(parameters, args, strict=False)) | kwargs).items())


def _extent(x: Tensor) -> int:
    return x.itemsize * (1 + sum((length - 1) * stride for length, stride in zip(x.shape, x.stride(), strict=True)))


def install() -> None:
    _repair()
    # Its checks for overflow take a quarter of the time, and only ever report in Triton's debug mode.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    Builder.create_masked_load = _watched(Builder.create_masked_load, "read", 1)
    Builder.create_masked_store = _watched(Builder.create_masked_store, "written", 2)
    executor, function = interpreter.GridExecutor, interpreter.InterpretedFunction
    executor._init_args_hst = lambda _, args, kwargs: (
        [*map(on_host, args)],
        {n: on_host(x) for n, x in kwargs.items()},
    )
    executor._restore_args_dev = lambda *_: None
    function.run = functools.partialmethod(functools.partial(_launch, function.run))
