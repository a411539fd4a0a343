"""Lack-of-fit tests of whether the basis dimension `k` of a smooth is too small."""

import numpy as np

from formulareg.design.spec.smooth_terms import (
    SmoothTerm,
    compute_smooth_row_mask,
    list_smooth_terms,
)
from formulareg.inference.diagnostics.checker import AssumptionChecker
from formulareg.inference.diagnostics.checks import (
    AuxiliaryTest,
    Check,
    assign_quantile_bins,
    find_worst_test,
    run_group_means_test,
)
from formulareg.inference.diagnostics.residual_sample import ResidualSample
from formulareg.inference.hypothesis.smooth_tests import compute_smooth_edf
from formulareg.model.fit import Fit

_MIN_BINS_PER_KNOT = 2
_MAX_BINS_PER_KNOT = 16
_MIN_ROWS_PER_BIN = 4


def check_basis_dimension(checker: AssumptionChecker) -> Check:
    """Return the check for the worst binned-residual test of the smooths."""
    if (worst := find_worst_smooth(checker)) is None:
        return Check("basis dimension", "binned F", np.nan, None, "each value has a knot")
    smooth_term, test = worst
    finding = (
        f"The basis dimension k is too small for {smooth_term.label}: it uses "
        f"{compute_smooth_edf(checker.fit, smooth_term):.1f} of its "
        f"{smooth_term.penalties.shape[1]} degrees of freedom, and the residuals still show a "
        "pattern."
    )
    return test.build_check(
        "basis dimension", "binned F", finding, checker.explained_fraction_threshold
    )


def find_worst_smooth(checker: AssumptionChecker) -> tuple[SmoothTerm, AuxiliaryTest] | None:
    """Return the smooth with the worst test, and that test with a Bonferroni-adjusted p-value."""
    if not (pairs := _run_binned_residual_tests(checker.fit)):
        return None
    tests = [test.adjust_pvalue(len(pairs)) for _, test in pairs]
    index = find_worst_test(tests, checker.explained_fraction_threshold)
    return pairs[index][0], tests[index]


def _run_binned_residual_tests(fit: Fit) -> list[tuple[SmoothTerm, AuxiliaryTest]]:
    """Test the working residuals along each smooth, doubling the number of bins each time.

    Random effects, and smooths with too few distinct covariate values for a larger basis, get no
    test.
    """
    sample = ResidualSample.from_fit(fit)
    rows = sample.rows
    model_spec, tests = fit.model_spec, []
    for smooth_term in list_smooth_terms(model_spec):
        if smooth_term.smooth is None:
            continue
        row_mask = compute_smooth_row_mask(model_spec, smooth_term, rows)
        values = [
            column.to_float64()[row_mask]
            for column in model_spec.interpreter.evaluate_columns(
                smooth_term.call.positional_arguments, rows
            )
        ]
        knot_counts = [margin.spline.basis_size for margin in smooth_term.smooth.margins]
        term_weights, term_residuals = sample.weights[row_mask], sample.residuals[row_mask]
        # With a numeric `by`, the smooth is a varying coefficient, so test residual / by.
        if smooth_term.by_key is not None and smooth_term.level_code is None:
            by_values = model_spec.interpreter.evaluate_column(
                model_spec.expanded_terms.variables[smooth_term.by_key], rows
            ).to_float64()
            term_weights = term_weights * by_values**2
            term_residuals = term_residuals / np.where(by_values, by_values, np.inf)
        bins_per_knot, bin_counts = _MIN_BINS_PER_KNOT, {np.prod(knot_counts)}
        while bins_per_knot <= _MAX_BINS_PER_KNOT and row_mask.any():
            bin_codes = assign_quantile_bins(
                values, [bins_per_knot * knot_count for knot_count in knot_counts]
            )
            bin_count = bin_codes.max() + 1
            # Require more bins than the basis has functions, and than any earlier test had.
            if max(bin_counts) < bin_count <= len(bin_codes) / _MIN_ROWS_PER_BIN:
                edf = compute_smooth_edf(fit, smooth_term)
                test = run_group_means_test(bin_codes, term_residuals, term_weights, edf)
                tests.append((smooth_term, test))
                bin_counts.add(bin_count)
            bins_per_knot *= 2
    return tests
