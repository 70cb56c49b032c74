"""Choosing a kernel: one that applies, and is seen to give the reference's outputs and gradients.

That is the first such candidate, or on a GPU the fastest, where the operation has a workload to time them on. Kernels
round differently, so such a pick must not change from one run to the next. It is timed once and kept in the machine's
cache. A job's ranks share their picks, and a run stores them for its resume.
"""

import contextlib
import functools
import hashlib
import json
import pkgutil
import statistics
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import attrs
import torch
from filelock import FileLock
from torch import Tensor
from torch.utils import _pytree as pytree

from fstep import extras
from fstep.core.rng import Key
from fstep.kernels.backends import Override, true_fp32
from fstep.storage.files import cache_home

T = TypeVar("T")
Function = Callable[..., Any]
Work = Callable[[], object]

_REFERENCE = "reference"
HALF = (torch.bfloat16, torch.float16)
ON_CPU = (torch.float32, torch.bfloat16)
"""The dtypes that a CPU multiplies fast."""
_TOLERANCES = {torch.bfloat16: 3e-2, torch.float16: 1e-2, torch.float32: 2e-3}  # of each tensor's norm
_IN_THE_CUDA_EXTRA = ("liger_kernel", "fla")
_MARGIN = 1.05  # a later contender must win by more than the noise, so that cards of one kind pick alike
_TIMINGS = 5
_HEAD_START = 2**25  # cycles, or about 20 ms, that the device waits while the host queues the work

CHOICES: dict[tuple["Op", "Shapes"], "Choice"] = {}
"""The choices that this process has made."""
PICKS: dict[str, str] = {}
"""The winner of each timed contest that this process uses."""
_refused: set[tuple[str, str]] = set()  # the names of an operation and of a candidate
_settings = {"timed": True}
untimed = Override(lambda: _settings["timed"], lambda timed: _settings.update(timed=timed), False)
"""Pick the first contender that runs, since a timing may pick another on the next machine."""


class Shapes(NamedTuple):
    """All that the choice depends on."""

    device: torch.device
    dtype: torch.dtype
    """The dtype of the matmuls."""
    sizes: Any = None
    """The operation's own record of widths and options. It never holds the number of tokens."""

    @classmethod
    def of(cls, x: Tensor, sizes: Any = None) -> "Shapes":
        """For a call on `x`, under the autocast that is in force."""
        return cls(x.device, matmul_dtype(x), sizes)

    def random(self, *shape: int, dtype: torch.dtype | None = None, name: str = "", scale: float = 1.0) -> Tensor:
        """An input for an example, whose gradient is compared. `name` tells apart those of one shape."""
        drawn = scale * torch.randn(shape, generator=Key(0).fold(name, *shape).generator())
        return drawn.to(self.device, dtype or self.dtype).requires_grad_()


@attrs.frozen
class Candidate:
    """A kernel that may run an operation, on a type of device and in some dtypes, at the sizes that it `takes`."""

    name: str
    source: str
    """"module:function". It is imported only where it applies."""
    device: str
    dtypes: tuple[torch.dtype, ...]
    takes: Callable[[Any], bool] = lambda sizes: True
    runs_on: Callable[[torch.device], bool] = lambda device: True

    def applies(self, shapes: Shapes) -> bool:
        if shapes.device.type != self.device or shapes.dtype not in self.dtypes:
            return False
        return self.takes(shapes.sizes) and self.runs_on(shapes.device)


@attrs.frozen(eq=False)
class Op:
    """An operation: its plain `reference`, and the faster candidates in order of preference."""

    name: str
    reference: Function
    example: Callable[[Shapes], tuple[Any, ...]]
    """Arguments on which a candidate is compared with the reference."""
    candidates: tuple[Candidate, ...]
    workload: Callable[[Shapes], list[tuple[Any, ...]]] | None = None
    """The arguments of some calls, of a size that training has, on which a GPU's candidates are timed."""


class Choice(NamedTuple):
    name: str
    function: Function
    error: float = 0.0
    """The largest relative difference from the reference, in an output or a gradient."""


def choose(op: Op, shapes: Shapes) -> Function:
    """The kernel for such calls. It is `op.reference` where no other applies and passes."""
    choice = CHOICES.get((op, shapes)) or CHOICES.setdefault((op, shapes), prove(op, shapes))
    return choice.function


def fast(op: Op, shapes: Shapes) -> Function | None:
    """Like `choose`, but None in place of the reference, for a caller that has a fallback of its own."""
    function = choose(op, shapes)
    return None if function is op.reference else function


def prove(op: Op, shapes: Shapes) -> Choice:
    """What `choose` would give, without counting it as in use."""
    reference = Choice(_REFERENCE, op.reference)
    passing = proven(op, shapes)
    if op.workload is None or shapes.device.type != "cuda":
        return next(passing, reference)
    contenders = {choice.name: choice for choice in passing}
    if len(contenders) < 2:
        return next(iter(contenders.values()), reference)
    return contenders[_on_new_thread(shapes.device, _fastest_candidate, op, contenders, shapes)]


def proven(op: Op, shapes: Shapes) -> Iterator[Choice]:
    """The candidates that apply and pass, in order. Each that fails gives one warning."""
    for candidate in op.candidates:
        if not candidate.applies(shapes) or (op.name, candidate.name) in _refused:
            continue
        try:
            function = pkgutil.resolve_name(candidate.source)
            error = _on_new_thread(shapes.device, difference, op, function, shapes)
            if error <= _TOLERANCES[shapes.dtype]:
                yield Choice(candidate.name, function, error)
                continue
            problem = f"The {candidate.name} kernel for {op.name} is not used: it is {error:.0%} off the reference."
        except torch.OutOfMemoryError:
            raise
        except ModuleNotFoundError as missing:
            module = (missing.name or candidate.name).partition(".")[0]
            problem = f"{module} is not installed, so slower kernels run. To install it: pip install {module}"
            if module in _IN_THE_CUDA_EXTRA:
                problem = extras.needs("A slower kernel runs, since the fastest", "cuda")
        except Exception as failure:  # a compiler's errors have no common class
            cause = (str(failure).strip().splitlines() or [type(failure).__name__])[-1]
            problem = f"The {candidate.name} kernel for {op.name} is not used: {cause:.200}"
        _refused.add((op.name, candidate.name))
        warnings.warn(problem, stacklevel=1)


@true_fp32()
def difference(op: Op, function: Function, shapes: Shapes) -> float:
    """The largest relative difference between `function` and the reference in fp32, on the operation's example."""

    def to_fp32(x: Tensor) -> Tensor:
        return x.detach().float().requires_grad_(x.requires_grad) if x.is_floating_point() else x

    with autocast(shapes.device, shapes.dtype):
        arguments = op.example(shapes)
        outputs = function(*arguments)
    in_fp32 = pytree.tree_map_only(Tensor, to_fp32, op.example(shapes))
    actual = _with_gradients(outputs, arguments)
    expected = _with_gradients(op.reference(*in_fp32), in_fp32)
    pairs = [(a.float(), b.float()) for a, b in zip(actual, expected, strict=True)]
    errors = [(a - b).norm() / b.norm().clamp(min=1e-20) for a, b in pairs]
    return float(torch.stack(errors).detach().nan_to_num(torch.inf).max())


def _with_gradients(outputs: Any, arguments: Any) -> list[Tensor]:
    outputs = pytree.tree_leaves(outputs)
    roots = [y for y in outputs if y.requires_grad]
    values = [y.detach().clone() for y in outputs]
    upstream = [torch.randn(y.shape, generator=Key(1).fold(n).generator()).to(y) for n, y in enumerate(roots)]
    return [*values, *_gradients(roots, arguments, upstream)]


def _gradients(roots: list[Tensor], arguments: Any, upstream: list[Tensor]) -> tuple[Tensor, ...]:
    inputs = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor) and x.requires_grad]
    # The backward of a proof may be asked for from within another backward, which holds the device's own thread.
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(roots, inputs, upstream) if inputs else ()


def _on_new_thread(device: torch.device, function: Callable[..., T], *args: Any) -> T:
    """Call `function` out of reach of the caller's autocast, gradient mode and hooks on saved tensors."""

    def on_device() -> T:
        # A new thread starts on the first GPU, and Liger launches on the current one.
        with torch.cuda.device(device if device.type == "cuda" else -1):
            return function(*args)

    with ThreadPoolExecutor(1, "fstep-kernel") as thread:
        return thread.submit(on_device).result()


def _fastest_candidate(op: Op, contenders: Mapping[str, Choice], shapes: Shapes) -> str:
    def run(function: Function, calls: list[tuple[Any, ...]]) -> None:
        for arguments in calls:
            output = function(*arguments)
            _gradients([output], arguments, [output.detach()])

    def works() -> dict[str, Work]:
        assert op.workload
        calls = op.workload(shapes)
        return {name: functools.partial(run, choice.function, calls) for name, choice in contenders.items()}

    return fastest(shapes.device, f"{op.name}, {shapes.dtype}, {shapes.sizes}", list(contenders), works)


def fastest(device: torch.device, what: str, names: list[str], works: Callable[[], Mapping[str, Work]]) -> str:
    """Return the one of `names` that is fastest at `what` on this kind of card.

    `works` gives each contender's work, and is called only if nothing is known. It may leave out any that cannot run.
    """
    contest = f"{torch.cuda.get_device_name(device)}: {what}"
    if PICKS.get(contest) not in names:
        timed = functools.partial(_cached, [contest, names], lambda: _winner(device, works()))
        PICKS[contest] = timed() if _settings["timed"] else next(iter(works()))
    return PICKS[contest]


def milliseconds(work: Work) -> float:
    """The median time of `work` on the current device, however slowly the host launches it."""
    work()
    times = []
    for _ in range(_TIMINGS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(_HEAD_START)  # noqa: SLF001
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times))


def _winner(device: torch.device, works: Mapping[str, Work]) -> str:
    with torch.cuda.device(device):
        times = {name: milliseconds(work) for name, work in works.items()}
    return next(name for name, time in times.items() if time <= _MARGIN * min(times.values()))


def _cached(question: object, answer: Callable[[], str]) -> str:
    """Look the answer up in the machine's cache, or else add it. One process answers, and the others wait for it."""
    sources = [file.read_text() for file in sorted(Path(__file__).with_name("cuda").glob("*.py"))]
    digest = hashlib.sha256(json.dumps([question, torch.__version__, sources]).encode()).hexdigest()
    file = cache_home() / "kernels" / digest
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # without a cache, each process times for itself
            file.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(file.with_suffix(".lock")))
            if name := file.read_text():
                return name
        name = answer()
        with contextlib.suppress(OSError):
            file.write_text(name)
        return name


def agree(all_gather: Callable[[Any], Iterable[Any]]) -> None:
    """Make all ranks round alike: give up each kernel that any has refused, and take the first one's timed picks.

    Every rank must call it.
    """
    refusals, picks = zip(*all_gather([sorted(_refused), PICKS]), strict=True)
    others = {(op, name) for refused in refusals for op, name in refused} - _refused
    _refused.update(others)
    _choose_again([key for key, choice in CHOICES.items() if (key[0].name, choice.name) in others])
    adopt({contest: name for of_rank in reversed(picks) for contest, name in of_rank.items()})


def adopt(picks: Mapping[str, str]) -> None:
    """Take these picks, such as a stopped run's, in place of timing the kernels."""
    changed = any(PICKS.get(contest, name) != name for contest, name in picks.items())
    PICKS.update(picks)
    if changed:
        _choose_again([key for key in CHOICES if key[0].workload])


def _choose_again(keys: list[tuple[Op, Shapes]]) -> None:
    for op, shapes in keys:
        del CHOICES[op, shapes]
        choose(op, shapes)


def in_use(device: torch.device, dtype: torch.dtype) -> dict[str, list[str]]:
    """The operations that each chosen kernel runs, by its name. The references are left out."""
    operations: dict[str, set[str]] = {}
    for (op, shapes), choice in list(CHOICES.items()):
        if (shapes.device.type, shapes.dtype) == (device.type, dtype) and choice.name != _REFERENCE:
            operations.setdefault(choice.name, set()).add(op.name)
    return {name: sorted(ops) for name, ops in sorted(operations.items())}


def picks_for(device: torch.device) -> dict[str, str]:
    """The picks that apply to this device."""
    if device.type != "cuda":
        return {}
    card = torch.cuda.get_device_name(device)
    return {contest: name for contest, name in sorted(PICKS.items()) if contest.startswith(f"{card}: ")}


def matmul_dtype(x: Tensor) -> torch.dtype:
    """The dtype in which `x` would be multiplied, under the autocast that is in force."""
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def cast(x: Tensor) -> Tensor:
    """`x` in the dtype of its matmuls."""
    return x.to(matmul_dtype(x))


def autocast(device: torch.device, dtype: torch.dtype, cache: bool = True) -> torch.autocast:
    """Within this, matmuls on `device` are in `dtype`."""
    return torch.autocast(device.type, dtype if dtype in HALF else None, dtype in HALF, cache_enabled=cache)
