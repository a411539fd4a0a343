"""Bootstrap standard errors and percentile intervals for coefficients.

Rows, blocks of rows or clusters are drawn with replacement. Every draw reuses the encoding of the
full data, so that coefficients such as those of a spline basis are comparable across draws.
"""

from collections.abc import Callable, Sequence

import numpy as np

from formulareg.advice import format_call_advice, format_option_advice, format_refit_advice
from formulareg.design.design import Design
from formulareg.errors import DataError, FormulaRegError, NotAvailableError, SettingError
from formulareg.estimation.multi_equation.solution import MultiEquationSolution
from formulareg.estimation.problem import Problem
from formulareg.estimation.solution import Linear, Solution
from formulareg.messages import format_count
from formulareg.model.fit import Fit, TrainingContext
from formulareg.resampling.bootstrap_draws import BootstrapSampler
from formulareg.resampling.refit import FitConfig
from formulareg.resampling.reweighted_fits import ReweightedFits
from formulareg.runtime.threads import map_parallel
from formulareg.solvers import make_solver, with_classical_covariance
from formulareg.solvers.settings import Solver, check_integer, check_number
from formulareg.type_aliases import FloatArray, MaskArray

MAX_BOOTSTRAP_ELEMENTS = 100_000_000  # draws times coefficients; two float64 copies take 1.6 GB
_MIN_THREADED_ELEMENTS = 300_000  # on a smaller design, threads contend for the GIL
_MAX_FAILURE_RATE = 0.1  # the proportion of draws with no fit, or with an infinite coefficient


def bootstrap_coefficients(
    fit: Fit, draw_count: int, seed: int, alpha: float
) -> tuple[dict[str, FloatArray], list[str]]:
    """Bootstrap the coefficients of `fit`, and return `(columns, notes)`.

    `columns` maps "estimate", "se", "lower", "upper" and "selected" to arrays of shape
    (n_coefficients,). The bounds are a 1 - `alpha` percentile interval, and "selected" is the
    proportion of draws with a nonzero coefficient. Non-finite replicates are ignored.

    Raises `SettingError` if the replicates would exceed `MAX_BOOTSTRAP_ELEMENTS`, and `DataError`
    if more than 10% of the draws cannot be fitted.
    """
    check_bootstrap_settings(draw_count, seed, alpha, len(fit.coefficient_labels))
    if fit.model_spec.random_factors:
        raise NotAvailableError(
            f"The bootstrap of a {fit.method} fit resamples rows, which understates the standard "
            "errors when there are random effects. Use "
            f"{format_call_advice('conf_int')}, or the parametric bootstrap of a fit with "
            f"{format_option_advice(solver='mixed')} and bs() or ns() in place of s()."
        )
    design, solver = _prepare_procedure(fit)
    # The Bartlett kernel with L lags corresponds to overlapping blocks of L + 1 rows.
    max_lag = getattr(fit.solution, "max_lag", None) or 0
    draws_periods = getattr(fit.solution, "cov_type", None) == "DK"
    sampler = BootstrapSampler(design, 1 + max_lag, draws_periods)
    extract_coefficients = _build_extractor(fit, design)

    def fit_draw(draw_index: int) -> FloatArray | FormulaRegError:
        resampled_design = sampler.draw_sample(np.random.default_rng([seed, draw_index]))
        is_loo = (
            str(getattr(solver, "folds", "")) == "loo"
            and resampled_design.distinct_offsets is not None
        )
        settings = (
            {"folds": int(np.count_nonzero(resampled_design.multiplicities))} if is_loo else {}
        )
        try:
            solution = make_solver(solver, settings).solve(
                Problem(resampled_design, fit.method, is_resampled=True)
            )
        except FormulaRegError as error:
            return error
        return extract_coefficients(solution)

    is_small = design.nobs * (design.model_spec.column_count + 1) < _MIN_THREADED_ELEMENTS
    max_threads = 1 if is_small and fit.is_linearized else None
    results: dict[int, FloatArray | FormulaRegError] = {
        **_fit_regular_draws(fit, sampler, draw_count, seed)
    }
    other_indices = [index for index in range(draw_count) if index not in results]
    other_results = map_parallel(fit_draw, other_indices, "Bootstrapping", max_threads)
    results.update(zip(other_indices, other_results, strict=True))
    replicates, failure_notes = collect_replicates([results[index] for index in range(draw_count)])
    notes = [
        f"{format_count(len(replicates), 'bootstrap sample')} of {sampler.describe_units()}, with "
        f"{100 * (1 - alpha):g}% percentile intervals."
    ]
    if fit.search is not None:
        notes.append(fit.search.describe_resampling("bootstrap sample", fit.is_search_repeatable))
    notes += failure_notes
    is_reported = ~np.isnan(fit.coefficients)
    if (~np.isfinite(replicates) & is_reported).any():
        notes.append(
            "Each coefficient's results exclude the bootstrap samples in which it is not "
            "estimable, such as those without a rare level."
        )
    notes += mask_unbounded_columns(replicates, is_reported)
    if fit.solution.is_bias_corrected:
        # Repeated rows carry no new information on a level, so the draws are undercorrected.
        replicates += fit.coefficients - np.ma.masked_invalid(replicates).mean(axis=0).filled(0)
        notes.append("The samples are centered on the bias-corrected estimates.")
    if design.time is not None and sampler.draws_single_rows:
        notes.append(
            "The rows are resampled as independent observations. For a block bootstrap, refit "
            f"with {format_refit_advice(cov_type='HAC')}."
        )
    return summarize_draws(fit.coefficients, replicates, alpha), notes


def _fit_regular_draws(
    fit: Fit, sampler: BootstrapSampler, draw_count: int, seed: int
) -> dict[int, FloatArray]:
    """Return the coefficients of the draws that `ReweightedFits` can fit, by draw index."""
    if (refits := ReweightedFits.from_fit(fit, sampler.design)) is None:
        return {}

    def get_frequencies(indices: range) -> FloatArray:
        generators = (np.random.default_rng([seed, index]) for index in indices)
        return np.array([sampler.draw_frequencies(rng, refits.block) for rng in generators], float)

    changes = refits.fit_batches(get_frequencies, draw_count, "Bootstrapping")
    coefficients = refits.compute_parameters(changes)[:, fit.coefficient_indices]
    is_regular = ~np.isnan(changes).any(axis=1)
    return {index: coefficients[index] for index in np.flatnonzero(is_regular).tolist()}


def check_bootstrap_settings(
    draw_count: int, seed: int, alpha: float, coefficient_count: int
) -> None:
    """Raise `SettingError` if a setting is invalid, or the replicates would not fit in memory."""
    check_integer("draws", draw_count, 2, 1_000_000)
    check_integer("seed", seed, 0)
    check_number("alpha", alpha, 0, 1)
    if draw_count * coefficient_count > MAX_BOOTSTRAP_ELEMENTS:
        raise SettingError(
            f"{draw_count:,} draws of {coefficient_count:,} coefficients exceed the limit of "
            f"{MAX_BOOTSTRAP_ELEMENTS:,} values. Reduce draws to "
            f"{MAX_BOOTSTRAP_ELEMENTS // coefficient_count:,}."
        )


def collect_replicates(
    results: Sequence[FloatArray | FormulaRegError],
) -> tuple[FloatArray, list[str]]:
    """Return the successful `results` as rows, and a note if any failed.

    Raises `DataError` if more than 10% failed.
    """
    draw_count = len(results)
    failures = [result for result in results if isinstance(result, FormulaRegError)]
    if len(failures) > _MAX_FAILURE_RATE * draw_count:
        raise DataError(
            f"The fit failed in {len(failures):,} of {draw_count:,} bootstrap samples. The first "
            f"error: {failures[0]}"
        )
    replicates = np.array([result for result in results if isinstance(result, np.ndarray)])
    notes = []
    if failures:
        notes.append(
            f"Excluded {format_count(len(failures), 'bootstrap sample')} in which the fit failed. "
            f"The first error: {failures[0]}"
        )
    return replicates, notes


def mask_unbounded_columns(replicates: FloatArray, is_reported: MaskArray) -> list[str]:
    """Set the often infinite columns of `replicates` to NaN in place, and return a note if any."""
    is_unbounded = np.isinf(replicates).mean(axis=0) > _MAX_FAILURE_RATE
    if not is_unbounded[is_reported].any():
        return []
    replicates[:, is_unbounded] = np.nan
    return [
        f"A coefficient that is infinite (separation) in over {_MAX_FAILURE_RATE:.0%} of the "
        "bootstrap samples has no standard error."
    ]


def _prepare_procedure(fit: Fit) -> tuple[Design, Solver]:
    """Return the design to resample and its solver, which repeats any repeatable selection."""
    training = fit.require_training_data("The bootstrap")
    if not fit.is_search_repeatable:
        solver = with_classical_covariance(training.solver)
        if hasattr(solver, "bias_correction"):  # "auto" would mix corrected and uncorrected draws
            solver = make_solver(solver, {"bias_correction": fit.solution.is_bias_corrected})
        return training.design, solver
    prepared_fit = (
        FitConfig.from_fit(fit)
        .with_repeated_search(fit)
        .prepare_fit(training.bound_formula.original_source.copy())
    )
    search_training = TrainingContext(*prepared_fit.bound_formula.fit_design(), prepared_fit.solver)
    return search_training.scale_survey_weights().design, prepared_fit.solver


def _build_extractor(fit: Fit, design: Design) -> Callable[[Solution], FloatArray]:
    """Return the map from the solution of a draw from `design` to the coefficients of `fit`."""

    def extract_equations(solution: Solution) -> FloatArray:
        assert isinstance(solution, MultiEquationSolution)
        equations = [
            _extract_coefficients(solution.extract_equation(index), ~part_fit.kept_mask)
            for index, part_fit in enumerate(fit.equation_solution.basis.equation_fits)
        ]
        return np.asarray(np.concatenate(equations)[fit.coefficient_indices])

    if fit.has_equations:
        return extract_equations
    label_indices = {
        label: index for index, label in enumerate(["Intercept", *design.model_spec.labels])
    }
    # A label that the design lacks gets index -1, which selects an appended NaN.
    indices = [label_indices.get(label, -1) for label in fit.coefficient_labels]
    is_aliased = np.zeros(len(label_indices) + 1, bool)
    is_aliased[indices] = np.isnan(np.append(0, fit.linear_solution.slopes))[
        fit.coefficient_indices
    ]
    return lambda solution: np.append(_extract_coefficients(solution, is_aliased[1:-1]), np.nan)[
        indices
    ]


def _extract_coefficients(solution: Solution, is_aliased: MaskArray) -> FloatArray:
    """Return the intercept and slopes: infinite if separated, NaN if not estimable in this draw.

    `is_aliased` is a boolean mask of the slopes that are aliased in the original fit. Their
    dependencies are ignored.
    """
    assert isinstance(solution, Linear)
    coefficients = np.append(solution.intercept, solution.slopes)
    if (dependencies := solution.dependencies) is not None:
        is_new = ~is_aliased[dependencies.find_pivot_columns(np.isnan(solution.slopes))]
        weights = np.abs(np.vstack([dependencies.constants, dependencies.vectors])[:, is_new])
        coefficients[(weights > 1e-7).any(axis=1)] = np.nan
    if solution.unbounded_mask is not None:
        coefficients[solution.unbounded_mask] = np.inf
    return coefficients


def summarize_draws(
    estimates: FloatArray, replicates: FloatArray, alpha: float
) -> dict[str, FloatArray]:
    """Return the columns of `bootstrap_coefficients`, from `replicates` with a row per draw."""
    columns = np.full((4, len(estimates)), np.nan)
    for index in np.flatnonzero(~np.isnan(estimates)):
        if len(finite_replicates := replicates[np.isfinite(replicates[:, index]), index]) > 1:
            bounds = np.quantile(finite_replicates, [alpha / 2, 1 - alpha / 2])
            columns[:, index] = (
                finite_replicates.std(ddof=1),
                *bounds,
                np.mean(finite_replicates != 0),
            )
    return {
        "estimate": estimates,
        **dict(zip(("se", "lower", "upper", "selected"), columns, strict=True)),
    }
