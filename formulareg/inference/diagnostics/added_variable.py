"""The coordinates of added-variable (partial regression) plots."""

import numpy as np
lazy from scipy.sparse import csr_array

from formulareg.design.blocks import Block
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.estimation.covariance_matrix import LinearCombinations
from formulareg.type_aliases import FloatArray


def compute_partial_regression_residuals(
    solution: LinearizedSolution, coefficients: LinearCombinations, block: Block
) -> FloatArray:
    """Return the residuals of k design columns on all other columns, and then the model's.

    `coefficients` has the k rows of `solution.coefficient_combinations` for those slopes. With
    C = (X'WX)^-1, the residual of column j is X C[:, j] / C[j, j], so nothing is refitted. The
    response's residual on the other columns is the model's residual plus b[j] times that of
    column j (Frisch-Waugh-Lovell).

    The result has shape (k + 1, n_rows), and is multiplied by the square roots of the weights. A
    GLM uses its working response and weights (Wang, 1985).
    """
    block = solution.to_working_block(block)
    x, fitted = solution.center_block(block)
    products = coefficients.slope_loadings @ solution.inverse_cholesky.T @ x
    if (group_codes := solution.get_group_codes(block)) is not None:
        mean_loadings = csr_array(coefficients.mean_loadings).toarray()
        products += (mean_loadings * solution.mean_variances)[:, group_codes]
    residuals = np.vstack(
        [products / solution.compute_unit_variances(coefficients)[:, None], block.y - fitted]
    )
    weights = block.observation_weights
    return residuals if weights is None else np.asarray(residuals * np.sqrt(weights))
