"""Pointwise 95% envelopes for the normal Q-Q plot of residuals."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from formulareg.design.blocks import Block
from formulareg.design.column_blocks import CodedColumns
from formulareg.estimation.covariance.linearized_solution import LinearizedSolution
from formulareg.model.fit import Fit
from formulareg.model.row_mapping import reduce_training_rows
from formulareg.type_aliases import FloatArray, IndexArray

# Under the model, the observed value lies between the 15th smallest and the 15th largest of 599
# simulated values with probability 1 - 2 * 15 / 600 = 0.95.
_DRAW_COUNT, _TAIL_COUNT = 599, 15
_TAIL_PROBABILITY = _TAIL_COUNT / (_DRAW_COUNT + 1)
_SEED = 0x51ED270B


@dataclass(frozen=True)
class ResidualModel:
    """The distribution of residuals under a correct model, given the design.

    They are normal with covariance `I - correlation**2 * H`, where H is the hat matrix. This is
    exact for least squares, and a first-order approximation for quantile residuals.

    Attributes
    ----------
    correlation : float
        The correlation of the residuals with the Pearson residuals, which the fit projects out.
    is_scale_estimated : bool
        Whether the residuals are divided by an estimate of their standard deviation.
    """

    correlation: float
    is_scale_estimated: bool

    def simulate_envelope(self, fit: Fit) -> FloatArray:
        """Return the bounds of each sorted residual, of shape (2, n_residuals) (Atkinson, 1981).

        If `fit` has no hat matrix, H fits only a mean. Otherwise Gaussian residuals are divided by
        sqrt(1 - leverage), and those of leverage 1 are omitted.
        """
        residuals = np.random.default_rng(_SEED).standard_normal((fit.nobs, _DRAW_COUNT))
        projections, leverages, df = residuals.mean(axis=0), np.zeros(fit.nobs), fit.nobs
        if fit.is_linearized:
            blocks = reduce_training_rows(fit, "This plot", lambda block, _: [block])
            block, solution = Block.from_blocks(blocks).expand_counts(), fit.linearized_solution
            projections, leverages = _multiply_by_hat_matrix(solution, block, residuals)
            df = solution.df_resid
        residuals -= (1 - np.sqrt(1 - self.correlation**2)) * projections
        if self.is_scale_estimated and df > 0:
            residuals /= np.sqrt(np.vecdot(residuals.T, residuals.T) / df)
        if fit.is_linearized and fit.family.is_gaussian_identity:
            is_defined = leverages < solution.unit_leverage_threshold
            residuals = residuals[is_defined] / np.sqrt(1 - leverages[is_defined, None])
        order_statistics = np.sort(np.sort(residuals, axis=0), axis=1)
        return np.asarray(order_statistics[:, [_TAIL_COUNT - 1, -_TAIL_COUNT]].T)

    def approximate_envelope(self, ranks: IndexArray, residual_count: int) -> FloatArray:
        """Return large-sample bounds of the residuals at 0-based `ranks`, of shape (2, n_ranks).

        The exact bounds of independent normal order statistics are narrowed for the estimation of
        the mean and the scale, by the asymptotic variance of Durbin (1973).
        """
        probabilities = np.array([[_TAIL_PROBABILITY], [0.5], [1 - _TAIL_PROBABILITY]])
        quantiles = special.betaincinv(ranks + 1, residual_count - ranks, probabilities)
        z, p = special.ndtri(quantiles), quantiles[1]
        squared_density = np.exp(-(z[1] ** 2)) / (2 * np.pi)
        removed_variance = self.correlation**2 + self.is_scale_estimated * z[1] ** 2 / 2
        shrinkage = np.sqrt(1 - removed_variance * squared_density / (p * (1 - p)))
        return np.asarray(z[1] + shrinkage * (z[::2] - z[1]))


def _multiply_by_hat_matrix(
    solution: LinearizedSolution, block: Block, vectors: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return H @ `vectors`, of shape (n_rows, k), and the diagonal of the symmetric hat matrix H."""
    block = solution.to_working_block(block)
    whitened = solution.inverse_cholesky.T @ solution.center_block(block)[0]
    sqrt_weights = np.sqrt(block.w)[:, None]
    weighted_vectors = sqrt_weights * vectors
    products = whitened.T @ (whitened @ weighted_vectors)
    if (effects := solution.absorbed_effects) is not None:
        factors = effects.build_columns(block)
        level_sums = [factor.to_matrix().T @ weighted_vectors for factor in factors]
        for factor, means in zip(factors, effects.solve_level_sums(level_sums)[0], strict=True):
            products += factor.matvec(means)
    else:
        codes = solution.get_group_codes(block)
        groups = CodedColumns(
            np.zeros(len(block), int) if codes is None else codes, len(solution.mean_variances)
        )
        group_sums = groups.to_matrix().T @ weighted_vectors
        products += groups.matvec(solution.mean_variances[:, None] * group_sums)
    return sqrt_weights * products, solution.compute_leverage(block, whitened)
