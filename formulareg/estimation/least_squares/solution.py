"""The least-squares solution, with its predictions, leverages and estimability checks."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self, override

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block
from formulareg.estimation.covariance_matrix import LinearCombinations, build_sparse_matrix
from formulareg.estimation.moments import Moments
from formulareg.estimation.solution import Linear, LinearDependencies
from formulareg.linalg.cholesky import ROUNDING_RTOL
from formulareg.runtime.arrays import Array
from formulareg.runtime.threads import map_parallel
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

if TYPE_CHECKING:
    from formulareg.design.spec.model_spec import ModelSpec
    from formulareg.design.term_columns import Term
    from formulareg.estimation.mixed.penalized import PenalizedMixedSolution

# The largest fraction of nonzero group means for which a sparse product is used.
_MAX_SPARSE_DENSITY = 0.05
_PANEL_SIZE = 64  # columns per panel, few enough to stay in the CPU cache


@dataclass(frozen=True, eq=False)
class AbsorbedFactor:
    """A factor that is fitted from its integer codes, without building its dummy columns.

    Attributes
    ----------
    start, stop : int
        The range of the factor's columns in the design matrix.
    level_groups : ndarray of shape (n_levels,)
        The group of each level in `Moments`. An aliased level has no coefficient, so it is in
        group 0 with the reference level.
    """

    start: int
    stop: int
    level_groups: IndexArray

    @property
    def has_reference(self) -> bool:
        """Whether the first level is a reference level, which has no column."""
        return len(self.level_groups) > self.stop - self.start

    def expand_to_levels(self, column_values: Array) -> Array:
        """Return the factor's entries of `column_values`, with zero for any reference level.

        `column_values` has shape (n_columns, ...), and the result (n_levels, ...).
        """
        factor_values = column_values[self.start : self.stop]
        return (
            np.concatenate([np.zeros_like(factor_values[:1]), factor_values])
            if self.has_reference
            else factor_values
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class LeastSquaresSolution(Linear):
    """A least-squares fit, with the moments and the factorization that inference needs.

    The *dense* columns are all columns except those of the absorbed factor. The *groups* are that
    factor's levels; without one there is a single group. *Whitened* columns are the centered dense
    columns times `inverse_cholesky`, and are orthonormal under the weights.

    Attributes
    ----------
    moments : Moments
        The group means and within-group cross-products of the dense columns and the response.
    inverse_cholesky : ndarray of shape (n_dense, n_kept_dense)
        The inverse of `cholesky_factor`, with a row of zeros for each aliased column.
    is_centered : bool
        Whether a mean is fitted for each group: there is an intercept or an absorbed factor.
    absorbed_factor : AbsorbedFactor or None
        The factor that was fitted from its codes, if any.
    ssr : float
        The weighted residual sum of squares.
    is_exact : bool
        Whether the residuals are zero up to rounding error.
    alias_notes : tuple of str
        The notes on aliased columns, which apply to any solver that drops the same columns.
    mixed_fit : PenalizedMixedSolution or None
        The random effects, if any. `moments` are then those of generalized least squares.
    """

    moments: Moments
    inverse_cholesky: FloatArray
    is_centered: bool
    absorbed_factor: AbsorbedFactor | None
    ssr: float
    is_exact: bool
    alias_notes: tuple[str, ...]
    mixed_fit: PenalizedMixedSolution | None = None

    supports_sparse: ClassVar[bool] = True

    @cached_property
    def kept_mask(self) -> MaskArray:
        """Mask of the columns that are not aliased, of shape (n_columns,)."""
        return np.asarray(~np.isnan(self.slopes))

    @property
    def has_absorbed_factor(self) -> bool:
        """Whether a factor term was fitted from its codes (unrelated to `absorbed_effects`)."""
        return self.absorbed_factor is not None

    @cached_property
    def dense_columns(self) -> IndexArray:
        """The indices of the columns outside the absorbed factor, of shape (n_dense,)."""
        return find_dense_columns(len(self.slopes), self.absorbed_factor)

    @cached_property
    def dense_slopes(self) -> FloatArray:
        """The slopes of the dense columns, with zero where aliased, of shape (n_dense,)."""
        slopes = self.slopes[self.dense_columns]
        return np.where(np.isnan(slopes), 0.0, slopes)

    @property
    def rank(self) -> int:
        """The rank of the design and the fixed effects over all rows, including separated ones."""
        return self.column_rank + self.fixed_effects_rank

    @property
    def column_rank(self) -> int:
        """The part of `rank` due to the design columns and the intercept."""
        separated_rank = self.separation.column_rank if self.separation else 0
        return (
            int(self.inverse_cholesky.shape[1])
            + self.is_centered * len(self.moments.group_weights)
            + separated_rank
        )

    @property
    def fixed_effects_rank(self) -> int:
        """The part of `rank` due to the absorbed fixed effects; 0 if there are none."""
        separated_rank = self.separation.fixed_effects_rank if self.separation else 0
        return self.absorbed_effects.rank + separated_rank if self.absorbed_effects else 0

    @property
    def observation_count(self) -> int:
        """The number of observations, including singletons and separated rows."""
        return self.moments.observation_count + (
            self.separation.observation_count if self.separation else 0
        )

    @property
    def total_moments(self) -> Moments:
        """The moments before any fixed or random effects are projected out."""
        if self.mixed_fit is not None:
            return self.mixed_fit.basis.least_squares.moments
        return (
            self.moments if self.absorbed_effects is None else self.absorbed_effects.total_moments
        )

    @cached_property
    def cholesky_factor(self) -> FloatArray:
        """The upper triangular R for which R'R is the Gram matrix of the kept dense columns.

        Its shape is (n_kept_dense, n_kept_dense). If `is_centered`, the columns are centered
        within groups.
        """
        inverse_cholesky = self.inverse_cholesky[~np.isnan(self.slopes[self.dense_columns])]
        identity = np.eye(len(inverse_cholesky))
        return np.asarray(linalg.solve_triangular(inverse_cholesky, identity, check_finite=False))

    @cached_property
    def unit_covariance(self) -> FloatArray:
        """The dense slopes' covariance for unit error variance, of shape (n_dense, n_dense)."""
        return np.asarray(self.inverse_cholesky @ self.inverse_cholesky.T)

    @cached_property
    def group_centers(self) -> FloatArray:
        """The group means of the dense columns and, in the last row, the fitted values there.

        The shape is (n_dense + 1, n_groups). All entries are zero unless `is_centered`.
        """
        moments = self.moments
        centers = moments.group_means * self.is_centered
        if self.is_centered:
            # Evaluate the fit at the rounded means, which matters for columns with large offsets.
            rounding_errors = moments.shift - (centers - moments.origin[:, None])
            centers[-1] += rounding_errors[-1] - self.dense_slopes @ rounding_errors[:-1]
        return centers

    @cached_property
    def mean_variances(self) -> FloatArray:
        """The variance of each group's mean for unit error variance, of shape (n_groups,).

        It is zero unless `is_centered`.
        """
        return np.asarray(self.is_centered / self.moments.group_weights)

    @cached_property
    def whitened_constant(self) -> FloatArray:
        """The coefficients of a column of ones regressed on the whitened columns.

        The shape is (n_kept_dense,). It is meaningful only if `is_centered` is False.
        """
        return np.asarray(
            self.moments.total_weight * self.moments.means[:-1] @ self.inverse_cholesky
        )

    def has_constant_in_span(self) -> bool:
        """Return whether the model has an intercept, or columns that combine to a constant.

        Absorbed fixed effects do not count.
        """
        if self.mixed_fit is not None:
            return self.mixed_fit.basis.least_squares.has_constant_in_span()
        if self.is_centered or self.absorbed_effects is not None:
            return self.is_centered
        total_weight, gram = self.moments.total_weight, self.moments.cross[:-1, :-1]
        slopes = self.inverse_cholesky @ self.whitened_constant
        # A timestamp is also nearly constant, so require that the columns' variation cancels.
        cancellation = np.sqrt(np.abs(gram.diagonal())) @ np.abs(slopes)
        is_constant = (
            slopes @ gram @ slopes <= 1e-12 * cancellation**2 + ROUNDING_RTOL**2 * total_weight
        )
        return bool(
            is_constant
            and self.whitened_constant @ self.whitened_constant > (1 - 1e-9) * total_weight
        )

    def compute_column_stds(self) -> FloatArray:
        """Return the weighted standard deviations (ddof=0) of the columns and, last, the response.

        The shape is (n_columns + 1,). Fixed effects are not projected out.
        """
        moments = self.total_moments
        variances = np.full(len(self.slopes) + 1, np.nan)
        variances[np.r_[self.dense_columns, -1]] = (
            moments.total_cross().diagonal() / moments.total_weight
        )
        if (factor := self.absorbed_factor) is not None:
            column_groups = factor.level_groups[factor.has_reference :]
            proportions = moments.group_weights[column_groups] / moments.total_weight
            variances[factor.start : factor.stop] = proportions * (1 - proportions)
        return np.asarray(np.sqrt(np.abs(variances)))

    def get_group_codes(self, block: Block) -> IndexArray | None:
        """Return each row's group, of shape (n_rows,), or None without absorbed-factor codes."""
        return (
            None
            if self.absorbed_factor is None or block.absorbed_codes is None
            else self.absorbed_factor.level_groups.take(block.absorbed_codes)
        )

    def center_block(self, block: Block) -> tuple[FloatArray, FloatArray]:
        """Return the centered dense columns of `block` and its fitted values.

        The shapes are (n_dense, n_rows) and (n_rows,). Centering subtracts `group_centers`, or the
        fixed effects if `block` still has their codes. `block` is not modified.
        """
        if self.absorbed_effects is not None and block.fixed_effect_codes:
            demeaned = self.absorbed_effects.demean_block(
                replace(block, values=block.values.copy())
            )
            x = demeaned.values[:-1]
            return x, block.y - demeaned.y + self.dense_slopes @ x
        group_codes = self.get_group_codes(block)
        centers = (
            self.group_centers
            if group_codes is None
            else self.group_centers.take(group_codes, axis=1)
        )
        x = block.values[:-1] - centers[:-1]
        return x, centers[-1] + self.dense_slopes @ x

    def compute_orthonormal_columns(self, block: Block) -> FloatArray:
        """Return any constant and then the whitened columns, for a fit with a single group.

        They are orthonormal under the weights, and have shape (rank, n_rows).
        """
        whitened = self.inverse_cholesky.T @ self.center_block(block)[0]
        if not self.is_centered:
            return np.asarray(whitened)
        return np.vstack([np.full(len(block), self.moments.total_weight**-0.5), whitened])

    def compute_leverage(self, block: Block, whitened: FloatArray) -> FloatArray:
        """Return the diagonal of the hat matrix for the rows of `block`, of shape (n_rows,).

        `whitened` has the block's whitened columns, of shape (n_kept_dense, n_rows). Fixed effects
        contribute only if `block` still has their codes. With frequency weights, each value is the
        leverage of a single observation.
        """
        group_codes = self.get_group_codes(block)
        group_leverage = (
            self.mean_variances if group_codes is None else self.mean_variances.take(group_codes)
        )
        if self.absorbed_effects is not None and block.fixed_effect_codes:
            group_leverage = self.absorbed_effects.compute_leverages(block)
        unweighted_leverage = np.einsum("ij,ij->j", whitened, whitened) + group_leverage
        weights = block.observation_weights
        return np.asarray(unweighted_leverage if weights is None else unweighted_leverage * weights)

    @cached_property
    def unit_leverage_threshold(self) -> float:
        """The leverage above which a row counts as having leverage 1, so is fitted exactly.

        The margin below 1 allows for rounding error, which increases with the growth factor.
        """
        column_norms = self.moments.compute_column_norms()[:-1]
        growth = (column_norms @ np.abs(self.inverse_cholesky)).max(initial=0)
        return 1 - min(1e-10 + ROUNDING_RTOL * float(growth), 1e-4)

    @override
    def predict_finite(self, block: Block) -> FloatArray:
        if block.fixed_effect_codes:
            return super().predict_finite(block)
        if self.mixed_fit is not None:
            return self.mixed_fit.predict_finite(block)
        if self.absorbed_factor is not None and block.absorbed_codes is None:
            # The block encodes the absorbed factor as dummy columns.
            return self.intercept + block.matvec(np.nan_to_num(self.slopes))
        if block.sparse_columns is None:
            return self.center_block(block)[1]
        # Centering would make the sparse columns dense, so their means go into the constant.
        group_codes = self.get_group_codes(block)
        dense_indices = block.dense_indices[:-1]
        sparse_indices = block.sparse_columns.column_indices
        group_indices: list[int] | IndexArray = [0] if group_codes is None else group_codes
        x = block.values[:-1] - self.group_centers[dense_indices][:, group_indices]
        group_constants = (
            self.group_centers[-1]
            - self.dense_slopes[sparse_indices] @ self.group_centers[sparse_indices]
        )
        return np.asarray(
            group_constants[group_indices]
            + replace(block, values=np.vstack([x, block.y])).matvec(self.dense_slopes)
        )

    @override
    def multiply_columns(self, block: Block, coefficients: FloatArray) -> FloatArray:
        if block.absorbed_codes is None:  # any absorbed factor is encoded as dummy columns
            return block.matvec(coefficients)
        total = block.matvec(coefficients[self.dense_columns])
        if self.absorbed_factor is not None:
            total += self.absorbed_factor.expand_to_levels(coefficients)[block.absorbed_codes]
        return np.asarray(total)

    def compute_unit_variances(self, combinations: LinearCombinations) -> FloatArray:
        """Return the variance of each of `combinations` for independent errors of variance 1.

        The shape is (n_combinations,).
        """
        return np.asarray(
            (combinations.mean_loadings**2).dot(self.mean_variances)
            + np.vecdot(combinations.slope_loadings, combinations.slope_loadings)
        )

    @cached_property
    def dependency_mask(self) -> MaskArray:
        """Mask of the slopes that each linear dependency makes non-estimable.

        The shape is (n_columns, n_dependencies).
        """
        if self.dependencies is None:
            return np.zeros((len(self.slopes), 0), bool)
        tolerance_scale = np.sqrt(
            self.compute_unit_variances(self.coefficient_combinations)[1:]
            * self.moments.total_weight
        )
        return self.dependencies.find_violations(
            self.dependencies.vectors, tolerance_scale[:, None]
        )

    def find_involved_coefficients(self, is_selected: MaskArray) -> MaskArray:
        """Return a mask of the coefficients that the selected dependencies make non-estimable.

        `is_selected` has shape (n_dependencies,). The result has shape (n_columns + 1,), with the
        intercept first.
        """
        intercept_mask = self.find_weight_violations(np.eye(1, len(self.slopes) + 1), 1e-12)
        return np.asarray(
            np.vstack([intercept_mask, self.dependency_mask])[:, is_selected].any(axis=1)
        )

    def find_weight_violations(
        self, weights: FloatArray, rtol: float, dependencies: LinearDependencies | None = None
    ) -> MaskArray:
        """Return a mask of the dependencies that make each linear combination non-estimable.

        `weights`, of shape (k, n_columns + 1), has one combination of the intercept and slopes in
        each row, with relative accuracy `rtol`. `dependencies` defaults to those of the fit. The
        result has shape (k, n_dependencies).
        """
        if (dependencies := dependencies or self.dependencies) is None:
            return np.zeros((weights.shape[0], 0), bool)
        vectors = np.vstack([dependencies.constants, dependencies.vectors])
        variances = self.compute_unit_variances(self.coefficient_combinations.combine_rows(weights))
        tolerance_scale = np.sqrt(variances * self.moments.total_weight)[:, None]
        return dependencies.find_violations(
            weights @ vectors, tolerance_scale, rtol * np.abs(weights) @ np.abs(vectors)
        )

    @override
    def get_encoding_options(self, model_spec: ModelSpec) -> dict[str, Any]:
        return {"absorbed": model_spec.absorbable_term if self.has_absorbed_factor else None}

    def apply_to_block(self, block: Block, task: Callable[[Self, Block], Array]) -> Array:
        """Return `task(self, block)`, using `average_levels` for rows that average over levels.

        Such a row has the absorbed code n_levels. `task` must return shape (k, n_rows).
        """
        if block.level_proportions is None or block.absorbed_codes is None:
            return task(self, block)
        is_averaged = block.absorbed_codes == len(block.level_proportions)
        if not is_averaged.any():
            return task(self, block)
        observed_rows, averaged_rows = np.flatnonzero(~is_averaged), np.flatnonzero(is_averaged)
        averaged_block = replace(
            block.take_rows(averaged_rows), absorbed_codes=np.zeros_like(averaged_rows)
        )
        results = (
            task(self, block.take_rows(observed_rows)),
            task(self.average_levels(block.level_proportions), averaged_block),
        )
        return np.hstack(results)[:, np.argsort(np.r_[observed_rows, averaged_rows])]

    def compute_contribution_variance(self, term: Term) -> float:
        """Return the weighted variance of `term`'s contribution to the training fitted values."""
        slopes, moments = np.nan_to_num(self.slopes), self.total_moments
        if self.absorbed_factor is not None and term.columns.start == self.absorbed_factor.start:
            group_values = np.zeros(len(moments.group_weights))
            group_values[self.absorbed_factor.level_groups] = self.absorbed_factor.expand_to_levels(
                slopes
            )
            return float(np.cov(group_values, aweights=moments.group_weights, ddof=0))
        dense_indices = np.asarray(np.searchsorted(self.dense_columns, np.r_[term.columns]))
        gram = moments.total_cross()[np.ix_(dense_indices, dense_indices)]
        return float(slopes[term.columns] @ gram @ slopes[term.columns] / moments.total_weight)

    def average_levels(self, level_proportions: FloatArray) -> Self:
        """Return a solution that predicts the weighted average over the absorbed factor's levels.

        `level_proportions`, of shape (n_levels,), has the weights. The result has a single group,
        to which every level belongs.
        """
        assert self.absorbed_factor is not None
        absorbed_factor = self.absorbed_factor
        moments, dependencies = self.moments, self.dependencies
        if dependencies is not None:
            constants = (
                dependencies.constants
                + level_proportions @ absorbed_factor.expand_to_levels(dependencies.vectors)
            )
            vectors = dependencies.vectors.copy()
            vectors[absorbed_factor.start : absorbed_factor.stop] = 0
            dependencies = replace(dependencies, constants=constants, vectors=vectors)
        group_proportions = np.bincount(absorbed_factor.level_groups, level_proportions)
        # The group weight that gives the averaged mean its correct variance.
        effective_weight = np.array([1 / (group_proportions**2 @ self.mean_variances)])
        return replace(
            self,
            moments=replace(
                moments,
                group_weights=effective_weight,
                shift=moments.shift @ group_proportions[:, None],
            ),
            absorbed_factor=replace(
                absorbed_factor, level_groups=np.zeros_like(absorbed_factor.level_groups)
            ),
            dependencies=dependencies,
        )

    @cached_property
    def coefficient_combinations(self) -> LinearCombinations:
        """The coefficients as linear combinations of the group means and the whitened slopes.

        There are n_columns + 1 rows. The first is the intercept, which is a placeholder if the
        model has none.
        """
        slope_loadings = np.zeros((len(self.slopes) + 1, self.inverse_cholesky.shape[1]))
        if self.absorbed_factor is None:
            mean_loadings = np.zeros((len(slope_loadings), 1))
            mean_loadings[0, 0], slope_loadings[1:] = 1, self.inverse_cholesky
            if self.is_centered:
                slope_loadings[0] = -self.moments.group_means[:-1, 0].dot(self.inverse_cholesky)
            return LinearCombinations(mean_loadings, slope_loadings)
        slope_loadings[self.dense_columns + 1] = self.inverse_cholesky
        absorbed_factor, shift = self.absorbed_factor, self.moments.shift[:-1]
        row_indices = np.arange(absorbed_factor.start, absorbed_factor.stop) + 1
        group_codes = absorbed_factor.level_groups[-len(row_indices) :]
        signs = np.ones(len(row_indices))
        if absorbed_factor.has_reference:
            slope_loadings[0] = -(self.moments.origin[:-1] + shift[:, 0]) @ self.inverse_cholesky
            whitened = _whiten_means(shift, self.inverse_cholesky)
            level_loadings = (
                whitened[1:] if len(whitened) > len(row_indices) else whitened[group_codes]
            )
            np.subtract(
                whitened[0],
                level_loadings,
                out=slope_loadings[row_indices[0] : row_indices[-1] + 1],
            )
            # A level's coefficient loads +1 on its group's mean and -1 on that of group 0. The
            # intercept loads +1 on the mean of group 0.
            row_indices = np.r_[row_indices, row_indices, 0]
            group_codes = np.r_[group_codes, 0 * group_codes, 0]
            signs = np.r_[signs, -signs, 1]
        else:
            slope_loadings[row_indices] = -self.group_centers[:-1].T @ self.inverse_cholesky
        return LinearCombinations(
            build_sparse_matrix(
                signs, row_indices, group_codes, (len(slope_loadings), shift.shape[1])
            ),
            slope_loadings,
        )


def _whiten_means(means: FloatArray, inverse_cholesky: FloatArray) -> FloatArray:
    """Return `means.T @ inverse_cholesky`, of shape (n_groups, n_kept_dense).

    Without aliased columns `inverse_cholesky` is triangular, which halves the work.
    """
    if means.size < 100_000 or inverse_cholesky.shape[0] != inverse_cholesky.shape[1]:
        return np.asarray(means.T @ inverse_cholesky)
    if np.count_nonzero(is_nonzero := means != 0) > means.size * _MAX_SPARSE_DENSITY:
        return np.asarray(linalg.blas.dtrmm(1.0, inverse_cholesky.T, means, lower=1).T)
    # Sparse means are typical of one factor's dummy columns within the levels of another.
    rows, columns = np.divmod(np.flatnonzero(is_nonzero), means.shape[1])
    sparse_means = build_sparse_matrix(means[rows, columns], rows, columns, means.shape)
    product = np.empty(means.T.shape)

    def fill_panel(start: int) -> None:
        stop = start + _PANEL_SIZE
        product[:, start:stop] = sparse_means[:stop].T @ inverse_cholesky[:stop, start:stop]

    map_parallel(fill_panel, range(0, len(inverse_cholesky), _PANEL_SIZE), "Working")
    return product


def find_dense_columns(column_count: int, absorbed_factor: AbsorbedFactor | None) -> IndexArray:
    """Return the indices in `range(column_count)` that do not belong to `absorbed_factor`."""
    columns = np.arange(column_count)
    return (
        columns
        if absorbed_factor is None
        else np.delete(columns, slice(absorbed_factor.start, absorbed_factor.stop))
    )
