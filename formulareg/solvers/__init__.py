"""The solvers, one module or package per method, and the registry that finds them by name.

Plug-in solvers are registered in the `formulareg.solvers` entry-point group.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from pkgutil import resolve_name
from types import MappingProxyType
from typing import TYPE_CHECKING
lazy from importlib.metadata import entry_points

from formulareg.errors import SettingError
from formulareg.messages import format_list, format_suggestion
from formulareg.migration_hints import SOLVER_HINTS, format_keyword_hint

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from formulareg.solvers.settings import Solver

# Paths are relative to this package. A solver is imported on first use, so that a fit does not load
# the dependencies of other solvers.
BUILT_IN_SOLVERS = {
    "ols": "ols:OLS",
    "glm": "glm:GLM",
    "gam": "additive.gam:GAM",
    "mixed": "mixed:Mixed",
    "ridge": "shrinkage.ridge:Ridge",
    "lasso": "shrinkage.lasso:Lasso",
    "stagewise": "shrinkage.stagewise:Stagewise",
    "pcr": "shrinkage.pcr:PCR",
    "pls": "shrinkage.pls:PLS",
    "stepwise": "selection.stepwise:Stepwise",
    "best_subset": "selection.best_subset:BestSubset",
    "lwlr": "local.lwlr:LWLR",
    "lattice": "lattices.lattice:Lattice",
    "lad": "robust.lad:LAD",
    "huber": "robust.huber:Huber",
    "minimax": "robust.minimax:Minimax",
    "gd": "gradient_descent:GD",
    "grid": "grid_search:Grid",
}
_SOLVER_NAME_BY_PATH = {
    f"{__name__}.{class_path}": name for name, class_path in BUILT_IN_SOLVERS.items()
}
_resolve_name_cached: Callable[[str], type[Solver]] = cache(resolve_name)


def _find_entry_points() -> dict[str, EntryPoint]:
    return {
        entry_point.name: entry_point for entry_point in entry_points(group="formulareg.solvers")
    }


def list_solver_names() -> list[str]:
    """Return the names of the built-in solvers, then those of installed plug-ins."""
    return list(dict.fromkeys([*BUILT_IN_SOLVERS, *_find_entry_points()]))


def load_solver_class(name: str) -> type[Solver]:
    """Import and return the solver class `name`, or raise `SettingError` if it is unknown.

    Built-in names are case-insensitive and take precedence over plug-ins.
    """
    if name.lower() in BUILT_IN_SOLVERS:
        return _resolve_name_cached(f"{__name__}.{BUILT_IN_SOLVERS[name.lower()]}")
    if entry_point := _find_entry_points().get(name):
        solver_class: type[Solver] = entry_point.load()
        return solver_class
    hint = SOLVER_HINTS.get(name.lower()) or format_suggestion(name, list_solver_names())
    raise SettingError(f"Unknown solver {name!r}. {hint}")


def get_setting_fields(solver: object) -> Mapping[str, dataclasses.Field[object]]:
    """Return the `init` fields of a solver class or instance by name; empty if not a dataclass."""
    return _get_init_fields(solver if isinstance(solver, type) else type(solver))


@lru_cache(128)
def _get_init_fields(cls: type) -> Mapping[str, dataclasses.Field[object]]:
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    return MappingProxyType({field.name: field for field in fields if field.init})


def get_solver_name(solver: object) -> str:
    """Return the registered name of a built-in solver, or else its class name in lowercase."""
    cls = solver if isinstance(solver, type) else type(solver)
    return _SOLVER_NAME_BY_PATH.get(f"{cls.__module__}:{cls.__name__}", cls.__name__.lower())


def make_solver(solver: str | type[Solver] | Solver, settings: Mapping[str, object]) -> Solver:
    """Return a solver instance from a name, a class or an instance, with `settings` applied.

    Raises `SettingError` if `solver` is unknown or has no `solve` method, or if a setting is
    unknown or invalid.
    """
    solver = load_solver_class(solver) if isinstance(solver, str) else solver
    if not callable(getattr(solver, "solve", None)):
        raise SettingError(
            f"solver must be a name or an object with a solve method, not {solver!r}."
        )
    for name in settings:
        if name not in (setting_fields := get_setting_fields(solver)):
            hint = _format_setting_hint(name) or format_keyword_hint(name, setting_fields)
            raise SettingError(
                f"The {get_solver_name(solver)} solver has no setting {name!r}. {hint}"
            )
    if isinstance(solver, type):
        return solver(**settings)
    # Only a dataclass has setting fields, so the check above rules out any other `solver`.
    return dataclasses.replace(solver, **settings) if settings else solver  # type: ignore[type-var]


def with_classical_covariance(solver: Solver) -> Solver:
    """Return `solver` with nonrobust standard errors, for refits that need only the estimates."""
    classical_settings = {"cov_type": "nonrobust", "cluster": None, "maxlags": None}
    return make_solver(
        solver,
        {
            name: classical_settings[name]
            for name in classical_settings.keys() & get_setting_fields(solver)
        },
    )


def _format_setting_hint(setting_name: str) -> str:
    """Return a sentence naming the built-in solvers that have `setting_name`, or "" if none do."""
    if setting_name in ("zero_inflation", "hurdle"):
        return (
            "It is a setting of glm, for the poisson or negative_binomial family without a "
            "penalty, term selection, smooth terms or random effects."
        )
    solver_names = [
        name
        for name in BUILT_IN_SOLVERS
        if setting_name in get_setting_fields(load_solver_class(name))
    ]
    return f"It is a setting of {format_list(solver_names)}." if solver_names else ""
