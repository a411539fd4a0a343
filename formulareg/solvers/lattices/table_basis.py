"""A tensor-product basis for multilinear lookup tables on the unit cube, by interaction order."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations, product

import numpy as np

from formulareg.type_aliases import FloatArray, IndexArray


@dataclass(frozen=True)
class TableBasis:
    """The products of one shape function along each of at most `interaction_order` axes.

    The shape functions of an axis are the nonconstant orthogonal polynomials on its `lattice_size`
    vertices, interpolated linearly. If `interaction_order` equals `dimension_count`, the products
    span all tables. The first basis function is the constant.
    """

    dimension_count: int
    lattice_size: int
    interaction_order: int

    @cached_property
    def _shape_functions(self) -> FloatArray:
        """The vertex values of each shape function, of shape (lattice_size - 1, lattice_size)."""
        vertices = np.linspace(-1, 1, self.lattice_size)
        q, r = np.linalg.qr(np.polynomial.legendre.legvander(vertices, self.lattice_size - 1))
        return np.asarray((q * np.sign(r.diagonal()) * self.lattice_size**0.5).T[1:])

    @cached_property
    def shape_indices(self) -> IndexArray:
        """The shape functions in each product, of shape (interaction_order, n_coefficients).

        Indices count from 1 through the shape functions of all axes. 0 is the constant, as padding.
        """
        shape_count, index_rows = self.lattice_size - 1, []
        for order in range(self.interaction_order + 1):
            for axes in combinations(range(self.dimension_count), order):
                for shapes in product(range(shape_count), repeat=order):
                    indices = [
                        1 + axis * shape_count + shape
                        for axis, shape in zip(axes, shapes, strict=True)
                    ]
                    index_rows.append(indices + [0] * (self.interaction_order - order))
        return np.array(index_rows).T

    @cached_property
    def degrees(self) -> IndexArray:
        """The total polynomial degree of each basis function, of shape (n_coefficients,)."""
        return np.asarray(
            np.where(
                self.shape_indices > 0, (self.shape_indices - 1) % (self.lattice_size - 1) + 1, 0
            ).sum(axis=0)
        )

    @cached_property
    def _factorizations(self) -> list[list[tuple[int, int]]]:
        """For each product, all pairs (earlier product, 0-based shape function) that give it."""
        products = [
            tuple(filter(None, shape_indices)) for shape_indices in self.shape_indices.T.tolist()
        ]
        product_indices = {shape_indices: index for index, shape_indices in enumerate(products)}
        return [
            [
                (
                    product_indices[shape_indices[:position] + shape_indices[position + 1 :]],
                    shape_index - 1,
                )
                for position, shape_index in enumerate(shape_indices)
            ]
            for shape_indices in products
        ]

    @cached_property
    def _derivative_indices(self) -> IndexArray:
        """The (product, cofactor, shape function) index triples of the product rule, as columns."""
        index_rows = [
            (product_index, *factorization)
            for product_index, factorizations in enumerate(self._factorizations)
            for factorization in factorizations
        ]
        return np.array(index_rows).T

    def _find_cells(self, coordinates: FloatArray) -> IndexArray:
        """Return the cell index along each axis, broadcastable to shape (n_axes, n_rows)."""
        if self.lattice_size == 2:  # the table has a single cell
            return np.zeros((len(coordinates), 1), np.intp)
        return np.asarray(
            np.minimum(
                (coordinates * (self.lattice_size - 1)).astype(np.intp), self.lattice_size - 2
            )
        )

    def evaluate_basis(
        self, coordinates: FloatArray, scales: FloatArray | float = 1.0
    ) -> FloatArray:
        """Return the basis functions times `scales`, of shape (n_coefficients, n_rows).

        `coordinates` has shape (n_axes, n_rows), with values in [0, 1]. `scales` is a scalar or has
        shape (n_rows,).
        """
        cell_indices = self._find_cells(coordinates)
        shape_values = np.diff(self._shape_functions).take(cell_indices, axis=1) * (
            coordinates * (self.lattice_size - 1) - cell_indices
        )
        shape_values += self._shape_functions.take(cell_indices, axis=1)
        shape_values = shape_values.swapaxes(0, 1).reshape(
            self.dimension_count * (self.lattice_size - 1), -1
        )
        columns = np.empty((len(self.degrees), coordinates.shape[1]))
        columns[0] = scales
        for column, factorizations in zip(columns[1:], self._factorizations[1:], strict=True):
            cofactor_index, shape_index = factorizations[-1]
            np.multiply(columns[cofactor_index], shape_values[shape_index], out=column)
        return columns

    def compute_gradient(
        self, coefficients: FloatArray, coordinates: FloatArray, columns: FloatArray
    ) -> FloatArray:
        """Return the gradient of the table with `coefficients`, of shape (n_axes, n_rows).

        `columns` is the result of `evaluate_basis` at `coordinates`. Its scales carry over.
        """
        product_indices, cofactor_indices, shape_indices = self._derivative_indices
        multipliers = np.zeros((self.dimension_count * (self.lattice_size - 1), len(columns)))
        multipliers[shape_indices, cofactor_indices] = coefficients[product_indices]
        shape_gradients = (multipliers @ columns).reshape(
            self.dimension_count, self.lattice_size - 1, -1
        )
        slopes = np.diff(self._shape_functions) * (self.lattice_size - 1)
        return np.asarray(
            np.einsum("asr,sar->ar", shape_gradients, slopes.take(self._find_cells(coordinates), 1))
        )

    @cached_property
    def vertex_values(self) -> FloatArray:
        """The basis at every vertex, of shape (n_coefficients, lattice_size, ..., lattice_size)."""
        grid = np.indices((self.lattice_size,) * self.dimension_count).reshape(
            self.dimension_count, -1
        )
        return self.evaluate_basis(grid / (self.lattice_size - 1)).reshape(
            -1, *(self.lattice_size,) * self.dimension_count
        )

    def compute_edge_differences(self, axis: int) -> FloatArray:
        """Return the map from coefficients to differences between adjacent vertices along `axis`.

        The shape is (n_edges, n_coefficients).
        """
        return np.diff(self.vertex_values, axis=axis + 1).reshape(len(self.vertex_values), -1).T

    def get_slope_index(self, axis: int) -> int:
        """Return the index of the basis function that is the linear main effect of `axis`."""
        return 1 + axis * (self.lattice_size - 1)
