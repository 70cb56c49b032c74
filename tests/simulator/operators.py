"""torch's operators on the simulated device: the CPU's, with CUDA's rules on mixing devices and on waiting."""

import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tests.simulator import dry
from tests.simulator.arguments import mapped, tensors
from tests.simulator.trace import NOW, Launch, execute, launched, size, synced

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


def _as_tf32(x: Tensor) -> Tensor:
    """With the 10 bits of a fraction that tensor cores read of fp32."""
    return ((x.view(torch.int32) + 0x1000) & ~0x1FFF).view(x.dtype) if x.dtype == torch.float32 else x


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
            if name in _MATMULS and torch.backends.cuda.matmul.fp32_precision == "tf32":
                own |= {n: _as_tf32(own[n]) for n in names[_MATMULS[name] :][:2]}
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


def _flash(
    q: Tensor, k: Tensor, v: Tensor, q_starts: Tensor, k_starts: Tensor, *settings: Any, **options: Any
) -> tuple[Tensor, ...]:
    """Causal, with each sequence's last query at its last key."""
    if q.is_meta:
        return torch.empty_like(q), q.new_empty(q.shape[1], len(q), dtype=torch.float32), *torch.empty(3, device="meta")
    most_queries, most_keys, dropout, causal = settings[:4]
    queries, keys = q_starts.diff().tolist(), k_starts.diff().tolist()
    assert causal and not dropout and most_queries >= max(queries) and most_keys >= max(keys)
    assert q_starts.dtype == torch.int32 and q.dtype == k.dtype == v.dtype
    outputs = []
    for parts in zip(q.float().split(queries), k.float().split(keys), v.float().split(keys), strict=True):
        own, seen, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1) for x in parts)
        distance = torch.arange(seen.shape[1] - own.shape[1], seen.shape[1])[:, None] - torch.arange(seen.shape[1])
        hidden = (distance < 0) | (distance > options.get("window_size_left", most_keys))
        outputs.append((own @ seen.mT * options["scale"]).masked_fill(hidden, -torch.inf).softmax(-1) @ values)
    output = torch.cat(outputs, 1).transpose(0, 1).to(q.dtype, memory_format=torch.contiguous_format)
    return output, torch.zeros(q.shape[1], len(q)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def _flash_backward(grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Any, __: Any, *rest: Any, **options: Any) -> Any:
    """On a new thread, since this one is below autograd."""

    def gradients() -> tuple[Tensor, ...]:
        inputs = [x.float().requires_grad_() for x in (q, k, v)]
        output = _flash(inputs[0], inputs[1], inputs[2], *rest, **options)[0]
        return tuple(x.to(q.dtype).contiguous() for x in torch.autograd.grad(output, inputs, grad.float()))

    if q.is_meta:
        return tuple(map(torch.empty_like, (q, k, v)))
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(gradients).result()


def _scaled_mm(left: Tensor, right: Tensor, rows: Tensor, columns: Tensor, *rest: Any, **__: Any) -> Tensor:
    assert left.is_contiguous() and right.T.is_contiguous() and not any(size % 16 for size in right.shape)
    assert rows.shape == (len(left), 1) and columns.shape == (1, right.shape[1])
    return (left.float() @ right.float() * rows * columns).bfloat16()


_OWN: dict[Any, Callable[..., Any] | None] = {
    aten.mm.dtype: _mm,
    aten._scaled_mm.default: _scaled_mm,
    aten._flash_attention_forward.default: _flash,
    aten._flash_attention_backward.default: _flash_backward,
    aten.addmm.dtype_out: _addmm,
    aten._fused_rms_norm.default: _norm,
    aten._fused_rms_norm_backward.default: _norm_backward,
    aten._softmax.default: lambda x, dim, widen: x.softmax(dim, torch.float32 if widen else None),
    aten._softmax_backward_data.default: lambda grad, y, dim, dtype: aten._softmax_backward_data(
        grad, y, dim, y.dtype
    ).to(dtype),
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
