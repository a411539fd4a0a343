"""The fitting pipeline: bind a formula to its data, run the solver, and build a `Fit`."""

from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial

import numpy as np

from formulareg.data.sources.base import Source
from formulareg.design.bound_formula import BoundFormula
from formulareg.design.design import Design
from formulareg.design.row_options import RowOptions
from formulareg.design.rows.row_filter import LARGE_BATCH_ROWS
from formulareg.errors import FormulaRegError
from formulareg.estimation.covariance.sample_size import SampleSize
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear, Solution
from formulareg.families.categorical import CategoricalFamily
from formulareg.model.absent_levels import mark_absent_levels
from formulareg.model.fit import Fit, TrainingContext
from formulareg.model.fixed_effects import attach_fixed_effects, check_rows_per_level
from formulareg.runtime.threads import limit_blas_threads
from formulareg.solvers import get_setting_fields, get_solver_name
from formulareg.solvers.declarations import (
    check_accepted_terms,
    get_accepted_responses,
    get_family_class,
    get_zero_formula,
)
from formulareg.solvers.settings import Solver
from formulareg.type_aliases import Environment, FormulaLike, RowValues
lazy from formulareg.model.by_groups import fit_by_group
lazy from formulareg.model.grouped_fit import GroupedFit

# Design widths at which `_limit_blas_threads` changes its policy.
_MAX_NARROW_COLUMNS = 30
_MIN_WIDE_COLUMNS = 500


def bind_formula(
    formula: FormulaLike,
    source: Source,
    solver: Solver,
    options: RowOptions,
    keys: dict[str, RowValues | None],
    env: Environment | None,
) -> BoundFormula:
    """Bind `formula` to the columns of `source`, and validate it for `solver`.

    `keys` maps names to additional columns to read, to which the solver's column-valued settings
    (such as `cluster`) are added. `env` resolves names that are not columns. Raises `FormulaError`
    if the response is missing, or a smooth term or the fixed-effects part is invalid.
    """
    for name, field in get_setting_fields(solver).items():
        value = getattr(solver, name)
        is_column_setting = value is not None and field.metadata.get("column")
        if is_column_setting and (isinstance(value, str) or np.ndim(value)):
            keys = keys | {name: value}
    bound_formula = BoundFormula.from_formula(
        formula,
        source,
        options,
        keys,
        env,
        allow_unencoded_terms=True,
        zero_formula=get_zero_formula(solver),
    )
    if (parsed := bound_formula.terms.formula).response is None:
        raise parsed.build_error(
            "The formula has no response.",
            parsed.predictors,
            "Write it to the left of the ~, as in y ~ x.",
        )
    check_accepted_terms(bound_formula, solver)
    family = get_family_class(solver)
    if issubclass(family, CategoricalFamily):
        is_tabulated = options.weights is not None
        accepted_responses = get_accepted_responses(solver)
        return replace(
            bound_formula, accepted_responses=accepted_responses, allow_saturation=is_tabulated
        )
    if not (family.has_trials or family.is_count):
        return bound_formula
    has_trials = options.weights is not None or getattr(parsed.response, "function", "") == "cbind"
    return replace(
        bound_formula,
        accepted_responses=get_accepted_responses(solver),
        allow_saturation=not family.has_dispersion
        and (has_trials if family.has_trials else not family.auxiliary_parameters),
    )


def fit_model(training: TrainingContext, strict: bool = True) -> Fit:
    """Run the solver of `training` on its design, once per group with `by=`, and return the fit.

    Pass `strict=False` for a cross-validation fold, to skip `check_rows_per_level`.
    """
    training = training.scale_survey_weights()
    bound_formula, design, solver = training.bound_formula, training.design, training.solver
    method, notes = get_solver_name(solver), design.build_notes()
    fit_class: type[Fit] = Fit
    solution: Solution
    if design.model_spec.by_groups:
        solution = fit_by_group(training, partial(fit_model, strict=strict))
        fit_class, nobs = GroupedFit, int(solution.observation_counts.sum())
    else:
        if design.model_spec.absorbed_effects and strict:
            check_rows_per_level(design, get_family_class(solver))
        with _limit_blas_threads(design):
            problem = Problem(design, method, is_resampled=not strict, needs_covariance=strict)
            solution, nobs = _run_solver(solver, problem)
    if training.search is not None:
        notes.append(training.search.note)
    settings = {name: getattr(solver, name) for name in get_setting_fields(solver)}
    settings |= bound_formula.keys
    return fit_class(
        design.model_spec,
        solution,
        method,
        nobs,
        tuple(notes),
        bound_formula.options,
        settings,
        training=training,
        search=training.search,
    )


def _run_solver(solver: Solver, problem: Problem) -> tuple[Solution, int]:
    """Return the solution, and the number of observations to report."""
    design, solution = problem.design, solver.solve(problem)
    if not isinstance(solution, Solution):
        raise FormulaRegError(
            f"The {problem.solver_name} solver must return a Solution, such as Linear."
        )
    if design.model_spec.absorbed_effects:
        solution = attach_fixed_effects(solution, problem)
    if design.model_spec.is_shared and isinstance(solution, Linear):
        solution = mark_absent_levels(solution, problem)
    if isinstance(solution, LeastSquaresSolution):
        return solution, SampleSize(problem, solution).nobs
    return solution, design.singletons.non_singleton_count


def _limit_blas_threads(design: Design) -> AbstractContextManager[None]:
    """Return a context manager that limits BLAS threads according to the size of `design`.

    NumPy and SciPy each bundle a BLAS. Its idle threads busy-wait, which slows down both the other
    BLAS and this package's worker threads.
    """
    column_count = design.model_spec.column_count
    if column_count <= _MAX_NARROW_COLUMNS:
        # In a narrow design, only the tall, thin products of fixed effects start BLAS threads.
        return limit_blas_threads(
            bool(design.model_spec.absorbed_effects) and design.rows.nobs > LARGE_BATCH_ROWS
        )
    # At moderate widths, SciPy's factorizations are too small to benefit from threads.
    return limit_blas_threads(column_count < _MIN_WIDE_COLUMNS, only_scipy=True)
