"""Orthogonal, scaled and raw polynomial bases in one or more variables (`poly`)."""

from dataclasses import dataclass
from functools import cached_property, partial
from math import comb
from typing import override

import numpy as np

from formulareg.data.columns import Column
from formulareg.design.argument_checks import (
    MAX_BASIS_COLUMNS,
    require_boolean,
    require_column,
    require_integer,
)
from formulareg.design.transforms.accumulators import (
    StatefulTransform,
    Transform,
    compute_means_and_sds,
)
from formulareg.errors import DataError, FormulaError
from formulareg.messages import format_count
from formulareg.runtime.merging import merge_all
from formulareg.type_aliases import FloatArray, IndexArray

MAX_DEGREE = 30
_CHUNK_ROWS = 2**14


@dataclass(frozen=True, eq=False)
class PolynomialBasis(Transform):
    """Polynomials of total degree 1 to `degree`, as products of univariate polynomials.

    Each variable's orthogonal polynomials follow the three-term recurrence

        p[k+1] = ((x - origin - shifts[k]) p[k] - scales[k-1] p[k-1]) / scales[k].

    If `shifts` is None, they are instead the powers of (x - origin) / scales[0].

    Attributes
    ----------
    degree : int
        The highest total degree.
    origins : ndarray of shape (n_variables,)
        The value that is subtracted from each variable.
    scales : ndarray of shape (n_variables, degree), or (n_variables, 1) if `shifts` is None
        The off-diagonal of each variable's Jacobi matrix, or the divisor of its powers.
    shifts : ndarray of shape (n_variables, degree) or None
        The diagonal of each variable's Jacobi matrix.
    constant_term : float
        The value of p[0].
    """

    degree: int
    origins: FloatArray
    scales: FloatArray
    shifts: FloatArray | None = None
    constant_term: float = 1.0

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        bases = [
            self._evaluate_basis(variable_index, x) for variable_index, x in enumerate(columns)
        ]
        if len(bases) == 1:
            return Column("matrix", bases[0], self._labels)
        values = np.ones((len(self._labels), len(columns[0])))
        for row, exponents in zip(values, self._exponents, strict=True):
            for basis, exponent in zip(bases, exponents, strict=True):
                if exponent:
                    row *= basis[exponent - 1]
        return Column("matrix", values, self._labels)

    def _evaluate_basis(self, variable_index: int, x: FloatArray) -> FloatArray:
        """Return p[1], ..., p[degree] for one variable, of shape (degree, n_rows)."""
        x, scales = x - self.origins[variable_index], self.scales[variable_index]
        basis = np.empty((self.degree, len(x)))
        if self.shifts is None:
            np.divide(x, scales[0], out=basis[0])
            for k in range(1, self.degree):
                np.multiply(basis[k - 1], basis[0], out=basis[k])
            return basis
        previous: float | FloatArray = 0.0
        current: float | FloatArray = self.constant_term
        for k, row in enumerate(basis):
            np.subtract(x, self.shifts[variable_index, k], out=row)
            row *= current
            if k:
                row -= scales[k - 1] * previous
            row *= 1 / scales[k]
            previous, current = current, row
        return basis

    @cached_property
    def _exponents(self) -> list[tuple[int, ...]]:
        """The degree in each variable of each output column, with the first varying fastest."""
        exponent_tuples: list[tuple[int, ...]] = [()]
        for _ in self.origins:
            exponent_tuples = [
                (exponent, *previous_exponents)
                for previous_exponents in exponent_tuples
                for exponent in range(self.degree - sum(previous_exponents) + 1)
            ]
        return exponent_tuples[1:]

    @cached_property
    def _labels(self) -> list[str]:
        return [".".join(map(str, exponents)) for exponents in self._exponents]


def fit_polynomial(
    *args: object, degree: object = None, raw: object = False, scaled: object = False
) -> StatefulTransform[Transform]:
    """Fit `poly` to the columns in `args`, which may end with the degree.

    By default each variable's polynomials are orthonormal on the training data, as in R. `raw`
    gives plain powers, and `scaled` gives powers of the standardized variables. Unless `raw` is
    set, raise `DataError` if a variable has no more than `degree` distinct values.
    """
    if degree is None and len(args) > 1 and not isinstance(args[-1], Column):
        *variables, degree = args
        args = tuple(variables)
    degree = require_integer("degree", 1 if degree is None else degree, 1, MAX_DEGREE)
    # Measuring from a data value avoids cancellation when a variable has a large offset.
    origins = np.array([_find_first_finite(require_column(x).to_float64()) for x in args])
    if comb(degree + len(args), degree) > MAX_BASIS_COLUMNS:
        raise FormulaError(
            f"With degree={degree}, the polynomial basis has more than {MAX_BASIS_COLUMNS:,} "
            "columns. Use a lower degree or fewer variables."
        )
    if require_boolean("raw", raw) & require_boolean("scaled", scaled):
        raise FormulaError("raw and scaled cannot both be TRUE.")
    if raw:
        return PolynomialBasis(degree, np.zeros(len(args)), np.ones((len(args), 1)))
    measures = yield partial(_accumulate_measures, origins, degree)
    for measure in measures:
        if (distinct_count := _count_distinct(measure.points, degree)) <= degree:
            raise DataError(
                f"A polynomial of degree {degree} requires {degree + 1} distinct values, but the "
                f"variable has only {format_count(distinct_count, 'distinct value')}."
            )
    if scaled:
        means, sds = yield from compute_means_and_sds()
        return PolynomialBasis(degree, means, sds[:, None])
    shifts, scales = map(
        np.array, zip(*(measure.compute_recurrence() for measure in measures), strict=True)
    )
    observation_count = round(float(measures[0].weights.sum()))
    return PolynomialBasis(degree, origins, scales, shifts[:, :-1].copy(), observation_count**-0.5)


def _find_first_finite(x: FloatArray) -> float:
    return float(next(iter(x[np.isfinite(x)]), 0.0))


def _accumulate_measures(
    origins: FloatArray, degree: int, *columns: FloatArray, frequencies: IndexArray | None
) -> tuple[_DiscreteMeasure, ...]:
    """Return the compressed measure of each of `columns`, after subtracting its origin."""
    row_count = len(columns[0])
    weights = np.broadcast_to(1.0, row_count) if frequencies is None else frequencies.astype(float)
    chunks = [slice(start, start + _CHUNK_ROWS) for start in range(0, row_count, _CHUNK_ROWS)]

    def build_measure(x: FloatArray, origin: float) -> _DiscreteMeasure:
        return merge_all(
            _DiscreteMeasure(x[chunk] - origin, weights[chunk], degree).compress_support()
            for chunk in chunks
        )

    return tuple(map(build_measure, columns, origins, strict=True))


def _count_distinct(points: FloatArray, threshold: int) -> int:
    """Count the distinct `points`. A result above `threshold` may be only a lower bound."""
    distinct_count = len(set(points[: 4 * threshold + 4].tolist()))
    return distinct_count if distinct_count > threshold else len(np.unique(points))


@dataclass(frozen=True)
class _DiscreteMeasure:
    """Weighted points whose moments match those of a column up to order 2 * `degree` + 1.

    These moments determine the three-term recurrence. A Gauss quadrature rule with `degree` + 1
    nodes preserves them, so the recurrence can be fitted in one mergeable pass.
    """

    points: FloatArray
    weights: FloatArray
    degree: int

    def __add__(self, other: _DiscreteMeasure) -> _DiscreteMeasure:
        points = np.concatenate([self.points, other.points])
        weights = np.concatenate([self.weights, other.weights])
        return _DiscreteMeasure(points, weights, self.degree).compress_support()

    def compress_support(self) -> _DiscreteMeasure:
        """Return an equivalent measure with at most 2048 points.

        If there are few distinct points, duplicates are merged. Otherwise the points are replaced
        by the Gauss quadrature rule, from the eigenvectors of the Jacobi matrix (Golub-Welsch).
        """
        if len(self.points) <= 2048:
            return self
        if _count_distinct(self.points, 4 * self.degree) <= 4 * self.degree:
            points, codes = np.unique(self.points, return_inverse=True)
            return _DiscreteMeasure(points, np.bincount(codes, self.weights), self.degree)
        shifts, scales = self.compute_recurrence()
        points, eigenvectors = np.linalg.eigh(np.diag(shifts) + np.diag(scales, -1))
        return _DiscreteMeasure(points, self.weights.sum() * eigenvectors[0] ** 2, self.degree)

    def compute_recurrence(self) -> tuple[FloatArray, FloatArray]:
        """Return the Jacobi matrix's diagonal (degree + 1,) and off-diagonal (degree,) by Lanczos.

        These are the shifts and scales of the three-term recurrence.
        """
        lanczos_vectors = np.empty((self.degree + 1, len(self.points)))
        np.sqrt(self.weights / self.weights.sum(), out=lanczos_vectors[0])
        shifts, scales = np.empty(self.degree + 1), np.empty(self.degree)
        for k, vector in enumerate(lanczos_vectors):
            residual = self.points * vector
            shifts[k] = residual @ vector
            if k == self.degree:
                break
            residual -= shifts[k] * vector
            if k:
                residual -= scales[k - 1] * lanczos_vectors[k - 1]
            if k > 2:  # reorthogonalize, since rounding error grows with the degree
                residual -= (lanczos_vectors[: k + 1] @ residual) @ lanczos_vectors[: k + 1]
            scales[k] = np.sqrt(residual @ residual)
            np.multiply(residual, 1 / scales[k], out=lanczos_vectors[k + 1])
        return shifts, scales


STATEFUL_TRANSFORMS = {"poly": fit_polynomial}
