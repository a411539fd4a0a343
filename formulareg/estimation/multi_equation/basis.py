"""The coordinates in which a model with several equations is fitted, and its derivatives there.

The *parameters* are each equation's intercept and slopes, followed by the family's constants. The
*coordinates* replace the intercept and slopes by the coefficients of orthonormal columns, so that
units, offsets and collinearity affect neither the Newton steps nor the tolerances.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, combinations_with_replacement, groupby, pairwise, starmap
from typing import NamedTuple

import numpy as np
from scipy import linalg

from formulareg.design.blocks import Block
from formulareg.estimation.least_squares.solution import LeastSquaresSolution
from formulareg.families.multi_equation import MultiEquationFamily, RowDerivatives
from formulareg.type_aliases import FloatArray, IndexArray


class LikelihoodSums(NamedTuple):
    """A log-likelihood, with its gradient and its observed information in the coordinates."""

    llf: float
    gradient: FloatArray
    information: FloatArray


def _apply_weights(block: Block, values: FloatArray) -> FloatArray:
    return values if block.weights is None else values * block.weights


def _list_slices(lengths: list[int]) -> list[slice]:
    return list(starmap(slice, pairwise(accumulate(lengths, initial=0))))


@dataclass(frozen=True, eq=False)
class EquationBasis:
    """The map from the coordinates to the parameters and to the rows' predictors.

    Attributes
    ----------
    family : MultiEquationFamily
    part_fits : tuple of LeastSquaresSolution
        A least-squares fit of each of `ModelSpec.parts`, which whitens it and finds its aliasing.
    """

    family: MultiEquationFamily
    part_fits: tuple[LeastSquaresSolution, ...]

    @cached_property
    def equation_fits(self) -> list[LeastSquaresSolution]:
        """The member of `part_fits` for each equation."""
        return [self.part_fits[equation.part_index] for equation in self.family.equations]

    @cached_property
    def _has_intercepts(self) -> list[bool]:
        pairs = zip(self.family.equations, self.equation_fits, strict=True)
        return [equation.has_intercept and fit.is_centered for equation, fit in pairs]

    @cached_property
    def parameter_slices(self) -> list[slice]:
        """Each equation's parameters, then the constants. An absent intercept has a placeholder."""
        counts = [len(fit.slopes) + 1 for fit in self.equation_fits]
        return _list_slices([*counts, len(self.family.constant_labels)])

    @cached_property
    def coordinate_slices(self) -> list[slice]:
        """Each equation's coordinates, then the constants. Aliased columns have none."""
        pairs = zip(self._has_intercepts, self.equation_fits, strict=True)
        counts = [has_intercept + fit.inverse_cholesky.shape[1] for has_intercept, fit in pairs]
        return _list_slices([*counts, len(self.family.constant_labels)])

    @cached_property
    def _equation_runs(self) -> list[tuple[slice, slice]]:
        """Each run of equations with the same columns, and its coordinates. They share a product."""
        part_indices = (equation.part_index for equation in self.family.equations)
        keys = zip(part_indices, self._has_intercepts, strict=True)
        slices = self.coordinate_slices
        return [
            (run, slice(slices[run.start].start, slices[run.stop].start))
            for run in _list_slices([len(list(items)) for _, items in groupby(keys)])
        ]

    @cached_property
    def _whitening_matrices(self) -> list[FloatArray]:
        """For each part, the map from its centered columns to columns with a mean square of 1."""
        return [fit.inverse_cholesky * fit.moments.total_weight**0.5 for fit in self.part_fits]

    @cached_property
    def loadings(self) -> FloatArray:
        """The parameters as combinations of the coordinates: shape (n_parameters, n_coordinates)."""
        blocks, constant_count = [], len(self.family.constant_labels)
        for equation, fit in zip(self.family.equations, self.equation_fits, strict=True):
            whitening = self._whitening_matrices[equation.part_index]
            block = np.vstack([-fit.group_centers[:-1, 0] @ whitening, whitening])
            is_estimated = equation.has_intercept and fit.is_centered
            blocks.append(np.c_[np.eye(len(block), int(is_estimated)), block])
        loadings = np.asarray(linalg.block_diag(*blocks, np.eye(constant_count)))
        if not self.family.equations[0].has_intercept:  # each threshold is minus an intercept
            loadings[self.parameter_slices[-1]] -= loadings[0]
            loadings[0] = 0
        return loadings

    @cached_property
    def null_vectors(self) -> FloatArray:
        """The changes in the parameters that aliasing hides: shape (n_parameters, n_dependencies)."""
        blocks = [
            np.zeros((len(fit.slopes) + 1, 0))
            if fit.dependencies is None
            else fit.dependencies.parameter_vectors
            for fit in self.equation_fits
        ]
        vectors = np.asarray(
            linalg.block_diag(*blocks, np.zeros((len(self.family.constant_labels), 0)))
        )
        if not self.family.equations[0].has_intercept:
            vectors[self.parameter_slices[-1]] -= vectors[0]
            vectors[0] = 0
        return vectors

    def build_coordinates(self, intercepts: FloatArray, constants: FloatArray) -> FloatArray:
        """Return the coordinates of the model with `intercepts`, where it has them, and no slopes."""
        coordinates = np.zeros(self.coordinate_slices[-1].stop)
        for index, intercept in enumerate(intercepts):
            if self._has_intercepts[index]:
                coordinates[self.coordinate_slices[index].start] = intercept
        coordinates[self.coordinate_slices[-1]] = constants
        return coordinates

    def expand_part_matrices(self, matrices: list[FloatArray]) -> FloatArray:
        """Return the sum over the equations of their part's matrix, in the coordinates.

        Each of `matrices` has a row and a column for the constant and for each whitened column.
        """
        count = self.coordinate_slices[-1].stop
        total = np.zeros((count, count))
        for index, equation in enumerate(self.family.equations):
            matrix, span = matrices[equation.part_index], self.coordinate_slices[index]
            embedding = np.zeros((count, len(matrix)))
            embedding[span] = np.eye(len(matrix))[1 - self._has_intercepts[index] :]
            if not equation.has_intercept:
                embedding[self.coordinate_slices[-1], 0] = -1
            total += embedding @ matrix @ embedding.T
        return total

    def split_columns(self, columns: FloatArray) -> list[FloatArray]:
        """Split design `columns`, stored as rows, into those of each part."""
        return [columns[part] for part in _list_slices([len(fit.slopes) for fit in self.part_fits])]

    def whiten_block(self, block: Block) -> list[FloatArray]:
        """Return the columns of each equation's coordinates: each (n_columns, n_rows)."""
        parts = []
        for x, fit, whitening in zip(
            self.split_columns(block.values), self.part_fits, self._whitening_matrices, strict=True
        ):
            columns = np.empty((1 + whitening.shape[1], len(block)))
            columns[0] = 1
            np.matmul(whitening.T, x - fit.group_centers[:-1], out=columns[1:])
            parts.append(columns)
        pairs = zip(self.family.equations, self._has_intercepts, strict=True)
        return [
            parts[equation.part_index][1 - has_intercept :] for equation, has_intercept in pairs
        ]

    def differentiate_rows(
        self, coordinates: FloatArray, block: Block
    ) -> tuple[list[FloatArray], RowDerivatives]:
        """Return `whiten_block` and the family's derivatives at `coordinates`."""
        columns = self.whiten_block(block)
        eta = np.empty((len(columns), len(block)))
        for equations, span in self._equation_runs:
            x, rows = columns[equations.start], eta[equations]
            np.dot(coordinates[span].reshape(len(rows), len(x)), x, out=rows)
        eta[0] = block.add_offset(eta[0])
        constants = coordinates[self.coordinate_slices[-1]]
        return columns, self.family.compute_derivatives(block.response, eta, constants)

    def sum_derivatives(
        self, coordinates: FloatArray, block: Block, with_information: bool = True
    ) -> tuple[float, FloatArray, FloatArray | None]:
        """Return the share of `block` in the `LikelihoodSums` at `coordinates`."""
        columns, (log_likelihoods, scores, information) = self.differentiate_rows(
            coordinates, block
        )
        constant_indices = self.family.select_constants(block.response)
        scores = _apply_weights(block, np.asarray(scores))
        constant_gradient = np.zeros(len(self.family.constant_labels))
        for indices, row in zip(constant_indices, scores[len(columns) :], strict=True):
            constant_gradient += np.bincount(indices, row, len(constant_gradient))
        # Unlike `@`, `dot` releases the GIL for a small result.
        gradients = (
            np.dot(scores[equations], columns[equations.start].T).ravel()
            for equations, _ in self._equation_runs
        )
        gradient = np.concatenate([*gradients, constant_gradient])
        llf = float(_apply_weights(block, log_likelihoods).sum())
        if not with_information:
            return llf, gradient, None
        rows = [[_apply_weights(block, values) for values in row] for row in information]
        return llf, gradient, self._sum_information(columns, constant_indices, rows)

    def _sum_information(
        self, columns: list[FloatArray], constant_indices: IndexArray, rows: list[list[FloatArray]]
    ) -> FloatArray:
        """Return the information in the coordinates, from the weighted `RowDerivatives.information`."""
        slices, size = self.coordinate_slices, len(self.family.constant_labels)
        span, row_indices = slices[-1], np.arange(len(rows[0][0]))
        constant_rows = list(enumerate(constant_indices, len(columns)))
        # The blocks on the diagonal are halved, since the result is this matrix plus its transpose.
        triangle = np.zeros((span.stop, span.stop))
        for k, x in enumerate(columns):
            weighted_columns = np.empty_like(x)
            for j in range(k, len(columns)):
                np.multiply(x, rows[j][k], out=weighted_columns)
                triangle[slices[j], slices[k]] = columns[j].dot(weighted_columns.T) / (1 + (j == k))
            cross_weights = np.zeros((size, len(row_indices)))
            for j, indices in constant_rows:
                cross_weights[indices, row_indices] += rows[j][k]
            triangle[span, slices[k]] = cross_weights.dot(x.T)
        for (k, other_indices), (j, indices) in combinations_with_replacement(constant_rows, 2):
            sums = np.bincount(indices * size + other_indices, rows[j][k], size * size)
            triangle[span, span] += sums.reshape(size, size) / (1 + (j == k))
        return triangle + triangle.T

    def apply_chain_rule(
        self, block: Block, columns: list[FloatArray], derivatives: FloatArray
    ) -> FloatArray:
        """Convert `derivatives` by the predictors, of shape (m, n_rows), to weighted ones by coordinate.

        `columns` is `whiten_block(block)`. The result has shape (n_coordinates, n_rows).
        """
        slices, derivatives = self.coordinate_slices, derivatives * block.w
        result = np.zeros((slices[-1].stop, len(block)))
        for span, x, row in zip(slices, columns, derivatives, strict=False):
            result[span] = x * row
        constant_indices = self.family.select_constants(block.response)
        for indices, row in zip(constant_indices, derivatives[len(columns) :], strict=True):
            result[slices[-1].start + indices, np.arange(len(block))] += row
        return result

    def compute_scores(self, coordinates: FloatArray, block: Block) -> FloatArray:
        """Return each row's weighted score for the coordinates, of shape (n_coordinates, n_rows)."""
        columns, derivatives = self.differentiate_rows(coordinates, block)
        return self.apply_chain_rule(block, columns, np.array(derivatives.scores))
