"""The choice of a solver from the formula, where the user names none."""

from collections.abc import Collection, Mapping

from formulareg.formula.parser import convert_formulaic_formula, parse_formula
from formulareg.formula.terms import SMOOTH_FUNCTIONS, iter_grouping_sides
from formulareg.formula.tree import Call
from formulareg.solvers import get_setting_fields, load_solver_class
from formulareg.solvers.settings import Solver
from formulareg.type_aliases import Environment, FormulaLike


def choose_solver(
    formula: FormulaLike, setting_names: Collection[str] = (), env: Environment | None = None
) -> str:
    """Return "gam" for a smooth, else "mixed" for a random-effects term, else "glm" or "ols".

    It is "glm" if `setting_names` has "family". A function that `env` redefines is not a smooth.
    """
    predictors = parse_formula(convert_formulaic_formula(formula)).predictors
    namespace = env if isinstance(env, Mapping) else {}  # binding rejects any other `env`
    if any(
        isinstance(node, Call)
        and node.function in SMOOTH_FUNCTIONS
        and not callable(namespace.get(node.function))
        for node in predictors.iter_nodes()
    ):
        return "gam"
    if any(iter_grouping_sides(predictors)):
        return "mixed"
    return "glm" if "family" in setting_names else "ols"


def resolve_solver[T](solver: T, formula: FormulaLike, env: Environment | None = None) -> T | str:
    """Return "mixed" if `solver` is "glm" and `formula` is that of a mixed model, else `solver`."""
    is_glm = isinstance(solver, str) and solver.lower() == "glm"
    return "mixed" if is_glm and choose_solver(formula, (), env) == "mixed" else solver


def select_shared_settings(solver: Solver, new_solver_name: str) -> dict[str, object]:
    """Return the nondefault settings of `solver` that the new solver also has."""
    new_fields = get_setting_fields(load_solver_class(new_solver_name))
    return {
        name: value
        for name, field in get_setting_fields(solver).items()
        if name in new_fields and (value := getattr(solver, name)) is not field.default
    }
