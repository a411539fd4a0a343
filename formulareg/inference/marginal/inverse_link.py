"""The delta method through the inverse link of a model with one linear predictor."""

from collections.abc import Callable, Mapping

import numpy as np

from formulareg.data.columns import Batch
from formulareg.design.blocks import Block
from formulareg.design.encoding.apply_spec import apply_to_batch
from formulareg.design.encoding.encoder import Encoder
from formulareg.inference.marginal.estimates import assign_constant_columns
from formulareg.model.fit import Fit
from formulareg.type_aliases import FloatArray


def _linearize_predictor(fit: Fit, encoder: Encoder, batch: Batch) -> tuple[FloatArray, FloatArray]:
    """Return the linear predictor, of shape (n_rows,), and its gradient.

    The gradient has shape (n_columns + 1, n_rows). It is with respect to the intercept (or the
    row's fixed effects) and then the slopes.
    """

    def linearize_block(block: Block) -> FloatArray:
        eta = block.add_offset(fit.linear_solution.predict(block))
        # The estimated fixed effects depend on the slopes, which demeaning accounts for.
        if fit.solution.absorbed_effects is not None:
            fit.solution.absorbed_effects.demean_block(block)
        constant = np.full(len(block), fit.model_spec.expanded_terms.intercept)
        return np.vstack([eta, constant, block.values[:-1]])

    outputs = apply_to_batch(encoder, batch, linearize_block, fit.model_spec.column_count + 2)
    return outputs[0], outputs[1:]


def _differentiate_mean(fit: Fit, eta: FloatArray) -> FloatArray:
    """Return the first and second derivatives of the inverse link at `eta`, shape (2, n_rows).

    Both are zero for a separated row, where `eta` is infinite.
    """
    link_functions, is_separated = fit.family.link_functions, np.isinf(eta)
    eta = np.where(is_separated, 0, eta)
    return np.where(
        is_separated,
        0,
        [link_functions.inverse_derivative(eta), link_functions.inverse_second_derivative(eta)],
    )


def _build_delta_method_weights(fit: Fit, values: FloatArray, gradients: FloatArray) -> FloatArray:
    """Return `gradients` with a row of constants appended, of shape (n_columns + 2, n_rows).

    Each column defines an affine function of the coefficients that equals `values` at the
    estimates, so its standard error is that of the delta method.
    """
    coefficients = np.nan_to_num(
        np.append(fit.linear_solution.intercept, fit.linear_solution.slopes)
    )
    return np.vstack([gradients, values - coefficients @ gradients])


def linearize_mean(
    fit: Fit, encoder: Encoder, batch: Batch, values: Mapping[str, object] | None = None
) -> FloatArray:
    """Return the delta-method weights of each row's mean, with the columns in `values` fixed."""
    eta, x = _linearize_predictor(
        fit, encoder, assign_constant_columns(fit.model_spec, batch, values) if values else batch
    )
    return _build_delta_method_weights(
        fit, fit.family.compute_mean(eta), _differentiate_mean(fit, eta)[0] * x
    )


def linearize_mean_slope(
    fit: Fit, encoder: Encoder, differentiate: Callable[[Batch], FloatArray], batch: Batch
) -> FloatArray:
    """Return the delta-method weights of the derivative of each row's mean.

    `differentiate` returns the derivatives of the design columns and the offset with respect to
    the variable of interest.
    """
    eta, x = _linearize_predictor(fit, encoder, batch)
    design_derivatives = differentiate(batch)
    first_derivative, second_derivative = _differentiate_mean(fit, eta)
    slope = np.append(np.nan_to_num(fit.linear_solution.slopes), 1) @ design_derivatives
    gradients = second_derivative * slope * x
    gradients[1:] += first_derivative * design_derivatives[:-1]
    return _build_delta_method_weights(fit, first_derivative * slope, gradients)
