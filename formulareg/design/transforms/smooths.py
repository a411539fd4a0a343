"""Bases for mgcv-style smooth terms (`s` and `te`), in which every penalty is diagonal."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from math import prod
from typing import override

import numpy as np

from formulareg.data.columns import Column
from formulareg.design.argument_checks import describe_value, require_integer, require_number
from formulareg.design.factors import RANDOM_SCHEME, Contrast, build_categorical
from formulareg.design.transforms.accumulators import (
    DistinctValuesAccumulator,
    StatefulTransform,
    Transform,
    compute_basis_means,
)
from formulareg.design.transforms.cardinal_splines import CardinalSpline, compute_null_space
from formulareg.errors import DataError, FormulaError
from formulareg.migration_hints import SMOOTH_DF_HINT
from formulareg.type_aliases import FloatArray, IndexArray

MAX_MARGIN_KNOTS = 500  # limit on k for one variable
MAX_TENSOR_COLUMNS = 2000  # limit on the product of k over the variables


@dataclass(frozen=True, eq=False)
class MarginalBasis:
    """A spline basis for one variable, rotated to the eigenvectors of its roughness penalty.

    The basis functions are a constant, a linear function unless the spline is cyclic, and then the
    penalized functions in order of increasing roughness.

    Attributes
    ----------
    spline : CardinalSpline
        The basis before rotation.
    eigenvectors : ndarray of shape (basis_size, basis_size)
        Orthonormal columns, each holding one basis function's values at the knots.
    penalty_eigenvalues : ndarray of shape (basis_size,)
        The diagonal of the penalty, relative to its largest element.
    requested_k : int
        The value of `k` before it was capped at the number of distinct values.
    """

    spline: CardinalSpline
    eigenvectors: FloatArray
    penalty_eigenvalues: FloatArray
    requested_k: int

    @classmethod
    def from_spline(cls, spline: CardinalSpline, requested_k: int) -> MarginalBasis:
        """Diagonalize the penalty of `spline` by an SVD of its root, with an exact null space."""
        knots = spline.knots[: spline.basis_size]
        unpenalized_basis = np.array(
            [np.ones(len(knots)), knots - knots.mean()][: 2 - spline.is_cyclic]
        )
        unpenalized_basis /= np.linalg.norm(unpenalized_basis, axis=1, keepdims=True)
        penalized_basis = compute_null_space(unpenalized_basis)
        _, singular_values, right_singular_vectors = np.linalg.svd(
            spline.compute_penalty_root() @ penalized_basis, full_matrices=False
        )
        eigenvectors = np.c_[unpenalized_basis.T, penalized_basis @ right_singular_vectors[::-1].T]
        penalty_eigenvalues = (singular_values[::-1] / singular_values.max(initial=0)) ** 2
        return cls(
            spline,
            eigenvectors,
            np.r_[np.zeros(len(unpenalized_basis)), penalty_eigenvalues],
            requested_k,
        )

    @cached_property
    def _knot_coefficients(self) -> FloatArray:
        return np.asarray(self.eigenvectors.T @ self.spline.knot_coefficients)

    def evaluate_basis(self, x: FloatArray) -> FloatArray:
        """Return the basis functions at `x`, of shape (basis_size, n_rows)."""
        return np.asarray(self._knot_coefficients @ self.spline.compute_interpolation_weights(x))


@dataclass(frozen=True, eq=False)
class SmoothBasis(Transform):
    """The tensor product of `margins` without its constant column, centered by `column_means`."""

    margins: tuple[MarginalBasis, ...]
    column_means: FloatArray

    @override
    def __call__(self, *columns: FloatArray) -> Column:
        values = _evaluate_tensor_product(self.margins, *columns)
        values -= self.column_means[:, None]
        return Column("matrix", values, range(1, len(values) + 1))

    @property
    def penalties(self) -> FloatArray:
        """The penalty diagonal of each penalized margin, of shape (n_penalties, n_columns)."""
        grids = np.meshgrid(*(margin.penalty_eigenvalues for margin in self.margins), indexing="ij")
        penalty_diagonals = np.array([grid.ravel()[1:] for grid in grids])
        return np.asarray(penalty_diagonals[penalty_diagonals.any(axis=1)])


@dataclass(frozen=True)
class RandomEffectBasis(Transform):
    """`s(g, bs="re")` in a model that an earlier release saved: an indicator column per level."""

    @override
    def apply_to_columns(self, *columns: Column) -> Column:
        return build_categorical(columns[0], Contrast(RANDOM_SCHEME))


def select_smooths(
    fitted_transforms: Mapping[str, Transform],
) -> dict[str, SmoothBasis | RandomEffectBasis]:
    """Return the entries of `fitted_transforms` that are smooths or random effects."""
    return {
        key: transform
        for key, transform in fitted_transforms.items()
        if isinstance(transform, SmoothBasis | RandomEffectBasis)
    }


def _evaluate_tensor_product(
    margins: tuple[MarginalBasis, ...], *columns: FloatArray
) -> FloatArray:
    """Return all products of the marginal bases but the constant, of shape (n_columns, n_rows)."""

    def compute_khatri_rao_product(first: FloatArray, second: FloatArray) -> FloatArray:
        return np.reshape(first[:, None] * second, (len(first) * len(second), -1))

    return reduce(
        compute_khatri_rao_product, map(MarginalBasis.evaluate_basis, margins, columns, strict=True)
    )[1:]


def fit_smooth(
    *args: object, k: object = None, bs: object = "cr", period: object = None
) -> StatefulTransform[Transform]:
    """Fit `s`: a smooth of one variable (by default `k` is 10). The term algebra handles bs="re"."""
    if len(args) > 1 and isinstance(args[1], Column):
        hint = (
            'For random slopes, use s(g, bs="re", by=x).'
            if bs == "re"
            else "For two variables, use te(x, z)."
        )
        raise FormulaError(f"s takes one variable. {hint}")
    if bs != "re":
        return (yield from fit_tensor_smooth(*args, k=10 if k is None else k, bs=bs, period=period))
    if args[1:] or (k, period) != (None, None):
        raise FormulaError(
            'bs="re" has one coefficient for each level, so k and period do not apply.'
        )
    raise FormulaError('A random effect must be a separate term, written s(g, bs="re") or (1 | g).')


def fit_tensor_smooth(
    *args: object, k: object = 5, bs: object = "cr", period: object = None
) -> StatefulTransform[Transform]:
    """Fit `te` to the columns in `args`, in two passes: one for the knots, one for the means.

    `k` (the number of knots) and `bs` ("cr", or "cc" for cyclic) take one value, or one for each
    variable. `period` is required for cyclic variables; see `_parse_cycle_bounds`.
    """
    columns = [argument for argument in args if isinstance(argument, Column)]
    if len(columns) < len(args):
        raise FormulaError(
            f"The options of a smooth must be named, as in s(x, k=20). {SMOOTH_DF_HINT}"
        )
    if any(column.kind == "factor" and not column.parse_error for column in columns):
        raise FormulaError(
            'A smooth requires a numeric variable. For a factor, use by=g or s(g, bs="re").'
        )
    knot_counts = [
        require_integer("k", knot_count, 3, MAX_MARGIN_KNOTS)
        for knot_count in _broadcast_option("k", k, len(args))
    ]
    if prod(knot_counts) > MAX_TENSOR_COLUMNS:
        raise FormulaError(
            f"The smooth has {prod(knot_counts):,} basis functions; the limit is "
            f"{MAX_TENSOR_COLUMNS:,}. Reduce k."
        )
    cycle_bounds = _parse_cycle_bounds(_broadcast_option("bs", bs, len(args)), period)
    distinct_values: tuple[DistinctValuesAccumulator, ...] = yield partial(
        _accumulate_distinct_values, cycle_bounds
    )
    margins = tuple(
        map(_build_marginal_basis, distinct_values, knot_counts, cycle_bounds, strict=True)
    )
    column_means = yield from compute_basis_means(partial(_evaluate_tensor_product, margins))
    return SmoothBasis(margins, column_means)


def _broadcast_option(name: str, value: object, variable_count: int) -> tuple[object, ...]:
    """Return one value of the option `name` for each variable, repeating a scalar `value`."""
    if isinstance(value, tuple) and len(value) != variable_count:
        raise FormulaError(
            f"{name} must be one value, or one for each variable ({variable_count}), not "
            f"{describe_value(value)}."
        )
    return value if isinstance(value, tuple) else (value,) * variable_count


def _parse_cycle_bounds(basis_types: tuple[object, ...], period: object) -> list[FloatArray | None]:
    """Return [start, stop] of the cycle for each "cc" variable, and None for the others.

    `period` is the length of a cycle that starts at 0, or one such length for each cyclic variable.
    If only one variable is cyclic, a pair is (start, stop).
    """
    for basis_type in set(basis_types) - {"cr", "cc"}:
        raise FormulaError(f'bs must be "cr", "cc" or (in s only) "re", not {basis_type!r}.')
    if ("cc" in basis_types) != (period is not None):
        raise FormulaError(
            'bs="cc" and period must be specified together, as in s(hour, bs="cc", period=24).'
        )
    period_values = () if period is None else period if isinstance(period, tuple) else (period,)
    period_values = tuple(require_number("period", period_value) for period_value in period_values)
    if basis_types.count("cc") == 1 and len(period_values) == 2:
        bounds = [period_values]
    else:
        period_option = period_values[0] if len(period_values) == 1 else period_values
        bounds = [
            (0.0, period_value)
            for period_value in _broadcast_option("period", period_option, basis_types.count("cc"))
        ]
    if any(start >= stop for start, stop in bounds):
        raise FormulaError(
            "period must be a positive length, or the start and end of the cycle as in c(0.5, "
            f"12.5), not {describe_value(period)}."
        )
    return [np.array(bounds.pop(0)) if basis_type == "cc" else None for basis_type in basis_types]


def _accumulate_distinct_values(
    cycle_bounds: list[FloatArray | None], *columns: FloatArray, frequencies: IndexArray | None
) -> tuple[DistinctValuesAccumulator, ...]:
    """Collect distinct values. A cyclic variable is wrapped into its bounds, which are included."""
    return tuple(
        DistinctValuesAccumulator.from_values(
            x if bounds is None else np.r_[bounds, bounds[0] + (x - bounds[0]) % np.ptp(bounds)]
        )
        for x, bounds in zip(columns, cycle_bounds, strict=True)
    )


def _build_marginal_basis(
    distinct_values: DistinctValuesAccumulator, k: int, cycle_bounds: FloatArray | None
) -> MarginalBasis:
    """Build a margin with at most `k` knots, at equally spaced quantiles of `distinct_values`."""
    if len(distinct_values.values) < (2 if cycle_bounds is None else 3):
        raise DataError("A smooth requires a variable that is not constant.")
    knots = distinct_values.compute_quantiles(min(k, len(distinct_values.values)))
    return MarginalBasis.from_spline(CardinalSpline(knots, cycle_bounds is not None), k)


STATEFUL_TRANSFORMS = {"s": fit_smooth, "te": fit_tensor_smooth}
