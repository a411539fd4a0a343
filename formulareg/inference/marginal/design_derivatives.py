"""Numerical derivatives of the design columns with respect to a variable."""

from dataclasses import replace

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.encoding.encoder import Encoder
from formulareg.errors import DataError
from formulareg.inference.marginal.estimates import encode_design_at, extract_columns_and_offset
from formulareg.type_aliases import FloatArray

# Relative error at which a finite-difference derivative has converged.
DERIVATIVE_RTOL = 1e-7
# Successive finite-difference steps, in standard deviations of the variable.
_RELATIVE_STEP_SIZES = 1e-3 / 32.0 ** np.arange(8)


def differentiate_design(
    encoder: Encoder, variable: str, variable_scale: float, batch: Batch
) -> FloatArray:
    """Differentiate the design columns and the offset numerically with respect to `variable`.

    Uses finite differences with Richardson extrapolation, and shrinks the step, which is relative
    to `variable_scale`, until every entry converges. One-sided differences handle discontinuities
    and domain boundaries. Factors stay at each row's observed level.

    Returns an array of shape (n_columns + 1, n_rows). Raises `DataError` if a derivative has an
    estimated relative error above 1%.
    """
    column = batch.columns[variable]
    codes = encoder.encode_factors(batch)
    base_design = encode_design_at(encoder, batch)
    x = column.to_float64()
    best_estimate = np.zeros_like(base_design)
    min_error = np.full_like(base_design, np.inf)

    def evaluate_design(values: FloatArray) -> FloatArray:
        perturbed_batch = replace(
            batch, columns=batch.columns | {variable: column.with_numeric_values(values)}
        )
        return np.hstack(
            [
                extract_columns_and_offset(block)
                for block, _ in encoder.iter_blocks(perturbed_batch, codes)
            ]
        )

    with np.errstate(all="ignore"):
        for step in variable_scale * _RELATIVE_STEP_SIZES:
            exact_step = (x + step) - x  # the step that remains after rounding
            is_unconverged = min_error > DERIVATIVE_RTOL * np.abs(best_estimate)
            if not is_unconverged.any():
                break
            # Forward and backward difference quotients, at the step and at twice the step.
            fine_quotients, coarse_quotients = (
                [
                    (evaluate_design(x + k * exact_step) - base_design) / (k * exact_step)
                    for k in (n, -n)
                ]
                for n in (1, 2)
            )
            rounding_error = 1e-15 * np.abs(base_design) / exact_step * (fine_quotients[0] != 0)
            # The Richardson divisor is 2**order - 1: 3 for central and 1 for one-sided differences.
            central_quotients = [
                (
                    (fine_quotients[0] + fine_quotients[1]) / 2,
                    (coarse_quotients[0] + coarse_quotients[1]) / 2,
                    3,
                )
            ]
            for fine, coarse, richardson_divisor in [
                *central_quotients,
                *zip(fine_quotients, coarse_quotients, (1, 1), strict=True),
            ]:
                error = np.abs(fine - coarse) + rounding_error
                is_better = is_unconverged & (error < min_error / 2)
                best_estimate[is_better] = (fine + (fine - coarse) / richardson_divisor)[is_better]
                min_error[is_better] = error[is_better]
    scale = (
        np.abs(best_estimate)
        + np.abs(base_design).max(axis=1, keepdims=True) / variable_scale
        + 1e-6
    )
    if not (min_error <= 1e-2 * scale).all():
        failing_value = x[(~(min_error <= 1e-2 * scale)).any(axis=0)][0]
        raise DataError(
            f"The fit has no finite derivative at {variable} = {failing_value:g}. Select other "
            "values with at."
        )
    return best_estimate
