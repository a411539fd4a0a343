"""The `Solver` protocol, and the declaration and validation of solver settings."""

from __future__ import annotations

import math
from dataclasses import field
from numbers import Integral, Real
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from formulareg.errors import SettingError
from formulareg.solvers import get_setting_fields

if TYPE_CHECKING:
    from formulareg.estimation.problem import Problem
    from formulareg.estimation.solution import Solution
    from formulareg.type_aliases import FoldsLike


FAMILY_HELP = (
    "the response distribution: binomial (logistic regression), poisson, negative_binomial, "
    "gamma, gaussian, quasibinomial, quasipoisson or tweedie"
)
POWER_HELP = "the variance power of the tweedie family: 1 or more, and below 2 for exact zeros"
LINK_HELP = (
    "the link function, such as probit; by default logit for binomial, identity for gaussian, "
    "and otherwise log"
)


@runtime_checkable
class Solver(Protocol):
    """The protocol of a solver: a frozen dataclass of settings with a `solve` method."""

    def solve(self, problem: Problem) -> Solution:
        """Fit the model to `problem` and return the solution."""


def setting[T](default: T, help: str, *, column: bool = False) -> T:
    """Declare a solver setting, which also becomes an option of the command line and the REPL.

    Parameters
    ----------
    default : object
        The default value.
    help : str
        A one-line description for `--help`.
    column : bool
        Whether the value may be a column name, or an array with one value per row.

    Returns
    -------
    dataclasses.Field
        Annotated with the type of `default`, as the result of `dataclasses.field` is.

    Examples
    --------
    >>> fr.setting(0.9, "the shrinkage factor of the slopes").default
    0.9
    """
    return field(default=default, metadata={"help": help, "column": column})


def check_number(
    name: str, value: object, low: float = 0, high: float = math.inf, *, inclusive: bool = False
) -> None:
    """Raise `SettingError` unless `value` is a finite number between `low` and `high`.

    The bounds themselves are valid only if `inclusive`. `name` labels the value in the message.
    """
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value):
        number = float(value)
        if low < number < high or (inclusive and number in (low, high)):
            return
    if high == math.inf:
        expected = f"a number, {low:g} or more" if inclusive else "a positive number"
    else:
        expected = f"from {low:g} to {high:g}" if inclusive else f"between {low:g} and {high:g}"
    raise SettingError(f"{name} must be {expected}, not {value!r}.")


def check_integer(name: str, value: object, low: int, high: float = math.inf) -> None:
    """Raise `SettingError` unless `value` is an integer (not a bool) in [`low`, `high`]."""
    if not isinstance(value, Integral) or isinstance(value, bool) or not low <= int(value) <= high:
        range_text = f", {low} or more" if high == math.inf else f" from {low} to {high:,}"
        raise SettingError(f"{name} must be an integer{range_text}, not {value!r}.")


def check_boolean(name: str, value: object) -> None:
    """Raise `SettingError` unless `value` is a Python or NumPy boolean."""
    if not isinstance(value, bool | np.bool_):
        raise SettingError(f"{name} must be true or false, not {value!r}.")


def check_folds(folds: FoldsLike, seed: object) -> None:
    """Raise `SettingError` unless `folds` and `seed` are valid cross-validation settings.

    `folds` is a count of at least 2, or fold labels as a column name or an array. Labels leave
    nothing to randomize, so `seed` must then be 0.
    """
    check_integer("seed", seed, 0)
    if not isinstance(folds, str) and np.ndim(folds) == 0:
        check_integer("folds", folds, 2)
    elif seed:
        raise SettingError(
            f"seed={seed} has no effect when folds gives a label for each row. Omit seed."
        )


def get_tuning_defaults(solver: object) -> dict[str, object]:
    """Return the defaults, by name, of the settings that only control cross-validation."""
    return {
        name: setting_field.default
        for name, setting_field in get_setting_fields(solver).items()
        if name in ("folds", "seed", "rule")
    }


def find_nondefault_tuning_settings(solver: object) -> list[str]:
    """Return the names of the cross-validation settings that differ from their defaults."""
    setting_values = (
        (name, getattr(solver, name), default_value)
        for name, default_value in get_tuning_defaults(solver).items()
    )
    return [name for name, value, default in setting_values if np.ndim(value) or value != default]


def check_no_tuning_settings(solver: object, fixed_setting: str) -> None:
    """Raise `SettingError` if `solver` has a nondefault cross-validation setting.

    Call it when `fixed_setting`, the hyperparameter that cross-validation would select, is given.
    """
    if names := find_nondefault_tuning_settings(solver):
        raise SettingError(
            f"{names[0]} applies only when {fixed_setting} is selected by cross-validation. Give "
            "only one of the two."
        )
