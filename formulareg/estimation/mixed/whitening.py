"""The internal basis of a mixed model, in which units and origins of variables do not matter."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block, RandomColumns
from formulareg.design.random_factors import RandomFactor
from formulareg.design.spec.model_spec import ModelSpec
from formulareg.estimation.covariance.linearized_solution import OLSSolution
from formulareg.estimation.mixed.cross_products import WeightedColumns
from formulareg.estimation.moments import Moments
from formulareg.linalg.cholesky import ROUNDING_RTOL
from formulareg.type_aliases import FloatArray


@dataclass(frozen=True, eq=False)
class MixedBasis:
    """Orthonormal fixed columns, the residual of least squares, and standardized random columns.

    Attributes
    ----------
    least_squares : OLSSolution
        The fit without random effects, which also determines the aliased columns.
    random_transforms : tuple of ndarray of shape (n_effects, n_effects)
        For each factor, the matrix T for which the internal columns are Z T. Within each block of
        correlated effects they are orthogonal, with a weighted mean square of 1.
    """

    least_squares: OLSSolution
    random_transforms: tuple[FloatArray, ...]

    @cached_property
    def loadings(self) -> FloatArray:
        """The map from internal coefficients to the intercept and slopes: (n_columns + 1, rank)."""
        fit = self.least_squares
        combinations = fit.coefficient_combinations
        constant_loadings = combinations.mean_loadings * np.sqrt(fit.mean_variances)
        loadings: FloatArray = np.c_[constant_loadings, combinations.slope_loadings]
        return loadings[:, 1 - fit.is_centered :]

    @property
    def log_det(self) -> float:
        """Log |X'WX| for the columns that are not aliased."""
        fit = self.least_squares
        diagonal = fit.inverse_cholesky[fit.kept_mask].diagonal()
        constant_term = fit.is_centered * np.log(fit.moments.total_weight)
        return float(constant_term - 2 * np.log(np.abs(diagonal)).sum())

    def whiten_block(self, block: Block) -> WeightedColumns:
        """Return the internal columns of `block`, whose design columns must be dense."""
        fit = self.least_squares
        x, fitted = fit.center_block(block)
        dense = np.empty((self.loadings.shape[1] + 1, len(block)))
        dense[0] = fit.moments.total_weight**-0.5
        np.matmul(fit.inverse_cholesky.T, x, out=dense[int(fit.is_centered) : -1])
        np.subtract(block.y, fitted, out=dense[-1])
        random = [
            RandomColumns(codes, transform.T @ values)
            for (codes, values), transform in zip(
                block.random_columns, self.random_transforms, strict=False
            )
        ]
        return WeightedColumns(random, dense, block.weights)


def compute_random_moments(block: Block) -> tuple[Moments, ...]:
    """Return the moments of each factor's random-effects columns in `block`."""
    return tuple(
        Moments.from_block(Block(values.copy(), block.weights, counts=block.counts))
        for _, values in block.random_columns
    )


def build_random_transform(
    factor: RandomFactor, moments: Moments, model_spec: ModelSpec
) -> FloatArray:
    """Return the transform of `factor` for `MixedBasis`, from the `moments` of its columns.

    Raises `FormulaError` if the columns of a block are linearly dependent.
    """
    deviations = np.sqrt(moments.cross.diagonal().clip(0))
    scales = np.where(deviations, deviations, 1.0)
    eigenvalues, eigenvectors = np.linalg.eigh(moments.cross / np.outer(scales, scales))
    eigenvalues *= eigenvalues > 1e-13
    # Forming the uncentered cross-products would lose the spread of a column with a large mean.
    root = np.vstack(
        [moments.means * moments.total_weight**0.5, (eigenvectors * eigenvalues**0.5).T * scales]
    )
    transform = np.zeros_like(moments.cross)
    for block in factor.blocks:
        triangle = np.linalg.qr(root[:, block], mode="r")
        norms = np.linalg.norm(root[:, block], axis=0)
        if (
            is_dependent := np.abs(triangle.diagonal())
            <= 100 * ROUNDING_RTOL * norms + 1e-7 * deviations[block]
        ).any():
            label = factor.effect_labels[block][is_dependent.argmax()]
            raise model_spec.expanded_terms.formula.build_error(
                f"The random effect {label} of {factor.label} is not identified: its column is zero, "
                "or a linear combination of the other columns of its term.",
                factor.terms[0].node,
                "Remove it from the term.",
            )
        transform[block, block] = linalg.solve_triangular(
            triangle, np.eye(len(triangle)), check_finite=False
        )
    return np.asarray(transform * moments.observation_count**0.5)
