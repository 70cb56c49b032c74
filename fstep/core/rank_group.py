"""A group of ranks, as far as code needs it that only exchanges values. It imports no torch."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from fstep.errors import InputError
from fstep.waiting import StoppedError

T = TypeVar("T")
_ON_EVERY_RANK = "on_every_rank"


class RankGroup(NamedTuple):
    """Ranks that do one job together, such as writing a checkpoint. The default is a single process.

    Every rank of the group must make the same calls in the same order.
    """

    rank: int = 0
    size: int = 1
    all_gather: Callable[[Any], Any] = lambda value: [value]
    """Returns every rank's value, in the order of the ranks. A group that exchanges tensors concatenates them."""

    def on_first_rank(self, work: Callable[[], T]) -> T | None:
        """Run `work` on the first rank alone, while the others wait. If it raises InputError, every rank does.

        The other ranks get None.
        """
        result = None

        def keep_result() -> None:
            nonlocal result
            result = work() if self.rank == 0 else None

        self.from_each_rank(keep_result)
        return result

    def from_each_rank(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank, and return all the results, which must fit JSON.

        If it raises InputError on any rank, every rank does. A stop goes before a fault, which it may have caused.
        """
        result = raised = None
        try:
            result = work()
        except InputError as error:
            raised = error
        local_problem = raised and [not isinstance(raised, StoppedError), str(raised)]
        results, problems = zip(*self.all_gather([result, local_problem]), strict=True)
        if not any(problems):
            return list(results)
        is_fault, message = min(filter(None, problems), key=lambda problem: problem[0])
        if raised is None or local_problem != [is_fault, message]:
            raised = InputError(message) if is_fault else StoppedError(message)
        vars(raised)[_ON_EVERY_RANK] = True
        raise raised

    def from_first_rank(self, work: Callable[[], T]) -> T:
        """Run `work` as `on_first_rank` does, and give its result, which must fit JSON, to every rank."""
        result: T = self.all_gather(self.on_first_rank(work))[0]
        return result


SINGLE = RankGroup()


def is_on_every_rank(error: BaseException) -> bool:
    """Whether a group has raised this error on all its ranks at once."""
    return _ON_EVERY_RANK in vars(error)
