"""Bisection: finding the rows that make a whole batch fail."""

from collections.abc import Callable, Iterator
from typing import Protocol, Self, TypeVar


class Sliceable(Protocol):
    """A batch of rows, such as a list or an Arrow record batch."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Self: ...


Rows = TypeVar("Rows", bound=Sliceable)
T = TypeVar("T")
E = TypeVar("E", bound=Exception)


def halves(rows: Rows) -> tuple[Rows, Rows]:
    """Split a batch in two. The second half has the odd row."""
    middle = len(rows) // 2
    return rows[:middle], rows[middle:]


def bisect(
    call: Callable[[Rows], T], rows: Rows, errors: type[E] | tuple[type[E], ...]
) -> Iterator[tuple[Rows, T | E]]:
    """Call with all the rows, and with each half of a batch that raises one of `errors`.

    Yields, in order, each batch with its result, and each row that fails alone with its error.
    """
    outcome: T | E
    try:
        outcome = call(rows)
    except errors as error:
        # A traceback would keep the failed call's memory, also on a GPU.
        outcome = error.with_traceback(None)
        outcome.__context__ = outcome.__cause__ = None
    if isinstance(outcome, errors) and len(rows) > 1:
        for half in halves(rows):
            yield from bisect(call, half, errors)
    else:
        yield rows, outcome
