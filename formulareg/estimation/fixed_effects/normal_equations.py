"""The normal equations D'WD a = D'Wy of the fixed effects, solved from cross-tabulations.

D holds the dummy variables of all factors, and W the weights. For a factor with varying slopes it
has the orthogonal columns of `LevelBasis`, each of which counts as a level here.

The first factor, which has the most levels, is eliminated through its diagonal block. The remaining
*reduced system*, a Schur complement, is solved directly if it is small. Otherwise it is solved by
conjugate gradients, which converge quickly if the levels are well connected. If they are not, a
sparse factorization has little fill-in and is used instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse.csgraph import reverse_cuthill_mckee
lazy from scipy.sparse.linalg import splu

from formulareg.design.column_blocks import CodedColumns, Matrix, SlopeColumns
from formulareg.errors import ConvergenceError
from formulareg.estimation.fixed_effects.rank import compute_gram_rank, compute_rank_upper_bound
from formulareg.linalg.conjugate_gradient import BlockConjugateGradient, MatvecFunction
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray, MaskArray

type EffectColumns = CodedColumns | SlopeColumns

# The largest reduced system that is factorized densely, for leverages and for the exact rank.
MAX_INVERTED_LEVELS = 3000
_MAX_DIRECT_SIZE = 200
# Slow convergence indicates ill-conditioning, where the residual understates the error, so the
# strict tolerance applies.
_TOLERANCE, _STRICT_TOLERANCE = 1e-11, 1e-13
_MAX_TRIAL_ITERATIONS, _MAX_ITERATIONS = 30, 20_000
_CHUNK_ELEMENTS = 2**21
_MAX_FILL = 100_000_000  # nonzeros in a sparse factor
_NULL_EIGENVALUE_TOLERANCE = 1e-11  # for dummy variables scaled to unit norm


@dataclass(frozen=True, eq=False)
class CrossTables:
    """The blocks of D'WD, with the factors in decreasing order of their number of levels.

    Attributes
    ----------
    level_weights : tuple of ndarray of shape (n_levels,)
        The diagonal blocks: the total weight of each level of each factor.
    pair_tables : tuple of ndarray or sparse array of shape (n_levels_i, n_levels_j)
        The off-diagonal blocks: the weighted cross-tabulation of each pair of factors i < j, in
        the order of `itertools.combinations`.
    slope_masks : tuple of ndarray of shape (n_levels,)
        Masks of the columns that are slopes, as opposed to dummy variables. Empty if none is.
    """

    level_weights: tuple[FloatArray, ...]
    pair_tables: tuple[Matrix, ...]
    slope_masks: tuple[MaskArray, ...] = ()

    @cached_property
    def _table_by_pair(self) -> dict[tuple[int, int], Matrix]:
        return dict(
            zip(combinations(range(len(self.level_weights)), 2), self.pair_tables, strict=True)
        )

    @cached_property
    def inverse_weights(self) -> list[FloatArray]:
        """The reciprocal level weights, (n_levels, 1) for each factor; zero for an empty level."""
        return [
            np.divide(1, w, out=np.zeros(len(w)), where=w > 0)[:, None] for w in self.level_weights
        ]

    @cached_property
    def _factor_offsets(self) -> IndexArray:
        """The start of each factor after the first in the reduced system, then the total size."""
        return np.cumsum([0, *map(len, self.level_weights[1:])])

    @property
    def reduced_size(self) -> int:
        """The size of the reduced system: the number of levels of all factors but the first."""
        return int(self._factor_offsets[-1])

    @property
    def is_rank_exact(self) -> bool:
        """Whether `rank` is exact, as opposed to an upper bound."""
        return self._is_bound_exact or self.reduced_size <= MAX_INVERTED_LEVELS

    @property
    def _is_bound_exact(self) -> bool:
        return len(self.level_weights) <= (1 if self.slope_masks else 2)

    @cached_property
    def rank(self) -> int:
        """The rank of all the dummy variables; an upper bound unless `is_rank_exact`."""
        if self._is_bound_exact or not self.is_rank_exact:
            return compute_rank_upper_bound(
                self.level_weights, self._table_by_pair, self.slope_masks
            )
        reduced_rank = compute_gram_rank(self._scale_schur_complement())
        return int(np.count_nonzero(self.level_weights[0])) + reduced_rank

    def _split_by_factor(self, reduced_values: FloatArray) -> list[FloatArray]:
        return (
            np.split(reduced_values, self._factor_offsets[1:-1])
            if len(self.level_weights) > 1
            else []
        )

    def matvec(self, level_effects: list[FloatArray]) -> list[FloatArray]:
        """Return D'WD @ `level_effects`. Both have an array (n_levels, k) for each factor."""
        level_sums = [
            w[:, None] * x for w, x in zip(self.level_weights, level_effects, strict=True)
        ]
        for (i, j), table in self._table_by_pair.items():
            level_sums[i] += table @ level_effects[j]
            level_sums[j] += table.T @ level_effects[i]
        return level_sums

    def solve(
        self, level_sums: list[FloatArray], column_norms: FloatArray
    ) -> tuple[list[FloatArray], FloatArray]:
        """Solve D'WD a = D'WY for k columns Y.

        The system is singular with several factors, and any one of its solutions is returned.
        Raises `ConvergenceError` if the iterative solver does not converge.

        Parameters
        ----------
        level_sums : list of ndarray of shape (n_levels, k)
            D'WY, split by factor.
        column_norms : ndarray of shape (k,)
            The norms of the columns of Y, to which the convergence tolerance is relative.

        Returns
        -------
        effects : list of ndarray of shape (n_levels, k)
            The solution a, split by factor.
        explained_gram : ndarray of shape (k, k)
            The cross-products Y'WD a that the effects explain.
        """
        means = level_sums[0] * self.inverse_weights[0]
        explained_gram = level_sums[0].T @ means
        if len(level_sums) == 1:
            return [means], explained_gram
        rhs = np.vstack(
            [
                factor_sums - self._table_by_pair[0, k].T @ means
                for k, factor_sums in enumerate(level_sums)
                if k
            ]
        )
        if self.reduced_size <= _MAX_DIRECT_SIZE:
            other_effects = self._schur_pseudoinverse @ rhs
            residual = rhs - self._schur_complement @ other_effects
        else:
            other_effects, residual = self._solve_iteratively(rhs, column_norms)
        # The residual term makes the error second order in the error of `other_effects`.
        explained_gram += rhs.T @ other_effects + other_effects.T @ residual
        first_effects = means - self._average_other_effects(self._split_by_factor(other_effects))
        effects = [first_effects, *self._split_by_factor(other_effects)]
        return effects, (explained_gram + explained_gram.T) / 2

    def _average_other_effects(self, other_effects: list[FloatArray]) -> FloatArray:
        """Return the weighted mean of the summed `other_effects` in each first-factor level."""
        total = self._table_by_pair[0, 1] @ other_effects[0]
        for k, factor_effects in enumerate(other_effects[1:], 2):
            total += self._table_by_pair[0, k] @ factor_effects
        total *= self.inverse_weights[0]
        return np.asarray(total)

    def _schur_matvec(self, reduced_values: FloatArray) -> FloatArray:
        """Multiply by the Schur complement without forming it; the shape is (reduced_size, k)."""
        other_effects = self._split_by_factor(reduced_values)
        level_means = self._average_other_effects(other_effects)
        level_sums = [
            self.level_weights[k][:, None] * factor_effects
            - self._table_by_pair[0, k].T @ level_means
            for k, factor_effects in enumerate(other_effects, 1)
        ]
        for (i, j), table in self._table_by_pair.items():
            if i:
                level_sums[i - 1] += table @ other_effects[j - 1]
                level_sums[j - 1] += table.T @ other_effects[i - 1]
        return np.vstack(level_sums)

    @cached_property
    def _schur_complement(self) -> Matrix:
        """The matrix of the reduced system: dense up to `_MAX_DIRECT_SIZE`, and sparse above."""
        factor_count = len(self.level_weights)
        blocks = np.empty((factor_count - 1, factor_count - 1), object)
        for i in range(1, factor_count):
            for j in range(i, factor_count):
                table = (
                    self._table_by_pair[i, j]
                    if j > i
                    else _build_diagonal_matrix(self.level_weights[i])
                )
                blocks[i - 1, j - 1] = table - self._compute_schur_update(i, j)
                blocks[j - 1, i - 1] = blocks[i - 1, j - 1].T
        if self.reduced_size <= _MAX_DIRECT_SIZE:
            return np.block([[_to_dense(block) for block in row] for row in blocks])
        return sparse.block_array(
            [[sparse.csr_array(schur_block) for schur_block in row] for row in blocks], format="csr"
        )

    def _compute_schur_update(self, i: int, j: int) -> Matrix:
        """Return the term that eliminating the first factor subtracts from block (`i`, `j`).

        It is accumulated over chunks of rows, to bound the memory of the temporaries.
        """
        left_table, right_table = self._table_by_pair[0, i], self._table_by_pair[0, j]
        chunk_size = max(left_table.shape[0] * _CHUNK_ELEMENTS // max(left_table.size, 1), 1)
        starts = range(0, left_table.shape[0], chunk_size)
        total: Matrix | None = merge_all(
            (left_table[rows] * self.inverse_weights[0][rows]).T @ right_table[rows]
            for rows in (slice(start, start + chunk_size) for start in starts)
        )
        assert total is not None
        return total

    @cached_property
    def _column_scales(self) -> FloatArray:
        """The reciprocal norms of the reduced system's dummies, of shape (reduced_size, 1)."""
        return np.asarray(np.sqrt(np.vstack(self.inverse_weights[1:])))

    def _scale_schur_complement(self) -> FloatArray:
        """Return the dense Schur complement for dummy variables of unit norm."""
        return _to_dense(self._schur_complement) * self._column_scales * self._column_scales.T

    @cached_property
    def _schur_pseudoinverse(self) -> FloatArray:
        """A dense generalized inverse of the Schur complement, from its scaled eigenvectors."""
        eigenvalues, eigenvectors = np.linalg.eigh(self._scale_schur_complement())
        inverse_factor = (
            self._column_scales
            * eigenvectors[:, eigenvalues > _NULL_EIGENVALUE_TOLERANCE]
            / np.sqrt(eigenvalues[eigenvalues > _NULL_EIGENVALUE_TOLERANCE])
        )
        return np.asarray(inverse_factor @ inverse_factor.T)

    def _solve_iteratively(
        self, rhs: FloatArray, column_norms: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the solution of the reduced system and its residual, each shaped like `rhs`.

        Conjugate gradients start with a Jacobi preconditioner. If they converge slowly and a sparse
        factorization fits in memory, that becomes the preconditioner. Each stage continues from
        the previous iterate.
        """
        solver = BlockConjugateGradient(rhs, self._column_scales, column_norms)
        inverse_diagonal = self._column_scales**2
        if solver.run(
            self._schur_matvec,
            inverse_diagonal.__mul__,
            _TOLERANCE,
            _MAX_TRIAL_ITERATIONS,
            should_stop_if_slow=True,
        ):
            return solver.solution, solver.residual
        matvec: MatvecFunction = self._schur_matvec
        max_iterations = _MAX_ITERATIONS
        entry_count = sum(table.size for table in self.pair_tables)
        if self._estimate_schur_nonzeros() <= 50 * entry_count + 10**7:
            schur_complement = self._schur_complement
            assert isinstance(schur_complement, sparse.csr_array)  # only a small one is dense
            if schur_complement.size < entry_count:
                matvec = schur_complement.__matmul__
            fill, flop_count = _estimate_cholesky_cost(schur_complement)
            if fill <= _MAX_FILL:
                # Factorize only once the iterations have cost as much as factorizing could.
                iteration_cost = min(entry_count, schur_complement.size) * rhs.shape[1]
                max_iterations = int(min(flop_count / iteration_cost, max_iterations))
                if solver.run(matvec, inverse_diagonal.__mul__, _STRICT_TOLERANCE, max_iterations):
                    return solver.solution, solver.residual
                direct_solve = self._factorize_schur(schur_complement)
                if solver.run(matvec, direct_solve, _TOLERANCE, _MAX_TRIAL_ITERATIONS):
                    solver.refine_solution(matvec, direct_solve)
                    return solver.solution, solver.residual
        if solver.run(matvec, inverse_diagonal.__mul__, _STRICT_TOLERANCE, _MAX_ITERATIONS):
            return solver.solution, solver.residual
        raise ConvergenceError(
            "The fixed effects did not converge, because their levels are weakly connected. Drop "
            "one fixed effect, or fit the largest connected set of rows."
        )

    def _estimate_schur_nonzeros(self) -> float:
        """Return an upper bound on the nonzeros that eliminating the first factor creates.

        A dense table has few columns, so all of its entries are counted as nonzero.
        """
        tables = (self._table_by_pair[0, k] for k in range(1, len(self.level_weights)))
        row_nonzeros = sum(
            table.shape[1] if isinstance(table, np.ndarray) else np.diff(table.indptr)
            for table in tables
        )
        return float(np.sum(np.broadcast_to(row_nonzeros, len(self.level_weights[0])) ** 2.0))

    def _factorize_schur(self, schur_complement: sparse.csr_array) -> MatvecFunction:
        """Return a function that approximately solves the reduced system, by sparse LU.

        A tiny ridge makes the matrix nonsingular. The caller's iterations remove its bias.
        """
        weights = np.concatenate(self.level_weights[1:])
        matrix = schur_complement + sparse.diags_array(
            np.where(weights > 0, 1e-10 * weights, 1.0), format="csr"
        )
        options = {"SymmetricMode": True}
        lu = splu(matrix.tocsc(), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options=options)
        return lu.solve

    def compute_leverages(
        self, factors: Sequence[EffectColumns], averaging_matrices: Sequence[FloatArray]
    ) -> FloatArray:
        """Return d' (D'WD)^- d for the dummy vector d of each row, of shape (n_rows,).

        This is the variance of the sum of the row's effects, for unit error variance. `factors` has
        the columns of every factor, or of the first only to ignore the others. Code -1 represents
        the average of the levels, which `averaging_matrices` define, each (n_levels, n_effects).
        """
        inverse_weights = self.inverse_weights[0]
        leverages = _compute_factor_leverages(factors[0], inverse_weights, averaging_matrices[0])
        if len(factors) == 1:
            return leverages
        first_factor_tables = sparse.hstack(
            [sparse.csr_array(self._table_by_pair[0, k]) for k in range(1, len(factors))]
        )
        means = first_factor_tables * inverse_weights
        means = sparse.vstack(
            [means, sparse.csr_array(averaging_matrices[0].T @ means)], format="csr"
        )
        indicator_matrices = [
            sparse.vstack([sparse.eye_array(len(matrix)), sparse.csr_array(matrix.T)], format="csr")
            for matrix in averaging_matrices[1:]
        ]
        chunk_size = 2**22 // self.reduced_size
        for start in range(0, len(leverages), chunk_size):
            rows = np.arange(start, min(start + chunk_size, len(leverages)))
            row_means, *indicators = (
                _multiply_sparse(factor.take_rows(rows), matrix)
                for factor, matrix in zip(factors, [means, *indicator_matrices], strict=True)
            )
            contrasts = sparse.hstack(indicators, format="csr") - row_means
            leverages[rows] += (contrasts * (contrasts @ self._schur_pseudoinverse)).sum(axis=1)
        return leverages


def square_entries(columns: EffectColumns) -> EffectColumns:
    """Return `columns` with every entry squared."""
    return columns if columns.values is None else replace(columns, values=columns.values**2)


def _compute_factor_leverages(
    columns: EffectColumns, inverse_weights: FloatArray, averaging_matrix: FloatArray
) -> FloatArray:
    """Return the leverages due to one factor alone; see `CrossTables.compute_leverages`."""
    covariance = averaging_matrix.T @ (inverse_weights * averaging_matrix)
    leverages = square_entries(columns).matvec(np.append(inverse_weights, covariance.diagonal()))
    if isinstance(columns, SlopeColumns):  # the average's intercept and slopes are correlated
        values = columns.values[:, columns.codes < 0]
        leverages[columns.codes < 0] = (values * (covariance @ values)).sum(axis=0)
    return leverages


def _multiply_sparse(columns: EffectColumns, matrix: sparse.csr_array) -> sparse.csr_array:
    """Return `columns @ matrix`, where the last rows of `matrix` are those of code -1."""
    if isinstance(columns, CodedColumns):
        return matrix[columns.codes]
    level_count = columns.level_count + 1
    extended = SlopeColumns(columns.codes % level_count, level_count, columns.values)
    return sparse.csr_array(extended.to_matrix() @ matrix)


def _estimate_cholesky_cost(matrix: sparse.csr_array) -> tuple[float, float]:
    """Estimate the nonzeros of a Cholesky factor of the CSR `matrix`, and the flops to compute it.

    Both are bounds from the envelope of the matrix in reverse Cuthill-McKee order.
    """
    degrees = np.diff(matrix.indptr)
    # Levels that meet most others, such as years, would widen the envelope, so they come last.
    is_hub = degrees > 10 * np.sqrt(len(degrees))
    submatrix = matrix[~is_hub][:, ~is_hub]
    positions = (
        np.argsort(reverse_cuthill_mckee(submatrix, symmetric_mode=True))
        if submatrix.size
        else np.zeros(submatrix.shape[0], int)
    )
    first_nonzero = positions.copy()
    np.minimum.at(
        first_nonzero,
        np.repeat(np.arange(len(positions)), np.diff(submatrix.indptr)),
        positions[submatrix.indices],
    )
    row_bandwidths = np.r_[
        positions - first_nonzero + is_hub.sum(), np.arange(is_hub.sum())
    ].astype(float)
    return float(row_bandwidths.sum()), float(row_bandwidths @ row_bandwidths)


def _build_diagonal_matrix(values: FloatArray) -> Matrix:
    if len(values) <= _MAX_DIRECT_SIZE:
        return np.diag(values)
    return sparse.diags_array(values, format="csr")


def _to_dense(matrix: Matrix) -> FloatArray:
    return np.asarray(matrix if isinstance(matrix, np.ndarray) else matrix.toarray())
