"""Products with V^-1, for given covariances of the random effects, from the cross-products.

The rows of each level of the first factor, which has the most levels, are compressed to as many
orthogonal *pseudo-rows* as it has effects. In those, its part of V is a small matrix K per level,
so it is eliminated without cancellation. The remaining factors then have the Schur complement
M = I + Lambda' Z_r' V_0^-1 Z_r Lambda, which is factorized densely or sparsely.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.sparse import csr_array

from formulareg.design.blocks import RandomColumns
from formulareg.design.column_blocks import sum_by_code
from formulareg.estimation.mixed.coupling import Coupling
from formulareg.estimation.mixed.cross_products import CrossProducts
from formulareg.linalg.batched import (
    combine_batch,
    factorize_batch,
    solve_lower_batch,
    solve_upper_batch,
)
from formulareg.runtime.threads import limit_numpy_blas_threads
from formulareg.type_aliases import FloatArray, IndexArray

_MAX_CHUNK_ENTRIES = 2**22
_MIN_THREADED_SIZE = 60  # LAPACK uses threads for a larger Schur complement


class _RemainingRows(NamedTuple):
    """Rows v = z - U'w, in which the remaining effects enter directly and through the first ones.

    w has `weights` on the pseudo-rows of `levels`, and z has `values` in `columns`.
    """

    levels: IndexArray
    weights: FloatArray
    columns: IndexArray
    values: FloatArray


class MixedSystem:
    """The cross-products, compressed to pseudo-rows. Nothing here depends on the covariances.

    `shift` is added to the diagonal of Z'WZ for each level of the first factor.

    Attributes
    ----------
    effect_columns, dense_columns : ndarray of shape (n_columns, n_effects, n_levels)
        The pseudo-rows of the first factor's columns, and of the dense columns.
    within_gram : ndarray of shape (n_dense, n_dense)
        The products of the dense columns that the pseudo-rows do not account for.
    coupling : Coupling or None
        None if there is one factor. It may be given, if it is known from the same rows.
    """

    def __init__(
        self, products: CrossProducts, coupling: Coupling | None = None, shift: float = 0.0
    ) -> None:
        self.products, effect_products = products, products.get_effect_products(0)
        if shift:
            effect_products = effect_products + shift * np.eye(len(effect_products))[..., None]
        self.effect_columns = factorize_batch(effect_products)
        self.dense_columns = solve_lower_batch(self.effect_columns, products.get_dense_products(0))
        dense_rows = _flatten_effects(self.dense_columns)
        self.within_gram = products.gram - dense_rows @ dense_rows.T
        self.coupling = coupling
        if not products.pair_sums:
            return
        self.coupling = coupling = coupling or Coupling.from_products(products)
        pairs, remaining_count = products.list_pairs(), len(coupling.effect_rows)
        self._remaining_pairs = pairs[remaining_count:]
        self._cell_columns = [
            solve_lower_batch(self.effect_columns[..., levels], sums)
            for _, _, levels, _, sums in pairs[:remaining_count]
        ]
        entries = self.compute_entries(list(map(np.eye, products.effect_counts)))
        totals = [products.get_dense_products(index + 1) for index in range(remaining_count)]
        self.within_products = coupling.split_effects(
            coupling.stack_effects(totals) - coupling.build_matrix(entries).T @ dense_rows.T
        )

    def limit_threads(self) -> AbstractContextManager[None]:
        """Return a context in which to factorize repeatedly."""
        size = 0 if self.coupling is None else self.coupling.layout.size
        return limit_numpy_blas_threads(size > _MIN_THREADED_SIZE)

    def compute_entries(self, loadings: Sequence[FloatArray]) -> FloatArray:
        """Return the pseudo-rows of Z_r Lambda, of shape (n_effects, n_entries)."""
        assert self.coupling is not None
        parts = [
            np.einsum("ab,ain->ibn", loading, columns).reshape(columns.shape[1], -1)
            for loading, columns in zip(loadings[1:], self._cell_columns, strict=True)
        ]
        return np.concatenate(parts, axis=1).take(self.coupling.entry_order, axis=1)

    def build_remaining_products(self, loadings: Sequence[FloatArray]) -> FloatArray:
        """Return I + Lambda' Z_r'WZ_r Lambda, as the `data` of the coupling's layout."""
        assert self.coupling is not None
        layout, effect_rows = self.coupling.layout, [np.zeros(0, int), *self.coupling.effect_rows]
        data = layout.make_identity()
        diagonal_blocks = [
            (index, index, levels, levels, self.products.get_effect_products(index))
            for index, levels in enumerate(map(np.arange, self.products.level_counts[1:]), 1)
        ]
        for first, second, first_levels, second_levels, sums in (
            *diagonal_blocks,
            *self._remaining_pairs,
        ):
            positions = layout.locate_elements(
                effect_rows[second][:, None, second_levels], effect_rows[first][:, first_levels]
            )
            data[positions] += loadings[first].T @ combine_batch(loadings[second].T, sums)
        return data


class Factorization:
    """The factorization of V for the `loadings` Lambda, one (n_effects, n_effects) per factor.

    Attributes
    ----------
    log_det : float
        log |V| + log |W|.
    gram : ndarray of shape (n_dense, n_dense)
        [X y]' V^-1 [X y].
    """

    def __init__(self, system: MixedSystem, loadings: Sequence[FloatArray]) -> None:
        self.system, self.loadings = system, loadings
        scaled_columns = combine_batch(loadings[0].T, system.effect_columns)
        covariances = np.einsum("kim,kjm->ijm", scaled_columns, scaled_columns)
        diagonal = np.arange(len(covariances))
        covariances[diagonal, diagonal] += 1
        self._roots = factorize_batch(covariances)
        self.log_det = 2 * float(np.log(self._roots[diagonal, diagonal]).sum())
        # The pseudo-rows times K^-1/2. The dense ones then lose what the other factors predict.
        self._effect_columns = solve_lower_batch(self._roots, system.effect_columns)
        self._dense_columns = solve_lower_batch(self._roots, system.dense_columns)
        dense_rows = _flatten_effects(self._dense_columns)
        self.gram = system.within_gram + dense_rows @ dense_rows.T
        if system.coupling is not None:
            self._factorize_complement(system.coupling, dense_rows)

    def _factorize_complement(self, coupling: Coupling, dense_rows: FloatArray) -> None:
        layout, system = coupling.layout, self.system
        entries, roots = (
            system.compute_entries(self.loadings),
            self._roots[..., coupling.entry_levels],
        )
        self._entries = solve_lower_batch(roots, entries)
        self._matrix = coupling.build_matrix(self._entries)
        data = system.build_remaining_products(self.loadings)
        downdates = solve_upper_batch(roots, self._entries) - entries
        layout.add_row_products(
            data, coupling.build_matrix(entries), coupling.build_matrix(downdates)
        )
        self._factor = layout.factorize(data)
        within_products = [
            loading.T @ products
            for loading, products in zip(self.loadings[1:], system.within_products, strict=True)
        ]
        products = coupling.stack_effects(within_products) + self._matrix.T @ dense_rows.T
        solutions = layout.solve(self._factor, products)
        self._spherical_modes = coupling.split_effects(solutions)
        self.log_det += 2 * float(np.log(self._factor[layout.diagonal]).sum())
        self.gram -= products.T @ solutions
        dense_rows -= (self._matrix @ solutions).T

    @cached_property
    def _inverse(self) -> FloatArray:
        assert self.system.coupling is not None
        return self.system.coupling.layout.invert(self._factor)

    @cached_property
    def _inverse_loadings(self) -> list[FloatArray]:
        return [np.linalg.inv(loading) for loading in self.loadings[1:]]

    def _compute_first_scores(self, combinations: FloatArray) -> FloatArray:
        columns = combine_batch(combinations.T, self._dense_columns)
        return np.asarray(np.einsum("aim,kim->kam", self._effect_columns, columns))

    def _combine_spherical_modes(self, combinations: FloatArray) -> list[FloatArray]:
        modes = self._spherical_modes if self.system.coupling else []
        return [combine_batch(combinations.T, factor_modes) for factor_modes in modes]

    def compute_modes(self, combinations: FloatArray) -> list[FloatArray]:
        """Return the predicted effects Psi Z' V^-1 v, for each vector v of [X y] @ `combinations`.

        `combinations` has shape (n_dense, k), and each factor's result (k, n_effects, n_levels).
        """
        first_modes = self.loadings[0].T @ self._compute_first_scores(combinations)
        spherical_modes = [first_modes, *self._combine_spherical_modes(combinations)]
        return list(map(np.matmul, self.loadings, spherical_modes, strict=True))

    def compute_scores(self, combinations: FloatArray) -> list[FloatArray]:
        """Return Z' V^-1 v, as `compute_modes` does. The loadings must be invertible."""
        modes = self._combine_spherical_modes(combinations)
        return [
            self._compute_first_scores(combinations),
            *(
                inverse.T @ mode
                for inverse, mode in zip(self._inverse_loadings, modes, strict=True)
            ),
        ]

    def compute_traces(self) -> list[FloatArray]:
        """Return the sum over each factor's levels of Z' V^-1 Z, of shape (n_effects, n_effects).

        This is the derivative of `log_det` with respect to Psi. The loadings must be invertible.
        """
        first_effect_rows = _flatten_effects(self._effect_columns)
        traces = [first_effect_rows @ first_effect_rows.T]
        if (coupling := self.system.coupling) is None:
            return traces
        weighted_columns = np.einsum("ijm,ajm->aim", self._inverse_blocks, self._effect_columns)
        traces[0] -= first_effect_rows @ _flatten_effects(weighted_columns).T
        for rows, inverse in zip(coupling.effect_rows, self._inverse_loadings, strict=True):
            blocks = self._inverse[coupling.layout.locate_elements(rows[:, None], rows)]
            traces.append(inverse.T @ (np.eye(len(rows))[..., None] - blocks).sum(axis=2) @ inverse)
        return traces

    def compute_effect_gram(self, effects: Sequence[FloatArray]) -> FloatArray:
        """Return A' V^-1 A, where each column of A is Z times some effects of a single factor.

        `effects` has an array (n_vectors, n_effects, n_levels) for each factor, and the columns are
        in that order. The loadings must be invertible.
        """
        first_rows = _flatten_effects(np.einsum("aim,kam->kim", self._effect_columns, effects[0]))
        if (coupling := self.system.coupling) is None:
            return np.asarray(first_rows @ first_rows.T)
        first_count, vector_count = len(first_rows), sum(map(len, effects))
        vectors, start = np.zeros((coupling.layout.size, vector_count)), first_count
        for rows, inverse, factor_effects in zip(
            coupling.effect_rows, self._inverse_loadings, effects[1:], strict=True
        ):
            stop = start + len(factor_effects)
            vectors[rows, start:stop] = -(inverse @ factor_effects).transpose(1, 2, 0)
            start = stop
        gram = vectors.T @ vectors
        gram[:first_count, :first_count] = first_rows @ first_rows.T
        vectors[:, :first_count] = self._matrix.T @ first_rows.T
        return np.asarray(gram - vectors.T @ coupling.layout.solve(self._factor, vectors))

    def compute_conditional_variances(self, columns: Sequence[RandomColumns]) -> FloatArray:
        """Return Var(z'b | y, beta) / sigma^2 for each row z of `columns`, of shape (n_rows,).

        The effects of a level whose code is -1 are left out.
        """
        loaded = [
            loading.T @ (values * (codes >= 0))
            for loading, (codes, values) in zip(self.loadings, columns, strict=True)
        ]
        levels = columns[0].codes.clip(0)
        weights = np.einsum(
            "ain,an->in", self._effect_columns[..., levels], self.loadings[0] @ loaded[0]
        )
        variances = np.square(loaded[0]).sum(axis=0) - np.square(weights).sum(axis=0)
        if (coupling := self.system.coupling) is not None:
            remaining_rows = np.vstack(
                [
                    rows[:, codes]
                    for rows, (codes, _) in zip(coupling.effect_rows, columns[1:], strict=True)
                ]
            )
            rows = _RemainingRows(levels, weights, remaining_rows, np.vstack(loaded[1:]))
            forms = self._look_up_forms(coupling, rows)
            if len(new_indices := np.flatnonzero(np.isnan(forms))):
                new_rows = _RemainingRows._make(array[..., new_indices] for array in rows)
                forms[new_indices] = self._solve_for_forms(coupling, new_rows)
            variances += forms
        return np.asarray(variances.clip(0))

    @cached_property
    def _inverse_entries(self) -> FloatArray:
        """The entries of U M^-1, where U has the remaining factors' whitened pseudo-rows."""
        assert self.system.coupling is not None
        return self.system.coupling.sample_product(self._matrix, self._inverse)

    @cached_property
    def _inverse_blocks(self) -> FloatArray:
        """The diagonal blocks of U M^-1 U', of shape (n_effects, n_effects, n_levels)."""
        coupling = self.system.coupling
        assert coupling is not None
        return np.array(
            [
                sum_by_code(
                    coupling.entry_levels, coupling.level_count, self._inverse_entries, entries
                )
                for entries in self._entries
            ]
        )

    def _look_up_forms(self, coupling: Coupling, rows: _RemainingRows) -> FloatArray:
        """Return v' M^-1 v for each of `rows`; NaN if its levels share no training row."""
        entry_indices, has_entry = coupling.find_entries(rows.levels, rows.columns)
        positions = coupling.layout.locate_elements(rows.columns[:, None], rows.columns)
        direct, mixed, indirect = (
            np.einsum("an,abn,bn->n", left, matrices, right)
            for left, matrices, right in (
                (rows.values, self._inverse.take(positions, mode="clip"), rows.values),
                (rows.weights, self._inverse_entries.take(entry_indices, axis=1), rows.values),
                (rows.weights, self._inverse_blocks.take(rows.levels, axis=2), rows.weights),
            )
        )
        return np.where(
            (has_entry | (rows.values == 0)).all(axis=0), direct - 2 * mixed + indirect, np.nan
        )

    def _solve_for_forms(self, coupling: Coupling, rows: _RemainingRows) -> FloatArray:
        matrix = csr_array(self._matrix)
        first_rows = np.add.outer(np.arange(len(rows.weights)) * coupling.level_count, rows.levels)
        direct = _build_row_matrix(rows.columns, rows.values, matrix.shape[1])
        indirect = _build_row_matrix(first_rows, rows.weights, matrix.shape[0])
        chunk_size = max(_MAX_CHUNK_ENTRIES // np.diff(matrix.indptr).max(), 1)
        chunks = (
            slice(start, start + chunk_size) for start in range(0, len(rows.levels), chunk_size)
        )
        return np.concatenate(
            [
                coupling.layout.compute_quadratic_forms(
                    direct[chunk] - indirect[chunk] @ matrix, self._factor, self._inverse
                )
                for chunk in chunks
            ]
        )


def _flatten_effects(columns: FloatArray) -> FloatArray:
    return columns.reshape(len(columns), -1)


def _build_row_matrix(indices: IndexArray, values: FloatArray, column_count: int) -> csr_array:
    """Return the sparse matrix whose row i has `values[:, i]` in the columns `indices[:, i]`."""
    entry_count, row_count = values.shape
    row_starts = np.arange(row_count + 1) * entry_count
    return csr_array((values.T.ravel(), indices.T.ravel(), row_starts), (row_count, column_count))
