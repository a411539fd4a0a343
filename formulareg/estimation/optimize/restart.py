"""A second run of an optimizer, for an objective that can have several local minima."""

from collections.abc import Callable

from formulareg.errors import FormulaRegError

_MIN_IMPROVEMENT = 1e-6  # a smaller difference in the deviance is convergence error


def select_better_fit[T](
    first_fit: T, run_restart: Callable[[], T], get_deviance: Callable[[T], float]
) -> T:
    """Return the result of `run_restart` if it succeeds with a lower deviance, else `first_fit`."""
    try:
        second_fit = run_restart()
    except FormulaRegError:
        return first_fit
    is_better = get_deviance(second_fit) < get_deviance(first_fit) - _MIN_IMPROVEMENT
    return second_fit if is_better else first_fit
