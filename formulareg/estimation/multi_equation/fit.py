"""The maximum likelihood fit of a model with several equations, and its restricted refits."""

from __future__ import annotations

from dataclasses import replace
from itertools import compress

import numpy as np

from formulareg.advice import format_option_advice
from formulareg.errors import DataError
from formulareg.estimation.covariance.linearized_solution import add_classical_covariance
from formulareg.estimation.least_squares.solve import solve_least_squares
from formulareg.estimation.multi_equation.basis import EquationBasis
from formulareg.estimation.multi_equation.likelihood import Optimum, maximize_likelihood
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.optimize.restart import select_better_fit
from formulareg.estimation.problem import Problem
from formulareg.families.excess_zeros import ZeroInflated
from formulareg.families.multi_equation import MultiEquationFamily
from formulareg.messages import format_list
from formulareg.type_aliases import FloatArray

MAX_PARAMETERS = 3000
# A zero part is fitted from a second start if a coordinate has a larger standard error than this.
_MAX_UNIMODAL_ERROR = 0.5
_RESTART_LOG_ODDS = -2.0  # of a structural zero


def fit_equations(problem: Problem, family: MultiEquationFamily) -> MultiEquationSolution:
    """Fit `problem` by maximum likelihood, with the inverse observed information as covariance.

    Raises `DataError` if the response is invalid or there are over `MAX_PARAMETERS` parameters.
    """
    design, model_spec = problem.design, problem.design.model_spec
    family = family.bind_model(model_spec)
    parameter_count = len(family.constant_labels) + sum(
        model_spec.parts[equation.part_index].column_count + 1 for equation in family.equations
    )
    if parameter_count > MAX_PARAMETERS:
        raise DataError(
            f"This {family.name} model has {parameter_count:,} parameters; the limit is "
            f"{MAX_PARAMETERS:,}. Merge rare levels with lump(), or use fewer terms."
        )
    totals = design.reduce_without_columns(family.sum_responses)
    family, notes = family.adapt_to_responses(totals)
    if empty_levels := getattr(model_spec.response_type, "empty_levels", ()):
        notes.append(
            f"No row has the response {format_list(map(repr, empty_levels))}, so the model omits it."
        )
    part_fits = tuple(
        add_classical_covariance(
            solve_least_squares(Problem(replace(design, model_spec=part), problem.solver_name))
        )
        for part in model_spec.parts
    )
    basis = EquationBasis(family, part_fits)
    start = basis.build_coordinates(*family.compute_starting_values(totals))
    optimum = maximize_likelihood(problem, basis, start)
    if isinstance(family, ZeroInflated):
        optimum = _restart_zero_part(problem, basis, totals, optimum)
    solution = MultiEquationSolution(
        family=family,
        part_fits=part_fits,
        degenerate_directions=np.zeros((len(start), 0)),
        **optimum._asdict(),
    )
    notes += part_fits[0].alias_notes
    notes += [f"In the zero part, {note}" for fit in part_fits[1:] for note in fit.alias_notes]
    return replace(solution, notes=(*notes, *_describe_limits(problem, solution)))


def _restart_zero_part(
    problem: Problem, basis: EquationBasis, totals: FloatArray, optimum: Optimum
) -> Optimum:
    """Return the better of `optimum` and, if its zero part is imprecise, a fit from a second start.

    A mixture's likelihood can have several maxima. The second start has few structural zeros and
    no slopes. Starts with large slopes are avoided: in small samples they often reach a limit that
    separates one or two zeros, and has no finite estimates.
    """
    variances = optimum.covariance.diagonal()[basis.coordinate_slices[1]]
    if variances.max(initial=0) <= _MAX_UNIMODAL_ERROR**2:
        return optimum
    (count_intercept, _), constants = basis.family.compute_starting_values(totals)
    start = basis.build_coordinates(np.array([count_intercept, _RESTART_LOG_ODDS]), constants)
    return select_better_fit(
        optimum, lambda: maximize_likelihood(problem, basis, start), lambda fit: -2 * fit.llf
    )


def _describe_limits(problem: Problem, solution: MultiEquationSolution) -> list[str]:
    """Return the notes on the parameters that have no finite estimate."""
    family, notes = solution.family, []
    labels = solution.list_parameter_labels(problem.design.model_spec)
    is_unexplained = solution.unbounded_mask.copy()
    slices = solution.basis.parameter_slices
    if family.is_count and is_unexplained[slices[-1]].any() and solution.constants[0] > 0:
        is_unexplained[slices[-1]] = False
        notes.append(
            "The counts are not overdispersed, so theta is infinite. Use "
            f"{format_option_advice(family='poisson')}."
        )
    if isinstance(family, ZeroInflated) and is_unexplained[slices[1]].any():
        log_odds = problem.reduce(lambda block: [solution.evaluate_equations(block)[1].max()])
        if max(log_odds) < -12:
            is_unexplained[slices[1]] = False
            notes.append(
                "The probability of a structural zero goes to 0, so the zero part has no finite "
                "coefficients. There are no excess zeros: omit zero_inflation."
            )
    if names := list(compress(labels, is_unexplained)):
        verb_phrase = (
            "has no finite estimate, and is"
            if len(names) == 1
            else "have no finite estimates, and are"
        )
        notes.append(
            "Separation: a fitted probability is 0 or 1 in some rows. "
            f"{format_list(map(str, names))} {verb_phrase} NaN."
        )
    return notes


def maximize_restricted(
    problem: Problem,
    solution: MultiEquationSolution,
    restrictions: FloatArray,
    values: FloatArray | None = None,
) -> float:
    """Return the largest log-likelihood for which `restrictions` @ parameters equals `values`.

    The restrictions, of shape (k, n_parameters), are estimable and independent. Without `values`
    they are zero, and must not involve the intercepts of the model without slopes.
    """
    basis, loadings = solution.basis, restrictions @ solution.basis.loadings
    scales = np.linalg.norm(loadings, axis=1)
    loadings /= scales[:, None]
    start = _compute_null_start(problem, basis) if values is None else solution.coordinates
    deviations = (0 if values is None else values / scales) - loadings @ start
    start = start + np.linalg.lstsq(loadings, deviations)[0]
    directions = np.linalg.qr(loadings.T, mode="complete").Q[:, len(loadings) :]
    guess = None
    if not solution.is_robust and not solution.flat_directions.size:
        # The restricted maximum of the quadratic approximation saves several iterations.
        products = solution.covariance @ loadings.T
        deviations = loadings @ (start - solution.coordinates)
        guess = solution.coordinates + products @ np.linalg.solve(loadings @ products, deviations)
        guess = start + directions @ ((guess - start) @ directions)
    return maximize_likelihood(problem, basis, start, directions, guess).llf


def compute_null_llf(problem: Problem, solution: MultiEquationSolution) -> float:
    """Return the log-likelihood of the model of `solution` without slopes."""
    if not solution.df_model:
        return solution.llf
    part_fits = (
        replace(fit, inverse_cholesky=fit.inverse_cholesky[:, :0]) for fit in solution.part_fits
    )
    basis = EquationBasis(solution.family, tuple(part_fits))
    return maximize_likelihood(problem, basis, _compute_null_start(problem, basis)).llf


def _compute_null_start(problem: Problem, basis: EquationBasis) -> FloatArray:
    totals = problem.design.reduce_without_columns(basis.family.sum_responses)
    return basis.build_coordinates(*basis.family.compute_starting_values(totals))
