"""Merging of partial results computed on consecutive ranges of rows."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any, Protocol, overload


@overload
def merge_results[T](earlier: None, later: T) -> T: ...
@overload
def merge_results[T](earlier: T, later: T) -> T: ...
def merge_results(earlier: Any, later: Any) -> Any:
    """Return the merged result of two consecutive ranges of rows.

    Tuples and dicts are merged recursively by entry, None is the identity, and any other values are
    combined as `earlier + later`.
    """
    if earlier is None or later is None:
        return later if earlier is None else earlier
    if isinstance(earlier, tuple):
        return tuple(map(merge_results, earlier, later, strict=True))
    if isinstance(earlier, dict):
        return earlier | {
            key: merge_results(earlier.get(key), value) for key, value in later.items()
        }
    return earlier + later


def merge_all[T](results: Iterable[T]) -> T:
    """Merge `results` in order with `merge_results`.

    If `results` is empty the result is None, which the return type omits: a caller whose `results`
    can be empty must check for it.
    """
    total: T | None = None
    for result in results:
        total = merge_results(total, result)
    return total  # type: ignore[return-value]


class _HasSize(Protocol):
    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class TieredMerger[T: _HasSize]:
    """An accumulator for results that grow as they merge, such as sets of distinct values.

    `+` merges only results of similar size, so the total cost is O(n log n). Merging each result
    into a running total would cost O(n^2).

    Attributes
    ----------
    merge_pair : callable
        Returns the merged result of (earlier, later).
    partial_results : tuple
        The results not yet merged, in row order and in decreasing order of their `size` attribute.
    """

    merge_pair: Callable[[T, T], T]
    partial_results: tuple[T, ...]

    def __add__(self, other: TieredMerger[T]) -> TieredMerger[T]:
        partial_results = list(self.partial_results)
        for partial_result in other.partial_results:
            while partial_results and partial_results[-1].size <= 2 * partial_result.size:
                partial_result = self.merge_pair(partial_results.pop(), partial_result)
            partial_results.append(partial_result)
        return TieredMerger(self.merge_pair, tuple(partial_results))

    def merge_tiers(self) -> T:
        """Merge all of `partial_results`, from the smallest up, and return the final result."""
        return reduce(
            lambda later, earlier: self.merge_pair(earlier, later), reversed(self.partial_results)
        )
