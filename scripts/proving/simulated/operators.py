"""torch's operators on the simulated device: the CPU's, with CUDA's rules on mixing devices and on waiting."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from proving.simulated import dry
from proving.simulated.arguments import mapped, tensors
from proving.simulated.trace import NOW, Launch, execute, launched, size, synced

aten = torch.ops.aten
# Their results, or the shapes of them, are needed on the host.
_WAITING = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "bincount", "repeat_interleave"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive"}
_INDEXED = {"index", "index_put_", "_index_put_impl_"}  # they take indices from the host, by a blocking copy
_GATHERS, _SCATTERS = {"index", "index_select", "gather"}, ("scatter", "index_put", "index_add", "index_copy")
_MATMULS = {"mm": 0, "bmm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "_grouped_mm": 0}  # the first factor's place
_LIBRARIES: list[Any] = []


def on_host(x: Any) -> Any:
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return torch.ops.simulated.on_host(x) if isinstance(x, Tensor) and x.is_cuda else x


def _on_device(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return x
    x = x.contiguous() if 0 in x.stride() else x
    on_host(copy := torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="cuda")).copy_(x)
    return copy


@contextmanager
def bare() -> Iterator[None]:
    with torch.no_grad(), torch._C._DisableAutocast(), torch._C.DisableTorchFunction():
        yield


def _check(name: str, args: Any, kwargs: Any) -> None:
    indices = [index for index in args[1] if index is not None] if name in _INDEXED else []
    if any(index.is_cpu or index.dtype == torch.bool for index in indices):
        synced("indexing by a mask, or from the host")
    operands = [x for x in tensors((args, kwargs)) if all(x is not i for i in indices)]
    takes_scalars = name not in ("cat", "stack") and "fused" not in name
    if any(x.is_cpu and (x.ndim or not takes_scalars) for x in operands):
        raise RuntimeError(f"Expected all tensors to be on the same device, but found cuda:0 and cpu! ({name})")
    # The grouped matmul has a kernel only for bf16. Otherwise it reads the groups' sizes and loops.
    loops = name == "_grouped_mm" and args[0].dtype != torch.bfloat16
    if loops or (name in _WAITING and kwargs.get("output_size") is None):
        synced(name)


def _cost(name: str, args: Any, kwargs: Any, outputs: list[Any]) -> Launch:
    read = tensors(args)
    if name in _MATMULS:
        left, right = args[_MATMULS[name] : _MATMULS[name] + 2]
        read = [left, right] if kwargs.get("beta") == 0 else read
        return Launch(name, size([*read, *outputs]), 2 * left.numel() * right.shape[-1], left.dtype)
    if name in _GATHERS:
        read = outputs
    elif any(part in name for part in _SCATTERS):
        read = outputs = tensors(args[2:])
    elif name in ("fill_", "zero_"):
        read = []
    elif name.startswith("_fused_adam"):  # its schema has the gradients written, which they are only when scaled
        outputs = tensors([args[0], *args[2:4], args[1] if kwargs.get("grad_scale") is not None else []])
    return Launch(name, size([*read, *outputs]))


class _Schema(NamedTuple):
    name: str
    names: list[str]
    written: list[str]
    tensors: list[str]
    returns: int
    aliased: bool
    """Whether it returns what it has written."""


@functools.cache
def _schema(op: Any) -> _Schema:
    arguments, returns = op._schema.arguments, op._schema.returns
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    names, single = [a.name for a in arguments], [a.name for a in arguments if str(a.type) == "Tensor"]
    aliased = bool(written and returns and returns[0].alias_info)
    return _Schema(op._schema.name.partition("::")[2], names, written, single, len(returns), aliased)


def _run(op: Any, *args: Any, compute: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
    name, names, writes, single, returns, aliased = _schema(op)
    given = dict(zip(names, args, strict=False)) | kwargs
    written = [given[each] for each in writes]

    def results(fresh: Any) -> Any:
        if not aliased:
            return fresh
        return written[-1] if returns == 1 else tuple(written[-returns:])

    def work() -> Any:
        with bare():
            if name not in _WAITING and dry.skips(given):
                return results(dry.outputs(compute or op, args, kwargs, fresh=bool(returns and not aliased)))
            own = mapped(on_host, given)
            for n in single:  # torch hands Python a wrapped number as a bare one
                if isinstance(number := own.get(n), int | float):
                    own[n] = torch.tensor(number, dtype=torch.result_type(tensors(given)[0], number))
            unsized = [n for n, x in kwargs.items() if isinstance(x, Tensor) and not x.numel()]
            own |= {n: torch.empty(0, dtype=kwargs[n].dtype) for n in unsized}
            result = (compute or op)(*(own[n] for n in names[: len(args)]), **{n: own[n] for n in kwargs})
            for n in unsized:
                on_host(kwargs[n].resize_(own[n].shape)).copy_(own[n])
            launched(_cost(name, args, kwargs, tensors(written or result)))
            return results(None if aliased else mapped(_on_device, result))

    _check(name, args, kwargs)
    return execute(work, tensors(written))


def _copy(to: Tensor, source: Tensor, non_blocking: bool = False) -> Any:
    def work() -> Tensor:
        with bare():
            if not dry.skips([to, source]):
                on_host(to).copy_(on_host(source))
            launched(Launch("copy" if to.dtype == source.dtype else "cast", size([to, source])))
        return to

    if to.is_cuda != source.is_cuda and source.numel() and not non_blocking:
        synced("a copy to the device" if to.is_cuda else "a copy to the host")
    elif to.is_cuda != source.is_cuda and NOW.stream and not NOW.graph:
        if source.numel() and not (source if to.is_cuda else to).is_pinned():
            raise RuntimeError("A copy from memory that is not pinned would not overlap anything.")
        NOW.stream.waiting.append(work)
        return to
    return execute(work, [to])


# The operators that only CUDA has, or that take other dtypes there.


def _mm(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    return (left.float() @ right.float()).to(dtype)


def _addmm(x: Tensor, left: Tensor, right: Tensor, dtype: torch.dtype, *, out: Tensor, **factors: Any) -> Tensor:
    return torch.addmm(x, left.float(), right.float(), **factors, out=out)


def _norm(x: Tensor, shape: list[int], weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    scale = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


def _norm_backward(grad: Tensor, x: Tensor, _: Any, scale: Tensor, weight: Tensor, __: Any) -> tuple[Tensor, Tensor]:
    unit, by_unit = x * scale, grad * weight.float()
    by_x = (by_unit - unit * (by_unit * unit).mean(-1, keepdim=True)) * scale
    return by_x.to(x.dtype), (grad * unit).flatten(0, -2).sum(0).to(weight.dtype)


_OWN: dict[Any, Callable[..., Any] | None] = {
    aten.mm.dtype: _mm,
    aten.addmm.dtype_out: _addmm,
    aten._fused_rms_norm.default: _norm,
    aten._fused_rms_norm_backward.default: _norm_backward,
    aten.histc.default: lambda x, *args: torch.histc(x.float(), *args).to(x.dtype),
    aten._grouped_mm.default: None,
    aten.native_layer_norm.default: None,
    aten.convolution.default: None,
    aten.convolution_backward.default: None,
}


def install() -> None:
    _LIBRARIES.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    _LIBRARIES[0].fallback(_run, "CUDA")
    _LIBRARIES[1].impl("copy_", _copy, "CUDA")
    for op, compute in _OWN.items():
        _LIBRARIES[1].impl(op, functools.partial(_run, op, compute=compute), "CUDA")
